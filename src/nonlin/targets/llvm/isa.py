"""The instruction sets. The printer needs to know little more than their width."""

from typing import NamedTuple

from nonlin.graph.ops import OPTIONAL
from nonlin.graph.primitive import Machine, Precision

_LATE = frozenset({"far_angle"})  # expanded only as they are printed, so their size does not limit unrolling


class InstructionSet(NamedTuple):
    name: str
    vector_bytes: int
    fused: bool  # has fused multiply-add
    converts_float16: bool
    register_class: str  # LLVM's constraint for a vector register, or "" if a vector may not fit in one
    family: str = "x86_64"  # as LLVM's triples name it
    instructions: frozenset[str] = frozenset({"round"})  # of `graph.ops.OPTIONAL`
    stalls: bool = False  # the processor is slow to multiply subnormals

    def machine(self, precision: Precision) -> Machine:
        is_single = precision.width == 32  # no wider type avoids the stalls of float64
        return Machine(
            precision,
            self.fused,
            wide_scalars=True,
            native=_LATE,
            branches="by vector",
            skips_passes=True,
            stalls=self.stalls and is_single,
            has_windows=True,
            divides_subnormals_slowly=True,
            instructions=self.instructions if is_single else self.instructions & {"round", "lookup"},
        )

    def machines(self, precision: Precision) -> list[Machine]:
        """The machine of a kernel's plain version, and that of its guarded one if it has two. See `versions.py`."""
        return list(dict.fromkeys([self._replace(stalls=False).machine(precision), self.machine(precision)]))

    def lanes(self, precision: Precision) -> int:
        return self.vector_bytes * 8 // precision.width


AVX512 = InstructionSet("avx512", 64, True, True, "v", instructions=OPTIONAL - {"exp2"})
AVX2 = InstructionSet("avx2", 32, True, True, "x")
NEON = InstructionSet("neon", 16, True, True, "w", "aarch64")
BASELINE = InstructionSet("baseline", 16, False, False, "", instructions=frozenset())
