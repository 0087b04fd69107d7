"""Turn a Python function into a program by calling it on placeholders. Its source text is never read."""

import inspect
import numbers
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

from nonlin.graph import advice
from nonlin.graph.float_mode import default_float_mode
from nonlin.graph.marks import MARKS, infer, is_widened, without_marks
from nonlin.graph.node import (
    NUMPY_FUNCTIONS,
    TORCH_FUNCTIONS,
    DTypeOf,
    FormulaError,
    Input,
    Node,
    make,
    node_budget,
    number,
    walk,
)
from nonlin.graph.program import MAX_NODES, Deferred, Program, Returns

_LIBRARIES = ("numpy", "scipy", "torch", "jax", "keras", "sklearn")
_is_untrusted: ContextVar[bool] = ContextVar("is_untrusted", default=False)


class Traced(NamedTuple):
    program: Program
    drops_axis: bool = False  # some result lacks the row's axis
    requires: Sequence[str] = ()  # what the formula needs of its arguments, in the notation of `api.requirements`


def is_tracing_user_formula() -> bool:
    """Whether the formula in hand may pass anything to the activations that it calls. A built-in checks its own."""
    return _is_untrusted.get()


@contextmanager
def _trusting(is_trusted: bool) -> Iterator[None]:
    token = _is_untrusted.set(not is_trusted)
    try:
        yield
    finally:
        _is_untrusted.reset(token)


@default_float_mode()
def trace(
    formula: Callable[..., Any],
    name: str,
    declared: Mapping[str, Input],
    *,
    short: int = 0,
    defer: bool = False,
    is_trusted: bool = False,
) -> Traced:
    """Arguments without defaults are data and the rest are parameters, unless they are declared. `axis` is −1.

    `is_trusted` is for a formula whose own requirements cover those of the activations that it calls. `defer` is for a
    trusted one with a single float result that keeps the row's axis: it is traced at its first use.
    """
    arguments = inspect.signature(formula).parameters.values()
    values: dict[str, Any] = {
        argument.name: -1 if argument.name == "axis" else make("input", attr=_input(argument, declared))
        for argument in arguments
    }
    inputs = _data_first(name, [x for x in values.values() if isinstance(x, Node)])
    positional = [values[argument.name] for argument in arguments if argument.kind != argument.KEYWORD_ONLY]
    keywords = {entry.name: values[entry.name] for entry in arguments if entry.kind == entry.KEYWORD_ONLY}
    call = partial(formula, *positional, **keywords)
    if defer:
        return Traced(Deferred(name, inputs, partial(_build_deferred, call), short=short))
    too_large = ValueError(f"{name} has more than {MAX_NODES:,} nodes, the limit for a formula")
    # Scaffolding that is built and dropped does not count, so the budget only stops a runaway early.
    with node_budget(3 * MAX_NODES, too_large), _trusting(is_trusted), _explaining_errors(name):
        result = call()
    parts = _parts_of(name, result)
    outputs = list(map(number, parts))
    nodes = walk(outputs)
    if sum(node.op not in MARKS for node in nodes) > MAX_NODES:
        raise too_large
    if {node for node in nodes if node.op == "input"} - set(inputs):
        raise FormulaError(f"{name} uses an argument of another formula: pass that value in as an argument")
    inferred = infer(name, inputs, outputs)
    returns = _returns(parts, inferred.lacks_axis, is_tuple=isinstance(result, tuple))
    program = Program(name, _data_first(name, inferred.inputs), inferred.outputs, short=short, returns=returns)
    if not program.spans_rows and ("axis" in values or any(x.attr.extent == "dropped" for x in inferred.inputs)):
        raise FormulaError(f"{name} names an axis, but reduces along none: rename `axis`, and add no axes")
    return Traced(program, any(inferred.lacks_axis), inferred.requires)


def _build_deferred(call: Callable[[], Any]) -> Node:
    with _trusting(True):
        return without_marks([number(call())])[0]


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


