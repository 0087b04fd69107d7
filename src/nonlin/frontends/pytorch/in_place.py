"""Write a result into `out`, with the checks, the version count and the history that autograd relies on."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C._autograd import CreationMeta, _get_creation_meta
from torch.autograd import Function

from nonlin.frontends.numpy import operands as numpy_operands
from nonlin.frontends.pytorch.autograd import apply, gradients, requiring_grad
from nonlin.frontends.pytorch.operands import Operand, device_of, shares_storage, tensors_in
from nonlin.frontends.pytorch.pullback import Pullback, is_rectifier
from nonlin.frontends.pytorch.routes import is_ordinary
from nonlin.frontends.pytorch.shortcuts import run_into
from nonlin.graph.program import Program
from nonlin.runtime.call import OutputSpec


def _outline(x: Tensor) -> Any:
    """An array over the same addresses, for NumPy's analysis of overlap. It is never read, so any device will do."""
    strides = tuple([stride * x.itemsize for stride in x.stride()])
    fields = {"shape": tuple(x.shape), "typestr": f"u{x.itemsize}", "data": (x.data_ptr(), False), "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__={**fields, "version": 3}))


def _would_clobber(out: Tensor, x: Tensor) -> bool:
    return x is not out and shares_storage(out, x) and numpy_operands.would_clobber(_outline(out), _outline(x))


def check_out(out: Any, shape: tuple[int, ...], dtype: torch.dtype, operands: Sequence[Operand]) -> None:
    if not isinstance(out, Tensor):
        raise TypeError(f"out must be a tensor, not {type(out).__name__}")
    if out.dtype != dtype:
        raise TypeError(f"out has dtype {out.dtype}, but the result is {dtype}")
    if out.shape != shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, but the result has shape {tuple(shape)}")
    if out.device != (device := device_of(operands)):
        raise ValueError(f"out is on {out.device}, but the result is on {device}")
    if is_ordinary([out]) and not out.is_contiguous():
        outline = _outline(out)
        numpy_operands.check_out(outline, outline.shape, outline.dtype)


def _torch_would_refuse(out: Tensor, is_tracked: bool) -> bool:
    if out.is_inference():
        return not torch.is_inference_mode_enabled()
    base = out if out._base is None else out._base
    is_special_view = out._base is not None and _get_creation_meta(out) != CreationMeta.DEFAULT
    return is_tracked and (is_special_view or (base.is_leaf and base.requires_grad))


class NonlinInPlace(Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, pullback: Pullback, *operands: Operand) -> Tensor:
        run_into(*pullback.forward, operands, [out])
        ctx.mark_dirty(out)
        ctx.is_view = out._base is not None
        pullback.remember(ctx, operands, [out])
        return out

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        # For a view, None would drop the gradient of the rest of its base too.
        overwritten = torch.zeros_like(dy) if ctx.is_view else None
        return overwritten, None, *gradients(ctx, [dy])


_record: Any = super(Function, NonlinInPlace).apply


def write(
    program: Program, spec: OutputSpec, operands: Sequence[Operand], out: Tensor, pullback: Pullback | None = None
) -> None:
    """`out` has been checked, and has any reduced axes. `pullback` is that of such operands, if it is known."""
    tensors, by = tensors_in(operands), pullback.by if pullback else requiring_grad(operands)
    is_direct = (
        is_ordinary([*tensors, out])
        and not (by and program.spans_rows)  # those save values of each row
        and not _torch_would_refuse(out, bool(by))
        and (by or not (out.requires_grad and torch.is_grad_enabled()))
        and not any(_would_clobber(out, x) for x in tensors)
    )
    if (by or not is_direct) and torch.is_grad_enabled() and not (is_direct and is_rectifier(program)):
        # The backward pass needs the values that are about to be overwritten.
        operands = [x.clone() if isinstance(x, Tensor) and _is_view_of(x, out) else x for x in operands]
    if not is_direct:
        out.copy_(apply(program, spec, operands)[0])
    elif by:
        _record(out, pullback or Pullback(program, spec, operands, by), *operands)
    else:
        run_into(program, spec, operands, [out])
        torch.autograd.graph.increment_version(out)


def _is_view_of(x: Tensor, out: Tensor) -> bool:
    if x is not out and is_ordinary([x, out]):
        return shares_storage(x, out)
    return (x if x._base is None else x._base) is (out if out._base is None else out._base)
