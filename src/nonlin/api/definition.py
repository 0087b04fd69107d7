"""The definition of an activation: its program, signature and promises, whatever its parameters are bound to."""

from __future__ import annotations

import importlib
import inspect
import itertools
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from nonlin.api.requirements import Requirement, finite_parameter, parse_requirement
from nonlin.frontends.base import BUILT_IN_DEFINITIONS
from nonlin.graph.node import Input, Operand
from nonlin.graph.program import Program
from nonlin.graph.tracing import trace

RESERVED = ("out", "order", "wrt", "layout", "dtype")
SYNONYMS = {"dim": "axis", "keepdim": "keepdims"}
_serial_numbers = itertools.count()
BY_TOKEN: WeakValueDictionary[str, Definition] = WeakValueDictionary()


class RowBound(NamedTuple):
    """The bound of a function along an axis, in float32 and float64."""

    text: str
    # From float64 inputs and results, and the named parameters: the ULPs allowed, and an absolute error in units of ε.
    allowance: Callable[..., tuple[Any, Any]]
    parameters: tuple[str, ...] = ()


def plain_signature(formula: Callable[..., Any]) -> inspect.Signature:
    """The signature of a formula, without its annotations."""
    arguments = inspect.signature(formula).parameters.values()
    return inspect.Signature([argument.replace(annotation=argument.empty) for argument in arguments])


def keyword(name: str, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)


@dataclass(eq=False)
class Definition:
    """A traced formula with its documentation and promises."""

    program: Program  # every argument is an input, the data first
    signature: inspect.Signature
    defaults: dict[str, float]
    doc: str
    module: str  # where pickle finds it by name
    requires: tuple[str | Requirement, ...] = ()  # such as "alpha != 0" or "low <= high"
    ulp: float | None = None  # the bound on the value in float32 and float64; None for a user's formula
    rounds_input: bool | str = False  # whether the bound gains 4ε·|x·f′(x)|; a name means "unless that parameter is 1"
    inner: Definition | None = None  # the elementwise function of a gated one
    unbounded: tuple[str, ...] = ()  # the parameters of a built-in that may be infinite
    extras: dict[str, Program] = field(default_factory=dict)
    bound: RowBound | None = None
    per_entry: tuple[str, ...] = ()  # the parameters whose arrays are like data, in that they may hold anything
    if_none: dict[str, Operand] = field(default_factory=dict)  # what None means for a parameter with another default

    def __post_init__(self) -> None:
        self.token = f"{self.name} {next(_serial_numbers)}"  # stands for this object where only constants can go
        BY_TOKEN[self.token] = self
        if self.ulp is not None:
            BUILT_IN_DEFINITIONS.add(self)

    @classmethod
    def of(
        cls,
        formula: Callable[..., Any],
        name: str,
        *,
        declared: Iterable[Input] = (),
        neutral: Mapping[str, float] | None = None,
        defer: bool = False,
        **facts: Any,
    ) -> Definition:
        """Trace a formula. `facts` are fields of the definition, and `neutral` has what a default of None means.

        A formula with an error bound or with requirements of its own is trusted to pass only meaningful parameters to
        the activations that it calls.
        """
        arguments, neutral = plain_signature(formula).parameters, neutral or {}
        inputs = {name: Input(name, "parameter") for name in neutral} | {entry.name: entry for entry in declared}
        is_built_in = facts.get("ulp") is not None
        is_trusted = is_built_in or "requires" in facts
        traced = trace(formula, name, inputs, short=2 if is_built_in else 0, defer=defer, is_trusted=is_trusted)
        program = traced.program
        added = []
        if not defer and program.spans_rows and "axis" not in arguments:
            added.append(keyword("axis", -1))
        if traced.drops_axis:
            added.append(keyword("keepdims", False))
        reserved = [*RESERVED, *[entry.name for entry in added]]
        if taken := [argument for argument in arguments if argument in reserved]:
            raise ValueError(f"{name} cannot have an argument named {taken[0]!r}, which its methods use: rename it")
        stated = {name: entry.default for name, entry in arguments.items() if entry.default is not entry.empty}
        defaults = {name: float(value) for name, value in {**stated, **neutral}.items() if name != "axis"}
        signature = inspect.Signature([*arguments.values(), *added])
        facts["requires"] = (*facts.get("requires", ()), *traced.requires)
        facts = {"doc": inspect.getdoc(formula) or "", "module": getattr(formula, "__module__", None) or "", **facts}
        return cls(program, signature, defaults, **facts)

    @cached_property
    def requirements(self) -> list[Requirement]:
        """All that a call checks: that each parameter is a number in range, and then `requires`."""
        general = self.program
        parameters = [name for name, role in zip(general.names, general.roles, strict=True) if role == "parameter"]
        finite = [
            finite_parameter(
                name, may_be_infinite=self.ulp is None or name in self.unbounded, spares_arrays=name in self.per_entry
            )
            for name in parameters
        ]
        return [*finite, *(parse_requirement(entry) if isinstance(entry, str) else entry for entry in self.requires)]

    def rounds(self, parameters: Mapping[str, Any]) -> bool:
        """Whether the input is rounded first, with these parameters in the place of the defaults."""
        name = self.rounds_input
        return bool(np.any(parameters.get(name, self.defaults[name]) != 1)) if isinstance(name, str) else name

    def own_name(self, name: str) -> str:
        """The argument that a keyword stands for: PyTorch's `dim` and `keepdim` mean `axis` and `keepdims`."""
        own = self.signature.parameters
        return SYNONYMS[name] if name not in own and SYNONYMS.get(name) in own else name

    def is_omitted(self, name: str, value: Any) -> bool:
        """Whether this value is the same as leaving the argument out: None, where the default is None too."""
        default = getattr(self.signature.parameters.get(name), "default", None)
        return value is None and default is None and name != "axis"

    @property
    def name(self) -> str:
        return self.program.name

    def specialised(
        self, given: Collection[str], program: Program | None = None, *, nones: tuple[str, ...] = ()
    ) -> Program:
        """The program with each parameter that is not given compiled in: at its default, or as None if in `nones`."""
        general = program or self.program
        omitted = tuple([name for name in general.names if name not in given and name in self.defaults])
        if not omitted:
            return general

        def build() -> Program:
            if self.ulp is None and general.spans_rows:  # refuse a user's formula as if each default had been passed
                general.sharing(tuple(map(general.names.index, omitted)))
            values = {name: self.if_none[name] if name in nones else self.defaults[name] for name in omitted}
            return general.fixed(values)

        return general.cached(("specialised", omitted, nones), build)

    def __deepcopy__(self, memo: Any) -> Definition:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle by name if it can be imported, and else as its graph, so that lambdas and notebooks pickle too."""
        published = getattr(sys.modules.get(self.module), self.name, None)
        if self.module != "__main__" and getattr(published, "definition", None) is self:
            return find_definition, (self.module, self.name)
        return Definition, tuple(getattr(self, entry.name) for entry in fields(self))


def find_definition(module: str, name: str) -> Definition:
    """Import a definition. Pickles name this function, so it cannot move."""
    found: Definition = getattr(importlib.import_module(module), name).definition
    return found
