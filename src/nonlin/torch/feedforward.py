"""The gated feed-forward layer, whose backward pass keeps only gate and up, or not even those."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nonlin.api import base
from nonlin.catalogue import gates
from nonlin.frontends.base import PackedLayout
from nonlin.frontends.pytorch.internals import children_of
from nonlin.torch.checkpointing import is_checkpointed, recomputed
from nonlin.torch.gated_linear import NonlinGatedLayer, NonlinGatedLinear
from nonlin.torch.modules import Activation
from nonlin.torch.state import autocast_dtype, is_bare, is_compiled, is_eager, is_plain, is_plain_linear, product_dtype


def _autocast(*tensors: Any) -> list[Any]:
    """Convert the operands of a matrix product as autocast would."""
    if autocast_dtype(tensors[0]) is None:
        return list(tensors)
    return [x if x is None else x.to(product_dtype(x)) for x in tensors]


def _as_matrix(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _plain_weights(projections: Sequence[Any]) -> list[Tensor] | None:
    """Return the weights of linear layers that have no bias, hook or wrapper, or None if any has."""
    weights: list[Tensor] = []
    for module in projections:
        if type(module) is not nn.Linear or not is_bare(module) or module.bias is not None:
            return None
        weights.append(module.weight)
    return weights if all(map(is_plain, weights)) else None


def _keeps_its_input(down: Any) -> bool:
    """Whether `down` is a plain linear layer that would save its input, for the gradient of its weight.

    Inside a checkpoint it would not, and as a node of its own it lets the second pass stop before its product.
    """
    return torch.is_grad_enabled() and not is_checkpointed() and is_plain_linear(down) and down.weight.requires_grad


def is_fusable(activation: base.Activation) -> bool:
    """Whether the activation is elementwise, with numbers for all its parameters, as the fused nodes need."""
    if activation.definition.program.spans_rows:
        return False
    return not activation.bound or all(isinstance(value, Real) for value in activation.bound.values())


class GatedLayer:
    """Runs a module that computes down(activation(gate, up)), by the route that keeps the least for the backward pass.

    `projections` names the children that take the input, in the order of their calls: two, one that gives gate and up
    together, or none if the input holds both. `layout` says which is the gate. `down` names the child that takes the
    product, or is None. The activation must be fusable.
    """

    def __init__(
        self, activation: base.Activation, projections: tuple[str, ...], layout: PackedLayout, down: str | None
    ) -> None:
        self.activation, self.projections, self.layout, self.down = activation, projections, layout, down

    def run(self, module: nn.Module, x: Tensor, *, recompute: bool) -> Any:
        y = self._from_weights(module, x, recompute=recompute)
        if y is not None:
            return self.finish(module, x, y)
        return recomputed(self._from_modules, module, x) if recompute else self._from_modules(module, x)

    def options(self, module: nn.Module, x: Tensor) -> dict[str, Any]:
        """Return the keywords for the activation. With any, it runs as a call of its own."""
        return {}

    def finish(self, module: nn.Module, x: Tensor, y: Any) -> Any:
        """Do whatever follows the down projection."""
        return y

    def down_of(self, module: nn.Module) -> Any:
        return None if self.down is None else getattr(module, self.down)

    def _gate_and_up(self, parts: Sequence[Tensor], axis: int) -> tuple[Tensor, Tensor]:
        first, last = parts if len(parts) == 2 else parts[0].chunk(2, axis)
        return (last, first) if self.layout == "gate_last" else (first, last)

    def _from_weights(self, module: nn.Module, x: Tensor, *, recompute: bool) -> Any:
        """Compute the layer without calling its projections, if gate and up need not be kept. Otherwise return None."""
        is_recorded = torch.is_grad_enabled()
        if not is_plain(x) or (is_recorded and x.requires_grad and not recompute):
            return None
        weights = _plain_weights([children_of(module).get(name) for name in self.projections])
        if not weights or self.layout == "interleaved" or self.options(module, x):
            return None
        if sum(weight.shape[0] for weight in weights) % 2:
            return None
        w_gate, w_up = self._gate_and_up(weights, 0)
        if w_gate.shape != w_up.shape:
            return None
        down = self.down_of(module)
        if not is_recorded or not (x.requires_grad or w_gate.requires_grad or w_up.requires_grad):
            hidden = gates.hidden_values(self.activation, *_autocast(x, w_gate, w_up))
            return hidden if down is None else down(hidden)
        if recompute and x.numel() and not is_checkpointed() and _plain_weights([down]):
            y = NonlinGatedLayer.apply(self.activation, *_autocast(_as_matrix(x), w_gate, w_up, down.weight))  # type: ignore[no-untyped-call]
            return y.view(*x.shape[:-1], y.shape[-1])
        return None

    def _from_modules(self, module: nn.Module, x: Tensor) -> Any:
        return self.after_projections(module, x, [getattr(module, name)(x) for name in self.projections] or [x])

    def after_projections(self, module: nn.Module, x: Tensor, parts: Sequence[Tensor]) -> Any:
        """Compute the rest of the layer from what the projections gave."""
        activation: Any = self.activation
        down, options = self.down_of(module), self.options(module, x)
        if not options and self.layout != "interleaved" and _keeps_its_input(down):
            return self.finish(module, x, self._project_down(*self._gate_and_up(parts, -1), down))
        if len(parts) == 2:
            hidden = activation(*self._gate_and_up(parts, -1), **options)
        else:
            hidden = activation.packed(parts[0], layout=self.layout, **options)
        return self.finish(module, x, hidden if down is None else down(hidden))

    def _project_down(self, gate: Tensor, up: Tensor, down: nn.Linear) -> Any:
        """Compute down(activation(gate, up)) without keeping the value between them."""
        are_alike = is_plain(gate) and is_plain(up) and gate.shape == up.shape and gate.ndim and gate.numel()
        if not (are_alike and gate.dtype == up.dtype == product_dtype(down.weight)):
            return down(self.activation(gate, up))
        weight, bias = _autocast(down.weight, down.bias)
        y = NonlinGatedLinear.apply(self.activation, _as_matrix(gate), _as_matrix(up), weight, bias)  # type: ignore[no-untyped-call]
        return y.view(*gate.shape[:-1], y.shape[-1])


class GatedMLP(nn.Module):
    """Llama's feed-forward layer, with its state-dict keys: `down_proj(activation(gate_proj(x), up_proj(x)))`.

    The backward pass keeps two tensors of the hidden size, gate and up, and computes their product again. With
    `recompute` it keeps none, and repeats the gate and up projections too.
    """

    recompute = False

    def __init__(
        self,
        dim: int,
        hidden: int,
        activation: Callable[..., Any] | str = gates.swiglu,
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
        if self.act_fn.activation.definition.program.returns.is_tuple:
            raise TypeError(f"activation must give one result, but {activation!r} gives a tuple")
        if len(self.act_fn.activation.inputs) != 2:
            raise TypeError(
                f"activation must take a gate and an up value, as nl.swiglu and nl.gated(f) do, not {activation!r}"
            )

    def _after_projections(self, gate: Tensor, up: Tensor) -> Any:
        return self.down_proj(self.act_fn(gate, up))

    def _call_each_child(self, x: Tensor) -> Any:
        gate, up = self.gate_proj(x), self.up_proj(x)
        if is_compiled() and is_bare(self.act_fn) and is_plain_linear(self.down_proj):
            return checkpoint(self._after_projections, gate, up, use_reentrant=False)
        return self._after_projections(gate, up)

    def forward(self, x: Tensor) -> Any:
        # Inside a checkpoint both routes save the same tensors, so a hook may come or go between its passes.
        act = self.act_fn
        if is_eager() and type(act) is Activation and is_bare(act) and act.is_stateless and is_fusable(act.activation):
            layer = GatedLayer(act.activation, ("gate_proj", "up_proj"), "gate_first", "down_proj")
            return layer.run(self, x, recompute=self.recompute)
        return recomputed(GatedMLP._call_each_child, self, x) if self.recompute else self._call_each_child(x)
