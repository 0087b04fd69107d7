"""Print a kernel whose blocks each compute a tile from start to end: elementwise, or rows that fit in registers."""

import operator
from functools import reduce

from nonlin.graph.node import Node, walk
from nonlin.graph.rare import is_rare, usual_args
from nonlin.targets.triton.block_schedule import print_steps, reduce_chunk
from nonlin.targets.triton.body import KernelBody
from nonlin.targets.triton.rare_branches import without_rare_sides
from nonlin.targets.triton.tiles import EdgeTile, Tile, tiles_of

_RARE_PIECES = 8


def print_whole(body: KernelBody) -> None:
    is_summed = any(access.sums_rows or access.sums_columns for access in body.variant.operands)
    rare_tests = [node.args[0] for node in walk(body.schedule.outputs, usual_args) if is_rare(node)]
    if rare_tests and not (body.program.spans_rows or is_summed or body.variant.pipeline_stages):
        _print_with_rare_fallback(body, reduce(operator.or_, dict.fromkeys(rare_tests)))
        return
    with body.for_each_tile():
        tiles = tiles_of(body.rows, body.rows.chunk)
        values = body.read(tiles, body.early_roots(), body.read_row_inputs().of_rows)
        print_steps(body.schedule.steps, values, reduce_chunk, body.rows.in_bounds)
        body.write(values, tiles, body.rows.chunk)


def _print_with_rare_fallback(body: KernelBody, is_rare_case: Node) -> None:
    """Compute only the usual sides. A tile that needs a rare side is read again, in small pieces, and computed in full.

    The rare sides then take no registers from the usual ones, so enough blocks fit to keep the memory busy.
    """
    block, rows, known = body.block, body.rows, body.read_row_inputs().of_rows
    tiles, usual = tiles_of(rows, rows.chunk), without_rare_sides([is_rare_case, *body.schedule.outputs])
    tests, *values = body.read(tiles, usual, known).compute(usual)

    def write_in_full(tile: Tile) -> None:
        outputs = block.arithmetic.evaluate(body.schedule.outputs, known | block.of_tile(tile, body.needed))
        body.outputs.write([[output] for output in outputs], rows, rows.chunk, [tile])

    flags = []
    for test, tile in zip(tests, tiles, strict=True):
        flags.append(block.holds_anywhere(test, rows.in_bounds, tile.in_bounds))
    is_needed = body.let(" | ".join(flags), "is_needed")
    # The usual stores are masked. In a branch they would draw half the work after them, and its values would wait.
    for tile in tiles:
        tile.is_stored = f"tl.full([1, 1], 0, tl.int32) == {is_needed}.to(tl.int32)"
    body.outputs.write(values, rows, rows.chunk, tiles)
    with body.writer.block(f"if {is_needed}"):
        count = min(_RARE_PIECES, body.variant.width)
        with body.writer.loop(rows.zero, str(count)) as piece:
            write_in_full(Tile(rows.in_pieces(count), rows.chunk, piece))
        if body.variant.ragged:
            write_in_full(EdgeTile(rows, rows.chunk))
