"""Under -ffast-math and its parts, the C header is right and vectorises, or the build stops."""

import re
import subprocess

import numpy as np
import pytest
from export import cases, shaders
from export.c_kernels import write_kernels
from export.tools import STRICT, ZIG, driver, run

import nonlin as nl
from nonlin import accuracy

pytestmark = pytest.mark.linux  # on a Mac, `gcc` is clang

NEW_CLANG = [*ZIG, "cc", "-g0"]
CORTEX_M4 = ["-target", "thumb-freestanding-eabihf", "-mcpu=cortex_m4+vfp4d16sp"]
# Between them these round by a shift, compensate sums, overflow on the way, and test for NaN and infinity.
SENSITIVE = {name: cases.ALL[name] for name in ("gelu", "gelu_tanh", "tanh", "relu", "swiglu", "log_softmax")}
GCC_PARTS = "-fassociative-math -fno-signed-zeros -fno-trapping-math -freciprocal-math -ffinite-math-only"


def check_build(folder, compiler, dtype, own_loops):
    names = write_kernels(folder, SENSITIVE, dtype, own_loops=own_loops)
    run(*compiler, *STRICT, "-c", "kernels.c", "-o", "kernels.o", cwd=folder)
    with driver(folder, names, ["kernels.o"], processor="aarch64" if "aarch64" in compiler[0] else None) as call:
        cases.check(call, SENSITIVE, dtype)


def refusal(folder, *compiler):
    """What the compiler says if it stops, else nothing."""
    (folder / "a.c").write_text(nl.export(["gelu"], "c"))
    done = subprocess.run([*compiler, "-c", "a.c", "-o", "a.o"], cwd=folder, capture_output=True, text=True)
    return done.stderr if done.returncode else ""


