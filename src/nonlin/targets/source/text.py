"""Identifiers, literals and comments. What a user wrote reaches the output only through these."""

import re
import textwrap
from collections.abc import Callable, Iterable

import numpy as np

LINE_WIDTH = 100
IDENTIFIER = re.compile(r"[A-Za-z][A-Za-z0-9_]*")


class Names:
    """Hands out identifiers, each once."""

    def __init__(self, is_taken: Callable[[str], bool]) -> None:
        self._is_taken = is_taken
        self._counts: dict[str, int] = {}
        self.claimed: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self.claimed or self._is_taken(name)

    def claim(self, wish: str) -> str:
        name = wish
        while name in self:
            self._counts[wish] = self._counts.get(wish, 1) + 1
            name = f"{wish}_{self._counts[wish]}"
        self.claimed.add(name)
        return name


def variable_name(wish: str) -> str:
    """The nearest name that every target takes. It is in lower case, so no header's macro has it."""
    name = "_".join(re.findall("[a-z0-9]+", wish.lower()))
    return name if IDENTIFIER.fullmatch(name) else f"value{name}"


def decimal(value: float, width: int) -> str:
    """The shortest digits that give back this finite float, always with a point."""
    number = np.dtype(f"float{width}").type(value)
    if value == 0 or 1e-4 <= abs(value) < 1e16:
        return np.format_float_positional(number, trim="0")
    return np.format_float_scientific(number, trim="0", exp_digits=1).replace("e+", "e")


def comment_lines(paragraphs: Iterable[str]) -> list[str]:
    """Wrapped lines of printable characters: nothing in them ends a line in any language."""
    lines = []
    for paragraph in paragraphs:
        printable = "".join(character if character.isprintable() else " " for character in paragraph)
        lines += textwrap.wrap(" ".join(printable.split()), LINE_WIDTH - 6, break_on_hyphens=False)
    return lines


def indented(lines: Iterable[str]) -> list[str]:
    return [textwrap.indent(line, "    ") for line in lines]


def braced(head: str, body: Iterable[str], tail: str = "") -> list[str]:
    return [f"{head} {{", *indented(body), f"}}{tail}"]
