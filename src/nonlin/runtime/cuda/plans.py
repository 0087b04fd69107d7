"""What the planner hands to the launcher."""

from dataclasses import dataclass, field
from typing import NamedTuple

from nonlin.graph.program import Program
from nonlin.runtime.cuda.tiling import Chip, cover
from nonlin.targets.triton.variant import WIDEST_ACCESS, Variant


class Place(NamedTuple):
    """An operand of the call; or, for None, some bytes into its workspace."""

    operand: int | None
    offset: int = 0


class Step(NamedTuple):
    """One launch. Its integer `workspace` is an offset in bytes."""

    program: Program
    variant: Variant
    blocks: int
    places: list[Place]
    integers: dict[str, int]


@dataclass
class Plan:
    chip: Chip
    steps: list[Step] = field(default_factory=list)
    workspace: int | None = None  # in bytes
    is_zeroed: bool = False

    def reserve(self, size: int, *, zeroed: bool = False) -> int:
        """The offset of that many bytes of the workspace."""
        offset = 0 if self.workspace is None else self.workspace
        self.workspace, self.is_zeroed = offset + cover(size, WIDEST_ACCESS) * WIDEST_ACCESS, self.is_zeroed or zeroed
        return offset
