"""Tell from a trace whether a method is an activation, an RMS norm or a gated layer, however it is written."""

from collections.abc import Callable
from typing import Any

from nonlin.torch.patching import plans
from nonlin.torch.patching.formulas import (
    Formula,
    check_precision,
    formula_of,
    gated_formula_of,
    is_elementwise,
    sources,
    uncast,
)
from nonlin.torch.patching.operations import ARITHMETIC, CURVED, NO_GAIN, PIECEWISE, ROWS
from nonlin.torch.patching.terms import Refusal, Term, walk
from nonlin.torch.patching.tracing import Trace

_LAYOUTS = {("first", "last"): "gate_first", ("last", "first"): "gate_last", ("even", "odd"): "interleaved"}


def _is(term: Any, op: str, *constants: Any) -> bool:
    return isinstance(term, Term) and term.op == op and term.args[1:] == constants and not term.options


def _factors(term: Any) -> list[Any]:
    """Of a product, with (divisor,) for a division."""
    term = uncast(term) if isinstance(term, Term) and term.varies else term
    if isinstance(term, Term) and term.varies and not term.options and term.op in ("mul", "div"):
        left, right = term.args
        return _factors(left) + (_factors(right) if term.op == "mul" else [(uncast(right),)])
    return [term]


def _under_inverse_root(factor: Any) -> Any:
    if isinstance(factor, tuple):
        return uncast(factor[0].args[0]) if _is(factor[0], "sqrt") or _is(factor[0], "pow", 0.5) else None
    return uncast(factor.args[0]) if _is(factor, "rsqrt") or _is(factor, "pow", -0.5) else None


def _axes_of_mean_square(mean: Any, x: Term) -> tuple[int, ...] | None:
    if not isinstance(mean, Term) or mean.op != "mean":
        return None
    square, options = uncast(mean.args[0]), dict(zip(("dim", "keepdim"), mean.args[1:], strict=False), **mean.options)
    is_power = (_is(square, "pow", 2) or _is(square, "square")) and uncast(square.args[0]) is x
    if not (is_power or _factors(square) == [x, x]) or not options.pop("keepdim", False) or list(options) != ["dim"]:
        return None
    return (options["dim"],) if isinstance(options["dim"], int) else options["dim"]


def _norm(trace: Trace, result: Term, original: Callable[..., Any]) -> plans.Plan | None:
    factors = _factors(result)
    weights = [x for x in factors if isinstance(x, int | float) or (isinstance(x, Term) and not x.varies)]
    others = [x for x in factors if x not in weights and x is not trace.input]
    total = _under_inverse_root(others[0]) if len(others) == 1 and factors.count(trace.input) == 1 else None
    if isinstance(total, Term) and total.op == "add" and not total.options and not trace.written:
        mean, eps = total.args
        if isinstance(eps, int | float) and eps >= 0 and (axes := _axes_of_mean_square(uncast(mean), trace.input)):
            check_precision(trace.varying, trace.input.dtype, result.dtype)
            return plans.Normalise(original, result.dtype, axes, float(eps), tuple(weights))
    return None


def _check_writes(trace: Trace) -> None:
    """In place it may change only what it has computed itself."""
    changed = walk(trace.written, lambda term: term.op == "half")
    if trace.input in changed or not all(term.varies for term in changed):
        raise Refusal("it changes its input or its state")


def _activation(trace: Trace, result: Term, original: Callable[..., Any]) -> plans.Plan | None:
    steps = [term for term in trace.varying if term.op != "to"]
    ops, only = {term.op for term in steps}, steps[0] if len(steps) == 1 else None
    if only and only.op in PIECEWISE:
        raise Refusal(NO_GAIN)
    is_in_place = trace.written == result.operands == [trace.input]
    if not is_in_place:
        _check_writes(trace)
    gains = only.op in (*CURVED, "nonlin") if only else bool(ops - set(ARITHMETIC))
    if only and only.op in ROWS:
        formula = Formula(ROWS[only.op](*only.args[1:], **only.options), {})
    elif gains and all(map(is_elementwise, steps)):
        formula = formula_of(result)
    else:
        return None
    check_precision(trace.varying, trace.input.dtype, result.dtype)
    return plans.Activate(original, result.dtype, formula, is_in_place)


def _gated_product(trace: Trace) -> Term | None:
    """The last elementwise step on the first two tensors that are multiplied, neither of which is the input."""
    for term in trace.varying:
        pair = set(sources(term)) if term.op in ("mul", "nonlin") else set()
        if len(pair) == 2 and trace.input not in pair:
            return [later for later in trace.varying if is_elementwise(later) and set(sources(later)) == pair][-1]
    return None


def _origin(trace: Trace, gate: Term, up: Term) -> tuple[list[Term], str | None]:
    """The steps that give gate and up, in their order, and the layout of the two in what those give."""
    if gate.op == up.op == "half" and gate.args == up.args:
        return [term for term in gate.operands if term is not trace.input], _LAYOUTS.get((gate.function, up.function))
    calls = sorted([gate, up], key=trace.steps.index)
    return calls, "gate_first" if calls[0] is gate else "gate_last"


def _calls_a_child(term: Term, argument: Term) -> bool:
    return term.op == "call" and term.args == (argument,) and "." not in term.function


def _gate(trace: Trace, result: Term, original: Callable[..., Any], recompute: bool) -> plans.Plan | None:
    if (product := _gated_product(trace)) is None:
        return None
    formula, gate, up = gated_formula_of(product)
    calls, layout = _origin(trace, gate, up)
    inside = [term for term in walk([product], is_elementwise) if term.varies]
    end = trace.varying.index(product) + 1
    before, rest = trace.varying[:end], trace.varying[end:]
    if not layout or not all(_calls_a_child(term, trace.input) for term in calls) or set(before) != {*inside, *calls}:
        raise Refusal("its gate and up are not two projections of its input, or the halves of one")
    later = walk([result, *rest], lambda term: term is not product)
    if any(term.op == "half" or (term in before and term is not product) for term in later):
        raise Refusal("it uses its gate and up a second time")
    _check_writes(trace)
    if any(term.op == "call" and term not in calls for term in walk(trace.dtypes_read)):
        raise Refusal("it depends on the dtype that a later layer gives")
    check_precision(inside, gate.dtype, product.dtype)
    users = [term for term in rest if product in term.operands]
    has_down = result is not product and users == rest[:1] != [] and _calls_a_child(users[0], product)
    return plans.Gate(
        original,
        product.dtype,
        formula,
        projections=tuple(term.function for term in calls),
        projected=gate.dtype,
        layout=layout,
        down=users[0].function if has_down else None,
        ends=(trace.input, users[0] if has_down else product, result),
        rest=tuple(rest[1:] if has_down else rest),
        recompute=recompute,
    )


def recognise(trace: Trace, result: Term, original: Callable[..., Any], *, recompute: bool) -> plans.Plan | None:
    """None for a method that is nothing of ours. One that comes close is refused, with the reason."""
    ops = {term.op for term in trace.steps}
    try:
        if ops & {"call", "half"}:
            return _gate(trace, result, original, recompute)
        if "mean" in ops:
            return _norm(trace, result, original)
        return _activation(trace, result, original) if result.varies and trace.steps[-1:] == [result] else None
    except (TypeError, ValueError, KeyError) as error:
        raise Refusal(f"it calls an operation in a way that has no formula ({error})") from None
