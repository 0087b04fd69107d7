"""Fill outputs on a device other than the CPU: by our Triton kernels where they can run, else by torch's operations."""

import os
import shutil
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from nonlin.frontends.pytorch.operands import TensorOrFloat, cast, require_memory, shape_of, tensors_in
from nonlin.frontends.pytorch.outputs import OutputLayout
from nonlin.frontends.pytorch.state import can_run_directly, profiled
from nonlin.frontends.sums import sum_to_outputs
from nonlin.graph.program import Program
from nonlin.runtime.call import OutputSpec, Request, common_shape
from nonlin.runtime.checks import run_checks
from nonlin.runtime.cuda.internals import can_compile
from nonlin.targets import aten

Fill: TypeAlias = Callable[[Sequence[TensorOrFloat], Sequence[Tensor]], Any]


@cache
def has_triton() -> bool:
    """Whether our Triton kernels can run. Triton builds launchers with a C compiler, and ours hold NVIDIA's PTX."""
    has_compiler = any(map(shutil.which, (os.environ.get("CC", ""), "gcc", "clang")))
    return has_compiler and torch.version.hip is None and bool(can_compile())


def runs_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and has_triton()


def filler(program: Program, spec: OutputSpec, operands: Sequence[TensorOrFloat], layout: OutputLayout) -> Fill:
    """Make `fill(operands, outputs)`, which serves any operands that differ from these only in their sizes."""
    device = layout.device
    if not runs_kernels(device) or 0 in layout.shape:
        return partial(_fill_by_operations, program, spec)
    from nonlin.runtime.cuda import launch as cuda

    index = -1 if device.index is None else device.index
    if any(x.device != device for x in tensors_in(operands)):
        fill = cuda.filler(program, spec, _without_cpu_tensors(program, operands, device), index)
        return lambda operands, outputs: fill(_without_cpu_tensors(program, operands, device), outputs)
    return cuda.filler(program, spec, operands, index)


def gated_product(request: Request, operands: Sequence[Any], x: Tensor) -> Tensor | None:
    """Two matrix products and their gated activation in one kernel, or None if no kernel can do this call."""
    w_gate, w_up, *numbers = operands
    if not (runs_kernels(x.device) and can_run_directly((x, *operands)) and x.ndim and x.numel() and w_gate.numel()):
        return None
    needs_grad = torch.is_grad_enabled() and (x.requires_grad or w_gate.requires_grad or w_up.requires_grad)
    is_autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") is not x.dtype
    if needs_grad or is_autocast or request.program.spans_rows or request.dtype or tensors_in(numbers):
        return None
    from nonlin.runtime.cuda import product

    require_memory((x, w_gate, w_up))
    run_checks(request.checks, operands, lambda x: None)
    with profiled(request.program.name):
        y = product.gated_product(request.program, numbers, x.reshape(-1, x.shape[-1]), w_gate, w_up)
    return y if y is None or x.ndim == 2 else y.view(*x.shape[:-1], -1)


def _without_cpu_tensors(
    program: Program, operands: Sequence[TensorOrFloat], device: torch.device
) -> list[TensorOrFloat]:
    """Make each CPU tensor, which has no axes, a kernel argument. That needs no copy and no synchronisation."""

    def moved(x: TensorOrFloat, role: str) -> TensorOrFloat:
        if not isinstance(x, Tensor) or not x.is_cpu:
            return x
        return torch.full((), x.item(), device=device) if role == "mask" else float(x.item())

    return list(map(moved, operands, program.roles))


def compute_by_operations(
    program: Program,
    spec: OutputSpec,
    operands: Sequence[TensorOrFloat],
    device: torch.device,
    emitter: Callable[..., aten.Emitter] = aten.Emitter,
) -> list[Tensor]:
    """The outputs from torch's operations, with the right shapes and dtypes. They may be views of anything."""
    shape = common_shape(program, list(map(shape_of, operands)))
    values = emitter(spec.precision(program), shape, spec.axes, device).compute(program, operands)
    term_shapes = spec._replace(sums=()).shapes(program, shape)
    return sum_to_outputs(spec, list(map(Tensor.expand, values, term_shapes)), cast)


@torch.no_grad()
def _fill_by_operations(
    program: Program, spec: OutputSpec, operands: Sequence[TensorOrFloat], outputs: Sequence[Tensor]
) -> None:
    values = compute_by_operations(program, spec, operands, outputs[0].device)
    for output, y in zip(outputs, values, strict=True):
        output.data.copy_(y)  # through `data`, since version counts are the caller's business
