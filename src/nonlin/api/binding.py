"""Match the arguments of a call to the inputs of a program. That is worked out once for each form of call."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from nonlin.api.definition import Definition
from nonlin.api.requirements import check_parameters
from nonlin.frontends.base import Array, Rows
from nonlin.graph.program import Program

_LAST_AXIS = Rows()


def suggestion(typed: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(typed, list(known), n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""


def check_names(function: str, names: Iterable[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            choices = f"It has {', '.join(known)}." if known else "It has none."
            raise TypeError(f"{function} has no parameter {name!r}. {choices}{suggestion(name, known)}")


class Binding:
    """Serves every call with these keywords and types of argument. Parameters in `needed` stay inputs if omitted."""

    def __init__(
        self,
        definition: Definition,
        bound: Mapping[str, Any],
        args: Sequence[Any],
        options: Mapping[str, Any],
        needed: Sequence[str],
    ) -> None:
        title, arguments = f"{definition.name}{definition.signature}", definition.signature.parameters
        positional = [name for name, entry in arguments.items() if entry.kind != entry.KEYWORD_ONLY]
        if len(args) > len(positional):
            raise TypeError(f"{title} got {len(args)} positional arguments")
        check_names(definition.name, options, list(arguments))
        if twice := [name for name in positional[: len(args)] if name in options]:
            raise TypeError(f"{definition.name} got two values for {twice[0]}")

        # Each value has a place in (*args, *options.values(), *self._presets). The first place of a name wins.
        presets = [
            *bound.items(),
            *((name, definition.defaults[name]) for name in needed if name in definition.defaults),
        ]
        places: dict[str, int] = {}
        entries = [*zip(positional, args, strict=False), *options.items(), *presets]
        for place, (name, value) in enumerate(entries):
            if not (value is None and arguments[name].default is None and name in needed):
                places.setdefault(name, place)
        given = {
            name
            for name, place in places.items()
            if entries[place][1] is not None or arguments[name].default is not None
        }
        self._definition, self._presets = definition, tuple(value for _, value in presets)
        self._program = program = definition.specialised(given)
        if missing := [name for name in program.names if name not in given]:
            raise TypeError(f"{title} is missing {' and '.join(missing)}")
        self._operands = [places[name] for name in program.names]
        parameters = [name for name, role in zip(program.names, program.roles, strict=True) if role == "parameter"]
        self._integers = [program.names.index(name) for name in parameters if type(entries[places[name]][1]) is int]
        self._checked = [(name, places[name]) for name in parameters if places[name] < len(args) + len(options)]
        if self._checked and definition.requires:  # a requirement may relate a new value to a bound one
            self._checked = [(name, places[name]) for name in parameters]
        self._axis, self._keepdims = places.get("axis"), places.get("keepdims")

    def apply(self, values: tuple[Any, ...]) -> tuple[Program, tuple[Array, ...], Rows | None]:
        """The program, its operands and its axis, from the positional and then the keyword arguments."""
        values += self._presets
        if self._checked:
            check_parameters(self._definition, {name: values[place] for name, place in self._checked})
        operands = [values[place] for place in self._operands]
        for index in self._integers:
            operands[index] = float(operands[index])
        rows = None
        if self._program.spans_rows:
            axis = -1 if self._axis is None else values[self._axis]
            keepdims = self._keepdims is not None and bool(values[self._keepdims])
            rows = _LAST_AXIS if type(axis) is int and axis == -1 and not keepdims else Rows(axis, keepdims)
        return self._program, tuple(operands), rows
