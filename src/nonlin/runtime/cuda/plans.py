"""What the planner hands to the launcher."""

from dataclasses import dataclass, field
from typing import NamedTuple

from nonlin.graph.program import Program
from nonlin.runtime.cuda.tiling import DeviceLimits, ceil_div
from nonlin.targets.triton.variant import WIDEST_ACCESS, Variant


class Buffer(NamedTuple):
    """Where a kernel finds an operand: among those of the call, or, for None, at an offset in the workspace."""

    operand: int | None
    offset: int = 0


class KernelLaunch(NamedTuple):
    """One launch of a kernel. Its integer `workspace` is an offset in bytes."""

    program: Program
    variant: Variant
    blocks: int
    buffers: list[Buffer]
    integers: dict[str, int]


@dataclass
class LaunchPlan:
    """The launches of one call, in order, and the temporary memory that they share."""

    limits: DeviceLimits
    launches: list[KernelLaunch] = field(default_factory=list)
    workspace: int | None = None  # in bytes
    is_zeroed: bool = False

    def reserve(self, size: int, *, zeroed: bool = False) -> int:
        """Set aside that many bytes of the workspace, and return their offset."""
        offset = 0 if self.workspace is None else self.workspace
        self.workspace = offset + ceil_div(size, WIDEST_ACCESS) * WIDEST_ACCESS
        self.is_zeroed |= zeroed
        return offset
