"""Fill outputs on a device other than the CPU: by our Triton kernels where they can run, else by torch's operations."""

import os
import shutil
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from nonlin.frontends.pytorch.operands import Operand, shape_of, tensors_in
from nonlin.frontends.pytorch.results import Results
from nonlin.frontends.pytorch.routes import is_ordinary
from nonlin.graph.program import Program
from nonlin.runtime.call import OutputSpec, Request, common_shape, run_checks
from nonlin.runtime.cuda.internals import can_compile
from nonlin.targets import aten

Fill: TypeAlias = Callable[[Sequence[Operand], Sequence[Tensor]], None]


@cache
def has_triton() -> bool:
    """Triton builds its launchers with a C compiler, and our kernels hold NVIDIA's PTX."""
    has_compiler = any(map(shutil.which, (os.environ.get("CC", ""), "gcc", "clang")))
    return has_compiler and torch.version.hip is None and bool(can_compile())


def runs_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and has_triton()


def filler(program: Program, spec: OutputSpec, operands: Sequence[Operand], results: Results) -> Fill:
    """The result serves any operands of this class of layouts, whatever their sizes."""
    device = results.device
    if not runs_kernels(device) or 0 in results.shape:
        return partial(fill_by_operations, program, spec)
    from nonlin.runtime.cuda import launch as cuda

    index = -1 if device.index is None else device.index
    if any(x.device != device for x in tensors_in(operands)):
        fill = cuda.filler(program, spec, _as_arguments(program, operands, device), index)
        return lambda operands, outputs: fill(_as_arguments(program, operands, device), outputs)
    return cuda.filler(program, spec, operands, index)


def gated_product(request: Request, operands: Sequence[Any], x: Tensor) -> Tensor | None:
    w_gate, w_up, *numbers = operands
    if not (runs_kernels(x.device) and is_ordinary((x, *operands)) and x.ndim and x.numel() and w_gate.numel()):
        return None
    is_tracked = torch.is_grad_enabled() and (x.requires_grad or w_gate.requires_grad or w_up.requires_grad)
    is_cast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") is not x.dtype
    if is_tracked or is_cast or request.program.spans_rows or request.dtype or tensors_in(numbers):
        return None
    from nonlin.runtime.cuda import product

    run_checks(request.checks, operands, lambda x: None)
    y = product.gated_product(request.program, numbers, x.reshape(-1, x.shape[-1]), w_gate, w_up)
    return y if y is None or x.ndim == 2 else y.view(*x.shape[:-1], -1)


def _as_arguments(program: Program, operands: Sequence[Operand], device: torch.device) -> list[Operand]:
    """A CPU tensor with no axes travels as a kernel argument, which needs no copy and no synchronisation."""

    def moved(x: Operand, role: str) -> Operand:
        if not isinstance(x, Tensor) or not x.is_cpu:
            return x
        return torch.full((), x.item(), device=device) if role == "mask" else float(x.item())

    return list(map(moved, operands, program.roles))


@torch.no_grad()
def fill_by_operations(
    program: Program, spec: OutputSpec, operands: Sequence[Operand], outputs: Sequence[Tensor]
) -> None:
    shape = common_shape(program, list(map(shape_of, operands)))
    results = aten.compute(program, spec.precision(program), operands, shape, spec.axes, outputs[0].device)
    terms = spec._replace(sums=()).shapes(program, shape)
    for output, y, own, axes in zip(outputs, results, terms, spec.sums or [()] * len(outputs), strict=True):
        output.data.copy_(y.expand(own).sum(axes, keepdim=True) if axes else y)  # versions are the caller's business
