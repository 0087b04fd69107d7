"""A C header of int8 lookup tables, with no floating point in it."""

from collections.abc import Sequence
from typing import NamedTuple

from nonlin.graph.primitive import SINGLE
from nonlin.targets.source.c.printer import CPrinter
from nonlin.targets.source.text import braced

_PER_LINE = 16
_INCLUDES = "#include <stddef.h>\n#include <stdint.h>"


class LookupTable(NamedTuple):
    name: str
    entries: Sequence[int]  # for the inputs −128 to 127
    comment: Sequence[str]


def print_tables(tables: Sequence[LookupTable], prefix: str, preamble: Sequence[str]) -> str:
    printer, parts = CPrinter(SINGLE, prefix), []
    static = printer.use("STATIC")
    for table in tables:
        function, array, data = printer.claim_public(table.name, ("_int8", "_int8_array", "_int8_table"))
        cells = [f"{entry:4}," for entry in table.entries]
        lines = [" ".join(cells[start : start + _PER_LINE]) for start in range(0, len(cells), _PER_LINE)]
        loop = f"for (size_t i = 0; i < n; i++) y[i] = {function}(x[i]);"
        parts += [
            "\n".join([*printer.comment(table.comment), *braced(f"static const int8_t {data}[256] =", lines, ";")]),
            f"{static} int8_t {function}(int8_t x) {{ return {data}[x + 128]; }}",
            "\n".join(braced(f"{static} void {array}(const int8_t *x, int8_t *y, size_t n)", [loop])),
        ]
    return printer.header(
        [*preamble, "C99, and valid as C++. It uses no floating point. y may be x."],
        [_INCLUDES, *printer.helpers, *parts],
    )
