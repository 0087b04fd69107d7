"""The class of activations that work along an axis, and their dense Jacobians."""

from typing import Any

from nonlin.api.base import Activation
from nonlin.api.jacobian import assemble
from nonlin.frontends import frontend_for
from nonlin.graph.node import number, placeholder, substitute
from nonlin.graph.ops import depending_on, length
from nonlin.graph.program import Program
from nonlin.runtime.call import Request, request_for, row_axes


class RowActivation(Activation):
    """An activation that works on whole rows, as softmax does. `axis` says which axes make up a row."""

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
        # Each operand gets a new axis before the row's, along which the rows of the identity matrix lie.
        expanded, spanning = [], []
        for x, node in zip(operands, program.inputs, strict=True):
            array = frontend.as_array(x)
            if not array.shape:
                expanded.append(x)
            elif node.attr.extent == "dropped":
                expanded.append(array[..., None])
            else:
                expanded.append(array[..., None, :])
                spanning.append(expanded[-1])
        longest = max(spanning, key=lambda x: x.shape[-1])
        identity = frontend.identity_mask(longest.shape[-1], longest)
        return frontend_for(expanded).evaluate(backward, (identity, *expanded))[0]


def _rows_of_jacobian(program: Program, by: int) -> Program:
    """The vjp, with a mask for its cotangent. An identity matrix then gives every row of the Jacobian at once."""
    backward = program.vjp((by,))
    picked = placeholder("picked", "mask", "row" if program.reduces else "element")
    replacements = dict(zip(backward.inputs, (number(picked), *program.inputs), strict=True))
    (gradient,) = substitute(backward.outputs, replacements)
    if not backward.spans_rows:  # it must still know which of its inputs lack the row's axis
        gradient = depending_on(gradient, length())
    return backward.rewritten([picked, *program.inputs], [gradient])
