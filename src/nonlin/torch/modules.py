"""A module for any activation, and a counterpart of each activation module in torch.nn.

A counterpart inherits everything but `forward`, so its arguments, checks, state and `isinstance` are PyTorch's own.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from nonlin.api import base
from nonlin.catalogue import along_axis, exponential, gates, rectifiers, registry, saturating, smooth, spellings
from nonlin.catalogue.torch_functions import softplus_with_threshold
from nonlin.frontends.pytorch.operands import to_tensor
from nonlin.torch.state import is_widened_by_autocast


class Activation(nn.Module):
    """A module that applies an activation. It takes an activation, a name for `nl.get`, or a plain function to compile.

    Keywords set parameters and inputs. An `nn.Parameter` is learned and any other tensor or array is a buffer, each
    under its own name. A call passes the inputs that no keyword has set.

    >>> import torch, nonlin as nl, nonlin.torch
    >>> list(nonlin.torch.Activation(nl.swish, beta=torch.nn.Parameter(torch.ones(8))).state_dict())
    ['beta']
    >>> nonlin.torch.Activation(lambda x, bias: nl.relu(x + bias), bias=torch.ones(2))(torch.tensor([-3.0, 3.0]))
    tensor([0., 4.])
    """

    # Modules that version 0.2 saved lack these two.
    _constant_inputs: tuple[tuple[str, Any], ...] = ()  # those that were set to something other than a tensor
    _open_inputs: tuple[str, ...] | None = None  # those that a call passes, if any other was set

    def __init__(self, activation: Callable[..., Any] | str, /, **values: Any) -> None:
        super().__init__()
        given = spellings.get(activation) if isinstance(activation, str) else registry.activation(activation)
        inputs = {name: value for name, value in values.items() if name in given.inputs}
        whole = given.bind(**{name: value for name, value in values.items() if name not in inputs})
        arrays = {name: x for name, x in (inputs | whole.bound).items() if isinstance(x, Tensor | np.ndarray)}
        numbers = {name: value for name, value in whole.bound.items() if name not in arrays}
        self.activation = type(whole)(whole.definition, numbers)
        self._tensor_names = tuple(arrays)
        if inputs:
            self._constant_inputs = tuple((name, value) for name, value in inputs.items() if name not in arrays)
            self._open_inputs = tuple(name for name in given.inputs if name not in inputs)
        for name, value in arrays.items():
            if isinstance(value, nn.Parameter):
                self.register_parameter(name, value)
            else:
                self.register_buffer(
                    name, value if isinstance(value, Tensor) else to_tensor(value, torch.device("cpu"))
                )

    @property
    def is_stateless(self) -> bool:
        """Whether a call of the module is just a call of its activation."""
        return not self._tensor_names and self._open_inputs is None

    def forward(self, *inputs: Any, **options: Any) -> Any:
        for name in self._tensor_names:
            options.setdefault(name, getattr(self, name))
        if self._open_inputs is None:
            return self.activation(*inputs, **options)
        if len(inputs) > len(self._open_inputs):
            raise TypeError(f"this module takes the inputs ({', '.join(self._open_inputs)}), but got {len(inputs)}")
        for name, value in self._constant_inputs:
            options.setdefault(name, value)
        return self.activation(**{self._open_inputs[index]: inputs[index] for index in range(len(inputs))}, **options)

    def extra_repr(self) -> str:
        numbers = [f"{name}={value!r}" for name, value in (*self._constant_inputs, *self.activation.bound.items())]
        return ", ".join([self.activation.__name__, *numbers, *self._tensor_names])


class Fixed(nn.Module):
    """The base of the counterparts whose function has no parameters."""

    activation: ClassVar[base.Activation]
    inplace = False

    def __init_subclass__(cls, activation: base.Activation | None = None) -> None:
        if activation is not None:
            cls.activation = activation

    def forward(self, input: Tensor) -> Any:
        return self.activation(input, out=input) if self.inplace else self.activation(input)


class ReLU(Fixed, nn.ReLU, activation=rectifiers.relu):
    """torch.nn.ReLU, computed by nl.relu."""


class SiLU(Fixed, nn.SiLU, activation=smooth.silu):
    """torch.nn.SiLU, computed by nl.silu."""


class Mish(Fixed, nn.Mish, activation=smooth.mish):
    """torch.nn.Mish, computed by nl.mish."""


class SELU(Fixed, nn.SELU, activation=exponential.selu):
    """torch.nn.SELU, computed by nl.selu."""


class Sigmoid(Fixed, nn.Sigmoid, activation=saturating.sigmoid):
    """torch.nn.Sigmoid, computed by nl.sigmoid."""


class LogSigmoid(Fixed, nn.LogSigmoid, activation=smooth.log_sigmoid):
    """torch.nn.LogSigmoid, computed by nl.log_sigmoid."""


class Tanh(Fixed, nn.Tanh, activation=saturating.tanh):
    """torch.nn.Tanh, computed by nl.tanh."""


class Tanhshrink(Fixed, nn.Tanhshrink, activation=saturating.tanh_shrink):
    """torch.nn.Tanhshrink, computed by nl.tanh_shrink."""


class Softsign(Fixed, nn.Softsign, activation=saturating.softsign):
    """torch.nn.Softsign, computed by nl.softsign."""


class Hardsigmoid(Fixed, nn.Hardsigmoid, activation=rectifiers.hard_sigmoid):
    """torch.nn.Hardsigmoid, computed by nl.hard_sigmoid."""


class Hardswish(Fixed, nn.Hardswish, activation=rectifiers.hard_swish):
    """torch.nn.Hardswish, computed by nl.hard_swish."""


class GELU(nn.GELU):
    """torch.nn.GELU, computed by nl.gelu or nl.gelu_tanh."""

    def forward(self, input: Tensor) -> Any:
        if self.approximate not in ("none", "tanh"):
            raise ValueError(f"approximate must be 'none' or 'tanh', not {self.approximate!r}")
        return smooth.gelu(input) if self.approximate == "none" else smooth.gelu_tanh(input)


class LeakyReLU(nn.LeakyReLU):
    """torch.nn.LeakyReLU, computed by nl.leaky_relu."""

    def forward(self, input: Tensor) -> Any:
        return rectifiers.leaky_relu(input, self.negative_slope, out=input if self.inplace else None)


@torch.fx.wrap
def _slopes(weight: Tensor, x: Tensor) -> Tensor:
    channels = weight.numel()
    if channels != 1 and (x.ndim < 2 or x.shape[1] != channels):
        raise RuntimeError(f"PReLU has {channels} slopes, which do not match axis 1 of shape {tuple(x.shape)}")
    return weight.reshape(() if channels == 1 else (channels, *[1] * (x.ndim - 2)))


class PReLU(nn.PReLU):
    """torch.nn.PReLU, computed by nl.prelu. Channels lie on axis 1."""

    def forward(self, input: Tensor) -> Any:
        return rectifiers.prelu(input, _slopes(self.weight, input))


class ELU(nn.ELU):
    """torch.nn.ELU, computed by nl.elu."""

    def forward(self, input: Tensor) -> Any:
        return exponential.elu(input, self.alpha, out=input if self.inplace else None)


class CELU(nn.CELU):
    """torch.nn.CELU, computed by nl.celu."""

    def forward(self, input: Tensor) -> Any:
        return exponential.celu(input, self.alpha, out=input if self.inplace else None)


class Threshold(nn.Threshold):
    """torch.nn.Threshold, computed by nl.threshold."""

    def forward(self, input: Tensor) -> Any:
        return rectifiers.threshold(input, self.threshold, self.value, out=input if self.inplace else None)


class Hardtanh(nn.Hardtanh):
    """torch.nn.Hardtanh, computed by nl.hard_tanh."""

    def forward(self, input: Tensor) -> Any:
        return rectifiers.hard_tanh(input, self.min_val, self.max_val, out=input if self.inplace else None)


class ReLU6(nn.ReLU6):
    """torch.nn.ReLU6, computed by nl.hard_tanh."""

    forward = Hardtanh.forward


class Hardshrink(nn.Hardshrink):
    """torch.nn.Hardshrink, computed by nl.hard_shrink."""

    def forward(self, input: Tensor) -> Any:
        return rectifiers.hard_shrink(input, self.lambd)


class Softshrink(nn.Softshrink):
    """torch.nn.Softshrink, computed by nl.soft_shrink."""

    def forward(self, input: Tensor) -> Any:
        return rectifiers.soft_shrink(input, self.lambd)


@torch.fx.wrap
def _as_autocast_would(x: Tensor) -> Tensor:
    return x.float() if is_widened_by_autocast(x) else x


class Softplus(nn.Softplus):
    """torch.nn.Softplus, computed by nl.softplus, but x itself where beta * x is above `threshold`."""

    def forward(self, input: Tensor) -> Any:
        return softplus_with_threshold(_as_autocast_would(input), self.beta, self.threshold)


class GLU(nn.GLU):
    """torch.nn.GLU, computed by nl.glu."""

    def forward(self, input: Tensor) -> Any:
        if self.dim == -1:
            return gates.glu.packed(input, layout="gate_last")
        return gates.glu.packed(input.movedim(self.dim, -1), layout="gate_last").movedim(-1, self.dim)


@torch.fx.wrap
def _axis(dim: int | None, x: Tensor) -> int:
    """Return `dim`, or PyTorch's choice when none is given."""
    if dim is not None:
        return dim
    return 0 if x.ndim in (0, 1, 3) else 1