@pytest.mark.parametrize(
    ("compiler", "flags", "dtype", "own_loops"),
    [
        (["gcc"], "-O3 -march=native -ffast-math", "float32", False),
        (["gcc"], "-Ofast", "float32", True),
        pytest.param(["gcc"], "-Ofast", "float64", False, marks=pytest.mark.slow),
        pytest.param(["gcc"], "-Ofast -DNL_ONE_LANE", "float32", False, marks=pytest.mark.slow),
        pytest.param(["aarch64-linux-gnu-gcc"], "-Ofast", "float32", False, marks=pytest.mark.slow),
        (["gcc"], f"-O2 {GCC_PARTS}", "float64", True),
        pytest.param(["gcc"], "-Os -funsafe-math-optimizations", "float32", True, marks=pytest.mark.slow),
        pytest.param(["aarch64-linux-gnu-gcc"], "-Ofast", "float32", True, marks=pytest.mark.slow),
        (["clang"], "-O2 -funsafe-math-optimizations", "float32", True),
        (NEW_CLANG, "-O3 -funsafe-math-optimizations", "float32", False),
        pytest.param(NEW_CLANG, "-O3 -ffp-model=fast", "float64", True, marks=pytest.mark.slow),
        (NEW_CLANG, "-O3 -ffast-math -fno-finite-math-only", "float32", True),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_holds_its_bounds(tmp_path, compiler, flags, dtype, own_loops):
    check_build(tmp_path, [*compiler, *flags.split()], dtype, own_loops)


def test_clang_is_right_under_finite_math_until_version_17(tmp_path):
    if int(run("clang", "-dumpversion", cwd=tmp_path).split(".")[0]) < 17:
        check_build(tmp_path, ["clang", "-O3", "-ffast-math"], "float32", own_loops=False)
    else:
        assert "Add -fno-finite-math-only" in refusal(tmp_path, "clang", "-ffast-math")


@pytest.mark.parametrize(
    ("compiler", "advice"),
    [
        ([*NEW_CLANG, "-ffast-math"], "Add -fno-finite-math-only"),
        ([*NEW_CLANG, "-ffinite-math-only"], "Add -fno-finite-math-only"),
        ([*NEW_CLANG, "-fno-honor-nans"], "nl_needs_infinity_and_nan"),
        ([*NEW_CLANG, "-fno-honor-infinities"], "nl_needs_infinity_and_nan"),
        (["clang", "--target=thumbv7em-none-eabihf", "-ffreestanding", "-ffast-math"], "Add -fno-finite-math-only"),
        (["gcc", "-U__GCC_IEC_559", "-ffast-math"], "Compile this file without it"),  # as an unknown compiler
    ],
)
def test_stops_a_compiler_that_cannot_be_made_right(tmp_path, compiler, advice):
    assert advice in refusal(tmp_path, *compiler)


def test_no_operation_may_be_reordered_where_clang_ignores_float_control(tmp_path):
    write_kernels(tmp_path, cases.ALL, "float32")
    flags = ["-O0", "-fno-sanitize=all", "-ffast-math", "-fno-finite-math-only", "-S", "-emit-llvm"]
    run(*NEW_CLANG, *CORTEX_M4, *flags, "kernels.c", "-o", "kernels.ll", cwd=tmp_path)
    found = re.findall(r"= f(?:add|sub|mul|div) ([a-z ]*)float", (tmp_path / "kernels.ll").read_text())
    assert {word for words in found for word in words.split()} == {"nsz", "contract", "afn"}


@pytest.mark.parametrize("compiler", [["gcc"], NEW_CLANG, [*NEW_CLANG, *CORTEX_M4]], ids=["gcc", "clang", "cortex"])
def test_later_code_keeps_its_flags(tmp_path, compiler):
    def assembly(before):
        (tmp_path / "a.c").write_text(before + "float f(float x) { return (x + 3e7f) - 3e7f; }\n")
        run(*compiler, "-O2", "-funsafe-math-optimizations", "-S", "a.c", "-o", "a.s", cwd=tmp_path)
        return re.findall(r"^\t[a-z].*", (tmp_path / "a.s").read_text(), re.MULTILINE)

    assert assembly(nl.export(["gelu"], "c") + nl.export(["tanh"], "c", prefix="other_")) == assembly("") != []


def test_tails_hold_in_a_program_that_flushes_subnormals(tmp_path):
    """Linking with -ffast-math puts the whole process in that mode."""
    functions = {name: cases.ALL[name] for name in ("gelu", "silu", "softplus", "exponential", "tanh")}
    names, x = write_kernels(tmp_path, functions, "float32"), shaders.inputs(12_000)
    with driver(tmp_path, names, ["kernels.c", "-O1", "-ffast-math"]) as call:
        assert call("exponential", np.float32([-100])) == 0
        for name, f in functions.items():
            large = x[~(np.abs(f(x)) < 1e-30)]
            assert accuracy.measure(f, large, got=call(name, large)).passes, name


@pytest.mark.parametrize("compiler", [["gcc", "-Ofast"], [*NEW_CLANG, "-O3", "-ffp-model=fast"]], ids=["gcc", "clang"])
def test_the_callers_own_loops_vectorise(tmp_path, compiler):
    write_kernels(tmp_path, {"gelu": nl.gelu, "swiglu": nl.swiglu}, "float32", own_loops=True)
    asks = ["-fopt-info-vec-optimized", "-fno-ipa-icf"] if compiler[0] == "gcc" else ["-Rpass=loop-vectorize"]
    report = run(*compiler, *asks, "-c", "kernels.c", "-o", "kernels.o", cwd=tmp_path)
    lines = (tmp_path / "kernels.c").read_text().splitlines()
    loops = {number for number, line in enumerate(lines, 1) if "i++) y[i] =" in line}
    assert len(loops) == 5
    assert loops <= set(map(int, re.findall(r"kernels\.c:(\d+):\d+: .*(?:loop vectorized|vectorized loop)", report)))


@pytest.mark.parametrize(
    ("compiler", "vector_product", "scalar_product"),
    [
        (["gcc", "-fno-tree-vectorize"], "mulps", "mulss"),
        (["clang", "-fno-vectorize", "-fno-slp-vectorize"], "mulps", "mulss"),
        (["aarch64-linux-gnu-gcc", "-fno-tree-vectorize"], r"fmul\s+v", r"fmul\s+s"),
    ],
    ids=["gcc", "clang", "aarch64"],
)
def test_arrays_need_no_vectoriser(tmp_path, compiler, vector_product, scalar_product):
    write_kernels(tmp_path, {name: cases.ALL[name] for name in ("gelu", "softmax")}, "float32")
    run(*compiler, "-O2", "-S", "kernels.c", cwd=tmp_path)
    assembly = (tmp_path / "kernels.s").read_text()
    assert re.search(vector_product, assembly)
    assert len(re.findall(scalar_product, assembly)) <= 1  # by the row's length
