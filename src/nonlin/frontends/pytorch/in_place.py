"""Write a result into `out`, with the checks, the version count and the history that autograd relies on."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from nonlin.frontends.numpy import operands as numpy_operands
from nonlin.frontends.numpy import require_separate
from nonlin.frontends.pytorch import internals
from nonlin.frontends.pytorch.autograd import apply, attach_node, gradient_positions
from nonlin.frontends.pytorch.backward import Apply, BackwardPlan
from nonlin.frontends.pytorch.fast_path.table import run_kernel
from nonlin.frontends.pytorch.fast_path.task import Operands
from nonlin.frontends.pytorch.operands import device_of, shares_storage, tensors_in
from nonlin.frontends.pytorch.outputs import OutputLayout, ask_for_huge_pages
from nonlin.frontends.pytorch.state import can_run_directly, require_memory_if_eager
from nonlin.graph.program import Program
from nonlin.runtime.call import OutputSpec


def _address_array(x: Tensor) -> Any:
    """An array over the same addresses, for NumPy's analysis of overlap. It is never read, so any device will do."""
    strides = tuple([stride * x.itemsize for stride in x.stride()])
    fields = {"shape": tuple(x.shape), "typestr": f"u{x.itemsize}", "data": (x.data_ptr(), False), "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__={**fields, "version": 3}))


def _would_clobber(out: Tensor, x: Tensor) -> bool:
    """Whether writing `out` could change an element of `x` before it is read."""
    if x is out or not shares_storage(out, x):
        return False
    return numpy_operands.would_clobber(_address_array(out), _address_array(x))


def _may_share_memory(x: Tensor, out: Tensor) -> bool:
    if x is out:
        return True
    if can_run_directly([x, out]):
        return shares_storage(x, out)
    views = internals.views()
    return views is None or views.base_of(x) is views.base_of(out)


def check_out(out: Any, shape: tuple[int, ...], dtype: torch.dtype, operands: Operands) -> None:
    """Raise unless `out` can hold a result of this shape and dtype."""
    if not isinstance(out, Tensor):
        raise TypeError(f"out must be a tensor, not {type(out).__name__}")
    if out.dtype != dtype:
        raise TypeError(f"out has dtype {out.dtype}, but the result is {dtype}")
    if out.shape != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, but the result has shape {tuple(shape)}")
    if out.device != (device := device_of(operands)):
        raise ValueError(f"out is on {out.device}, but the result is on {device}")
    require_memory_if_eager([out])
    if can_run_directly([out]) and not out.is_contiguous():
        addresses = _address_array(out)
        numpy_operands.check_out(addresses, addresses.shape, addresses.dtype)


def check_separate(outs: Sequence[Tensor]) -> None:
    """Raise if two of the tensors overlap."""
    if len(outs) > 1 and can_run_directly(outs):
        require_separate(list(map(_address_array, outs)))


def _autograd_allows_writing(out: Tensor, *, records_node: bool) -> bool:
    """Whether a kernel may write `out`. If not, `copy_` raises PyTorch's own error, or mends the history of `out`."""
    if out.is_inference():
        return torch.is_inference_mode_enabled()
    if not records_node:
        return not (out.requires_grad and torch.is_grad_enabled())
    if (views := internals.views()) is None or views.is_restricted(out):
        return False
    base = views.base_of(out)
    return not (base.is_leaf and base.requires_grad)


class InPlacePlan(BackwardPlan):
    """The plan of a node whose first input is `out`, which it overwrites. The operands follow."""

    def save(self, ctx: Any, operands: Any, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        out, *operands = operands
        run_kernel(*self.forward, operands, outputs)
        ctx.mark_dirty(out)
        ctx.is_view = internals.views().base_of(out) is not out  # type: ignore[union-attr]
        return super().save(ctx, operands, outputs)

    def gradients(self, ctx: Any, cotangents: Sequence[Any], apply: Apply) -> Sequence[Tensor | None]:
        # For a view, None would drop the gradient of the rest of its base too.
        of_overwritten_values = torch.zeros_like(cotangents[0]) if ctx.is_view else None
        return of_overwritten_values, *super().gradients(ctx, cotangents, apply)


def _copied_if_overwritten(operands: Operands, outs: Sequence[Tensor]) -> Operands:
    """The operands for a backward pass, which needs the values that are about to be overwritten."""
    return [
        x.clone() if isinstance(x, Tensor) and any(_may_share_memory(x, out) for out in outs) else x for x in operands
    ]


def _kernel_may_write(spec: OutputSpec, operands: Operands, outs: Sequence[Tensor], *, records_node: bool) -> bool:
    tensors = tensors_in(operands)
    # Each of several sums may take a kernel of its own, which reads the operands again.
    conflicts = shares_storage if spec.sums and len(spec.dtypes) > 1 else _would_clobber
    return (
        can_run_directly([*tensors, *outs])
        and all(_autograd_allows_writing(out, records_node=records_node) for out in outs)
        and not any(conflicts(out, x) for out in outs for x in tensors)
    )


def write(
    program: Program,
    spec: OutputSpec,
    operands: Operands,
    outs: Sequence[Tensor | None],
    plan: InPlacePlan | None = None,
) -> Sequence[Tensor]:
    """Compute into `outs`, which have been checked and have any reduced axes. An output whose entry is None is new.

    `plan` is given if it is known already.
    """
    given, by = tensors_in(outs), plan.by if plan else gradient_positions(spec, operands)
    # A node can overwrite one output only, and a kernel along rows has its saved values as further outputs.
    has_node_for_it = len(outs) == len(given) == 1 and not program.spans_rows
    if (by and not has_node_for_it) or not _kernel_may_write(spec, operands, given, records_node=bool(by)):
        results = apply(program, spec, _copied_if_overwritten(operands, given) if torch.is_grad_enabled() else operands)
        return copy_into(outs, results)
    if by:
        plan = plan or InPlacePlan(program, spec, operands, by)
        kept = operands if plan.keeps_result else _copied_if_overwritten(operands, given)
        return attach_node(plan, tuple(given), *given, *kept)
    if len(given) < len(outs):
        new = OutputLayout(program, spec, operands).allocate(operands)
        outs = [ask_for_huge_pages(y) if out is None else out for y, out in zip(new, outs, strict=True)]
    results = run_kernel(program, spec, operands, tensors_in(outs))
    increment_version(given)
    return results


def copy_into(outs: Sequence[Tensor | None], results: Sequence[Tensor]) -> list[Tensor]:
    """Copy each result that has an `out`. One that autograd may refuse goes first, to raise before any write."""
    pairs = [(out, y) for out, y in zip(outs, results, strict=True) if out is not None]
    if len(pairs) > 1 and can_run_directly(tensors_in(outs)):
        pairs.sort(key=lambda pair: _autograd_allows_writing(pair[0], records_node=torch.is_grad_enabled()))
    for out, y in pairs:
        out.copy_(y)
    return [y if out is None else out for out, y in zip(outs, results, strict=True)]
