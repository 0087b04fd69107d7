"""The gated feed-forward layer, whose backward pass keeps only gate and up."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks

from nonlin.api import base
from nonlin.api.dynamo import one_node
from nonlin.catalogue import gates
from nonlin.frontends.pytorch.gated_linear import gated_linear
from nonlin.torch.modules import Activation


def is_bare(module: Any) -> bool:
    """Whether calling this module runs the `forward` of its class and nothing else."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
        or "forward" in module.__dict__
    )


@one_node
def _gated_linear(activation: base.Activation, gate: Tensor, up: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    program, operands, _ = activation.resolve((gate, up), {})
    y = gated_linear(program, operands, weight, bias)
    return torch.nn.functional.linear(activation(gate, up), weight, bias) if y is None else y


def keeps_its_input(down: Any) -> bool:
    """Whether `down` is a plain linear layer that would keep its input for the gradient of its weight."""
    if not torch.is_grad_enabled() or type(down) is not nn.Linear or not is_bare(down):
        return False
    return type(down.weight) in (nn.Parameter, Tensor) and down.weight.requires_grad


def project(activation: base.Activation, gate: Tensor, up: Tensor, down: Any) -> Any:
    """down(activation(gate, up)). A wrapped, quantised or hooked `down` is called as the module that it is."""
    if keeps_its_input(down) and isinstance(gate, Tensor):
        return _gated_linear(activation, gate, up, down.weight, down.bias)
    return down(activation(gate, up))


class GatedMLP(nn.Module):
    """down_proj(activation(gate_proj(x), up_proj(x))), with the state-dict keys of Llama's layer.

    The backward pass keeps two tensors of the hidden size, gate and up, and computes their product again.
    """

    def __init__(
        self,
        dim: int,
        hidden: int,
        activation: base.Activation | str = gates.swiglu,
        *,
        bias: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(dim, hidden, bias, device, dtype)
        self.up_proj = nn.Linear(dim, hidden, bias, device, dtype)
        self.down_proj = nn.Linear(hidden, dim, bias, device, dtype)
        self.act_fn = Activation(activation)
        if len(self.act_fn.activation.inputs) != 2:
            raise TypeError(
                f"activation must take a gate and an up value, as nl.swiglu and nl.gated(f) do, not {activation!r}"
            )

    def forward(self, x: Tensor) -> Any:
        gate, up, act = self.gate_proj(x), self.up_proj(x), self.act_fn
        if type(act) is Activation and is_bare(act) and not act._tensor_names:
            return project(act.activation, gate, up, self.down_proj)
        return self.down_proj(act(gate, up))
