"""How the blocks of a long row hand one another their partial results, while all are running.

Each result travels in a 64-bit word, under the number of its meeting. So one store sends it, and whoever sees that
number has the value: no counter or fence is needed. The table begins as zeros. Meetings use its two halves in turn,
since a block may be one meeting ahead of another, but never two.
"""

from collections.abc import Sequence

from nonlin.targets.triton.tiles import Rows, all_of
from nonlin.targets.triton.values import Block


class Meetings:
    """`together` holds until a wait outlasts the block's patience. Then it sends nothing, and what it gets is void."""

    def __init__(self, block: Block, rows: Rows, slots: int) -> None:
        self.block, self.rows, self.slots = block, rows, slots
        self._number = block.let("tl.full([], 0, tl.int32)", "meeting")
        self.together = block.let(f"{self._number} == 0", "together")
        block.source.argument("workspace", "*i64")
        block.source.argument("patience", "i32")

    def _place(self, slot: int, chunk: str) -> str:
        table = f"(({self._number} & 1) * {self.slots} + {slot})"
        return f"workspace + {self.rows.cell(table, chunk, self.rows.integer('chunks'))}"

    def exchange(self, values: Sequence[str], seat: str, live: str) -> list[str]:
        """From this block's values, those of the block in each seat."""
        block, rows, number, together = self.block, self.rows, self._number, self.together
        do, let, shape = block.source.do, block.let, f"[{rows.count}, {block.variant.seats}]"
        do(f"{number} = {number} + 1")
        with block.source.block(f"if {together}"):
            for slot, value in enumerate(values):
                word = let(f"({number}.to(tl.int64) << 32) | {value}.to(tl.uint32, bitcast=True).to(tl.int64)")
                do(f"tl.atomic_xchg({self._place(slot, rows.chunk)}, {word}, {rows.live}, sem='relaxed', scope='gpu')")
        words = [let(f"tl.full({shape}, 0, tl.int64)", "words") for _ in values]
        polls, waits = let("tl.full([], 0, tl.int32)", "polls"), let(together, "waits")
        with block.source.block(f"while {waits} & ({polls} < patience)"):
            for slot, word in enumerate(words):
                do(f"{word} = tl.load({self._place(slot, seat)}, {all_of(rows.live, live)}, 0, volatile=True)")
            is_missing = " | ".join(f"(({word} >> 32).to(tl.int32) != {number})" for word in words)
            # There is a seat for each thread, so that all the warps see one answer and take the same branch.
            do(f"{waits} = {block.anywhere(is_missing, rows.live, live)}")
            do(f"{polls} = {polls} + 1")
        do(f"{together} = {together} & ({waits} == 0)")
        return [let(f"{word}.to(tl.int32).to(tl.float32, bitcast=True)") for word in words]
