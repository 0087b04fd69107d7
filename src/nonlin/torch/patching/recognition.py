"""Tell from a trace whether a method is an activation, an RMS norm or a gated layer, however it is written."""

from collections.abc import Callable
from typing import Any, NamedTuple

from nonlin.catalogue.torch_functions import TORCH_ACTIVATIONS
from nonlin.frontends.base import PackedLayout
from nonlin.torch.patching.formulas import (
    Formula,
    check_dtypes,
    formula_of,
    gated_formula_of,
    is_elementwise,
    sources,
    uncast,
)
from nonlin.torch.patching.operations import ARITHMETIC, CURVED, NO_GAIN, PIECEWISE, ROWS
from nonlin.torch.patching.replacements import Epilogue, FusedActivation, FusedGatedLayer, FusedRMSNorm, Replacement
from nonlin.torch.patching.terms import Term, Unsupported, walk
from nonlin.torch.patching.tracing import Trace

_LAYOUTS: dict[tuple[str, str], PackedLayout] = {
    ("first", "last"): "gate_first",
    ("last", "first"): "gate_last",
    ("even", "odd"): "interleaved",
}


class _Divisor(NamedTuple):
    value: Any


def _is(term: Any, op: str, *constants: Any) -> bool:
    """Whether the term is this operation on one tensor and these constants."""
    return isinstance(term, Term) and term.op == op and term.args[1:] == constants and not term.options


def _factors(term: Any) -> list[Any]:
    """List the factors and divisors of a product that depends on the input."""
    term = uncast(term) if isinstance(term, Term) and term.varies else term
    if isinstance(term, Term) and term.varies and not term.options and term.op in ("mul", "div"):
        left, right = term.args
        return _factors(left) + (_factors(right) if term.op == "mul" else [_Divisor(uncast(right))])
    return [term]


def _under_inverse_root(factor: Any) -> Any:
    """Return v if the factor is 1 / sqrt(v), and otherwise None."""
    if isinstance(factor, _Divisor):
        root = factor.value
        return uncast(root.args[0]) if _is(root, "sqrt") or _is(root, "pow", 0.5) else None
    return uncast(factor.args[0]) if _is(factor, "rsqrt") or _is(factor, "pow", -0.5) else None


def _axes_of_mean_square(mean: Any, x: Term) -> tuple[int, ...] | None:
    """Return the axes if the term is the mean of x² with those axes kept, and otherwise None."""
    if not isinstance(mean, Term) or mean.op != "mean":
        return None
    square, options = uncast(mean.args[0]), dict(zip(("dim", "keepdim"), mean.args[1:], strict=False), **mean.options)
    is_power = (_is(square, "pow", 2) or _is(square, "square")) and uncast(square.args[0]) is x
    if not (is_power or _factors(square) == [x, x]) or not options.pop("keepdim", False) or list(options) != ["dim"]:
        return None
    return (options["dim"],) if isinstance(options["dim"], int) else options["dim"]


def _rms_norm(trace: Trace, result: Term, original: Callable[..., Any]) -> Replacement | None:
    factors = _factors(result)
    weights = [x for x in factors if isinstance(x, int | float) or (isinstance(x, Term) and not x.varies)]
    others = [x for x in factors if x not in weights and x is not trace.input]
    total = _under_inverse_root(others[0]) if len(others) == 1 and factors.count(trace.input) == 1 else None
    if isinstance(total, Term) and total.op == "add" and not total.options and not trace.written:
        mean, eps = total.args
        if isinstance(eps, int | float) and eps >= 0 and (axes := _axes_of_mean_square(uncast(mean), trace.input)):
            check_dtypes(trace.varying, trace.input.dtype, result.dtype)
            return FusedRMSNorm(original, result.dtype, axes, float(eps), tuple(weights))
    return None


def _check_writes(trace: Trace) -> None:
    """A method may change in place only what it has computed itself."""
    changed = walk(trace.written, lambda term: term.op == "half")
    if trace.input in changed or not all(term.varies for term in changed):
        raise Unsupported("it changes its input or its state")


