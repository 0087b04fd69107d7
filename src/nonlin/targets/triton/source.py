"""The text of one kernel, and the arguments that it has asked for."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager


class Source:
    def __init__(self) -> None:
        self.arguments: dict[str, str] = {}  # each name, with its type in Triton's notation
        self._lines: list[str] = []
        self._depth = 1
        self._numbers = itertools.count()

    def argument(self, name: str, kind: str) -> str:
        self.arguments[name] = kind
        return name

    def do(self, statement: str) -> None:
        self._lines.append("    " * self._depth + statement)

    def let(self, expression: str, stem: str = "v") -> str:
        """A new variable. No name is used twice, since Triton would carry it around any loop between the two."""
        name = f"{stem}_{next(self._numbers)}"
        self.do(f"{name} = {expression}")
        return name

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.do(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1

    def function(self, name: str, arguments: list[str]) -> str:
        return "\n".join([f"def {name}({', '.join(arguments)}):", *self._lines, ""])
