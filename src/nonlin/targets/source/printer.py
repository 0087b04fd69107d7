"""The printer of one file: it names things, and defines each helper once, ahead of its first use."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from string import Template
from typing import ClassVar, NamedTuple

from nonlin.graph.node import Node, placeholder
from nonlin.graph.primitive import Machine
from nonlin.graph.program import Program
from nonlin.targets.source.dialect import Dialect, Expression, call
from nonlin.targets.source.scope import Scope
from nonlin.targets.source.simplify import simplify
from nonlin.targets.source.text import IDENTIFIER, Names, comment_lines, variable_name

Recipe = Callable[..., Node]


class Routine(NamedTuple):
    """A program of one output, to be published under a name."""

    name: str  # in snake case, with no prefix
    program: Program
    comment: Sequence[str] = ()  # paragraphs
    result: str = "y"

    @property
    def per_row(self) -> frozenset[Node]:
        """The inputs that have one value for each row."""
        return frozenset(x for x in self.program.inputs if not x.per_element)


class Printer(Dialect, ABC):
    language: ClassVar[str]
    keywords: ClassVar[frozenset[str]]
    reserved: ClassVar[frozenset[str]]  # not keywords, but no name for a function or a variable either
    snippets: Mapping[str, str]  # fixed definitions; `$name` is a setting, the snippet's own name, or another snippet

    def __init__(self, machine: Machine, prefix: str, settings: Mapping[str, str]) -> None:
        self.machine, self.prefix, self._settings = machine, prefix, settings
        self.all_globals: set[str] = set()  # the later ones too, once a draft has found them
        self._start()
        if prefix:
            self.check_name(prefix, "prefix")

    def _start(self) -> None:
        self.globals = Names(self.is_reserved)
        self.helpers: list[str] = []
        self._helper_names: dict[object, str] = {}
        self.published: dict[str, str] = {}

    def is_reserved(self, name: str) -> bool:
        return name in self.keywords or name in self.reserved

    def check_name(self, name: str, what: str) -> None:
        if not IDENTIFIER.fullmatch(name):
            raise ValueError(
                f"the {what} {name!r} is not a valid identifier: start with a letter, and use only ASCII letters, "
                "digits and underscores"
            )
        if name in self.keywords:
            raise ValueError(f"the {what} {name!r} is a keyword of {self.language}: choose another")

    def public_name(self, name: str) -> str:
        return self.prefix + name

    def helper_name(self, name: str) -> str:
        # A bare exp, or f and max run together, would meet the standard library's.
        prefix = (self.prefix or "nl").removesuffix("_") + "_"
        return (prefix.upper() if name.isupper() else prefix) + name

    def comment(self, paragraphs: Sequence[str]) -> list[str]:
        return [f"// {line}" for line in comment_lines(paragraphs)]

    def claim_public(self, name: str, suffixes: Sequence[str]) -> list[str]:
        """The public name for each suffix. Unlike any other name, these are never altered to make them fit."""
        self.check_name(name, "name")
        for suffix in suffixes:
            spelled = self.public_name(name + suffix)
            if self.is_reserved(spelled):
                raise ValueError(f"{spelled!r} is reserved in {self.language}: choose another name or prefix")
            if spelled in self.globals:
                raise ValueError(f"two functions would be named {spelled}: pass a dict that gives each its name")
            self.published[name + suffix] = self.globals.claim(spelled)
        return [self.published[name + suffix] for suffix in suffixes]

    def publish(self, routines: Sequence[Routine]) -> list[str]:
        """The text of each helper, then of each routine. No variable may hide a function, so a draft names those."""
        self._print(routines)
        self.all_globals = self.globals.claimed
        self._start()
        return self._print(routines)

    def opening(self) -> list[str]:
        """What every routine relies on."""
        return []

    def _print(self, routines: Sequence[Routine]) -> list[str]:
        for routine in routines:
            self.claim_public(routine.name, self.suffixes(routine))
        self.helpers.extend(self.opening())
        printed = [
            self.rows(routine) if routine.program.spans_rows else self.elementwise(routine) for routine in routines
        ]
        return [part for parts in (self.helpers, *printed) for part in parts if part]

    def once(self, key: object, wish: str, define: Callable[[str], str]) -> str:
        """The name of a helper. The first call with a key adds the text that `define(name)` gives."""
        if key not in self._helper_names:
            is_public = self.helper_name(wish) in self.published.values()
            name = self._helper_names[key] = self.globals.claim(self.helper_name(wish + "_core" * is_public))
            definition = define(name)
            self.helpers.append(definition)
        return self._helper_names[key]

    def use(self, snippet: str) -> str:
        """The name of a snippet, which the file now holds."""
        return self.once(snippet, snippet, lambda _: self.fill(self.snippet_text(snippet)))

    def snippet_text(self, snippet: str) -> str:
        return self.snippets[snippet].strip("\n")

    def fill(self, text: str) -> str:
        template, settings = Template(text), self._settings
        return template.substitute({key: settings.get(key) or self.use(key) for key in template.get_identifiers()})

    def use_recipe(self, recipe: Recipe) -> str:
        """The name of the helper that is printed from a recipe, `(machine, *args) -> Node`."""

        def define(name: str) -> str:
            inputs = [placeholder(argument) for argument in list(inspect.signature(recipe).parameters)[1:]]
            lines = self.define(name, inputs, lambda machine: recipe(machine, *inputs))
            return "\n".join([*self.comment([recipe.__doc__ or ""]), *lines])

        return self.once(recipe, recipe.__name__, define)

    def function(self, node: Node, args: Sequence[Expression]) -> Expression:
        return call(self.use_recipe(node.attr.recipe) if node.op == "call" else self.use(node.op), *args)

    def local_names(self) -> Names:
        return Names(lambda name: name in self.globals or name in self.all_globals)

    def arguments(self, inputs: Sequence[Node], names: Names) -> list[str]:
        return [names.claim(variable_name(node.attr.name)) for node in inputs]

    def body(self, inputs: Sequence[Node], output: Node) -> tuple[list[str], list[str]]:
        """The names of the arguments of a function of numbers, and its statements."""
        graph, names = simplify([output], self.machine), self.local_names()
        arguments = self.arguments(inputs, names)
        scope = Scope(self, names, graph.names, dict(zip(inputs, map(Expression, arguments), strict=True)))
        lines, (result,) = scope.evaluate(graph.roots)
        return arguments, [*lines, f"return {result};"]

    def scalar_function(self, routine: Routine) -> str:
        program = routine.program
        lines = self.define(self.published[routine.name], program.inputs, lambda _: program.outputs[0])
        return "\n".join([*self.comment(routine.comment), *lines])

    @abstractmethod
    def suffixes(self, routine: Routine) -> Sequence[str]:
        """What each public name of a routine adds to the routine's own, in snake case."""

    @abstractmethod
    def define(self, name: str, inputs: Sequence[Node], build: Callable[[Machine], Node]) -> list[str]:
        """A function of numbers. `build` gives its result on a machine."""

    @abstractmethod
    def elementwise(self, routine: Routine) -> list[str]:
        """The definitions of a routine with no reductions."""

    @abstractmethod
    def rows(self, routine: Routine) -> list[str]:
        """The definitions of a routine along rows."""
