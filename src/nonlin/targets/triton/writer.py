"""The text of one kernel, and the arguments that it has asked for."""

import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class KernelSource(NamedTuple):
    name: str
    text: str
    signature: dict[str, str]  # each argument, with its type in Triton's notation
    alignments: dict[str, int]  # in bytes, of the pointers that the plan has found to be aligned
    options: dict[str, int | None]  # for the compiler


class KernelWriter:
    """Collects the statements of a kernel, with their indentation."""

    def __init__(self) -> None:
        self.arguments: dict[str, str] = {}
        self._lines: list[str] = []
        self._depth = 1
        self._numbers = itertools.count()

    def argument(self, name: str, kind: str) -> str:
        self.arguments[name] = kind
        return name

    def do(self, statement: str) -> None:
        self._lines.append("    " * self._depth + statement)

    def let(self, expression: str, stem: str = "v") -> str:
        """Assign to a new variable. No name is used twice: Triton would carry it through any loop between the two."""
        name = f"{stem}_{next(self._numbers)}"
        self.do(f"{name} = {expression}")
        return name

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.do(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1

    @contextmanager
    def loop(self, first: str, end: str, step: str = "1", options: str = "") -> Iterator[str]:
        index = f"index_{next(self._numbers)}"
        arguments = [first, end, step, options] if options else [first, end, step]
        with self.block(f"for {index} in tl.range({', '.join(arguments)})"):
            yield index

    def kernel_source(self, title: str, kind: str, alignments: dict[str, int], **options: int | None) -> KernelSource:
        name = f"nonlin_{re.sub('[^0-9A-Za-z]', '_', title)[:60]}_{kind}"
        text = "\n".join([f"def {name}({', '.join(self.arguments)}):", *self._lines, ""])
        return KernelSource(name, text, self.arguments, alignments, options)
