"""Print the operations of a lowered graph on vectors."""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from nonlin.graph.lowering import lower
from nonlin.graph.node import REDUCTIONS, Node, placeholder
from nonlin.graph.primitive import Precision
from nonlin.graph.rare import is_rare, usual_work
from nonlin.targets.emitter import pending
from nonlin.targets.llvm.branches import each, print_rarely
from nonlin.targets.llvm.builder import Function
from nonlin.targets.llvm.isa import InstructionSet
from nonlin.targets.llvm.subnormals import print_watched, watched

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
        self.machine, self.integer = isa.machine(precision), f"i{precision.width}"
        self.floats, self.integers = self.of(self.element), self.of(self.integer)
        self.truths = self.of("i1")

    def of(self, element: str) -> str:
        return f"<{self.lanes} x {element}>"

    def suffix(self, element: str) -> str:
        """How an overloaded intrinsic's name spells a vector of `element`."""
        return f"v{self.lanes}{_SUFFIXES.get(element, element)}"

    def constant(self, value: float) -> str:
        return f"splat ({self._scalar(value)})"

    def _scalar(self, value: float) -> str:
        return f"{self.element} 0x{struct.pack('>d', self.precision.round(value)).hex()}"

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

    def to_bits(self, value: str) -> str:
        return self.cast("bitcast", value, self.element, self.integer)

    def from_bits(self, pattern: str) -> str:
        return self.cast("bitcast", pattern, self.integer, self.element)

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

    def _print(self, node: Node, *args: str) -> str:
        match node.op:
            case "const":
                return self.constant(node.attr)
            case "truth":
                return f"splat (i1 {int(node.attr)})"
            case "bits":
                return self.from_bits(self.integer_steps(self.to_bits(args[0]), self.integer, *node.attr))
            case "lookup":
                return self._lookup(self.to_bits(args[0]), list(map(self._scalar, node.attr)))
            case "inverse_root":
                return self._inverse_root(args[0])
        return self.apply(node.op, *args)

    # These two are for float32 on AVX-512. Without its registers they are spelled out, so that any machine tests them.

    def _lookup(self, index: str, entries: list[str]) -> str:
        if self.isa.register_class:
            low, high = ((self.floats, f"<{', '.join(half)}>") for half in (entries[:16], entries[16:]))
            name = "x86.avx512.vpermi2var.ps.512"
            return self.function.intrinsic(name, self.floats, low, (self.integers, index), high)
        memory, place = self.function.reserve("<32 x float>"), self.integer_steps(index, "i32", ("&", 31))
        self.function.do(f"store <32 x float> <{', '.join(entries)}>, ptr {memory}")
        pointers = self.of("ptr"), self.emit(f"getelementptr float, ptr {memory}, {self.integers} {place}")
        every = (self.truths, "splat (i1 true)"), (self.floats, "poison")
        return self.function.intrinsic("masked.gather.v16f32.v16p0", self.floats, pointers, *every)

    def _inverse_root(self, x: str) -> str:
        if not self.isa.register_class:
            return self.apply("div", self.constant(1), self.apply("sqrt", x))
        arguments = (self.floats, x), (self.floats, "poison"), ("i16", -1)
        return self.function.intrinsic("x86.avx512.rsqrt14.ps.512", self.floats, *arguments)

    def evaluate(self, roots: Sequence[Node], known: Known) -> None:
        """Add to `known` every node on the way to `roots` whose leaves it has.

        The vectors of an unrolled step take turns, operation by operation, so that their latencies overlap.
        """
        steps = usual_work(roots, lambda node: node in known or is_loaded(node))
        suspects = watched(roots, [step[0] for step in steps]) if self.machine.stalls else {}
        for step in steps:
            if is_rare(node := step[0]):
                if ready := [rare for rare in step if not any(map(is_loaded, pending(rare.args, known, needs)))]:
                    print_rarely(self, ready, known)
            elif not all(arg in known for arg in node.args):
                continue
            elif node in suspects:
                known[node] = print_watched(self, node, suspects[node], known)
            elif node.op == "call":
                known[node] = self._expanded(node, known)
            else:
                values = each(partial(self._print, node), *(known[arg] for arg in node.args))
                known[node] = self._in_step(values) if node.op == "fma" and len(values) > 1 else values

    def _expanded(self, call: Node, known: Known) -> list[str]:
        inputs = [placeholder("x") for _ in call.args]
        (recipe,) = lower([call.attr(*inputs)], replace(self.machine, native=frozenset()))
        inner = {x: known[arg] for x, arg in zip(inputs, call.args, strict=True)}
        self.evaluate([recipe], inner)
        return inner[recipe]

    def _in_step(self, values: list[str]) -> list[str]:
        """An empty instruction that needs all the values, or LLVM would finish one polynomial before the next."""
        if not self.isa.register_class:
            return values
        kind = f"{{{', '.join([self.floats] * len(values))}}}"
        constraints = ",".join([f"={self.isa.register_class}"] * len(values) + list(map(str, range(len(values)))))
        tied = self.emit(f'call {kind} asm "", "{constraints}"({", ".join(f"{self.floats} {v}" for v in values)})')
        return [self.emit(f"extractvalue {kind} {tied}, {index}") for index in range(len(values))]
