"""Send CPU tensors down the CUDA route: through the planner, Triton's compiler and its launcher, into the emulator."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from cuda.emulator.libcuda import RealDriverError
from cuda.emulator.machine import AMPERE, the_machine
from cuda.emulator.memory import POISON
from routes import route_as_a_device

from nonlin.runtime.cuda import kernels, launch, product

changed_limits = cache(replace)


class OnGpu:
    """A CPU tensor that says it is on an emulated GPU."""

    def __init__(self, tensor, index=0):
        self.tensor, self.device = tensor, torch.device("cuda", index)

    def __getattr__(self, name):
        return getattr(self.tensor, name)

    def get_device(self):
        return self.device.index

    def new_zeros(self, *args, **options):
        return the_machine().allow(self.tensor.new_zeros(*args, **options))

    def new_empty(self, *args, **options):
        fresh = self.new_zeros(*args, **options)
        fresh.view(torch.uint8).fill_(POISON)
        return fresh


def on_gpu(operands, index=0):
    return [OnGpu(x, index) if torch.is_tensor(x) else x for x in operands]


def install_machine(monkeypatch):
    """Return the emulated machine, which then stands behind `torch.cuda`."""
    try:
        machine = the_machine()
    except RealDriverError as error:
        pytest.skip(str(error))
    machine.reset()
    for name, function in machine.torch_functions().items():
        monkeypatch.setattr(torch.cuda, name, function)
    return machine


def _spoil_fresh_outputs(inputs, outputs):
    """An element that no kernel writes then shows."""
    read = {x.untyped_storage().data_ptr() for x in inputs if torch.is_tensor(x)}
    for y in outputs:
        if y.untyped_storage().data_ptr() not in read:
            y.data.fill_(-12345)


def route_through_emulator(monkeypatch, index=0):
    """Use the GPU of that index. Return the list to which each launched program is added."""
    machine = install_machine(monkeypatch)
    filler, gated_product, limits_of = launch.filler, product.gated_product, kernels.limits_of

    def emulated_filler(program, spec, operands, _):
        fill = filler(program, spec, on_gpu(operands, index), index)

        def emulated_fill(inputs, outputs):
            _spoil_fresh_outputs(inputs, outputs)
            with machine.launching(*inputs, *outputs):
                fill(on_gpu(inputs, index), on_gpu(outputs, index))

        return emulated_fill

    def emulated_product(program, numbers, *matrices):
        """The emulator lacks Hopper's matrix instructions, so the same kernel is compiled for Ampere's."""
        with machine.launching(*matrices):
            return gated_product(program, numbers, *on_gpu(matrices, AMPERE))

    monkeypatch.setattr(launch, "filler", emulated_filler)
    monkeypatch.setattr(product, "gated_product", emulated_product)
    # A poll takes the emulator a thousand times as long as a GPU.
    monkeypatch.setattr(kernels, "limits_of", lambda device: changed_limits(limits_of(device), max_polls=40))
    return route_as_a_device(monkeypatch, has_kernels=True)
