"""Functions along an axis."""

from typing import Any

from nonlin.api.base import Activation
from nonlin.api.dynamo import one_node
from nonlin.api.jacobian import assemble, check_size
from nonlin.frontends import frontend_for
from nonlin.frontends.base import Rows
from nonlin.graph.program import Program


class RowActivation(Activation):
    """A function of `scale·x + bias` along an axis, over the entries where `where` is true."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if self.bound:  # the shortcuts know only the last axis, and no None
            self._forward = Program("", (), ())

    @one_node
    def jacobian(self, /, *args: Any, **options: Any) -> Any:
        """The dense Jacobian over the last axis: (..., n) gives (..., n, n), or (..., n) for logsumexp.

        More than 2³¹ entries are refused.
        """
        program, operands, rows = self.resolve(args, options)
        frontend = frontend_for(operands)
        check_size(frontend, program, operands)
        rank = max(len(frontend.as_array(operand).shape) for operand in operands)
        if rows is not None and rows.axes(rank) != (rank - 1,):
            raise ValueError("jacobian works over the last axis: move the axis there, or use vjp or jvp")
        factors = self.definition.specialised(program.names, self.definition.extras["jacobian"])
        parts = frontend.evaluate(factors, operands, Rows())
        return parts[0] if program.reduces else assemble(frontend, *parts)