class Softmax(nn.Softmax):
    """torch.nn.Softmax, computed by nl.softmax. A row of -inf gives zeros, where PyTorch gives NaN."""

    def forward(self, input: Tensor) -> Any:
        return along_axis.softmax(_as_autocast_would(input), _axis(self.dim, input))


class Softmin(nn.Softmin):
    """torch.nn.Softmin, computed by nl.softmax."""

    def forward(self, input: Tensor) -> Any:
        return along_axis.softmax(_as_autocast_would(input), _axis(self.dim, input), scale=-1.0)


@torch.fx.wrap
def _channels(x: Tensor) -> int:
    if x.ndim not in (3, 4):
        raise ValueError(f"Softmax2d needs 3 or 4 axes, not {x.ndim}")
    return -3


class Softmax2d(nn.Softmax2d):
    """torch.nn.Softmax2d, computed by nl.softmax."""

    def forward(self, input: Tensor) -> Any:
        return along_axis.softmax(_as_autocast_would(input), _channels(input))


class LogSoftmax(nn.LogSoftmax):
    """torch.nn.LogSoftmax, computed by nl.log_softmax."""

    def forward(self, input: Tensor) -> Any:
        return along_axis.log_softmax(_as_autocast_would(input), _axis(self.dim, input))


COUNTERPARTS: dict[type, type[nn.Module]] = {
    getattr(nn, name): kind
    for name, kind in list(globals().items())
    if isinstance(kind, type) and kind.__module__ == __name__ and hasattr(nn, name)
}
