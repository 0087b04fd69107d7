"""What PyTorch is doing on this thread, as far as that decides how a call may run."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from nonlin.frontends.pytorch import internals
from nonlin.frontends.pytorch.operands import require_memory

PLAIN_TENSOR_TYPES = (Tensor, Parameter)

# PyTorch is removing TorchScript. Where this function is gone, nothing traces that way.
is_jit_tracing = getattr(torch.jit, "is_tracing", lambda: False)


def is_eager() -> bool:
    """Whether no compiler, tracer or transform is at work."""
    return not (torch.compiler.is_compiling() or is_jit_tracing() or internals.is_transformed())


def is_compiled() -> bool:
    """Whether Dynamo is tracing this code for torch.compile, and not for an export."""
    if not torch.compiler.is_dynamo_compiling():
        return False
    from nonlin.frontends.pytorch.compile.dynamo import is_exporting

    return not is_exporting()


def is_recording_to_store() -> bool:
    """Whether a graph is being recorded that may be saved to a file."""
    return is_jit_tracing() or torch.compiler.is_exporting()


def can_run_directly(operands: Sequence[Any]) -> bool:
    """Whether these are floats and tensors that a kernel may read as they are, with no operator for anyone to see."""
    if not is_eager() or internals.has_dispatch_mode():
        return False
    try:
        for x in operands:
            if type(x) in PLAIN_TENSOR_TYPES:
                if not x.data_ptr() or x.is_neg() or x.is_nested:
                    return False
            elif type(x) is not float:
                return False
    except RuntimeError:  # a wrapper with no storage
        return False
    return True


def require_memory_if_eager(values: Sequence[Any]) -> None:
    """Raise if a tensor reaches beyond its storage. Under a compiler or a transform, the launch finds that out."""
    if is_eager():
        require_memory([x for x in values if type(x) in PLAIN_TENSOR_TYPES and x.layout is torch.strided])


def profiled(name: str) -> AbstractContextManager[Any]:
    """Show the block to torch.profiler, which cannot see a kernel that is launched directly."""
    return torch.profiler.record_function(f"nonlin::{name}") if internals.is_profiling() else nullcontext()
