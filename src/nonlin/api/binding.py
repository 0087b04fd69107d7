"""Match the arguments of a call to a request and its operands, once for each set of keywords and argument types."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from nonlin.api.definition import Definition
from nonlin.api.requirements import checks_of
from nonlin.frontends import frontend_for
from nonlin.frontends.wrappers import is_variable, unwrap_variable
from nonlin.graph.node import Node
from nonlin.graph.program import Program
from nonlin.runtime.call import Mode, Request, dtype_name, request_for
from nonlin.runtime.checks import fitted_checks, run_checks

_SETTINGS = ("axis", "keepdims", "dtype")


class Purpose(NamedTuple):
    """What a method of an activation computes: its value, an elementwise derivative, a vjp or a jvp."""

    mode: Mode = "value"
    order: int = 0  # of an elementwise derivative
    wrt: tuple[str, ...] = ()
    outputs: tuple[int, ...] = (0,)  # for a vjp, the results that have a cotangent

    @property
    def seeds(self) -> int:
        """The number of cotangents or tangents that come before the arguments."""
        return len(self.outputs) if self.mode == "vjp" else len(self.wrt)


def suggestion(typed: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known names, to end an error with. It is empty if none is near."""
    nearest = difflib.get_close_matches(typed, list(known), n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""


def check_names(function: str, names: Iterable[str], known: Sequence[str]) -> None:
    """Raise TypeError for a keyword that is not known. Every call takes `dtype`."""
    for name in names:
        if name not in known and name != "dtype":
            choices = f"It has {', '.join(known)}." if known else "It has none."
            raise TypeError(f"{function} has no parameter {name!r}. {choices}{suggestion(name, known)}")


def check_type(function: str, name: str, role: str, value: Any) -> None:
    """Raise TypeError for a Python value that an input with this role cannot take."""
    if role != "data" and (isinstance(value, str | bytes | complex) or value is None):
        raise TypeError(f"{function}, argument {name}: expected real numbers, not {value!r}")
    if role == "index" and isinstance(value, float | bool):
        raise TypeError(f"{function}, argument {name}: expected integers, not {value!r}")


def refuse_shape(function: str, name: str, value: Any) -> None:
    """PyTorch's norms take a shape where ours take the weight, and a shape would broadcast as a weight."""
    if isinstance(value, list | tuple) and value and all(isinstance(size, Integral | Node) for size in value):
        raise TypeError(
            f"{function}, argument {name}: {value!r} looks like PyTorch's normalized_shape. Leave it out and pass "
            f"axis=, or pass an array as the {name}"
        )


def check_bound(definition: Definition, bound: Mapping[str, Any]) -> None:
    """Refuse the bound values that no call could take. A call in float32 may still refuse some that pass."""
    inputs = {x.attr.name: x.attr for x in definition.program.inputs}
    given = {name: unwrap_variable(value) for name, value in bound.items() if name in inputs}
    given = {name: value for name, value in given.items() if value is not None or name not in definition.if_none}
    for name, value in given.items():
        check_type(definition.name, name, inputs[name].role, value)
        if inputs[name].accepts == "no shape":
            refuse_shape(definition.name, name, value)
    checks = checks_of(definition.name, definition.requirements, list(given), definition.defaults)
    run_checks(fitted_checks(checks, "float64"), list(given.values()), lambda x: frontend_for((x,)).readable(x))


def _argument_names(definition: Definition, count: int, keywords: Iterable[str]) -> list[str]:
    """The name of each argument of a call with `count` positional ones and these keywords."""
    arguments = definition.signature.parameters
    positional = [name for name, entry in arguments.items() if entry.kind != entry.KEYWORD_ONLY]
    if count > len(positional):
        raise TypeError(f"{definition.name}{definition.signature} got {count} positional arguments")
    names = [*positional[: max(count, 0)], *map(definition.own_name, keywords)]
    check_names(definition.name, [name for name in names if name != "out"], list(arguments))
    if len(set(names)) < len(names):
        raise TypeError(f"{definition.name} got two values for {max(names, key=names.count)}")
    return names


def _require_all_inputs(definition: Definition, purpose: Purpose, missing: Sequence[str]) -> None:
    if missing:
        hints = {"value": "", "vjp": ": vjp takes dy first", "jvp": ": jvp takes the tangent first"}
        called = f"{definition.name}{definition.signature}"
        raise TypeError(f"{called} is missing {' and '.join(missing)}{hints[purpose.mode]}")


def _request(definition: Definition, purpose: Purpose, program: Program) -> Request:
    """The request before any setting, such as the axis, is applied."""
    checks = program.cached(
        "checks", lambda: checks_of(definition.name, definition.requirements, program.names, definition.defaults)
    )
    by = tuple(map(program.names.index, purpose.wrt))
    if purpose.mode == "vjp":
        program = program.select(purpose.outputs)
    if purpose.order:
        program = program.derivative(purpose.order)
    return request_for(program, mode=purpose.mode, by=by, checks=checks)


class Binding:
    """How the values of a call become a request and its operands. It serves all calls with these keywords and types.

    A position counts in (*args, *options.values(), *bound.values(), *self.defaults). A name's first position wins.
    """

    def __init__(
        self,
        definition: Definition,
        bound: Mapping[str, Any],
        purpose: Purpose,
        args: Sequence[Any],
        options: Mapping[str, Any],
    ) -> None:
        arguments, seeds = definition.signature.parameters, purpose.seeds
        names = _argument_names(definition, len(args) - seeds, options)
        # A parameter that is differentiated by is an operand, even at its default. Any other default is compiled in.
        defaults = {name: definition.defaults[name] for name in purpose.wrt if name in definition.defaults}
        defaults |= {name: arguments[name].default for name in _SETTINGS if name in arguments}
        values = (*args, *options.values(), *bound.values(), *defaults.values())

        positions: dict[str, int] = {}
        for position, name in enumerate([*names, *bound, *defaults], seeds):
            if name not in purpose.wrt or not definition.is_omitted(name, values[position]):
                positions.setdefault(name, position)
        positions = {name: at for name, at in positions.items() if not definition.is_omitted(name, values[at])}
        given_none = {name for name, at in positions.items() if values[at] is None and name not in purpose.wrt}
        nones = tuple([name for name in definition.if_none if name in given_none])
        program = definition.specialised(positions.keys() - nones, nones=nones)
        _require_all_inputs(definition, purpose, [name for name in program.names if name not in positions])
        for name, role in zip(program.names, program.roles, strict=True):
            check_type(definition.name, name, role, values[positions[name]])

        self.defaults = tuple(defaults.values())
        self.operands = [*range(seeds), *(positions[name] for name in program.names)]  # the position of each
        self.out = positions.get("out")
        self._settings = [(name, positions[name]) for name in _SETTINGS if name in positions]
        self._request = _request(definition, purpose, program)

        # The operands that need more work in each call, by their index among the operands.
        self._integers: list[int] = []
        self._variables: list[int] = []
        self._possible_shapes: list[int] = []
        no_shapes = [x.attr.name for x in program.inputs if x.attr.accepts == "no shape"]
        is_in_formula = Node in map(type, values)  # which refuses a variable, since it would freeze its value
        for index, position in enumerate(self.operands):
            value = values[position]
            if type(value) is int and self._request.roles[index] != "mask":
                self._integers.append(index)
            elif is_variable(value) and not is_in_formula:
                self._variables.append(index)
            elif isinstance(value, list | tuple) and self._request.names[index] in no_shapes:
                self._possible_shapes.append(index)

    def apply(self, values: tuple[Any, ...]) -> tuple[Request, list[Any], Any]:
        """The request, its operands and `out`, from the positional, keyword and bound values of a call."""
        values += self.defaults
        operands, request = [values[position] for position in self.operands], self._request
        for index in self._integers:
            operands[index] = float(operands[index])
        for index in self._variables:
            operands[index] = unwrap_variable(operands[index])
        for index in self._possible_shapes:
            refuse_shape(request.program.name, request.names[index], operands[index])
        if self._settings:
            request = request.changed(**{name: _setting(name, values[position]) for name, position in self._settings})
        return request, operands, None if self.out is None else values[self.out]


def _setting(name: str, value: Any) -> Any:
    """The value of a setting as a plain Python object, which can be part of a cache key."""
    if name == "axis":
        return _axis(value)
    return bool(value) if name == "keepdims" else dtype_name(value)


def _axis(value: Any) -> Any:
    """A float is refused here, since as a key it would pass for an int that it equals."""
    if value is None or isinstance(value, str) or type(value) is int:
        return value
    if isinstance(value, tuple | list):
        return tuple(map(_axis, value))
    try:
        return value.__index__()
    except (AttributeError, TypeError):
        raise TypeError(f"axis must be an int, a tuple of ints or None, not {value!r}") from None
