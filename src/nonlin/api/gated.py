"""Gated activations, activation(gate)·up, on two arrays or on the halves of one."""

from __future__ import annotations

import inspect
from typing import Any

from numpy import ndarray

from nonlin.api.base import Activation
from nonlin.api.definition import BY_TOKEN, Definition
from nonlin.api.dynamo import capture, is_traced
from nonlin.frontends import frontend_for
from nonlin.frontends.base import PackedLayout, halves
from nonlin.frontends.capture import run_while_capturing
from nonlin.frontends.wrappers import is_masked, unwrap_variable
from nonlin.graph.full_range import gated_product
from nonlin.graph.node import Node, placeholder, substitute
from nonlin.graph.program import Deferred


class GatedActivation(Activation):
    """An activation of two arrays, `gate` and `up`, that multiplies `up` by a function of `gate`."""

    @property
    def packed(self) -> Packed:
        """The same function on one array whose last axis holds both inputs: `f.packed(x, layout="gate_first")`."""
        return Packed(self)


class Packed:
    """A gated activation that takes both inputs from the last axis of one array, without a copy.

    `layout` is "gate_first" (vLLM, Phi-3), "gate_last" (PyTorch's and JAX's glu) or "interleaved" (gpt-oss, with the
    gate at even positions). It has no default, since libraries disagree.
    """

    def __init__(self, activation: GatedActivation) -> None:
        self.activation = activation

    def __call__(self, x: Any, *, layout: PackedLayout, out: Any = None, **parameters: Any) -> Any:
        # With no gradient to pack, this is a call on two views, which a fast path can replay.
        if type(x) is ndarray or getattr(x, "requires_grad", None) is False:
            gate, up = halves(x.shape, layout)
            return self.activation(x[..., gate], x[..., up], out=out, **parameters)
        if is_traced(self.activation, (x,), parameters):
            return capture("packed.__call__", self.activation, (x,), {"layout": layout, "out": out, **parameters})
        request, (x, _, *values) = self.activation.resolve((x, x), parameters)
        return frontend_for((x, *values, out) if is_masked(out) else (x, *values)).packed(
            request, x, values, layout, out
        )

    def vjp(self, dy: Any, x: Any, *, layout: PackedLayout, **parameters: Any) -> Any:
        """Run the backward pass, and return the gradient as one array that is packed like `x`."""
        if is_traced(self.activation, (dy, x), parameters):
            return capture("packed.vjp", self.activation, (dy, x), {"layout": layout, **parameters})
        request, (x, _, *values) = self.activation.resolve((x, x), parameters)
        dy = unwrap_variable(dy)
        return frontend_for((dy, x, *values)).packed_gradient(
            request.changed(mode="vjp", by=(0, 1)), dy, x, values, layout
        )

    def jvp(self, dx: Any, x: Any, *, layout: PackedLayout, **parameters: Any) -> Any:
        """Return the rate at which the result moves when `x` moves along `dx`, which is packed like `x`."""
        dx, x = unwrap_variable(dx), unwrap_variable(x)
        frontend = frontend_for((dx, x))
        return self.activation.jvp(frontend.split(dx, layout), *frontend.split(x, layout), **parameters)

    def jacobian(self, x: Any, *, layout: PackedLayout, **parameters: Any) -> Any:
        """Return the matrix of all first derivatives. An input of shape (..., 2n) gives (..., n, 2n)."""
        x = unwrap_variable(x)
        parts = self.activation.jacobian(*frontend_for((x,)).split(x, layout), **parameters)
        return frontend_for(parts).join(
            parts[::-1] if layout == "gate_last" else parts, interleave=layout == "interleaved"
        )


def gated_definition(inner: Definition, name: str, doc: str, module: str, *, may_overflow: bool = True) -> Definition:
    x, *parameters = inner.program.inputs
    if clash := {"gate", "up"} & set(inner.program.names[1:]):
        raise ValueError(f"{inner.name} cannot be gated, since it has a parameter named {clash.pop()!r}: rename it")
    gate, up = placeholder("gate"), placeholder("up")

    def product() -> Node:
        return gated_product(substitute(inner.program.outputs, {x: gate})[0], gate, up, may_overflow=may_overflow)

    program = Deferred(name, [gate, up, *parameters], product, short=inner.program.short)
    inputs = [inspect.Parameter(argument, inspect.Parameter.POSITIONAL_OR_KEYWORD) for argument in ("gate", "up")]
    others = [entry for entry in inner.signature.parameters.values() if entry.name != x.attr.name]
    signature = inspect.Signature(inputs + [entry.replace(kind=max(entry.kind, inputs[0].kind)) for entry in others])
    ulp = None if inner.ulp is None else inner.ulp + 2
    return Definition(
        program, signature, inner.defaults, doc, module, inner.requires, ulp, inner.rounds_input, inner, inner.unbounded
    )


def gated(activation: Activation) -> GatedActivation:
    """Return the gated form of an elementwise activation: `gated(f)(gate, up)` is f(gate)·up, in one kernel.

    >>> import nonlin as nl
    >>> nl.gated(nl.relu2)(3.0, 2.0)
    18.0
    """
    if not isinstance(activation, Activation):
        raise TypeError(f"gated takes an activation, not {type(activation).__name__}: wrap a formula in nl.activation")
    return GatedActivation(_gated_form(activation.definition.token), activation.bound)


@run_while_capturing
def _gated_form(token: str) -> Definition:
    inner = BY_TOKEN[token]
    if inner.program.roles.count("data") != 1 or inner.program.spans_rows or inner.program.returns.is_tuple:
        raise ValueError(
            f"gated needs an elementwise activation of one input and one result, which {inner.name} is not"
        )
    doc = f"{inner.name}(gate) * up."
    return inner.program.cached("gated", lambda: gated_definition(inner, f"gated_{inner.name}", doc, inner.module))
