"""An activation that is called inside another formula becomes part of that formula's graph."""

from collections.abc import Sequence

from nonlin.frontends.base import Array, Frontend, Rows
from nonlin.graph.node import FormulaError, number, substitute
from nonlin.graph.program import Program


class FormulaFrontend(Frontend):
    def evaluate(
        self, program: Program, operands: Sequence[Array], rows: Rows | None = None, out: Array = None
    ) -> tuple[Array, ...]:
        if rows is not None:
            raise FormulaError(f"a formula is elementwise: call {program.name} outside it, and pass the result in")
        if out is not None:
            raise FormulaError(f"{program.name} takes no out= in a formula: use its result")
        return tuple(substitute(program.outputs, dict(zip(program.inputs, map(number, operands), strict=True))))

    def as_array(self, x: Array) -> Array:
        raise FormulaError("packed layouts and Jacobians need whole arrays: call them outside the formula")

    def gradients(
        self, program: Program, by: tuple[int, ...], dy: Array, operands: Sequence[Array], rows: Rows | None = None
    ) -> tuple[Array, ...]:
        return self.evaluate(program.vjp(by), (dy, *operands), rows)


FRONTEND = FormulaFrontend()
