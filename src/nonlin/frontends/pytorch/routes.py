"""Decide whether a call may go straight to a kernel."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.nn import Parameter


def is_transformed() -> bool:
    """Whether torch.func or forward mode is at work."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def _is_watched() -> bool:
    """Whether a tracer or a mode must see each operator."""
    is_recorded = _is_tracing() or torch._C._dispatch_tls_is_dispatch_key_included(torch.DispatchKey.PreDispatch)
    return is_recorded or _len_torch_dispatch_stack() > 0


@contextmanager
def untraced() -> Iterator[None]:
    """torch.jit.trace makes each size a tensor. The operator finds its sizes when it runs, so none need be traced."""
    if (state := torch._C._get_tracing_state()) is None:
        yield
        return
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def is_ordinary(operands: Sequence[Any]) -> bool:
    """Whether these are floats, and tensors whose memory a kernel may use with nothing in between."""
    if is_transformed() or _is_watched():
        return False
    try:
        for x in operands:
            kind = type(x)
            if kind is Tensor or kind is Parameter:
                if not x.data_ptr() or x.is_neg() or x.is_nested:
                    return False
            elif kind is not float:
                return False
    except RuntimeError:  # a wrapper with no storage
        return False
    return True
