"""Whichever probe of Triton's internals fails, results stay right."""

from types import SimpleNamespace

import pytest
import torch
import triton
from torch.testing import assert_close
from triton.compiler import CompiledKernel

import nonlin as nl
from nonlin import probes
from nonlin.catalogue.gates import hidden_values
from nonlin.frontends.pytorch import devices
from nonlin.runtime.cuda import internals

from .checking import check

PROBES = (
    internals.can_compile,
    internals.has_tensor_descriptors,
    internals._raw_current_stream,
    internals._cuobjdump,
    devices.has_triton,
)


@pytest.fixture(autouse=True)
def _probed_afresh():
    for probe in PROBES:
        probe.cache_clear()
    yield
    for probe in PROBES:
        probe.cache_clear()


def test_every_probe_passes_on_this_triton(machine):
    assert all(probe() for probe in PROBES)


@pytest.mark.parametrize("change", ["a new argument", "no fast path"])
def test_kernels_are_launched_as_tritons_users_launch_them(emulator, machine, monkeypatch, change):
    grids, launcher_for = [], CompiledKernel.__getitem__
    monkeypatch.setattr(
        CompiledKernel, "__getitem__", lambda self, grid: grids.append(grid) or launcher_for(self, grid)
    )
    if change == "no fast path":
        monkeypatch.setattr(probes, "FAST_PATH_ENABLED", False)
    else:  # a release whose launch reads something more of the kernel
        noted = CompiledKernel.__getitem__
        monkeypatch.setattr(CompiledKernel, "__getitem__", lambda self, grid: self.metadata and noted(self, grid))
    machine.streams[0], x = 0x7000, torch.randn(5000)
    assert torch.equal(nl.activation(lambda x, k=1.0: k * x)(x, k=3.0), 3 * x)
    assert grids[-1] == (5, 1, 1) and machine.records[-1].stream == 0x7000


@pytest.mark.parametrize("change", ["too old", "interpreted", "no ASTSource", "no option"])
def test_without_a_compiler_pytorchs_operations_run(monkeypatch, change):
    if change == "too old":
        monkeypatch.setattr(triton, "__version__", "3.5.1")
    elif change == "interpreted":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    elif change == "no ASTSource":
        monkeypatch.delattr(triton.compiler, "ASTSource")
    else:
        compile, fusing = triton.compile, {"enable_fp_fusion": True}
        monkeypatch.setattr(triton, "compile", lambda source, target, options: compile(source, target, fusing))
    assert not devices.runs_kernels(torch.device("cuda", 0))


def test_without_tensor_descriptors_the_products_are_taken_apart(emulator, machine, set_limits, monkeypatch):
    compile_kernel = internals.compile_kernel

    def compile_plain_kernels(printed, capability=None):
        assert not any(kind.startswith("tensordesc") for kind in printed.signature.values())
        return compile_kernel(printed, capability)

    monkeypatch.setattr(internals, "compile_kernel", compile_plain_kernels)
    set_limits(multiprocessors=1, is_hopper=True)
    x, (w_gate, w_up) = torch.randn(128, 64).half(), torch.randn(2, 128, 64).half()
    assert_close(hidden_values(nl.reglu, x, w_gate, w_up), (x @ w_gate.T).relu() * (x @ w_up.T))
    assert [record.module.name for record in machine.records] == ["nonlin_reglu_whole"]


def test_without_cuobjdump_a_kernel_keeps_its_limit_on_registers(emulator, set_limits, monkeypatch):
    monkeypatch.setattr(internals, "subprocess", SimpleNamespace(check_output=lambda *_, text: "a new format"))
    set_limits(few_blocks=1)
    check(nl.activation(lambda x: x / (x * x).sum(-1, keepdims=True)), torch.randn(1, 32_776))
    assert internals._cuobjdump.cache_info().misses == 1 and internals._cuobjdump() is None
