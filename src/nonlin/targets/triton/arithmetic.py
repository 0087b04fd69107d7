"""Print the operations of a lowered graph, steering round those that Triton does inexactly by default."""

import math
from collections.abc import Sequence
from typing import TypeAlias

from nonlin.graph.node import COMPARISONS, Node
from nonlin.graph.primitive import HALF, Machine
from nonlin.targets.emitter import pending
from nonlin.targets.triton.ranges import EXPONENTIALS, Ranges
from nonlin.targets.triton.variant import Variant
from nonlin.targets.triton.writer import KernelWriter

Variables: TypeAlias = dict[Node, str]  # the variable that holds each node

_INFIX = {"add": "+", "sub": "-", "mul": "*", "lt": "<", "le": "<=", "eq": "==", "ne": "!=", "and": "&", "or": "|"}


def _assembly(ptx: str, *operands: str) -> str:
    constraints = ",".join(["=f", *("f" for _ in operands)])
    return f'tl.inline_asm_elementwise("{ptx}", "{constraints}", [{", ".join(operands)}], tl.float32, True, 1)'


def machine_of(variant: Variant) -> Machine:
    """Describe the GPU to the recipes. For 16-bit results, exponentials are left to the hardware."""
    native = frozenset(EXPONENTIALS if variant.approximate else ())
    return Machine(
        variant.precision,
        fused=True,
        wide_scalars=True,
        native=native,
        branches="by block",
        instructions=frozenset({"exp2"}),
    )


class Arithmetic:
    """Arithmetic of one precision, on values that broadcast against one another."""

    def __init__(self, writer: KernelWriter, variant: Variant) -> None:
        self.writer, self.precision = writer, variant.precision
        self.machine = machine_of(variant)
        self.float, self.integer = f"tl.float{self.precision.width}", f"tl.uint{self.precision.width}"
        self._is_approximate = variant.approximate
        self._sign = 1 << (self.precision.width - 1)
        self._ranges, self.vector_width = Ranges(), variant.vector_width

    def constant(self, value: float) -> str:
        """Print a constant with its type, since a bare literal would be float32."""
        value = self.precision.round(value)
        if value == 0 and math.copysign(1, value) < 0:  # Triton 3.6 drops the sign of this literal
            return self.from_bits(self._pattern(self._sign))
        return f"tl.full([], {value if math.isfinite(value) else f'float({str(value)!r})'}, {self.float})"

    def _pattern(self, value: int) -> str:
        return f"tl.full([], {value % (1 << self.precision.width)}, {self.integer})"

    def to_bits(self, value: str) -> str:
        return f"{value}.to({self.integer}, bitcast=True)"

    def from_bits(self, pattern: str) -> str:
        return f"({pattern}).to({self.float}, bitcast=True)"

    def _copysign(self, magnitude: str, sign: str) -> str:
        size = f"{self.to_bits(magnitude)} & {self._pattern(self._sign - 1)}"
        return self.from_bits(f"({size}) | ({self.to_bits(sign)} & {self._pattern(self._sign)})")

    def _divide(self, node: Node, a: str, b: str) -> str:
        if self.precision is not HALF and not (self._is_approximate and node.per_element):
            return f"tl.div_rn({a}, {b})" if self.precision.width == 32 else f"{a} / {b}"
        divisor = node.args[1]
        if divisor.op == "const" or not self._ranges.has_normal_reciprocal(divisor):
            return f"{a} / {b}"  # within 2 ULP over the full range
        return f"{a} * {_assembly('rcp.approx.ftz.f32 $0, $1;', b)}"

    def _extreme(self, node: Node, a: str, b: str) -> str:
        bound = node.args[1]
        if self.precision.width == 32 and bound.op == "const" and not math.isnan(bound.attr):  # one instruction
            return f"tl.{node.op}imum({a}, {b}, propagate_nan=tl.PropagateNan.ALL)"
        return f"tl.where({a} {'<' if node.op == 'max' else '>'} {b}, {b}, {a})"

    def _exponential(self, node: Node, x: str) -> str:
        rate, power = EXPONENTIALS[node.attr.name]
        product = " * ".join([x] * power)
        if self.precision is not HALF and node.attr.name == "exp":  # a user's, which may cancel
            exponent = f"{product} * {self.constant(rate / math.log(2))}"
            return _assembly("ex2.approx.f32 $0, $1;", exponent)
        # The square root of the result is never subnormal where the result is above zero, so it is not flushed.
        root = self.writer.let(f"tl.exp2({product} * {self.constant(rate / math.log(4))})")
        return f"{root} * {root}"

    def _selection(self, node: Node, known: Variables) -> str | None:
        """Print a comparison and its selection as one piece of assembly, or return None if the node is no such pair.

        LLVM would make all the comparisons of a thread first, and there are only seven registers to hold them.
        """
        test = node.args[0] if node.op == "where" and node.per_element else node
        if test is node or test.op not in COMPARISONS or self.precision.width != 32:
            return None
        if not all(arg in known for arg in test.args):  # inside a rare branch
            return None
        compare = f"setp.{test.op.replace('ne', 'neu')}.f32 p, $1, $2;"
        operands = [known[arg] for arg in (*test.args, *node.args[1:])]
        return _assembly(f"{{ .reg .pred p; {compare} selp.f32 $0, $3, $4, p; }}", *operands)

    def _print(self, node: Node, *args: str) -> str:
        if node.op in _INFIX:
            return f"{args[0]} {_INFIX[node.op]} {args[1]}"
        match node.op:
            case "const":
                return self.constant(node.attr)
            case "truth":
                return f"tl.full([1, 1], {int(node.attr)}, tl.int32) != 0"
            case "abs" | "exp2" | "fma" | "where":
                return f"tl.{node.op}({', '.join(args)})"
            case "neg":  # Triton 3.6 reads -x as 0 - x, which loses the sign of a zero
                return f"{args[0]} * {self.constant(-1)}"
            case "not":
                return f"{args[0]} == 0"
            case "div":
                return self._divide(node, *args)
            case "sqrt":  # float32's plain sqrt flushes subnormals
                return f"tl.{'sqrt_rn' if self.precision.width == 32 else 'sqrt'}({args[0]})"
            case "min" | "max":
                return self._extreme(node, *args)
            case "copysign":
                return self._copysign(*args)
            case "bits":
                pattern = self.to_bits(args[0])
                for operator, operand in node.attr:
                    pattern = f"({pattern} {operator} {self._pattern(operand)})"
                return self.from_bits(pattern)
            case "call":
                return self._exponential(node, *args)
        raise NotImplementedError(f"the Triton target cannot print {node.op}")

    def evaluate(self, roots: Sequence[Node], known: Variables) -> list[str]:
        """Print the roots with no branch, and return their variables.

        `known` must hold their inputs and reductions, and gains all that is computed.
        """
        for node in pending(roots, known):
            expression = self._selection(node, known) or self._print(node, *(known[arg] for arg in node.args))
            known[node] = expression if expression.isidentifier() else self.writer.let(expression)
        return [known[root] for root in roots]

    def decode(self, raw: str) -> str:
        return self.writer.let(f"{raw}.to({self.float})")

    def encode(self, value: str, format: str) -> str:
        return self.writer.let(f"{value}.to(tl.{format})")
