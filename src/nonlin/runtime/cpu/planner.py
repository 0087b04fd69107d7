"""Run a program on raw memory of any shape and strides.

Planning merges dimensions, picks the kernel variant that suits the strides, and cuts the work into tiles.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from nonlin.graph.lowering import lower
from nonlin.graph.node import REDUCTIONS, walk
from nonlin.graph.primitive import SINGLE, Machine, Precision
from nonlin.graph.program import Program
from nonlin.runtime.cpu import cpython
from nonlin.runtime.cpu.jit import Code, instruction_set
from nonlin.runtime.cpu.kernels import LONGEST_TILE, STASH_BYTES, compiled
from nonlin.runtime.cpu.plan import encode
from nonlin.runtime.cpu.team import print_team
from nonlin.runtime.cpu.threads import FEWEST_TILES, RUN_PLAN, settings
from nonlin.runtime.layout import Dimension, Layout, ScatteredRowError, dimensions_of
from nonlin.targets.llvm.builder import Function, module
from nonlin.targets.llvm.formats import item_size
from nonlin.targets.llvm.kernel import Stash, Traversal, Variant
from nonlin.targets.llvm.memory import KNOWN_STEPS, Access
from nonlin.targets.llvm.rows import BLOCK

SHORT_ROW = 6  # rows up to this long run one to a lane
FEWEST_ABREAST = 3
_TILE_MULTIPLE = 64
_BEYOND_CACHE = 24 << 20  # bytes of one output


def _accesses(layout: Layout, lanes_run_along: Dimension, outputs: int) -> tuple[Access, ...]:
    accesses = []
    for index, (format, stride) in enumerate(zip(layout.formats, lanes_run_along.strides, strict=True)):
        step, remainder = divmod(stride, item_size(format))
        known = KNOWN_STEPS if index < len(layout.formats) - outputs else (1,)
        accesses.append(Access(format, step if step in known and not remainder else None))
    return tuple(accesses)


def _gathers(accesses: Sequence[Access]) -> int:
    return sum(access.step is None for access in accesses)


def _tile_size(total: int, cost: float) -> int:
    """Elements in a tile: a long job needs tiles for balance, and a short one a few for each thread."""
    return max(int(min(LONGEST_TILE, max(total * cost / settings[FEWEST_TILES], 800)) / cost), 1)


def _round_up(count: int, multiple: int = _TILE_MULTIPLE) -> int:
    return -(-count // multiple) * multiple


def _plan_elementwise(program: Program, precision: Precision, layout: Layout, dimensions: list[Dimension]) -> bytes:
    outputs, total = len(program.outputs), math.prod(layout.shape)
    if len(dimensions) > 1 and dimensions[-1].size < instruction_set().lanes(precision):
        dimensions.append(dimensions.pop(max(range(len(dimensions)), key=lambda index: dimensions[index].size)))
    *outer, inner = dimensions or [Dimension(1, tuple(map(item_size, layout.formats)))]
    accesses = _accesses(layout, inner, outputs)
    # An operand that is transposed against the output is read in blocks, so that each cache line is used in full.
    crossing = [dimension for dimension in outer if _gathers(accesses) and _is_nearer(dimension, inner, accesses)]
    rows = crossing[-1] if crossing else outer[-1] if outer else Dimension(1, inner.strides)
    outer = [dimension for dimension in outer if dimension is not rows]
    is_huge = total * item_size(layout.formats[-1]) >= _BEYOND_CACHE and inner.size >= 1024 and not crossing
    kernel = compiled(program, Variant(instruction_set(), precision, accesses, bypasses_cache=is_huge))
    elements = _tile_size(total, kernel.cost)
    length = min(inner.size, _TILE_MULTIPLE if crossing else _round_up(elements))
    tile = min(rows.size, max(elements // length, 1)), length
    batch = max(elements // math.prod(tile), 1)
    return encode(kernel.address, [*outer, rows, inner], tile, batch, int(total * kernel.cost))


def _is_nearer(candidate: Dimension, inner: Dimension, accesses: Sequence[Access]) -> bool:
    strides = zip(candidate.strides, inner.strides, accesses, strict=True)
    return any(access.step is None and 0 < abs(near) < 64 <= abs(far) for near, far, access in strides)


def longest_abreast(program: Program) -> int:
    """Rows up to this long run side by side. With many reductions, registers run out sooner."""

    def count() -> int:
        return sum(node.op in REDUCTIONS for node in walk(lower(program.outputs, Machine(SINGLE))))

    return 0 if not program.spans_rows else 280 if program.cached("reductions", count) <= 3 else 90


def _plan_rows(
    program: Program, precision: Precision, layout: Layout, dimensions: list[Dimension], row: Dimension
) -> bytes:
    isa, outputs, total = instruction_set(), len(program.outputs), math.prod(layout.shape)
    lanes = isa.lanes(precision)
    dimensions = dimensions or [Dimension(1, row.strides)]
    if dimensions[-1].size < lanes:
        dimensions.append(dimensions.pop(max(range(len(dimensions)), key=lambda index: dimensions[index].size)))
    along, sideways = _accesses(layout, row, outputs), _accesses(layout, dimensions[-1], outputs)
    if program.reduces:  # one store for each row costs the same either way
        along = (*along[:-outputs], *(Access(access.format, None) for access in along[-outputs:]))
    streamed = slice(-outputs if program.reduces else None)
    prefers_across = row.size <= SHORT_ROW or _gathers(sideways[streamed]) < _gathers(along[streamed])
    traversal: Traversal = (
        "abreast" if row.size <= longest_abreast(program) and dimensions[-1].size >= FEWEST_ABREAST else "along"
    )
    accesses, rows_at_once = along, BLOCK if traversal == "abreast" else 1
    if prefers_across and dimensions[-1].size >= lanes:
        traversal, accesses, rows_at_once = "across", sideways, BLOCK * lanes
    stash: Stash = "stack"
    if row.size * rows_at_once * precision.width // 8 > STASH_BYTES:
        stash = "output" if accesses[-1] == Access(f"float{precision.width}", 1) else "nowhere"
    variant = Variant(isa, precision, accesses, traversal, stash)
    kernel = compiled(program, variant)
    elements = _tile_size(total, kernel.cost)
    tile = min(dimensions[-1].size, _round_up(max(elements // row.size, 1), rows_at_once)), row.size
    batch = max(elements // math.prod(tile), 1)
    return encode(kernel.address, [*dimensions, row], tile, batch, int(total * kernel.cost))


def plan(program: Program, precision: Precision, layout: Layout) -> bytes:
    """The plan for a layout with no empty axis. It is valid for as long as the program lives."""
    dimensions, row = dimensions_of(layout)
    if not program.spans_rows:
        return _plan_elementwise(program, precision, layout, dimensions)
    if len(row) > 1:
        raise ScatteredRowError
    return _plan_rows(program, precision, layout, dimensions, (row or [Dimension(1, (0,) * len(layout.formats))])[0])


def _print_launch(run_plan: Function) -> Function:
    function = Function("launch", 3)
    _, arguments, _ = function.arguments
    operands = arguments[1]
    count = operands[cpython.TUPLE_LENGTH]
    addresses = function.stack(count)
    with function.loop(0, count) as index:
        operand = operands[cpython.TUPLE_ITEMS + index]
        addresses[index] = operand + 8 * cpython.FLOAT_VALUE
        with function.when(operand[cpython.TYPE] == id(np.ndarray)):
            addresses[index] = operand[cpython.ARRAY_DATA]
        with function.when(operand[cpython.TYPE] == id(int)):
            addresses[index] = function.call(cpython.python_api("PyLong_AsVoidPtr"), operand)
    openmp_threads = function.call(cpython.python_api("PyLong_AsVoidPtr"), arguments[2])
    function.call(run_plan, cpython.bytes_data(arguments[0]), addresses, openmp_threads)
    cpython.give_object(function, function.constant(id(None)))
    return function


_resident: list[Code] = []  # workers run this code until the process ends


@cache
def launcher() -> Callable[[bytes, tuple[Any, ...], int], None]:
    """`launch(plan, operands, openmp_threads)`. It checks nothing.

    Each operand is exactly an ndarray, a float for the format "number", or an int that is an address.
    """
    team = print_team()
    code = Code(module(*team, _print_launch(team[-1])), "launch", team[-1].name)
    _resident.append(code)
    launch, settings[RUN_PLAN] = code.addresses
    return cpython.builtin_maker(b"launch", launch)(None)
