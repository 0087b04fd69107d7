"""The Zig file, through the compiler on PyPI."""

import re

import numpy as np
import pytest
from export import cases
from export.tools import EXAMPLES, ZIG, driver, run

import nonlin as nl
from nonlin.targets.source.zig.snippets import ZIG_VERSION


def kernel_source(index, name, count, real, form):
    function = re.sub("_(.)", lambda found: found[1].upper(), name)
    sizes = ["rows * cols"] * (count + 1)
    if name.startswith("logsumexp"):
        sizes[0 if name.endswith("_vjp") else -1] = "rows"
    slices = ", ".join(f"at[{position}][0 .. {size}]" for position, size in enumerate(sizes))
    entries = [f"at[{position}][i]" for position in range(count)]
    if name.removesuffix("_vjp") in cases.ROWS:
        body = f"nl.{function}({real}, {slices}, rows, cols);"
    elif form == "slice":
        body = f"nl.{function}Slice({real}, {slices});"
    else:
        vectors = [f"@as(@Vector(3, {real}), @splat({entry}))" for entry in entries]
        value = (
            f"nl.{function}({', '.join(entries)})" if form == "scalar" else f"nl.{function}({', '.join(vectors)})[2]"
        )
        body = f"for (0..rows * cols) |i| at[{count}][i] = {value};"
    return f"export fn kernel{index}(at: [*][*]{real}, _: usize, _: usize, rows: usize, cols: usize) void {{ {body} }}"


@pytest.mark.parametrize(
    ("functions", "dtype", "form", "cpu"),
    [
        (cases.BUILT_INS, "float32", "slice", "native"),
        (cases.FEW, "float64", "slice", "native"),
        (cases.FEW, "float16", "slice", "native"),
        (cases.FEW_AND_OWN, "float32", "scalar", "baseline"),
        pytest.param(cases.FEW_AND_OWN, "float64", "vector", "baseline", marks=pytest.mark.slow),
    ],
    ids=["f32-slices", "f64-slices", "f16-slices", "f32-scalars-plain", "f64-vectors-plain"],
)
def test_holds_its_bounds(tmp_path, functions, dtype, form, cpu):
    (tmp_path / "nl.zig").write_text(nl.export(functions, "zig"))
    signatures = cases.signatures(functions)
    kernels = [kernel_source(index, *entry, f"f{dtype[-2:]}", form) for index, entry in enumerate(signatures.items())]
    top = ['const nl = @import("nl.zig");', 'pub const panic = @import("std").debug.no_panic;']
    (tmp_path / "kernels.zig").write_text("\n".join([*top, *kernels]))
    flags = ["-OReleaseSafe", "-fstrip", "-fPIC", "-fno-stack-check", f"-mcpu={cpu}"]
    run(*ZIG, "build-obj", *flags, "kernels.zig", cwd=tmp_path)
    with driver(tmp_path, list(signatures), ["kernels.o", "-lm"]) as call:
        cases.check(call, functions, dtype)


def test_passes_zig_fmt_and_states_the_version(tmp_path):
    (tmp_path / "nl.zig").write_text(source := nl.export(cases.ALL, "zig"))
    run(*ZIG, "fmt", "--check", "--ast-check", "nl.zig", EXAMPLES / "zig" / "classify.zig", cwd=tmp_path)
    assert run(*ZIG, "version", cwd=tmp_path).startswith(ZIG_VERSION)
    assert f"Zig {ZIG_VERSION}" in source


@pytest.mark.slow
def test_example(tmp_path):
    (tmp_path / "activations.zig").write_text(nl.export(["gelu", "softmax"], "zig"))
    (tmp_path / "classify.zig").write_text((EXAMPLES / "zig" / "classify.zig").read_text())
    printed = re.findall(r"class \d: (\S+)", run(*ZIG, "run", "-fstrip", "classify.zig", cwd=tmp_path))
    np.testing.assert_allclose(np.array(printed, float), nl.softmax(nl.gelu([-6, -0.5, 1, 3])), atol=1e-4)
