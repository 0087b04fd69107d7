"""Print the kernels for rows that do not fit in one block's registers, and so are reduced chunk by chunk.

Each chunk leaves a partial result for each reduction. A block puts those of a row in slots, side by side, and merges
them once, so that no rounding error builds up from chunk to chunk, and every strategy gives the same bits.
"""

from collections.abc import Sequence
from functools import partial

from nonlin.graph.node import Node, make, substitute
from nonlin.targets.triton.arithmetic import Variables
from nonlin.targets.triton.block_exchange import BlockExchange
from nonlin.targets.triton.block_schedule import (
    StageReductions,
    position_comparisons,
    print_steps,
    reduce_chunk,
    reductions_of,
)
from nonlin.targets.triton.body import KernelBody
from nonlin.targets.triton.tiles import Tile, all_of, tiles_of
from nonlin.targets.triton.values import ChunkValues, ColumnSpan


def _slots(body: KernelBody, count: str, first: str = "0") -> tuple[str, str]:
    """Return the number of the partial result in each slot, and whether it is below `count`."""
    slot = body.let(f"{first} + {body.rows.arange(body.variant.partial_slots)}[None, :]", "slot")
    return slot, body.let(f"{slot} < {count}", "in_bounds")


def _merge(body: KernelBody, stage: StageReductions, partials: Sequence[str], in_bounds: str) -> list[str]:
    known = {each.slot: values for each, values in zip(stage, partials, strict=True)}
    # Along a row each thread has one slot, which settles the order of a sum. Across rows Triton picks the order, so
    # the sum is taken in float64, and then rounded once.
    span = ColumnSpan(body.variant.partial_slots, in_bounds, in_double=body.variant.across)
    return ChunkValues(body.block, [known], [span]).compute_rows([each.merged for each in stage])


# One launch


def print_single_pass(body: KernelBody) -> None:
    """Each block keeps its chunk in registers, and exchanges partial results with the other blocks of its row.

    Those may not be running. A block that waits too long reduces their chunks itself.
    """
    rows, steps, known = body.rows, body.schedule.steps, body.read_row_inputs()
    tiles = tiles_of(rows, rows.chunk)
    values = body.read(tiles, body.early_roots(), known.of_rows)
    exchange = BlockExchange(body.block, rows, max(map(len, body.schedule.stages)))
    slot, in_bounds = _slots(body, rows.integer("chunks"))

    def reduce_together(stage: StageReductions, values: ChunkValues) -> list[str]:
        return _merge(body, stage, exchange.all_gather(reduce_chunk(stage, values), slot, in_bounds), in_bounds)

    print_steps(steps, values, reduce_together, rows.in_bounds, exchange.is_active)
    with body.writer.block(f"if {exchange.is_active}"):
        body.write(values, tiles, rows.chunk)
    with body.writer.block("else"):
        print_steps(steps, known, partial(_reduce_alone, body), rows.in_bounds, has_entries=False)
        # That id is 0. The compiler cannot see so, and thus keeps none of the first reading's addresses for this one.
        body.read_and_write(body.let(f"{rows.chunk} + tl.program_id(1)", "chunk"), known.of_rows)


def _reduce_alone(body: KernelBody, stage: StageReductions, values: ChunkValues) -> list[str]:
    """Loop over all the chunks of a row. Only a search has more of them than slots, and its results can share one."""
    block, rows, count, reductions = body.block, body.rows, body.variant.partial_slots, reductions_of(stage)
    chunks = rows.integer("chunks")
    slot, in_bounds = _slots(body, chunks)
    partials = [body.let(f"tl.full([{rows.count}, {count}], 0, {block.arithmetic.float})", "partials") for _ in stage]
    # Addresses that were hoisted out of this loop would be spilled.
    with body.writer.loop(rows.zero, chunks, options="disable_licm=True") as chunk:
        found = reduce_chunk(stage, body.read(tiles_of(rows, chunk), reductions, values.of_rows))
        for node, old, new in zip(reductions, partials, found, strict=True):
            both = f"tl.where({chunk} < {count}, {new}, {block.combined(node.op, old, new)})"
            body.writer.do(f"{old} = tl.where({slot} == {chunk} % {count}, {both}, {old})")
    return _merge(body, stage, partials, in_bounds)


