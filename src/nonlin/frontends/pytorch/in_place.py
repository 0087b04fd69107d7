"""Write a result into `out`, with the checks, the version count and the history that autograd relies on."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from nonlin.frontends.numpy import operands as numpy_operands
from nonlin.frontends.pytorch import internals
from nonlin.frontends.pytorch.autograd import apply, attach_node, requiring_grad
from nonlin.frontends.pytorch.backward import Apply, BackwardPlan
from nonlin.frontends.pytorch.fast_path.table import run_kernel
from nonlin.frontends.pytorch.fast_path.task import Operands
from nonlin.frontends.pytorch.operands import device_of, shares_storage, tensors_in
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


def _copied_if_overwritten(operands: Operands, out: Tensor) -> Operands:
    return [x.clone() if isinstance(x, Tensor) and _may_share_memory(x, out) else x for x in operands]


def write(program: Program, spec: OutputSpec, operands: Operands, out: Tensor, plan: InPlacePlan | None = None) -> None:
    """Compute into `out`, which has been checked and has any reduced axes. `plan` is given if it is known already."""
    tensors, by = tensors_in(operands), plan.by if plan else requiring_grad(operands)
    kernel_may_write = (
        can_run_directly([*tensors, out])
        and not (by and program.spans_rows)  # such a kernel has saved values as further outputs
        and _autograd_allows_writing(out, records_node=bool(by))
        and not any(_would_clobber(out, x) for x in tensors)
    )
    if not kernel_may_write:
        operands = _copied_if_overwritten(operands, out) if torch.is_grad_enabled() else operands
        out.copy_(apply(program, spec, operands)[0])
    elif by:
        plan = plan or InPlacePlan(program, spec, operands, by)
        attach_node(plan, (out,), out, *(operands if plan.keeps_result else _copied_if_overwritten(operands, out)))
    else:
        run_kernel(program, spec, operands, [out])
        increment_version(out)
