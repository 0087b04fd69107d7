"""Functions along an axis."""

from typing import Any

from nonlin.api.base import Activation
from nonlin.api.jacobian import assemble
from nonlin.frontends import frontend_for
from nonlin.graph.node import number, placeholder, substitute
from nonlin.graph.program import Program
from nonlin.runtime.call import Request, request_for, row_axes

_NEW_AXIS = (..., None, slice(None)), (..., None)  # before the row's axis, for an operand that has it or lacks it


class RowActivation(Activation):
    """A function whose formula reduces along a row. `axis` says which axes make up the row."""

    def _jacobian(self, request: Request, operands: list[Any], by: int) -> Any:
        """(..., n) gives (..., n, n), or (..., n) for a function with one result for each row."""
        frontend, program = frontend_for(operands), request.program
        rank = max(len(frontend.as_array(operand).shape) for operand in operands)
        if row_axes(request.axis, rank) != (rank - 1,):
            raise ValueError("jacobian works over the last axis: move the axis there, or use vjp or jvp")
        if factors := self.definition.extras.get("jacobian"):
            parts = frontend.evaluate(request.on(self.definition.specialised(program.names, factors)), operands)
            return assemble(frontend, *parts)
        rows = program.cached(("jacobian", by), lambda: _rows_of_jacobian(program, by))
        backward = request_for(rows, dtype=request.dtype, checks=tuple([check.shifted(1) for check in request.checks]))
        if program.reduces:
            return frontend.evaluate(backward, (True, *operands))[0]
        spread = [
            x if not (array := frontend.as_array(x)).shape else array[_NEW_AXIS[node.attr.extent == "dropped"]]
            for x, node in zip(operands, program.inputs, strict=True)
        ]
        lead = max((x for x in spread if getattr(x, "ndim", 0)), key=lambda x: x.shape[-1])
        return frontend_for(spread).evaluate(backward, (frontend.identity_mask(lead.shape[-1], lead), *spread))[0]


def _rows_of_jacobian(program: Program, by: int) -> Program:
    """The vjp, with a mask for its cotangent. An identity matrix then gives every row of the Jacobian at once."""
    backward = program.vjp((by,))
    dy, *inputs = backward.inputs
    picked = placeholder("picked", "mask", dy.attr.extent)
    return backward.rewritten([picked, *inputs], substitute(backward.outputs, {dy: number(picked)}))
