"""Print the operations of a lowered graph on vectors."""

import struct
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from nonlin.graph.node import REDUCTIONS, Node
from nonlin.graph.primitive import Precision
from nonlin.targets.emitter import pending
from nonlin.targets.llvm.builder import Function
from nonlin.targets.llvm.isa import InstructionSet

# The registers that hold each node: one for each vector of an unrolled step, or a single one that they all share.
Known: TypeAlias = dict[Node, list[str]]

_ARITHMETIC = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_COMPARISONS = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "copysign": "copysign", "fma": "fma", "round": "roundeven"}
_BIT_OPERATORS = {"<<": "shl", ">>": "lshr", "&": "and", "|": "or", "+": "add"}
_SUFFIXES = {"half": "f16", "float": "f32", "double": "f64", "ptr": "p0"}


def is_loaded(node: Node) -> bool:
    """Whether a kernel's loop, and not the printer, supplies this node."""
    return node.op in ("input", "leftover", "position", "length", "state", "result") or node.op in REDUCTIONS


def needs(node: Node) -> Sequence[Node]:
    return () if is_loaded(node) else node.args


class Vectors:
    """Vector arithmetic of one precision, emitted into a function."""

    def __init__(self, function: Function, isa: InstructionSet, precision: Precision) -> None:
        self.function, self.isa, self.precision = function, isa, precision
        self.emit = function.emit
        self.lanes = isa.lanes(precision)
        self.element = "double" if precision.width == 64 else "float"
        self.floats, self.integers = self.of(self.element), self.of(f"i{precision.width}")
        self.truths = self.of("i1")

    def of(self, element: str) -> str:
        return f"<{self.lanes} x {element}>"

    def suffix(self, element: str) -> str:
        """How an overloaded intrinsic's name spells a vector of `element`."""
        return f"v{self.lanes}{_SUFFIXES.get(element, element)}"

    def constant(self, value: float) -> str:
        return f"splat ({self.element} 0x{struct.pack('>d', self.precision.round(value)).hex()})"

    def splat(self, element: str, scalar: object) -> str:
        first = self.emit(f"insertelement {self.of(element)} poison, {element} {scalar}, i32 0")
        return self.shuffle(element, first, "poison", [0] * self.lanes)

    def sequence(self, element: str, values: Iterable[int]) -> str:
        return f"<{', '.join(f'{element} {value}' for value in values)}>"

    def shuffle(self, element: str, a: str, b: str, picks: Iterable[int]) -> str:
        kind = self.of(element)
        return self.emit(f"shufflevector {kind} {a}, {kind} {b}, {self.of('i32')} {self.sequence('i32', picks)}")

    def cast(self, conversion: str, value: str, source: str, destination: str) -> str:
        if source == destination:
            return value
        return self.emit(f"{conversion} {self.of(source)} {value} to {self.of(destination)}")

    def select(self, test: str, then: str, otherwise: str, element: str = "") -> str:
        kind = self.of(element or self.element)
        return self.emit(f"select {self.truths} {test}, {kind} {then}, {kind} {otherwise}")

    def integer_steps(self, value: str, element: str, *steps: tuple[str, int | str]) -> str:
        """Apply steps such as ("<<", 16) in turn. A step's operand is a constant or a register."""
        for operator, operand in steps:
            other = f"splat ({element} {operand})" if isinstance(operand, int) else operand
            value = self.emit(f"{_BIT_OPERATORS[operator]} {self.of(element)} {value}, {other}")
        return value

    def apply(self, op: str, *args: str) -> str:
        """One operation that has no attribute."""
        if op in _ARITHMETIC:
            return self.emit(f"{_ARITHMETIC[op]} {self.floats} {args[0]}, {args[1]}")
        if op in _COMPARISONS:
            return self.emit(f"fcmp {_COMPARISONS[op]} {self.floats} {args[0]}, {args[1]}")
        if op == "fma" and not self.isa.fused:
            return self.apply("add", self.apply("mul", *args[:2]), args[2])
        if op in _INTRINSICS:
            name = f"{_INTRINSICS[op]}.{self.suffix(self.element)}"
            return self.function.intrinsic(name, self.floats, *((self.floats, arg) for arg in args))
        match op:
            case "neg":
                return self.emit(f"fneg {self.floats} {args[0]}")
            case "max":
                return self.select(self.apply("lt", args[0], args[1]), args[1], args[0])
            case "min":
                return self.select(self.apply("lt", args[1], args[0]), args[1], args[0])
            case "where":
                return self.select(*args)
            case "and" | "or":
                return self.emit(f"{op} {self.truths} {args[0]}, {args[1]}")
            case "not":
                return self.emit(f"xor {self.truths} {args[0]}, splat (i1 true)")
        raise NotImplementedError(f"the LLVM target cannot print {op}")

    def _print(self, node: Node, args: Sequence[str]) -> str:
        match node.op:
            case "const":
                return self.constant(node.attr)
            case "truth":
                return f"splat (i1 {int(node.attr)})"
            case "bits":
                integer = f"i{self.precision.width}"
                pattern = self.integer_steps(self.cast("bitcast", args[0], self.element, integer), integer, *node.attr)
                return self.cast("bitcast", pattern, integer, self.element)
        return self.apply(node.op, *args)

    def evaluate(self, roots: Sequence[Node], known: Known) -> None:
        """Add to `known` every node on the way to `roots` whose leaves it has.

        The vectors of an unrolled step take turns, operation by operation, so that their latencies overlap.
        """
        for node in pending(roots, known, needs):
            if not is_loaded(node) and all(arg in known for arg in node.args):
                args = [known[arg] for arg in node.args]
                copies = max(map(len, args), default=1)
                values = [self._print(node, [arg[copy % len(arg)] for arg in args]) for copy in range(copies)]
                known[node] = self._in_step(values) if node.op == "fma" and copies > 1 else values

    def _in_step(self, values: list[str]) -> list[str]:
        """An empty instruction that needs all the values, or LLVM would finish one polynomial before the next."""
        if not self.isa.register_class:
            return values
        kind = f"{{{', '.join([self.floats] * len(values))}}}"
        constraints = ",".join([f"={self.isa.register_class}"] * len(values) + list(map(str, range(len(values)))))
        tied = self.emit(f'call {kind} asm "", "{constraints}"({", ".join(f"{self.floats} {v}" for v in values)})')
        return [self.emit(f"extractvalue {kind} {tied}, {index}") for index in range(len(values))]
