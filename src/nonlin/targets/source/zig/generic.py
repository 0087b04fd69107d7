"""Merge the f32 and the f64 form of a function body into one that is generic."""

import re
from collections.abc import Callable, Sequence

from nonlin.graph.node import to_single
from nonlin.targets.source.text import braced, indented

_LITERAL = re.compile(r"\b\d+\.\d+(?:e-?\d+)?")
_STATEMENT = re.compile(r"( *)(const \w+ =|return) (.*);", re.DOTALL)


def _rounded(line: str) -> str:
    """Return a line as Zig reads it in f32. A literal that would underflow is left alone, so it differs from zero."""
    return _LITERAL.sub(lambda found: repr(to_single(float(found[0])) or float(found[0])), line)


def _merge_line(single: str, double: str, switch: Callable[[], str]) -> str | None:
    if _rounded(single) == _rounded(double):
        return double
    first, second = _STATEMENT.fullmatch(single), _STATEMENT.fullmatch(double)
    if not first or not second or first[2] != second[2]:
        return None
    margin = first[1]
    prongs = [
        f"{case} => {found[3]},".replace(f"\n{margin}", "\n") for case, found in (("f32", first), ("else", second))
    ]
    return margin + "\n".join(braced(f"{first[2]} {switch()}", prongs, ";")).replace("\n", f"\n{margin}")


def merge(single: Sequence[str], double: Sequence[str], switch: Callable[[], str]) -> list[str]:
    """Return one body. If the two line up, only the statements that differ switch on the type, with `switch()`."""
    if len(single) == len(double):
        merged = [_merge_line(a, b, switch) for a, b in zip(single, double, strict=True)]
        if None not in merged:
            return [line for line in merged if line is not None]
    return [f"{switch()} {{", *indented([*braced("f32 =>", single, ","), *braced("else =>", double, ",")]), "}"]
