"""The base class for printing one file. It names things, and defines each helper once, ahead of its first use."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from string import Template
from typing import ClassVar

from nonlin.graph.node import Node, placeholder
from nonlin.graph.primitive import SINGLE, Machine
from nonlin.targets.source.dialect import Dialect, Expression, call
from nonlin.targets.source.routine import Routine
from nonlin.targets.source.scope import Scope
from nonlin.targets.source.simplify import simplify
from nonlin.targets.source.text import IDENTIFIER, NamePool, comment_lines, variable_name

Recipe = Callable[..., Node]
# What C and Zig can do on a processor. Either may be built with or without FMA, and neither saves for a backward pass.
ON_A_CPU = Machine(SINGLE, fused=False, branches="by vector", skips_passes=True, has_windows=True, saves_values=False)


class Printer(Dialect, ABC):
    language: ClassVar[str]
    keywords: ClassVar[frozenset[str]]
    reserved: ClassVar[frozenset[str]]  # not keywords, but no name for a function or a variable either
    snippets: Mapping[str, str]  # fixed definitions; `$name` is a setting, the snippet's own name, or another snippet
    overload = ""  # ends the name of each helper that is printed now, where a language has no generic functions

    def __init__(self, machine: Machine, prefix: str, settings: Mapping[str, str]) -> None:
        self.machine, self.prefix, self._settings = machine, prefix, settings
        self.all_globals: set[str] = set()  # also those that are defined later in the file
        self._start()
        if prefix:
            self.check_name(prefix, "prefix")

    def _start(self) -> None:
        self.globals = NamePool(self.is_reserved)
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
        """Return the public name for each suffix. A clash is an error, since the user relies on these names."""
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
        """Return the text of each helper, then of each routine.

        No variable may hide a function, so all is printed twice. The first run only collects the functions' names.
        """
        self._print(routines)
        self.all_globals = self.globals.claimed
        self._start()
        return self._print(routines)

    def opening(self) -> list[str]:
        """Return the definitions that every routine relies on."""
        return []

    def _print(self, routines: Sequence[Routine]) -> list[str]:
        for routine in routines:
            self.claim_public(routine.name, self.suffixes(routine))
        self.helpers.extend(self.opening())
        printed = [self.definitions(routine) for routine in routines]
        return [part for parts in (self.helpers, *printed) for part in parts if part]

    def once(self, key: object, wish: str, define: Callable[[str], str]) -> str:
        """Return the name of a helper. The first call with a key adds the text that `define(name)` gives."""
        if key not in self._helper_names:
            if self.helper_name(wish) in self.published.values():
                wish += "_core"
            name = self._helper_names[key] = self.globals.claim(self.helper_name(wish))
            definition = define(name)
            self.helpers.append(definition)
        return self._helper_names[key]

    def use(self, snippet: str) -> str:
        """Add a snippet to the file, unless it is there, and return its name."""
        return self.once(snippet, snippet, lambda _: self.fill(self.snippet_text(snippet)))

    def snippet_text(self, snippet: str) -> str:
        return self.snippets[snippet].strip("\n")

    def fill(self, text: str) -> str:
        """Replace each `$name` by a setting, or by the name of a snippet, which is added to the file."""
        template, settings = Template(text), self._settings
        return template.substitute({key: settings.get(key) or self.use(key) for key in template.get_identifiers()})

    def use_recipe(self, recipe: Recipe) -> str:
        """Add the helper that is printed from a recipe, `(machine, *args) -> Node`, and return its name."""

        def define(name: str) -> str:
            inputs = [placeholder(argument) for argument in list(inspect.signature(recipe).parameters)[1:]]
            lines = self.define(name, inputs, lambda machine: recipe(machine, *inputs))
            return "\n".join([*self.comment([recipe.__doc__ or ""]), *lines])

        return self.once((recipe, self.overload), recipe.__name__ + self.overload, define)

    def function(self, node: Node, args: Sequence[Expression]) -> Expression:
        if node.op == "function":
            return call(node.attr, *args)
        if node.op == "call":
            return call(self.use_recipe(node.attr.recipe), *args)
        return call(self.use(node.op + self.overload), *args)

    def local_names(self) -> NamePool:
        return NamePool(lambda name: name in self.globals or name in self.all_globals)

    def arguments(self, inputs: Sequence[Node], names: NamePool) -> list[str]:
        return [names.claim(variable_name(node.attr.name)) for node in inputs]

    def body(self, inputs: Sequence[Node], output: Node) -> tuple[list[str], list[str]]:
        """Return the names of the arguments of a function of numbers, and its statements."""
        graph, names = simplify([output], self.machine), self.local_names()
        arguments = self.arguments(inputs, names)
        scope = Scope(self, names, graph.names, dict(zip(inputs, map(Expression, arguments), strict=True)))
        lines, (result,) = scope.evaluate(graph.roots)
        return arguments, [*lines, f"return {result};"]

    def scalar_function(self, routine: Routine) -> str:
        lines = self.define(self.published[routine.name], routine.input_nodes, lambda _: routine.output_nodes[0])
        return "\n".join([*self.comment(routine.comment), *lines])

    @abstractmethod
    def suffixes(self, routine: Routine) -> Sequence[str]:
        """Return what each public name of a routine adds to the routine's own, in snake case."""

    @abstractmethod
    def define(self, name: str, inputs: Sequence[Node], build: Callable[[Machine], Node]) -> list[str]:
        """Return the lines of a function of numbers. `build` gives its result on a machine."""

    @abstractmethod
    def definitions(self, routine: Routine) -> list[str]:
        """Return the text of each public function of a routine."""
