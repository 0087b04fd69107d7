"""The gated feed-forward layer, whose backward pass keeps only gate and up, or not even those."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nonlin.api import base
from nonlin.catalogue import gates
from nonlin.torch.checkpointing import is_checkpointed, recomputed
from nonlin.torch.gated_linear import NonlinGatedLayer, NonlinGatedLinear
from nonlin.torch.modules import Activation
from nonlin.torch.state import autocast_dtype, is_bare, is_compiled, is_eager, is_plain, is_plain_linear, product_dtype


def _for_a_product(*tensors: Any) -> list[Any]:
    if autocast_dtype(tensors[0]) is None:
        return list(tensors)
    return [x if x is None else x.to(product_dtype(x)) for x in tensors]


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def weights_of(projections: Sequence[Any]) -> list[Tensor] | None:
    """Their matrices, if that is all there is to them."""
    weights: list[Tensor] = []
    for module in projections:
        if type(module) is not nn.Linear or not is_bare(module) or module.bias is not None:
            return None
        weights.append(module.weight)
    return weights if all(map(is_plain, weights)) else None


def from_weights(
    activation: base.Activation, x: Tensor, w_gate: Tensor, w_up: Tensor, down: Any, *, recompute: bool
) -> Any:
    """The whole layer where gate and up need not be kept, and otherwise None. `down` may be None."""
    if w_gate.shape != w_up.shape:
        return None
    if not torch.is_grad_enabled() or not (x.requires_grad or w_gate.requires_grad or w_up.requires_grad):
        hidden = gates.hidden_values(activation, *_for_a_product(x, w_gate, w_up))
        return hidden if down is None else down(hidden)
    if recompute and x.numel() and not is_checkpointed() and weights_of([down]):
        y = NonlinGatedLayer.apply(activation, *_for_a_product(_rows(x), w_gate, w_up, down.weight))  # type: ignore[no-untyped-call]
        return y.view(*x.shape[:-1], y.shape[-1])
    return None


def keeps_its_input(down: Any) -> bool:
    """Whether `down` is a plain linear layer that would hold on to its input, for the gradient of its weight.

    Inside a checkpoint it would not, and as a node of its own it lets the second pass stop before its product.
    """
    return torch.is_grad_enabled() and not is_checkpointed() and is_plain_linear(down) and down.weight.requires_grad


def project(activation: base.Activation, gate: Tensor, up: Tensor, down: Any) -> Any:
    """down(activation(gate, up)), without keeping the value between them."""
    is_simple = is_plain(gate) and is_plain(up) and gate.shape == up.shape and gate.ndim and gate.numel()
    if not (is_simple and keeps_its_input(down) and gate.dtype == up.dtype == product_dtype(down.weight)):
        return down(activation(gate, up))
    y = NonlinGatedLinear.apply(activation, _rows(gate), _rows(up), *_for_a_product(down.weight, down.bias))  # type: ignore[no-untyped-call]
    return y.view(*gate.shape[:-1], y.shape[-1])


class GatedMLP(nn.Module):
    """down_proj(activation(gate_proj(x), up_proj(x))), with the state-dict keys of Llama's layer.

    The backward pass keeps two tensors of the hidden size, gate and up, and computes their product again. With
    `recompute` it keeps none, and repeats the gate and up projections too.
    """

    recompute = False

    def __init__(
        self,
        dim: int,
        hidden: int,
        activation: base.Activation | str = gates.swiglu,
        *,
        bias: bool = False,
        recompute: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(dim, hidden, bias, device, dtype)
        self.up_proj = nn.Linear(dim, hidden, bias, device, dtype)
        self.down_proj = nn.Linear(hidden, dim, bias, device, dtype)
        self.act_fn = Activation(activation)
        self.recompute = recompute
        if len(self.act_fn.activation.inputs) != 2:
            raise TypeError(
                f"activation must take a gate and an up value, as nl.swiglu and nl.gated(f) do, not {activation!r}"
            )

    def _activation(self) -> base.Activation | None:
        """The elementwise function that can stand for `act_fn` now. A checkpoint saves the same tensors either way."""
        act = self.act_fn
        is_simple = type(act) is Activation and is_bare(act) and not act._tensor_names
        return act.activation if is_simple and not act.activation.definition.program.spans_rows else None

    def _after_projections(self, gate: Tensor, up: Tensor) -> Any:
        return self.down_proj(self.act_fn(gate, up))

    def _by_modules(self, x: Tensor) -> Any:
        gate, up = self.gate_proj(x), self.up_proj(x)
        if is_eager() and (activation := self._activation()):
            return project(activation, gate, up, self.down_proj)
        if is_compiled() and is_bare(self.act_fn) and is_plain_linear(self.down_proj):
            return checkpoint(self._after_projections, gate, up, use_reentrant=False)
        return self._after_projections(gate, up)

    def forward(self, x: Tensor) -> Any:
        is_simple = is_eager() and is_plain(x)
        if is_simple and (activation := self._activation()) and (weights := weights_of([self.gate_proj, self.up_proj])):
            y = from_weights(activation, x, weights[0], weights[1], self.down_proj, recompute=self.recompute)
            if y is not None:
                return y
        return recomputed(self, self._by_modules, x) if self.recompute else self._by_modules(x)
