"""Turn the elementwise steps of a trace into one activation."""

import inspect
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from nonlin.api.base import Activation
from nonlin.api.definition import Definition
from nonlin.api.gated import GatedActivation, gated
from nonlin.catalogue import rectifiers, saturating, smooth
from nonlin.torch.patching.operations import ACTIVATIONS, ARITHMETIC, ELEMENTWISE, FUNCTIONS, KINKS, PIECEWISE
from nonlin.torch.patching.terms import Refusal, Term, walk

# Code spells these out in ways that cancel in the tails, as the built-ins do not.
_SPELLED_OUT = (smooth.gelu_tanh, smooth.gelu, smooth.silu, smooth.quick_gelu, smooth.mish, smooth.sqrt_softplus)


class Formula(NamedTuple):
    activation: Activation
    parameters: dict[str, Term]  # tensors that the module computes from its own state


class _Value(NamedTuple):
    """An argument of the formula, or the result of an earlier step."""

    position: int


def is_elementwise(term: Term) -> bool:
    return term.varies and term.op in ELEMENTWISE


def uncast(term: Any) -> Any:
    return uncast(term.args[0]) if isinstance(term, Term) and term.op == "to" else term


def check_precision(steps: Sequence[Term], given: torch.dtype, result: torch.dtype) -> None:
    """We compute in float32 at least, and round once. Code that means to have more or fewer digits is left alone."""
    usual = (given, torch.promote_types(given, torch.float32), torch.bool)
    for term in steps:
        if term.dtype not in usual and (term.dtype is not result or result is torch.float64):
            raise Refusal(f"it computes in {term.dtype} on an input in {given}")


def _single(term: Term, inputs: Sequence[Term]) -> Formula | None:
    """For one call of an activation on these inputs."""
    if [uncast(x) for x in term.args[: len(inputs)]] != list(inputs):
        return None
    if term.op in ACTIVATIONS and len(inputs) == len(term.operands) == 1:
        return Formula(ACTIVATIONS[term.op](*term.args[1:], **term.options), {})
    are_parameters = all(isinstance(value, Term) and not value.varies for value in term.options.values())
    if term.op == "nonlin" and len(term.args) == len(inputs) and are_parameters:
        return Formula(term.function, term.options)
    return None


@cache
def _grid() -> Any:
    magnitudes = np.concatenate([np.linspace(0, 12, 49), np.geomspace(1e-6, 1e30, 73)])
    return np.concatenate([-magnitudes, magnitudes])


def _built_in_like(activation: Activation) -> Activation:
    """For a smooth formula, which can differ from another only everywhere."""
    values = activation(_grid())
    candidates = (*_SPELLED_OUT, saturating.laplace)
    return next((f for f in candidates if np.allclose(values, f(_grid()), rtol=1e-8, atol=1e-10)), activation)


@lru_cache(256)
def _compiled(steps: tuple[Any, ...], inputs: int, parameters: int) -> Activation:
    """All layers with the same steps share one activation, and so its kernels."""

    def formula(*arguments: Any) -> Any:
        values = list(arguments)
        for op, args, options in steps:
            x, *rest = [values[value.position] if isinstance(value, _Value) else value for value in args]
            named = {name: values[value.position] if isinstance(value, _Value) else value for name, value in options}
            if op == "to":
                values.append(x)
            elif op in ACTIVATIONS:
                values.append(ACTIVATIONS[op](*rest, **named)(x))
            else:
                values.append((ARITHMETIC | FUNCTIONS | KINKS).get(op, op)(x, *rest, **named))
        return values[-1]

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    arguments = [inspect.Parameter(name, kind) for name in (["x"] if inputs == 1 else ["gate", "up"])]
    names = tuple(f"p{index}" for index in range(parameters))  # like a norm's weight, they may hold NaN
    arguments += [inspect.Parameter(name, kind, default=1.0) for name in names]
    vars(formula)["__signature__"] = inspect.Signature(arguments)
    activation = Activation(Definition.of(formula, "compiled_formula", per_entry=names))
    is_smooth = not any(op in KINKS or op in PIECEWISE or not isinstance(op, str) for op, _, _ in steps)
    return _built_in_like(activation) if is_smooth and len(arguments) == 1 else activation


def _formula(result: Term, inputs: Sequence[Term]) -> Formula:
    if single := _single(uncast(result), inputs):
        return single
    terms = walk([result], is_elementwise)
    parameters, steps = [term for term in terms if not term.varies], list(filter(is_elementwise, terms))
    if any(not term.dtype.is_floating_point for term in parameters):
        raise Refusal("it uses a tensor of integers or booleans")
    values = {term: _Value(position) for position, term in enumerate([*inputs, *parameters, *steps])}
    spelled = tuple(
        (
            term.function if term.op == "nonlin" else term.op,
            tuple(values.get(value, value) for value in term.args),
            tuple((name, values.get(value, value)) for name, value in term.options.items()),
        )
        for term in steps
    )
    activation = _compiled(spelled, len(inputs), len(parameters))
    return Formula(activation, {f"p{index}": term for index, term in enumerate(parameters)})


def sources(result: Term) -> list[Term]:
    """The tensors that the elementwise steps before `result` start from, besides the module's own."""
    return [term for term in walk([result], is_elementwise) if term.varies and not is_elementwise(term)]


def formula_of(result: Term) -> Formula:
    """For a function of one source."""
    return _formula(result, sources(result))


def _gate_times_up(product: Term, gate: Term, up: Term) -> Formula | None:
    """For one call of a gated activation, or for `up` times a function of `gate`."""
    if single := _single(product, [gate, up]):
        return single._replace(activation=GatedActivation(single.activation.definition, single.activation.bound))
    others = [term for term in product.operands if uncast(term) is not up]
    if product.op != "mul" or len(product.operands) != 2 or [sources(term) for term in others] != [[gate]]:
        return None
    activation, parameters = (rectifiers.identity, {}) if uncast(others[0]) is gate else formula_of(others[0])
    may_hold_nan = activation.definition.per_entry  # which its gated form would refuse
    return None if may_hold_nan else Formula(gated(activation), parameters)


def gated_formula_of(result: Term) -> tuple[Formula, Term, Term]:
    """For a function of two sources, which it returns too, as gate and up. An interleaved gate has the even places."""
    first, second = sorted(sources(result), key=lambda term: term.function == "odd")
    if formula := _gate_times_up(uncast(result), first, second):
        return formula, first, second
    if second.function != "odd" and (formula := _gate_times_up(uncast(result), second, first)):
        return formula, second, first
    activation, parameters = _formula(result, [first, second])
    return Formula(GatedActivation(activation.definition), parameters), first, second
