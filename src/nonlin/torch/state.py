"""What PyTorch is doing just now, as far as that decides how a layer may run."""

from typing import Any

import torch
from torch import Tensor, nn

from nonlin.frontends.pytorch.internals import has_hooks as has_hooks
from nonlin.frontends.pytorch.operands import FLOATS
from nonlin.frontends.pytorch.state import is_compiled as is_compiled
from nonlin.frontends.pytorch.state import is_eager as is_eager


def is_widened_by_autocast(x: torch.Tensor) -> bool:
    """On CUDA, autocast gives PyTorch's softmax, softplus and norms in float32."""
    return x.is_cuda and x.dtype != torch.float64 and torch.is_autocast_enabled("cuda")


def is_plain(x: Any) -> bool:
    """Whether this is a dense tensor of floats, of no subclass, on a device that we have kernels for."""
    is_tensor = type(x) is Tensor or type(x) is nn.Parameter
    return is_tensor and x.dtype in FLOATS and (x.is_cpu or x.is_cuda) and x.layout is torch.strided and not x.is_nested


def is_bare(module: Any) -> bool:
    """Whether calling this module runs the `forward` of its class and nothing else."""
    return not has_hooks(module) and "forward" not in module.__dict__


def is_plain_linear(module: Any) -> bool:
    """Whether its weight and bias say all that there is to this module: it is not wrapped, quantised or hooked."""
    return type(module) is nn.Linear and is_bare(module) and is_plain(module.weight)


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    device = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type
    return torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else None


def product_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which `x` enters a matrix product."""
    return x.dtype if x.dtype is torch.float64 else autocast_dtype(x) or x.dtype
