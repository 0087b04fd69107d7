"""Turn a Python function into a program by calling it on placeholders. Its source text is never read."""

import inspect
import numbers
from collections.abc import Callable, Collection
from typing import Any

from nonlin.graph.float_mode import default_float_mode
from nonlin.graph.node import FormulaError, Node, Role, node_budget, number, placeholder, walk
from nonlin.graph.program import Program

MAX_NODES = 100_000


@default_float_mode()
def trace(formula: Callable[..., Any], name: str, *, parameters: Collection[str] = (), short: bool = False) -> Program:
    """Arguments without defaults are data, unless they are listed in `parameters`. The rest are parameters."""
    arguments = inspect.signature(formula).parameters.values()
    inputs = {argument.name: placeholder(argument.name, _role(argument, parameters)) for argument in arguments}
    if not any(node.attr.role == "data" for node in inputs.values()):
        raise FormulaError(f"{name} needs an input: give it an argument without a default, as in `lambda x: x * x`")
    positional = [inputs[argument.name] for argument in arguments if argument.kind != argument.KEYWORD_ONLY]
    keywords = {
        argument.name: inputs[argument.name] for argument in arguments if argument.kind == argument.KEYWORD_ONLY
    }
    too_large = ValueError(f"{name} has more than {MAX_NODES:,} nodes, the limit for a formula")
    # Scaffolding that is built and dropped does not count, so the budget only stops a runaway early.
    with node_budget(3 * MAX_NODES, too_large):
        try:
            result = formula(*positional, **keywords)
        except TypeError as error:
            if isinstance(error, FormulaError) or Node.__name__ not in str(error):
                raise
            raise FormulaError(
                f"{name} passes an argument to a function that cannot be compiled ({error}): "
                "use NumPy's elementwise functions and nonlin's own, as in np.exp(x) and nl.sigmoid(x)"
            ) from error
    if not isinstance(result, Node | numbers.Real):
        raise FormulaError(f"{name} must return one value for each element, not {type(result).__name__}")
    output = number(result)
    nodes = walk([output])
    if len(nodes) > MAX_NODES:
        raise too_large
    if {node for node in nodes if node.op == "input"} - set(inputs.values()):
        raise FormulaError(f"{name} uses an argument of another formula: pass that value in as an argument")
    return Program(name, sorted(inputs.values(), key=lambda node: node.attr.role != "data"), [output], short=short)


def _role(argument: inspect.Parameter, parameters: Collection[str]) -> Role:
    if argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
        raise FormulaError(f"a formula cannot take {argument}: name each argument")
    if argument.default is argument.empty:
        return "parameter" if argument.name in parameters else "data"
    if not isinstance(argument.default, numbers.Real):
        raise FormulaError(
            f"the default of {argument.name} must be a number, not {type(argument.default).__name__}: "
            "give an array through .bind(), and any other option through a closure"
        )
    return "parameter"
