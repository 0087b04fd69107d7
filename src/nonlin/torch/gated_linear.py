"""A gated activation and the linear layers around it, as autograd nodes that keep less than the separate ones would."""

from typing import Any

from torch import Tensor
from torch.autograd import Function
from torch.nn.functional import linear

from nonlin.api.base import Activation
from nonlin.catalogue.gates import hidden_values
from nonlin.torch.kernels import gradients_and_value


class NonlinGatedLinear(Function):
    """linear(activation(gate, up), weight, bias) on matrices of one dtype. It keeps gate and up."""

    @staticmethod
    def forward(
        ctx: Any, activation: Activation, gate: Tensor, up: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(gate, up, weight)
        return linear(activation(gate, up), weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        gate, up, weight = ctx.saved_tensors
        dgate, dup, hidden = gradients_and_value(ctx.activation, dy.mm(weight), gate, up)
        return None, dgate, dup, dy.t().mm(hidden), dy.sum(0) if ctx.needs_input_grad[4] else None


class NonlinGatedLayer(Function):
    """The whole layer, on matrices of one dtype and without biases. It keeps nothing of the hidden size."""

    @staticmethod
    def forward(ctx: Any, activation: Activation, x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(x, w_gate, w_up, w_down)
        return linear(hidden_values(activation, x, w_gate, w_up), w_down)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        x, w_gate, w_up, w_down = ctx.saved_tensors
        _, by_x, by_gate, by_up, by_down = ctx.needs_input_grad
        dgate, dup, hidden = gradients_and_value(
            ctx.activation, dy.mm(w_down), linear(x, w_gate), linear(x, w_up), are_spent=True
        )
        dw_down = dy.t().mm(hidden) if by_down else None
        del hidden
        dx = dgate.mm(w_gate).addmm_(dup, w_up) if by_x else None
        return None, dx, dgate.t().mm(x) if by_gate else None, dup.t().mm(x) if by_up else None, dw_down
