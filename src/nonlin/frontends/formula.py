"""An activation that is called inside another formula becomes part of that formula's graph."""

from collections.abc import Sequence

from nonlin.frontends.base import Array, Frontend
from nonlin.graph.guards import guarded
from nonlin.graph.marks import MARKS
from nonlin.graph.node import (
    FormulaError,
    Node,
    check_axis,
    condition,
    is_integer,
    is_truth,
    make,
    number,
    substitute,
    walk,
)
from nonlin.graph.ops import in_row, integer, widened
from nonlin.graph.program import Program, entry_leaves
from nonlin.graph.tracing import is_tracing_user_formula
from nonlin.runtime.call import Request
from nonlin.runtime.checks import Check, fitted_checks, run_checks


def _needs_guard(check: Check, values: Sequence[Array]) -> bool:
    """Whether these arguments may fail a check that the call of the outer formula will not make."""
    tested = [values[position] for position in check.positions]
    if not check.needs_guard:
        return False
    if not any(isinstance(x, Node) for x in tested):
        return not check.holds(*tested)  # a constant that only float64 can hold
    is_outer_parameter = isinstance(x := tested[0], Node) and x.op == "input" and x.attr.role == "parameter"
    return not (check.kind == "not nan" and is_outer_parameter)


def _of_booleans(mask: Node) -> Node:
    """The mask, marked so that the arguments it is made of must be boolean. An additive mask would be inverted."""
    sources = walk([mask], lambda node: () if node.is_logical else node.args[:1] if node.op in MARKS else node.args)
    inputs = [x for x in sources if x.op == "input" and not x.is_logical]
    return substitute([mask], {x: make("boolean", x) for x in inputs})[0]


def _operand(request: Request, index: int, value: Array, placeholder: Node) -> Node:
    """An argument as a node, with the marks that say how the inner formula uses it."""
    role, name = request.roles[index], request.names[index]
    if placeholder.attr.accepts == "no booleans" and is_truth(value):
        raise FormulaError(f"{request.program.name} adds {name}, so it cannot be boolean: pass a mask as where")
    if isinstance(value, Node) and (role == "mask" or placeholder.attr.accepts == "booleans"):
        value = _of_booleans(value)
    if role == "mask":
        return condition(value)
    x = number(value)
    if x.op == "const":
        return x
    if placeholder.attr.length is not None:
        x = make("has_length", x, attr=placeholder.attr.length)
    if role == "index" and not is_integer(value):
        x = make("index", x)
    if request.is_dropped(index):
        return make("restored", x)
    return x if placeholder.per_element or index < request.seeds else make("shared", x)


def _result(request: Request, program: Program, index: int, y: Node, operands: dict[Node, Node]) -> Node:
    """An output, with the marks of its shape and dtype."""
    # A constant operand may have simplified it, but it keeps the shape that the inner formula gives it.
    if not y.per_element:
        spanning = entry_leaves([program.outputs[index]])
        for x in program.inputs:
            if x in spanning and operands[x].per_element:
                y = make("filled", y, number(operands[x]))
    if request.mode == "vjp":
        return make("dropped", y) if request.is_dropped(request.seeds + request.by[index]) else y
    y = make("dropped", y) if request.drops_axis(index) else y
    returns = request.program.returns
    return integer(y) if index in returns.integer else widened(y) if index in returns.widened else y


class FormulaFrontend(Frontend):
    def evaluate(self, request: Request, values: Sequence[Array], out: Array = None) -> Sequence[Array]:
        forward, arguments = request.program, values[request.seeds :]
        if out is not None or request.dtype is not None:
            raise FormulaError(f"{forward.name} takes no out= or dtype= in a formula: use its result as it is")
        if forward.spans_rows:
            check_axis(forward.name, request.axis)
        placeholders = request.derived(forward).inputs
        operands = [
            _operand(request, index, *pair) for index, pair in enumerate(zip(values, placeholders, strict=True))
        ]
        run_checks(fitted_checks(request.checks, "float64"), arguments, self.readable)
        for check in request.checks:
            if check.kind == "position":  # the call of the outer formula checks it
                at, *ignored_at = (request.seeds + position for position in check.positions)
                operands[at] = in_row(operands[at], operands[ignored_at[0]] if ignored_at else check.ignored)
        if is_tracing_user_formula():
            unchecked = fitted_checks([check for check in request.checks if _needs_guard(check, arguments)], "float64")
            forward = (
                guarded(forward, [(check.positions, check.holds) for check in unchecked]) if unchecked else forward
            )
        program = request.derived(forward)
        replacements = dict(zip(program.inputs, operands, strict=True))
        outputs = substitute(program.outputs, replacements)
        return [_result(request, program, index, y, replacements) for index, y in enumerate(outputs)]

    def as_array(self, x: Array) -> Array:
        raise FormulaError("packed layouts and Jacobians need whole arrays: call them outside the formula")


FRONTEND = FormulaFrontend()
