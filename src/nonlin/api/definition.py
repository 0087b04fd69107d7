"""What is known about an activation, whatever its parameters are bound to."""

from __future__ import annotations

import importlib
import inspect
import itertools
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, fields
from typing import Any
from weakref import WeakValueDictionary

from nonlin.graph.program import Program
from nonlin.graph.tracing import trace

RESERVED = ("out", "order", "wrt", "layout")
_serial_numbers = itertools.count()
BY_TOKEN: WeakValueDictionary[str, Definition] = WeakValueDictionary()


@dataclass(eq=False)
class Definition:
    """A traced formula with its documentation and promises."""

    program: Program  # every argument is an input, the data first
    signature: inspect.Signature
    defaults: dict[str, float]
    doc: str
    module: str  # where pickle finds it by name
    requires: tuple[str, ...] = ()  # such as "alpha != 0" or "low <= high"
    ulp: float | None = None  # the bound on the value in float32 and float64; None for a user's formula
    rounds_input: bool | str = False  # whether the bound gains 4ε·|x·f′(x)|; a name means "unless that parameter is 1"
    inner: Definition | None = None  # the elementwise function of a gated one
    unbounded: tuple[str, ...] = ()  # the parameters of a built-in that may be infinite
    extras: dict[str, Program] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.token = f"{self.name} {next(_serial_numbers)}"  # stands for this object where only constants can go
        BY_TOKEN[self.token] = self

    @classmethod
    def of(
        cls, formula: Callable[..., Any], name: str, *, parameters: Collection[str] = (), **facts: Any
    ) -> Definition:
        signature = inspect.signature(formula)
        if taken := [argument for argument in signature.parameters if argument in RESERVED]:
            raise ValueError(f"{name} cannot have an argument named {taken[0]!r}, which its methods use: rename it")
        arguments = [argument.replace(annotation=argument.empty) for argument in signature.parameters.values()]
        program = trace(formula, name, parameters=parameters, short=facts.get("ulp") is not None)
        defaults = {
            argument.name: float(argument.default) for argument in arguments if argument.default is not argument.empty
        }
        facts = {"doc": inspect.getdoc(formula) or "", "module": getattr(formula, "__module__", None) or "", **facts}
        return cls(program, inspect.Signature(arguments), defaults, **facts)

    @property
    def name(self) -> str:
        return self.program.name

    def specialised(self, given: Collection[str], program: Program | None = None) -> Program:
        """The program with each parameter that is not given compiled in at its default."""
        general = program or self.program
        omitted = tuple([name for name in general.names if name not in given and name in self.defaults])
        if not omitted:
            return general
        return general.cached(omitted, lambda: general.fixed({name: self.defaults[name] for name in omitted}))

    def __deepcopy__(self, memo: Any) -> Definition:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """By name if it can be imported. Otherwise as its graph, so that lambdas and notebooks pickle too."""
        published = getattr(sys.modules.get(self.module), self.name, None)
        if self.module != "__main__" and getattr(published, "definition", None) is self:
            return find_definition, (self.module, self.name)
        return Definition, tuple(getattr(self, entry.name) for entry in fields(self))


def find_definition(module: str, name: str) -> Definition:
    found: Definition = getattr(importlib.import_module(module), name).definition
    return found
