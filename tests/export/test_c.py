"""The C header, through gcc, clang (Zig's) and an AArch64 emulator."""

import platform
import re

import numpy as np
import pytest
from export import cases, cortex_m
from export.c_kernels import write_kernels
from export.cortex_m import CortexM4
from export.tools import STRICT, ZIG, driver, run
from hypothesis import given, settings
from hypothesis import strategies as st

import nonlin as nl

CORTEX_M = {
    "cortex_m4": ["-target", "thumb-freestanding-eabihf", "-mcpu=cortex_m4+vfp4d16sp"],
    "cortex_m0": ["-target", "thumb-freestanding-eabi", "-mcpu=cortex_m0"],
}
slow = pytest.mark.slow
PLAIN = ["gcc", "-O0", "-std=c99", "-ffp-contract=off"]
ONE_LANE = "-DNL_ONE_LANE"
UP_TO_AVX2 = ["-march=native", "-mno-avx512f"] if platform.machine() == "x86_64" else []
AARCH64 = "aarch64-linux-gnu-gcc"
BUILDS = {
    "float-plain": (cases.ALL, "float32", PLAIN),
    "float-fma": (cases.FEW_AND_OWN, "float32", ["gcc", "-O2", "-std=c99", "-march=native"]),
    "double-fma": (cases.FEW, "float64", ["gcc", "-O1", "-march=native"]),
    "float-avx2": (cases.FEW, "float32", ["gcc", "-O1", *UP_TO_AVX2]),
    "clang": (cases.FEW_AND_OWN, "float32", [*ZIG, "cc", "-O3", "-march=native", "-g0"]),
    "one-lane": (cases.FEW_AND_OWN, "float32", [*PLAIN, ONE_LANE]),
    "aarch64-float": (cases.FEW, "float32", [AARCH64, "-O2"]),
    "aarch64-double": (cases.FEW, "float64", [AARCH64, "-Os"]),
}
SLOW_BUILDS = {
    "all-float-fma": (cases.BUILT_INS, "float32", ["gcc", "-O3", "-march=native"]),  # it fuses of its own accord too
    "all-double-fma": (cases.BUILT_INS, "float64", ["gcc", "-O1", "-march=native"]),
    "all-double-plain": (cases.ALL, "float64", PLAIN),
    "all-one-lane": (cases.ALL, "float32", [*PLAIN, ONE_LANE]),
    "clang-double": (cases.FEW_AND_OWN, "float64", ["clang", "-O2"]),
    "double-avx2": (cases.FEW, "float64", ["gcc", "-O2", *UP_TO_AVX2]),
    "clang-avx2": (cases.FEW, "float32", [*ZIG, "cc", "-O2", "-g0", *UP_TO_AVX2]),
    "aarch64-clang": (cases.FEW, "float32", ["clang", "--target=aarch64-linux-gnu", "-O2"]),
    "aarch64-one-lane": (cases.FEW, "float64", [AARCH64, "-O2", ONE_LANE]),
    "riscv64": (cases.FEW, "float32", ["riscv64-linux-gnu-gcc", "-O2"]),
}


@pytest.mark.parametrize("build", [*BUILDS, *(pytest.param(build, marks=slow) for build in SLOW_BUILDS)])
def test_holds_its_bounds(tmp_path, build):
    functions, dtype, compiler = (BUILDS | SLOW_BUILDS)[build]
    names = write_kernels(tmp_path, functions, dtype)
    run(*compiler, *STRICT, "-c", "kernels.c", "-o", "kernels.o", cwd=tmp_path)
    assert set(re.findall(r"U (\w+)", run("nm", "-u", "kernels.o", cwd=tmp_path))) <= {"memset", "memcpy", "memmove"}
    processor = next((name for name in ("aarch64", "riscv64") if build.startswith(name)), None)
    with driver(tmp_path, names, ["kernels.o"], processor=processor) as call:
        cases.check(call, functions, dtype)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=slow)])
def test_functions_of_numbers_hold_their_bounds(tmp_path, dtype):
    functions = {name: f for name, f in cases.ALL.items() if name not in cases.ROWS}
    with driver(tmp_path, write_kernels(tmp_path, functions, dtype, own_loops=True), ["kernels.c"]) as call:
        cases.check(call, functions, dtype)


@pytest.mark.parametrize("level", ["-Os", pytest.param("-O2", marks=slow)])
def test_holds_its_bounds_on_cortex_m4(tmp_path, level):
    functions = {name: cases.ALL[name] for name in ("gelu", "squareplus", "swiglu", "softmax", "rms_norm", "top_five")}
    names = write_kernels(tmp_path, functions, "float32")
    chip = CortexM4(tmp_path, ["kernels.c"], [level, *STRICT])

    def call(name, *inputs, out=None, shape=None, in_place=None):
        out = np.zeros_like(inputs[0]) if out is None else out
        return chip.call(f"kernel{names.index(name)}", [*inputs, out], *(shape or np.atleast_2d(inputs[0]).shape))[-1]

    cases.check(call, functions, "float32")


@pytest.mark.parametrize(
    ("dtype", "flags", "instruction"),
    [("float32", [], "vsqrt.f32"), ("float64", ["-mcpu=cortex-m7", "-mfpu=fpv5-d16"], "vsqrt.f64")],
)
def test_takes_the_square_root_instruction_of_a_small_chip(tmp_path, dtype, flags, instruction):
    write_kernels(tmp_path, {"squareplus": nl.squareplus}, dtype)
    run(*cortex_m.COMPILER, *flags, "-Os", *STRICT, "-c", "kernels.c", cwd=tmp_path)
    assert instruction in run("arm-none-eabi-objdump", "-d", "kernels.o", cwd=tmp_path)


