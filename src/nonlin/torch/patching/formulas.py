"""Turn the elementwise steps of a trace into one activation."""

import inspect
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from nonlin.api.base import Activation
from nonlin.api.definition import Definition
from nonlin.api.gated import GatedActivation, gated
from nonlin.catalogue import rectifiers
from nonlin.catalogue.torch_functions import TORCH_ACTIVATIONS
from nonlin.graph.node import TORCH_FUNCTIONS, number
from nonlin.torch.patching.identities import spelled_out_built_in
from nonlin.torch.patching.operations import ACTIVATIONS, COMPARISONS, ELEMENTWISE
from nonlin.torch.patching.terms import Term, Unsupported, walk


class Formula(NamedTuple):
    activation: Activation
    parameters: dict[str, Term]  # tensors that the module computes from its own state


class _Reference(NamedTuple):
    """A position in the list of the formula's arguments, followed by the results of its steps."""

    position: int


class _Step(NamedTuple):
    """A term with references for its operands, so that equal formulas compare equal."""

    op: str | Activation
    args: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]


def is_elementwise(term: Term) -> bool:
    return term.varies and term.op in ELEMENTWISE


def uncast(term: Any) -> Any:
    """Return the value before any conversions of its dtype."""
    return uncast(term.args[0]) if isinstance(term, Term) and term.op == "to" else term


def check_dtypes(steps: Sequence[Term], given: torch.dtype, result: torch.dtype) -> None:
    """Refuse steps whose dtypes a formula would not respect. It computes in float32 at least, and rounds once."""
    if not result.is_floating_point:
        raise Unsupported(f"its result is in {result}")
    usual = (given, torch.promote_types(given, torch.float32))
    for term in steps:
        if term.dtype is torch.bool:
            if term.op not in (*COMPARISONS, "mul"):  # for one, a sum of booleans is their `or`
                raise Unsupported(f"it applies {term.op} to booleans")
        elif term.dtype not in usual and (term.dtype is not result or result is torch.float64):
            raise Unsupported(f"it computes in {term.dtype} on an input in {given}")


def _single_call(term: Term, inputs: Sequence[Term]) -> Formula | None:
    """Return the formula of a term that is one call of an activation on these inputs, or None."""
    if [uncast(x) for x in term.args[: len(inputs)]] != list(inputs):
        return None
    if term.op in ACTIVATIONS and len(inputs) == len(term.operands) == 1:
        return Formula(TORCH_ACTIVATIONS[term.op](*term.args[1:], **term.options), {})
    are_parameters = all(isinstance(value, Term) and not value.varies for value in term.options.values())
    if term.op == "nonlin" and len(term.args) == len(inputs) and are_parameters:
        return Formula(term.function, term.options)
    return None


@lru_cache(256)
def _compiled(steps: tuple[_Step, ...], inputs: int, parameters: int) -> Activation:
    """Build the activation for these steps. All layers with the same steps share it, and so its kernels."""

    def formula(*arguments: Any) -> Any:
        values = list(arguments)

        def resolve(value: Any) -> Any:
            return values[value.position] if isinstance(value, _Reference) else value

        for op, args, options in steps:
            if op == "to":
                values.append(number(resolve(args[0])))
            else:
                function = TORCH_FUNCTIONS[op] if isinstance(op, str) else op
                values.append(function(*map(resolve, args), **{name: resolve(value) for name, value in options}))
        return values[-1]

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    arguments = [inspect.Parameter(name, kind) for name in (["x"] if inputs == 1 else ["gate", "up"])]
    names = tuple(f"p{index}" for index in range(parameters))  # like a norm's weight, they may hold NaN
    arguments += [inspect.Parameter(name, kind, default=1.0) for name in names]
    vars(formula)["__signature__"] = inspect.Signature(arguments)
    return Activation(Definition.of(formula, "compiled_formula", per_entry=names))


def _formula(result: Term, inputs: Sequence[Term]) -> Formula:
    if single := _single_call(uncast(result), inputs):
        return single
    terms = walk([result], is_elementwise)
    parameters, computed = [term for term in terms if not term.varies], list(filter(is_elementwise, terms))
    if any(not term.dtype.is_floating_point for term in parameters):
        raise Unsupported("it uses a tensor of integers or booleans")
    if len(inputs) == 1 and not parameters and (built_in := spelled_out_built_in(result, inputs[0])):
        return Formula(built_in, {})
    references = {term: _Reference(position) for position, term in enumerate([*inputs, *parameters, *computed])}
    steps = []
    for term in computed:
        args = tuple(references.get(value, value) for value in term.args)
        # A formula gives each value a new name, so nothing is left for `inplace` to do.
        options = tuple((name, references.get(x, x)) for name, x in term.options.items() if name != "inplace")
        steps.append(_Step(term.function if term.op == "nonlin" else term.op, args, options))
    activation = _compiled(tuple(steps), len(inputs), len(parameters))
    return Formula(activation, {f"p{index}": term for index, term in enumerate(parameters)})


def sources(result: Term) -> list[Term]:
    """List the tensors that the elementwise steps before `result` start from, besides the module's own."""
    return [term for term in walk([result], is_elementwise) if term.varies and not is_elementwise(term)]


def formula_of(result: Term) -> Formula:
    """Return the formula of a term that has one source."""
    return _formula(result, sources(result))


def _gate_times_up(product: Term, gate: Term, up: Term) -> Formula | None:
    """Return the formula of one call of a gated activation, or of `up` times a function of `gate`, or None."""
    if single := _single_call(product, [gate, up]):
        return single._replace(activation=GatedActivation(single.activation.definition, single.activation.bound))
    others = [term for term in product.operands if uncast(term) is not up]
    if product.op != "mul" or len(product.operands) != 2 or [sources(term) for term in others] != [[gate]]:
        return None
    activation, parameters = (rectifiers.identity, {}) if uncast(others[0]) is gate else formula_of(others[0])
    may_hold_nan = activation.definition.per_entry  # which its gated form would refuse
    return None if may_hold_nan else Formula(gated(activation), parameters)


def gated_formula_of(result: Term) -> tuple[Formula, Term, Term]:
    """Return the formula of a term that has two sources, and those sources as gate and up.

    An interleaved gate must have the even positions.
    """
    first, second = sorted(sources(result), key=lambda term: term.function == "odd")
    if formula := _gate_times_up(uncast(result), first, second):
        return formula, first, second
    if second.function != "odd" and (formula := _gate_times_up(uncast(result), second, first)):
        return formula, second, first
    activation, parameters = _formula(result, [first, second])
    return Formula(GatedActivation(activation.definition), parameters), first, second
