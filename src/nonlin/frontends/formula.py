"""An activation that is called inside another formula becomes part of that formula's graph."""

from collections.abc import Sequence

from nonlin.frontends.base import Array, Frontend
from nonlin.graph.node import FormulaError, Node, check_axis, condition, make, number, substitute
from nonlin.runtime.call import Request, run_checks


class FormulaFrontend(Frontend):
    def evaluate(self, request: Request, values: Sequence[Array], out: Array = None) -> Sequence[Array]:
        forward, program = request.program, request.derived(request.program)
        if out is not None or request.dtype is not None:
            raise FormulaError(f"{forward.name} takes no out= or dtype= in a formula: use its result as it is")
        if forward.spans_rows:
            check_axis(forward.name, request.axis)
        operands = [(condition if role == "mask" else number)(x) for x, role in zip(values, request.roles, strict=True)]
        run_checks(request.checks, values[request.seeds :], self.readable)
        operands = [
            make("restored", x) if request.is_dropped(i) and x.op != "const" else x for i, x in enumerate(operands)
        ]
        outputs = substitute(program.outputs, dict(zip(program.inputs, operands, strict=True)))
        return [self._shaped(request, y, index) for index, y in enumerate(outputs)]

    def _shaped(self, request: Request, y: Node, index: int) -> Node:
        if request.mode == "vjp":
            return make("dropped", y) if request.is_dropped(request.seeds + request.by[index]) else y
        return make("dropped", y) if request.program.per_row[index] and not request.keepdims else y

    def as_array(self, x: Array) -> Array:
        raise FormulaError("packed layouts, Jacobians and the loss need whole arrays: call them outside the formula")


FRONTEND = FormulaFrontend()
