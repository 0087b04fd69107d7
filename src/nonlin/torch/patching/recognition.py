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
            check_precision([term for term in trace.steps if term.varies], trace.input.dtype, result.dtype)
            return plans.Normalise(original, result.dtype, axes, float(eps), tuple(weights))
    return None


def _activation(trace: Trace, result: Term, original: Callable[..., Any]) -> plans.Plan | None:
    steps = [term for term in trace.steps if term.varies]
    ops = [term.op for term in steps if term.op != "to"]
    if ops in [[op] for op in PIECEWISE]:
        raise Refusal(NO_GAIN)
    is_in_place = bool(trace.written)
    if trace.written != ([trace.input] if result.operands == [trace.input] and is_in_place else []):
        if trace.input in trace.written or not all(term.varies for term in trace.written):
            raise Refusal("it changes its input or its state")
        is_in_place = False
    if len(ops) == 1 and ops[0] in ROWS:
        (step,) = [term for term in steps if term.op != "to"]
        formula = Formula(ROWS[step.op](*step.args[1:], **step.options), {})
    elif (
        all(map(is_elementwise, steps))
        and (len(ops) > 1 or set(ops) & {*CURVED, "nonlin"})
        and set(ops) - set(ARITHMETIC)
    ):
        formula = formula_of(result)
    else:
        return None
    check_precision(steps, trace.input.dtype, result.dtype)
    return plans.Activate(original, result.dtype, formula, is_in_place)


def _gate(trace: Trace, result: Term, original: Callable[..., Any], recompute: bool) -> plans.Plan | None:
    x, steps = trace.input, [term for term in trace.steps if term.varies]
    products = [t for t in steps if t.op in ("mul", "nonlin") and len(sources(t)) == 2 and x not in sources(t)]
    if not products:
        return None
    pair = set(sources(products[0]))
    product = [term for term in steps if is_elementwise(term) and set(sources(term)) == pair][-1]
    formula, gate, up = gated_formula_of(product)
    if gate.op == up.op == "half" and gate.args == up.args:
        calls, layout = [term for term in gate.operands if term is not x], _LAYOUTS.get((gate.function, up.function))
    else:
        calls = sorted(pair, key=steps.index)
        layout = "gate_first" if calls[0] is gate else "gate_last"
    inside = [term for term in walk([product], is_elementwise) if term.varies]
    rest = steps[steps.index(product) + 1 :]
    are_projections = all(term.op == "call" and term.args == (x,) and "." not in term.function for term in calls)
    if not layout or not are_projections or set(steps) - set(rest) != {*inside, *calls}:
        raise Refusal("its gate and up are not two projections of its input, or the halves of one")
    later = walk([result, *rest], lambda term: term is not product)
    if any(term.op == "half" or term in calls or (term in inside and term is not product) for term in later):
        raise Refusal("it uses its gate and up a second time")
    changed = walk(trace.written, lambda term: term.op == "half")
    if x in changed or not all(term.varies for term in changed):
        raise Refusal("it changes its input or its state")
    if any(term.op == "call" and term not in calls for term in walk(trace.dtypes_read)):
        raise Refusal("it depends on the dtype that a later layer gives")
    check_precision(inside, gate.dtype, product.dtype)
    users = [term for term in rest if product in term.operands]
    has_down = (
        users == rest[:1] != [] and users[0].op == "call" and "." not in users[0].function and result is not product
    )
    down, start = (users[0].function, users[0]) if has_down else (None, product)
    names, ends = tuple(term.function for term in calls), (x, start, result)
    return plans.Gate(
        original, product.dtype, formula, names, gate.dtype, layout, down, ends, tuple(rest[has_down:]), recompute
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
