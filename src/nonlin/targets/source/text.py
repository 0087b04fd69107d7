"""Identifiers, literals and comments. Text that a user wrote reaches the output only through this module."""

import re
import textwrap
from collections.abc import Callable, Iterable

import numpy as np

LINE_WIDTH = 100
IDENTIFIER = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
_ORDINALS = ("second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth")


class NamePool:
    """A set of identifiers, which hands out each one once."""

    def __init__(self, is_taken: Callable[[str], bool]) -> None:
        self._is_taken = is_taken
        self._counts: dict[str, int] = {}
        self.claimed: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self.claimed or self._is_taken(name)

    def claim_variable(self, wish: str) -> str:
        """Claim `total`, or else `second_total`, `third_total` and so on."""
        choices = (wish, *(f"{ordinal}_{wish}" for ordinal in _ORDINALS))
        return self.claim(next((name for name in choices if name not in self), wish))

    def claim(self, wish: str) -> str:
        """Claim `wish`, with a number after it if it is taken."""
        name = wish
        while name in self:
            self._counts[wish] = self._counts.get(wish, 1) + 1
            name = f"{wish}_{self._counts[wish]}"
        self.claimed.add(name)
        return name


def variable_name(wish: str) -> str:
    """Return the nearest name that every target takes. It is in lower case, so no header's macro has it."""
    name = "_".join(re.findall("[a-z0-9]+", wish.lower()))
    return name if IDENTIFIER.fullmatch(name) else f"value{name}"


def decimal(value: float, width: int) -> str:
    """Return the shortest digits that give back this finite float, always with a point."""
    number = np.dtype(f"float{width}").type(value)
    if value == 0 or 1e-4 <= abs(value) < 1e16:
        return np.format_float_positional(number, trim="0")
    return np.format_float_scientific(number, trim="0", exp_digits=1).replace("e+", "e")


def comment_lines(paragraphs: Iterable[str]) -> list[str]:
    """Wrap paragraphs into lines of printable characters, none of which ends a line in any language."""
    lines = []
    for paragraph in paragraphs:
        printable = "".join(character if character.isprintable() else " " for character in paragraph)
        lines += textwrap.wrap(" ".join(printable.split()), LINE_WIDTH - 6, break_on_hyphens=False)
    return lines


def words_in(lines: Iterable[str]) -> set[str]:
    return set(re.findall(r"\w+", "\n".join(lines)))


def indented(lines: Iterable[str]) -> list[str]:
    return [textwrap.indent(line, "    ") for line in lines]


def braced(head: str, body: Iterable[str], tail: str = "") -> list[str]:
    return [f"{head} {{", *indented(body), f"}}{tail}"]
