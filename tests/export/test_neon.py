"""The CPU runtime's NEON kernels, compiled by llvmlite and run under qemu."""

import llvmlite.binding as llvm
import numpy as np
import pytest
from export import cases
from export.tools import driver, run

import nonlin as nl
from nonlin import accuracy
from nonlin.accuracy.inputs import numpy_dtype
from nonlin.runtime.cpu.jit import emit
from nonlin.targets.llvm.isa import NEON
from nonlin.targets.llvm.kernel import KERNEL_NAME, Variant
from nonlin.targets.llvm.memory import Access
from nonlin.targets.llvm.printer import print_kernel

DTYPES = ["float32", *(pytest.param(dtype, marks=pytest.mark.slow) for dtype in ("float64", "float16", "bfloat16"))]


def link(folder, dtype, kernels):
    """`kernels` gives, by name, a program, the step of each operand and the other fields of its variant."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine(reloc="pic", codemodel="small")
    for index, (program, steps, options) in enumerate(kernels.values()):
        variant = Variant(NEON, program.precision(dtype), tuple(Access(dtype, step) for step in steps), **options)
        text = print_kernel(program, variant).text.replace(f"@{KERNEL_NAME}(", f"@kernel{index}(")
        (folder / f"{index}.o").write_bytes(emit(text, machine))
    return driver(folder, list(kernels), [f"{index}.o" for index in range(len(kernels))], processor="aarch64")


def program_of(f):
    return f.definition.specialised(f.bound).fixed(f.bound)


def assert_within(worst, dtype, *context):
    """float64 has a float64 reference, whose own error may be as large."""
    assert worst.ulps <= worst.bound * (2 if dtype == "float64" else 1), (*context, worst)


@pytest.mark.parametrize("dtype", DTYPES)
def test_elementwise(tmp_path, dtype):
    names = ["gelu", "sigmoid", "tanh", "mish", "softplus", "elu", "hard_swish", "squareplus"]
    kernels = {(name, 0): (program_of(nl.get(name)), (1, 1), {}) for name in names}
    kernels |= {(name, 1): (program_of(nl.get(name)).derivative(), (1, 1), {}) for name in names}
    kernels["swiglu"] = (program_of(nl.swiglu), (1, 1, 1), {})
    kernels["strided"] = (program_of(nl.gelu), (None, None), {})
    kernels["streaming"] = (program_of(nl.gelu), (1, 1), {"bypasses_cache": True})
    x = accuracy.samples(dtype, 12_000)
    with link(tmp_path, dtype, kernels) as call:
        for name, order in list(kernels)[: 2 * len(names)]:
            assert_within(accuracy.measure(nl.get(name), x, order=order, got=call((name, order), x)), dtype, name)
        gate, up = np.random.default_rng(0).uniform(-9, 9, (2, 1003)).astype(x.dtype)
        assert_within(accuracy.measure(nl.swiglu, gate, up, got=call("swiglu", gate, up)), dtype)
        whole = call(("gelu", 0), gate)
        for length in range(1, 40):
            assert call(("gelu", 0), gate[:length]).tobytes() == whole[:length].tobytes()
        assert call("streaming", gate).tobytes() == whole.tobytes()
        assert call("strided", np.asfortranarray(gate.reshape(17, 59))).tobytes() == whole.tobytes()


@pytest.mark.parametrize("dtype", DTYPES)
def test_rows(tmp_path, dtype):
    kernels = {
        (name, traversal): (
            program_of(f),
            (1, None if name == "logsumexp" else 1),
            {"traversal": traversal, "stash": "scratch"},
        )
        for name, f in cases.ROWS.items()
        for traversal in ("along", "grouped", "across")
    }
    random = np.random.default_rng(1)
    shapes = [(5, 2), (7, 3), (19, 17), (4, 64), (33, 131), (2, 4099)]
    with link(tmp_path, dtype, kernels) as call:
        for wide in (cases.HARD_ROWS, *(random.standard_normal(shape) * 3 for shape in shapes)):
            x = wide.astype(numpy_dtype(dtype))
            for name, f in cases.ROWS.items():
                out = np.zeros((len(x), 1), x.dtype) if name == "logsumexp" else None
                got = call((name, "along"), x, out=out)
                worst = accuracy.measure_rows(f, x, got=got if out is None else got[:, 0])
                assert_within(worst, dtype, name, x.shape)
                for traversal, laid_out in (("grouped", x), ("across", np.asfortranarray(x))):
                    other = call((name, traversal), laid_out, out=out)
                    np.testing.assert_array_equal(other.astype(float), got.astype(float))


IN_ANOTHER_MODE = """
void inner();
void kernel0(void *operands, void *row_strides, void *strides, long rows, long length) {
    const unsigned upward_and_flushing = 0x1400000;
    __builtin_aarch64_set_fpcr(upward_and_flushing);
    inner(operands, row_strides, strides, rows, length);
    if (__builtin_aarch64_get_fpcr() != upward_and_flushing) __builtin_trap();
}
"""


def test_a_kernel_ignores_and_restores_the_callers_floating_point_mode(tmp_path):
    x = accuracy.samples("float32", 4000)
    with link(tmp_path, "float32", {"tanh": (program_of(nl.tanh), (1, 1), {})}) as call:
        usual = call("tanh", x)
    run("aarch64-linux-gnu-objcopy", "--redefine-sym=kernel0=inner", "0.o", cwd=tmp_path)
    (tmp_path / "mode.c").write_text(IN_ANOTHER_MODE)
    with driver(tmp_path, ["tanh"], ["0.o", "mode.c"], processor="aarch64") as call:
        assert call("tanh", x).tobytes() == usual.tobytes()
