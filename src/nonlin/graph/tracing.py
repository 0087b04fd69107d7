"""Turn a Python function into a program by calling it on placeholders. Its source text is never read."""

import inspect
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from nonlin.graph.axes import MARKS, settle
from nonlin.graph.float_mode import default_float_mode
from nonlin.graph.node import FormulaError, Input, Node, make, node_budget, number, walk
from nonlin.graph.program import MAX_NODES, Deferred, Program


class Traced(NamedTuple):
    program: Program
    drops: bool  # the result lacks the row's axis


@default_float_mode()
def trace(
    formula: Callable[..., Any], name: str, declared: Mapping[str, Input], *, short: int = 0, defer: bool = False
) -> Traced:
    """Arguments without defaults are data and the rest are parameters, unless they are declared. `axis` is −1.

    `defer` is for a formula that is known to be sound, and to keep the row's axis.
    """
    arguments = inspect.signature(formula).parameters.values()
    values: dict[str, Any] = {
        argument.name: -1 if argument.name == "axis" else make("input", attr=_input(argument, declared))
        for argument in arguments
    }
    inputs = sorted((x for x in values.values() if isinstance(x, Node)), key=lambda x: x.attr.role != "data")
    if not inputs or inputs[0].attr.role != "data":
        raise FormulaError(f"{name} needs an input: give it an argument without a default, as in `lambda x: x * x`")
    positional = [values[argument.name] for argument in arguments if argument.kind != argument.KEYWORD_ONLY]
    keywords = {entry.name: values[entry.name] for entry in arguments if entry.kind == entry.KEYWORD_ONLY}
    if defer:
        return Traced(Deferred(name, inputs, lambda: number(formula(*positional, **keywords)), short=short), False)
    too_large = ValueError(f"{name} has more than {MAX_NODES:,} nodes, the limit for a formula")
    # Scaffolding that is built and dropped does not count, so the budget only stops a runaway early.
    with node_budget(3 * MAX_NODES, too_large):
        try:
            result = formula(*positional, **keywords)
        except AttributeError as error:
            if not isinstance(error.obj, Node):
                raise
            raise FormulaError(
                f"an argument of a formula has no .{error.name}: use arithmetic and the functions of NumPy or PyTorch, "
                "such as np.exp(x) and x.sum(axis=-1, keepdims=True). The dtype and shape follow the caller's arrays"
            ) from error
        except TypeError as error:
            if isinstance(error, FormulaError) or Node.__name__ not in str(error):
                raise
            raise FormulaError(
                f"{name} passes an argument to a function that cannot be compiled ({error}): "
                "use NumPy's elementwise functions and nonlin's own, as in np.exp(x) and nl.sigmoid(x)"
            ) from error
    if not isinstance(result, Node | numbers.Real):
        raise FormulaError(f"{name} must return one value for each element or row, not {type(result).__name__}")
    outputs, drops = [number(result)], False
    nodes = walk(outputs)
    if len(nodes) > MAX_NODES:
        raise too_large
    if {node for node in nodes if node.op == "input"} - set(inputs):
        raise FormulaError(f"{name} uses an argument of another formula: pass that value in as an argument")
    if any(node.op in MARKS for node in nodes):
        inputs, outputs, drops = settle(name, inputs, outputs)
    program = Program(name, inputs, outputs, short=short)
    if not program.spans_rows and ("axis" in values or any(x.attr.extent == "dropped" for x in inputs)):
        raise FormulaError(f"{name} names an axis, but reduces along none: rename `axis`, and add no axes")
    return Traced(program, drops)


def _input(argument: inspect.Parameter, declared: Mapping[str, Input]) -> Input:
    if argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
        raise FormulaError(f"a formula cannot take {argument}: name each argument")
    if argument.name in declared:
        return declared[argument.name]
    if argument.default is argument.empty:
        return Input(argument.name)
    if not isinstance(argument.default, numbers.Real):
        raise FormulaError(
            f"the default of {argument.name} must be a number, not {type(argument.default).__name__}: "
            "give an array through .bind(), and any other option through a closure"
        )
    return Input(argument.name, "parameter")