def print_looped(body: KernelBody) -> None:
    """One block loops over its row's chunks, once for each stage and once more to write them."""
    rows, known = body.rows, body.read_row_inputs()
    print_steps(body.schedule.steps, known, partial(_reduce_alone, body), rows.in_bounds, has_entries=False)
    with body.writer.loop(rows.zero, "1" if body.program.reduces else rows.integer("chunks")) as chunk:
        body.read_and_write(chunk, known.of_rows, "evict_first")


# Several launches, which leave partial results in tables


def _table_pointer(body: KernelBody, table: str, reduction: int, chunk: str, count: str) -> str:
    body.writer.argument("workspace", f"*fp{body.variant.precision.width}")
    return f"workspace + ({body.rows.integer(table)} + {body.rows.cell(str(reduction), chunk, count)})"


def _merge_table(body: KernelBody, stage: StageReductions, table: str, first: str = "0") -> list[str]:
    count = body.rows.integer("count")
    slot, in_bounds = _slots(body, count, first)
    pointers = [_table_pointer(body, table, reduction, slot, count) for reduction in range(len(stage))]
    partials = [body.let(f"tl.load({pointer}, {all_of(body.rows.in_bounds, in_bounds)})") for pointer in pointers]
    return _merge(body, stage, partials, in_bounds)


def _write_table(body: KernelBody, partials: Sequence[str]) -> None:
    for reduction, value in enumerate(partials):
        pointer = _table_pointer(body, "target", reduction, body.rows.chunk, body.rows.integer("chunks"))
        body.writer.do(f"tl.store({pointer} + tl.full([1, 1], 0, tl.int32), {value}, {body.rows.in_bounds})")


def _read_stages(body: KernelBody, count: int) -> Variables:
    """Return the values of the rows, with the results of the first `count` stages."""
    known = body.read_row_inputs()
    for number, stage in enumerate(body.schedule.stages[:count]):
        known.define(zip(reductions_of(stage), _merge_table(body, stage, f"table{number}"), strict=True))
    return known.of_rows


def _reduce_with_fast_branch(body: KernelBody, roots: Sequence[Node], values: ChunkValues, tile: Tile) -> list[str]:
    """Most chunks need no mask, and hold no position that the graph compares with. They take a faster branch."""
    block, variant = body.block, body.variant
    tests = [f"{tile.origin} + {variant.width} > {tile.end}"]
    if variant.ragged:  # the first chunk has the row's ends
        tests.append(f"{tile.origin} == 0")
    comparisons = position_comparisons(roots, values.of_rows)
    for position in values.compute_rows(list(comparisons.values())):
        begin = f"({tile.origin} + {tile.head}).to({block.arithmetic.float})"
        tests.append(f"({position} >= {begin}) & ({position} <= {begin} + {variant.width})")
    is_special = " | ".join([block.holds_anywhere(test, body.rows.in_bounds) for test in tests])
    unmasked = ChunkValues(block, values.pieces[: variant.pieces], [ColumnSpan(variant.columns)] * variant.pieces)
    outcomes = {node: make("truth", attr=node.op == "ne") for node in comparisons}
    simplified = substitute(roots, outcomes | {node: node for node in values.of_rows})
    partials = [block.for_each_row(block.arithmetic.constant(0)) for _ in roots]
    for header, known, nodes in ((f"if {is_special}", values, roots), ("else", unmasked, simplified)):
        with body.writer.block(header):
            for name, value in zip(partials, known.copy().compute_rows(nodes), strict=True):
                body.writer.do(f"{name} = {block.for_each_row(value)}")
    return partials


def print_reduce(body: KernelBody) -> None:
    """Each block writes the partial results of one chunk, for one stage."""
    reductions, tiles = reductions_of(body.schedule.stages[body.variant.stage]), tiles_of(body.rows, body.rows.chunk)
    values = body.read(tiles, reductions, _read_stages(body, body.variant.stage))
    _write_table(body, _reduce_with_fast_branch(body, reductions, values, tiles[0]))


def print_fold(body: KernelBody) -> None:
    """Each block merges as many partial results as it has slots into one."""
    first = f"{body.rows.chunk} * {body.variant.partial_slots}"
    _write_table(body, _merge_table(body, body.schedule.stages[body.variant.stage], "source", first))


def print_finish(body: KernelBody) -> None:
    """Each block merges the partial results of its rows, and writes one chunk of the outputs."""
    with body.for_each_tile():
        body.read_and_write(body.rows.chunk, _read_stages(body, len(body.schedule.stages)))
