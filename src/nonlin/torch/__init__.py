"""Modules with the names, arguments and state-dict keys of torch.nn's, and `patch`, which puts them in a model.

Import this before `torch.export.load`: it defines the operator that exported programs call.
"""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError("nonlin.torch needs PyTorch: install nonlin's torch extra", name="torch")

from nonlin.torch.feedforward import GatedMLP
from nonlin.torch.layers import BCEWithLogitsLoss, CrossEntropyLoss, LayerNorm, RMSNorm
from nonlin.torch.linear_loss import linear_cross_entropy
from nonlin.torch.logits import Logits
from nonlin.torch.modules import (
    CELU,
    ELU,
    GELU,
    GLU,
    SELU,
    Activation,
    Hardshrink,
    Hardsigmoid,
    Hardswish,
    Hardtanh,
    LeakyReLU,
    LogSigmoid,
    LogSoftmax,
    Mish,
    PReLU,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Softmax,
    Softmax2d,
    Softmin,
    Softplus,
    Softshrink,
    Softsign,
    Tanh,
    Tanhshrink,
    Threshold,
)
from nonlin.torch.patching import PatchReport, patch

__all__ = [
    "CELU",
    "ELU",
    "GELU",
    "GLU",
    "SELU",
    "Activation",
    "BCEWithLogitsLoss",
    "CrossEntropyLoss",
    "GatedMLP",
    "Hardshrink",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "LayerNorm",
    "LeakyReLU",
    "LogSigmoid",
    "LogSoftmax",
    "Logits",
    "Mish",
    "PReLU",
    "PatchReport",
    "RMSNorm",
    "ReLU",
    "ReLU6",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softmax2d",
    "Softmin",
    "Softplus",
    "Softshrink",
    "Softsign",
    "Tanh",
    "Tanhshrink",
    "Threshold",
    "linear_cross_entropy",
    "patch",
]