def _activation(trace: Trace, result: Term) -> Replacement | None:
    steps = [term for term in trace.varying if term.op != "to"]
    only = steps[0] if len(steps) == 1 else None
    if only and only.op in PIECEWISE:
        raise Unsupported(NO_GAIN)
    is_in_place = trace.written == result.operands == [trace.input]
    if not is_in_place:
        _check_writes(trace)
    is_worth_fusing = only.op in (*CURVED, "nonlin") if only else any(term.op not in ARITHMETIC for term in steps)
    check_dtypes(trace.varying, trace.input.dtype, result.dtype)
    if only and only.op in ROWS and uncast(result) is only:
        formula = Formula(TORCH_ACTIVATIONS[only.op](*only.args[1:], **only.options), {})
        if formula.activation.bound["axis"] is None:
            raise Unsupported("it leaves the choice of an axis to PyTorch")
    elif is_worth_fusing and all(map(is_elementwise, steps)):
        formula = formula_of(result)
    else:
        return None
    return FusedActivation(formula, result.dtype, is_in_place)


def _gated_product(trace: Trace) -> Term | None:
    """Find the first product of two sources that are not the input, and return the last step on just those two."""
    for term in trace.varying:
        pair = set(sources(term)) if term.op in ("mul", "nonlin") else set()
        if len(pair) == 2 and trace.input not in pair:
            return [later for later in trace.varying if is_elementwise(later) and set(sources(later)) == pair][-1]
    return None


def _projections(trace: Trace, gate: Term, up: Term) -> tuple[list[Term], PackedLayout | None]:
    """Return the steps that give gate and up, in their order, and the layout of the two in what those give."""
    if gate.op == up.op == "half" and gate.args == up.args:
        return [term for term in gate.operands if term is not trace.input], _LAYOUTS.get((gate.function, up.function))
    calls = sorted([gate, up], key=trace.steps.index)
    return calls, "gate_first" if calls[0] is gate else "gate_last"


def _calls_a_child(term: Term, argument: Term) -> bool:
    return term.op == "call" and term.args == (argument,) and "." not in term.function


def _gated_layer(trace: Trace, result: Term, original: Callable[..., Any], recompute: bool) -> Replacement | None:
    if (product := _gated_product(trace)) is None:
        return None
    gate_dtype = sources(product)[0].dtype
    fused = [term for term in walk([product], is_elementwise) if term.varies]
    check_dtypes(fused, gate_dtype, product.dtype)
    formula, gate, up = gated_formula_of(product)
    calls, layout = _projections(trace, gate, up)
    end = trace.varying.index(product) + 1
    before, after = trace.varying[:end], trace.varying[end:]
    if not layout or not all(_calls_a_child(term, trace.input) for term in calls) or set(before) != {*fused, *calls}:
        raise Unsupported("its gate and up are not two projections of its input, or the halves of one")
    used_later = walk([result, *after], lambda term: term is not product)
    if any(term.op == "half" or (term in before and term is not product) for term in used_later):
        raise Unsupported("it uses its gate and up a second time")
    _check_writes(trace)
    if any(term.op == "call" and term not in calls for term in walk(trace.dtypes_read)):
        raise Unsupported("it depends on the dtype that a later layer gives")
    # The down projection is the next step, if that calls a child and nothing else uses the product.
    users = [term for term in after if product in term.operands]
    has_down = result is not product and len(users) == 1 and users[0] is after[0] and _calls_a_child(after[0], product)
    down = after.pop(0) if has_down else None
    return FusedGatedLayer(
        original,
        formula,
        projections=tuple(term.function for term in calls),
        layout=layout,
        down=down.function if down else None,
        gate_dtype=gate_dtype,
        product_dtype=product.dtype,
        epilogue=Epilogue(trace.input, down or product, tuple(after), result),
        recompute=recompute,
    )


def recognise(trace: Trace, result: Term, original: Callable[..., Any], *, recompute: bool) -> Replacement | None:
    """Return what can replace the traced method, or None. One that comes close raises `Unsupported` with the reason."""
    ops = {term.op for term in trace.steps}
    try:
        if ops & {"call", "half"}:
            return _gated_layer(trace, result, original, recompute)
        if "mean" in ops:
            return _rms_norm(trace, result, original)
        return _activation(trace, result) if result.varies and trace.steps[-1:] == [result] else None
    except (TypeError, ValueError, KeyError) as error:
        raise Unsupported(f"it calls an operation in a way that has no formula ({error})") from None
