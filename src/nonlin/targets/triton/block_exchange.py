"""How the blocks of a long row hand one another their partial results, while all are running.

Each result travels in a 64-bit word, under the number of its round. So one store sends it, and whoever sees that number
has the value: no counter or fence is needed. The table begins as zeros. Rounds use its two halves in turn, since a
block may be one round ahead of another, but never two.
"""

from collections.abc import Sequence

from nonlin.targets.triton.tiles import RowGroup, all_of
from nonlin.targets.triton.values import BlockContext


class BlockExchange:
    """`is_active` holds until a wait outlasts `max_polls`. After that the block sends nothing, and receives garbage."""

    def __init__(self, block: BlockContext, rows: RowGroup, most_values: int) -> None:
        self.block, self.rows, self._most_values = block, rows, most_values
        self._round = block.let("tl.full([], 0, tl.int32)", "round")
        self.is_active = block.let(f"{self._round} == 0", "is_active")
        block.writer.argument("workspace", "*i64")
        block.writer.argument("max_polls", "i32")

    def _pointer(self, index: int, chunk: str) -> str:
        table = f"(({self._round} & 1) * {self._most_values} + {index})"
        return f"workspace + {self.rows.cell(table, chunk, self.rows.integer('chunks'))}"

    def all_gather(self, values: Sequence[str], slot: str, in_bounds: str) -> list[str]:
        """Send this block's values. Return each of them as all the blocks sent it, with a block in each slot."""
        block, rows, number, is_active = self.block, self.rows, self._round, self.is_active
        do, let, shape = block.writer.do, block.let, f"[{rows.count}, {block.variant.partial_slots}]"
        do(f"{number} = {number} + 1")
        with block.writer.block(f"if {is_active}"):
            for index, value in enumerate(values):
                word = let(f"({number}.to(tl.int64) << 32) | {value}.to(tl.uint32, bitcast=True).to(tl.int64)")
                pointer = self._pointer(index, rows.chunk)
                do(f"tl.atomic_xchg({pointer}, {word}, {rows.in_bounds}, sem='relaxed', scope='gpu')")
        words = [let(f"tl.full({shape}, 0, tl.int64)", "words") for _ in values]
        polls, waits = let("tl.full([], 0, tl.int32)", "polls"), let(is_active, "waits")
        with block.writer.block(f"while {waits} & ({polls} < max_polls)"):
            mask = all_of(rows.in_bounds, in_bounds)
            for index, word in enumerate(words):
                do(f"{word} = tl.load({self._pointer(index, slot)}, {mask}, 0, volatile=True)")
            is_missing = " | ".join(f"(({word} >> 32).to(tl.int32) != {number})" for word in words)
            # There is a slot for each thread, so that all the warps see one answer and take the same branch.
            do(f"{waits} = {block.holds_anywhere(is_missing, rows.in_bounds, in_bounds)}")
            do(f"{polls} = {polls} + 1")
        do(f"{is_active} = {is_active} & ({waits} == 0)")
        return [let(f"{word}.to(tl.int32).to(tl.float32, bitcast=True)") for word in words]