def _data_first(name: str, inputs: Sequence[Node]) -> list[Node]:
    if not any(x.attr.role == "data" for x in inputs):
        raise FormulaError(f"{name} needs an input: give it an argument without a default, as in `lambda x: x * x`")
    return sorted(inputs, key=lambda x: x.attr.role != "data")


def _parts_of(name: str, result: Any) -> Sequence[Any]:
    parts = result if isinstance(result, tuple) and result else [result]
    for part in parts:
        if not isinstance(part, Node | numbers.Real):
            found = type(part).__name__ if part is result else f"a tuple that holds a {type(part).__name__}"
            raise FormulaError(f"{name} must return one value for each element or row, or a tuple of them, not {found}")
    return parts


def _returns(parts: Sequence[Any], lacks_axis: Sequence[bool], *, is_tuple: bool) -> Returns:
    integer, widened, keeps_axis, reads = [], [], [], []
    for index, part in enumerate(parts):
        if isinstance(part, Node) and part.op == "integer":
            integer.append(index)
        elif is_widened(number(part)):
            widened.append(index)
        if any(lacks_axis) and not lacks_axis[index]:
            keeps_axis.append(index)
        if is_tuple:
            nodes = walk([number(part)], lambda node: () if node.op == "length_of" else node.args)
            reads.append(tuple([node.attr.name for node in nodes if node.op == "input"]))
    return Returns(is_tuple, tuple(integer), tuple(widened), tuple(keeps_axis), tuple(reads))


def _is_public(module: str, name: str) -> bool:
    """Whether users could have called this function of a module. JAX defines all of its own in private modules."""
    package = ".".join(takewhile(lambda part: not part.startswith("_"), module.split(".")))
    return not name.startswith("_") and hasattr(sys.modules.get(module if package == "jax" else package), name)


def _library_call(error: Exception) -> tuple[str, str | None] | None:
    """The library in whose own code the error arose, and the function that the formula called there, if that shows."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    calls = [(frame.f_globals.get("__name__", ""), frame.f_code.co_name) for frame in frames]
    calls = [(module, name) for module, name in calls if module.partition(".")[0] in _LIBRARIES]
    if jitted := re.search(r"argument to <function (\w+).* as an abstract array", str(error)):  # JAX hides its frames
        return "jax", jitted[1]
    if not calls or any(name == "handle_torch_function" for _, name in calls):  # PyTorch handed the call to us whole
        return None
    public = [name for module, name in calls if _is_public(module, name)]
    return calls[0][0].partition(".")[0], public[0] if public else None


def _explanation(name: str, error: Exception) -> str | None:
    """What to write instead, if the error came from giving a placeholder to code that cannot take one."""
    is_missing_attribute = isinstance(error, AttributeError) and isinstance(error.obj, Node)
    if DTypeOf.__name__ in str(error):
        return advice.NO_LIMITS_OF_DTYPES
    if not (is_missing_attribute or isinstance(error, FormulaError) or Node.__name__ in str(error)):
        return None
    known = [*NUMPY_FUNCTIONS, *TORCH_FUNCTIONS]
    library, function = _library_call(error) or (None, None)
    if function:
        return f"{library}'s {function} is not available in a formula: {advice.alternative(function, known)}"
    if library and library != "torch":  # a module of PyTorch's only passes on an error that says enough
        return f"{name} calls a function of {library} that is not available in a formula: {advice.alternative('', ())}"
    if isinstance(error, AttributeError):
        return f"an argument of a formula has no .{error.name}: {advice.alternative(str(error.name), known)}"
    if isinstance(error, FormulaError):
        return None
    return (
        f"{name} passes an argument to a function that cannot be compiled ({error}): "
        "use NumPy's elementwise functions and nonlin's own, as in np.exp(x) and nl.sigmoid(x)"
    )


@contextmanager
def _explaining_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, AttributeError, ValueError) as error:
        if (explanation := _explanation(name, error)) is None:
            raise
        raise FormulaError(explanation) from error
