"""Recognise other libraries' gated feed-forward layers, and give each a fused `forward`.

A layer is recognised by its bytecode, which must be that of a pattern here. Names of classes and of local variables,
comments and annotations play no part, so this covers every model that shares the code, and no other.
"""

from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nonlin.torch.feedforward import is_bare, keeps_its_input, project


def _llama(self: Any, x: Tensor) -> Any:
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


def _llama_with_variable(self: Any, x: Tensor) -> Any:
    y = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
    return y  # noqa: RET504


def _phi3(self: Any, x: Tensor) -> Any:
    up = self.gate_up_proj(x)
    gate, up = up.chunk(2, dim=-1)
    up = up * self.activation_fn(gate)
    return self.down_proj(up)


def _t5(self: Any, x: Any) -> Any:
    activated = self.act(self.wi_0(x))
    up = self.wi_1(x)
    x = activated * up
    x = self.dropout(x)
    if (
        isinstance(self.wo.weight, torch.Tensor)
        and x.dtype != self.wo.weight.dtype
        and self.wo.weight.dtype != torch.int8
    ):
        x = x.to(self.wo.weight.dtype)
    x = self.wo(x)
    return x  # noqa: RET504


def gated_form(act: Any) -> Any:
    """The gated activation that can stand for this module just now, or None. Hooks may come and go after patching."""
    return act.gated if hasattr(type(act), "gated") and is_bare(act) else None


def _fused_llama(self: Any, x: Tensor) -> Any:
    if (activation := gated_form(self.act_fn)) is None:
        return _llama(self, x)
    return project(activation, self.gate_proj(x), self.up_proj(x), self.down_proj)


def _fused_phi3(self: Any, x: Tensor) -> Any:
    if (activation := gated_form(self.activation_fn)) is None:
        return _phi3(self, x)
    both, down = self.gate_up_proj(x), self.down_proj
    if both.requires_grad and not keeps_its_input(down):
        return down(activation.packed(both, layout="gate_first"))
    gate, up = both.chunk(2, dim=-1)
    return project(activation, gate, up, down)


def _fused_t5(self: Any, x: Tensor) -> Any:
    activation, down, dropout = gated_form(self.act), self.wo, self.dropout
    weight = down.weight
    if activation is None or not isinstance(weight, Tensor):
        return _t5(self, x)
    gate, up = self.wi_0(x), self.wi_1(x)
    is_idle = type(dropout) is nn.Dropout and not (dropout.training and dropout.p) and is_bare(dropout)
    if is_idle and gate.dtype == up.dtype == weight.dtype:
        return project(activation, gate, up, down)
    hidden = dropout(activation(gate, up))
    return down(hidden if weight.dtype == torch.int8 else hidden.to(weight.dtype))


class Family(NamedTuple):
    patterns: tuple[Callable[..., Any], ...]
    fused: Callable[..., Any]
    activation: str  # the attribute that holds the activation module
    projections: tuple[str, ...]


FAMILIES = {
    "llama": Family((_llama, _llama_with_variable), _fused_llama, "act_fn", ("gate_proj", "up_proj", "down_proj")),
    "phi3": Family((_phi3,), _fused_phi3, "activation_fn", ("gate_up_proj", "down_proj")),
    "t5": Family((_t5,), _fused_t5, "act", ("wi_0", "wi_1", "wo")),
}


def _behaviour(code: CodeType) -> tuple[Any, ...]:
    counts = code.co_argcount, code.co_kwonlyargcount, code.co_nlocals
    return code.co_code, code.co_names, code.co_consts, counts


def family_of(module: nn.Module) -> str | None:
    """The family whose projections this module has, whatever it does with them."""
    children = set(module._modules.keys())
    return next((name for name, family in FAMILIES.items() if children >= set(family.projections)), None)


def matches(forward: Any, family: Family) -> bool:
    code = getattr(forward, "__code__", None)
    return code is not None and any(_behaviour(code) == _behaviour(pattern.__code__) for pattern in family.patterns)


def fused_forward(family: Family, original: Any) -> Callable[..., Any]:
    """The input keeps its name, since callers may pass it by keyword."""
    name, fused = original.__code__.co_varnames[1], family.fused

    def forward(self: Any, *args: Any, **options: Any) -> Any:
        if len(args) == 1 and not options:
            return fused(self, args[0])
        if not args and list(options) == [name]:
            return fused(self, options[name])
        return original(self, *args, **options)

    return forward
