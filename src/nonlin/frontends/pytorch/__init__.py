"""PyTorch tensors on any device, with autograd."""

from nonlin.frontends.pytorch.frontend import FRONTEND

__all__ = ["FRONTEND"]
