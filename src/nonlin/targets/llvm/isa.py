"""The instruction sets. The printer needs to know little more than their width."""

from typing import NamedTuple

from nonlin.graph.primitive import Machine, Precision


class InstructionSet(NamedTuple):
    name: str
    vector_bytes: int
    fused: bool  # has fused multiply-add
    converts_float16: bool
    register_class: str  # LLVM's constraint for a vector register, or "" if a vector may not fit in one
    family: str = "x86_64"  # as LLVM's triples name it
    instructions: frozenset[str] = frozenset({"round"})  # of `graph.ops.OPTIONAL`

    def machine(self, precision: Precision) -> Machine:
        return Machine(precision, fused=self.fused, wide_scalars=True, instructions=self.instructions)

    def lanes(self, precision: Precision) -> int:
        return self.vector_bytes * 8 // precision.width


AVX512 = InstructionSet("avx512", 64, True, True, "v")
AVX2 = InstructionSet("avx2", 32, True, True, "x")
NEON = InstructionSet("neon", 16, True, True, "w", "aarch64")
BASELINE = InstructionSet("baseline", 16, False, False, "", instructions=frozenset())
