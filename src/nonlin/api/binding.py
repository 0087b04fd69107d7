"""Match the arguments of a call to a request and its operands. That is worked out once for each form of call."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from nonlin.api.definition import Definition
from nonlin.api.requirements import checks_of
from nonlin.frontends import frontend_for
from nonlin.frontends.wrappers import is_variable, unwrap_variable
from nonlin.graph.node import Node
from nonlin.runtime.call import Mode, Request, dtype_name, request_for
from nonlin.runtime.checks import fitted_checks, run_checks

_SETTINGS = ("axis", "keepdims", "dtype")


class Purpose(NamedTuple):
    """What a method computes."""

    mode: Mode = "value"
    order: int = 0  # of an elementwise derivative
    wrt: tuple[str, ...] = ()
    outputs: tuple[int, ...] = (0,)  # for a vjp, the results that have a cotangent

    @property
    def seeds(self) -> int:
        """The cotangents or tangents that come before the arguments."""
        return len(self.outputs) if self.mode == "vjp" else len(self.wrt)


def suggestion(typed: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(typed, list(known), n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""


def check_names(function: str, names: Iterable[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known and name != "dtype":
            choices = f"It has {', '.join(known)}." if known else "It has none."
            raise TypeError(f"{function} has no parameter {name!r}. {choices}{suggestion(name, known)}")


def check_type(function: str, name: str, role: str, value: Any) -> None:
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


class Binding:
    """Serves every call with these keywords and types of argument.

    Each value has a place in (*args, *options.values(), *bound.values(), *self.defaults). A name's first place wins.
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
        positional = [name for name, entry in arguments.items() if entry.kind != entry.KEYWORD_ONLY]
        if len(args) - seeds > len(positional):
            raise TypeError(f"{definition.name}{definition.signature} got {len(args) - seeds} positional arguments")
        names = [*positional[: len(args) - seeds], *map(definition.own_name, options)]
        check_names(definition.name, [name for name in names if name != "out"], list(arguments))
        if len(set(names)) < len(names):
            raise TypeError(f"{definition.name} got two values for {max(names, key=names.count)}")

        defaults = {name: definition.defaults[name] for name in purpose.wrt if name in definition.defaults}
        defaults |= {name: arguments[name].default for name in _SETTINGS if name in arguments}
        values = (*args, *options.values(), *bound.values(), *defaults.values())
        places: dict[str, int] = {}
        for place, name in enumerate([*names, *bound, *defaults], seeds):
            if name not in purpose.wrt or not definition.is_omitted(name, values[place]):
                places.setdefault(name, place)
        places = {name: place for name, place in places.items() if not definition.is_omitted(name, values[place])}
        nones = tuple([name for name in definition.if_none if name in places and values[places[name]] is None])
        places = {name: place for name, place in places.items() if name not in nones}
        program = definition.specialised(places, nones=nones)
        if missing := [name for name in program.names if name not in places]:
            hint = f": {purpose.mode} takes {'dy' if purpose.mode == 'vjp' else 'the tangent'} first" if seeds else ""
            raise TypeError(f"{definition.name}{definition.signature} is missing {' and '.join(missing)}{hint}")
        for name, role in zip(program.names, program.roles, strict=True):
            check_type(definition.name, name, role, values[places[name]])

        self.defaults, self.out = tuple(defaults.values()), places.get("out")
        self.operands = [*range(seeds), *(places[name] for name in program.names)]
        roles = ("data",) * seeds + program.roles
        self._integers = [i for i, at in enumerate(self.operands) if type(values[at]) is int and roles[i] != "mask"]
        is_in_formula = Node in map(type, values)  # which refuses a variable, since it would freeze it
        self._variables = [i for i, at in enumerate(self.operands) if is_variable(values[at]) and not is_in_formula]
        self._sequences = [  # which must not be shapes
            (index, x.attr.name)
            for index, x in enumerate(program.inputs, seeds)
            if x.attr.accepts == "no shape" and isinstance(values[self.operands[index]], list | tuple)
        ]
        self._settings = [(name, places[name]) for name in _SETTINGS if name in places]
        checks = program.cached(
            "checks", lambda: checks_of(definition.name, definition.requirements, program.names, definition.defaults)
        )
        if purpose.mode == "vjp":
            program = program.select(purpose.outputs)
        self._request = request_for(
            program.derivative(purpose.order) if purpose.order else program,
            mode=purpose.mode,
            by=tuple(map(program.names.index, purpose.wrt)),
            checks=checks,
        )

    def apply(self, values: tuple[Any, ...]) -> tuple[Request, list[Any], Any]:
        """The request, its operands and `out`, from the values up to the bound ones."""
        values += self.defaults
        operands, request = [values[place] for place in self.operands], self._request
        for index in self._integers:
            operands[index] = float(operands[index])
        for index in self._variables:
            operands[index] = unwrap_variable(operands[index])
        for index, name in self._sequences:
            refuse_shape(request.program.name, name, operands[index])
        if self._settings:
            request = request.changed(**{name: _plain(name, values[place]) for name, place in self._settings})
        return request, operands, None if self.out is None else values[self.out]


def _plain(setting: str, value: Any) -> Any:
    """Something that can be a key. A float must not pass for an int that it equals."""
    if setting != "axis":
        return bool(value) if setting == "keepdims" else dtype_name(value)
    if value is None or type(value) in (int, str):
        return value
    if isinstance(value, tuple | list):
        return tuple([_plain(setting, axis) for axis in value])
    try:
        return value if isinstance(value, str) else value.__index__()
    except (AttributeError, TypeError):
        raise TypeError(f"axis must be an int, a tuple of ints or None, not {value!r}") from None
