"""An elementwise program as a function of single numbers, with no branch, for other compilers to inline and vectorise.

Arguments and result are float64, as the words that hold their bits. Once it is inlined, those conversions cancel.
"""

import re

from nonlin.graph.lowering import lower
from nonlin.graph.node import make, rewrite
from nonlin.graph.ops import where
from nonlin.graph.primitive import Machine, Precision
from nonlin.graph.program import Program
from nonlin.graph.rare import is_rare
from nonlin.targets.llvm.builder import Function, module
from nonlin.targets.llvm.evaluation import evaluate
from nonlin.targets.llvm.isa import AVX2, BASELINE
from nonlin.targets.llvm.vectors import Registers, Vectors


class _Scalars(Vectors):
    def of(self, element: str) -> str:
        return element

    def suffix(self, element: str) -> str:
        return f"f{self.precision.width}"

    def narrowed(self, wide: str) -> str:
        return self.cast("fptrunc", wide, "double", self.element)

    def widened(self, value: str) -> str:
        return self.cast("fpext", value, self.element, "double")

    def leftover(self, wide: str) -> str:
        lost = self.narrowed(self.emit(f"fsub double {wide}, {self.widened(self.narrowed(wide))}"))
        is_finite = self.apply("lt", self.apply("abs", lost), self.constant(float("inf")))
        return self.select(is_finite, lost, self.constant(0))


def scalar_module(name: str, program: Program, precision: Precision, *, fused: bool) -> str:
    """The text of a module with that one function. Whoever compiles it adds the attributes, #0."""
    isa = AVX2 if fused else BASELINE  # any processor with FMA has the scalar operations of AVX2
    machine = Machine(precision, fused=fused, wide_scalars=True, instructions=isa.instructions)
    (root,) = rewrite(lower(program.outputs, machine), lambda node, args: where(*args) if is_rare(node) else None)
    function = Function(name, len(program.inputs))
    scalars = _Scalars(function, isa, precision)
    known: Registers = {}
    for node, word in zip(program.inputs, function.arguments, strict=True):
        wide = scalars.cast("bitcast", str(word), "i64", "double")
        known |= {node: [scalars.narrowed(wide)], make("leftover", node): [scalars.leftover(wide)]}
    evaluate(scalars, [root], known)
    function.give(function.word(f"bitcast double {scalars.widened(*known[root])} to i64"))
    return re.sub(r"splat \(\w+ ([^()]+)\)", r"\1", module(function))