@pytest.mark.parametrize(
    "compiler",
    [
        ["g++", "-std=c++11"],
        pytest.param(["g++", "-std=c++20", "-Ofast", "-march=native"], marks=slow),
        pytest.param([*ZIG, "c++", "-nostdlib++"], marks=slow),
        pytest.param(["clang++", "-std=c++11", ONE_LANE], marks=slow),
    ],
)
def test_is_valid_cpp_beside_the_standard_headers(tmp_path, compiler):
    (tmp_path / "f.h").write_text(nl.export({**cases.ALL, "prelu": nl.prelu}, "c"))
    (tmp_path / "d.h").write_text(nl.export(cases.ALL, "c", dtype="float64", prefix="wide_"))
    (tmp_path / "e.h").write_text(nl.export(["elu"], "c", prefix="f"))
    codes = nl.Quantization(input_scale=0.1, output_scale=0.1)
    (tmp_path / "t.h").write_text(nl.export(["elu"], "c", dtype="int8", quantization=codes))
    includes = "".join(f'#include "{name}"\n' for name in ("math.h", "stdlib.h", "f.h", "f.h", "d.h"))
    use = "double f(float x) { return wide_gelu(double(nl_prelu(x, 2))); }\n"
    (tmp_path / "a.cpp").write_text(f'{includes}extern "C" {{\n#include "t.h"\n#include "e.h"\n}}\n{use}')
    run(*compiler, *STRICT, "-Wold-style-cast", "-c", "a.cpp", "-o", "a.o", cwd=tmp_path)


def build_for_cortex_m(folder, cpu, source):
    """The bytes of code and constants, and the functions that it needs from outside."""
    (folder / "m.c").write_text(source)
    flags = [*CORTEX_M[cpu], "-Os", "-g0", "-fno-unwind-tables"]
    run(*ZIG, "cc", *flags, *STRICT, "-c", "m.c", "-o", "m.o", cwd=folder)
    sections = re.findall(r"^\.(?:text|rodata)\S* +(\d+)", run("size", "-A", "m.o", cwd=folder), re.MULTILINE)
    return sum(map(int, sections)), set(re.findall(r"U (\w+)", run("nm", "-u", "m.o", cwd=folder)))


@pytest.mark.parametrize(("name", "limit"), [("gelu", 700), ("silu", 350), ("tanh", 300), ("softmax", 1000)])
def test_is_small_on_cortex_m4(tmp_path, name, limit):
    call = "nl_softmax(x, x, n, n)" if name == "softmax" else f"nl_{name}_array(x, x, n)"
    source = nl.export([name], "c") + f"void f(float *x, size_t n) {{ {call}; }}\n"
    size, needs = build_for_cortex_m(tmp_path, "cortex_m4", source)
    print(f"{name}: {size} bytes")
    assert 0 < size <= limit
    assert all(symbol.startswith("__aeabi_mem") for symbol in needs), needs


def test_float_needs_no_doubles_and_no_libm(tmp_path):
    """With no floating-point unit, each operation is a call that names its type."""
    write_kernels(tmp_path, cases.FEW_AND_OWN, "float32")
    _, needs = build_for_cortex_m(tmp_path, "cortex_m0", (tmp_path / "kernels.c").read_text())
    assert "__aeabi_fmul" in needs
    assert all(re.fullmatch(r"__aeabi_(f(add|sub|mul|div|cmp\w+)|i2f|mem\w+)", symbol) for symbol in needs), needs


def test_int8_table_runs_with_no_floating_point(tmp_path):
    codes = nl.Quantization(input_scale=1 / 16, input_zero_point=-3, output_scale=1 / 256, output_zero_point=-128)
    source = nl.export(["sigmoid"], "c", dtype="int8", quantization=codes) + (
        "void kernel0(int8_t **at, void *a, void *b, size_t rows, size_t cols) {"
        " (void)a; (void)b; nl_sigmoid_int8_array(at[0], at[1], rows * cols); }\n"
    )
    size, needs = build_for_cortex_m(tmp_path, "cortex_m0", source)
    print(f"int8: {size} bytes")
    assert 256 < size < 330
    assert not needs
    x = np.arange(-128, 128)
    with driver(tmp_path, ["sigmoid"], ["m.c"]) as call:
        got = call("sigmoid", x.astype(np.int8), in_place=0)
    assert got.tolist() == np.minimum(np.rint(256 / (1 + np.exp(-(x + 3) / 16))) - 128, 127).tolist()


@settings(max_examples=30)
@given(st.floats(1e-3, 1), st.floats(1e-3, 1), st.integers(-128, 127), st.integers(-128, 127))
def test_int8_table_is_within_half_a_step(scale_in, scale_out, zero_in, zero_out):
    codes = nl.Quantization(
        input_scale=scale_in, output_scale=scale_out, input_zero_point=zero_in, output_zero_point=zero_out
    )
    x = scale_in * (np.arange(-128, 128) - zero_in)
    want = np.clip(x / (1 + np.exp(-x)) / scale_out + zero_out, -128, 127)
    assert np.abs(nl.int8_table("silu", codes) - want).max() <= 0.5 + 1e-9
