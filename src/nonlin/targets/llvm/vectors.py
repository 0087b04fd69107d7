"""Vector instructions for each operation of a lowered graph, and across the lanes of a vector."""

import struct
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import TypeAlias

from nonlin.graph.node import Node
from nonlin.graph.primitive import Precision
from nonlin.targets.llvm.builder import Function, Word
from nonlin.targets.llvm.isa import InstructionSet

# The registers that hold each node: one for each vector, or *copy*, of an unrolled step; or one that they all share.
Registers: TypeAlias = dict[Node, list[str]]

_ARITHMETIC = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_COMPARISONS = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "copysign": "copysign", "fma": "fma", "round": "roundeven"}
_BIT_OPERATORS = {"<<": "shl", ">>": "lshr", "&": "and", "|": "or", "+": "add"}
_SUFFIXES = {"half": "f16", "float": "f32", "double": "f64", "ptr": "p0"}


def repeated(registers: list[str], copies: int) -> list[str]:
    """One register for each copy, from a list that may hold a single shared one."""
    return registers * (copies // len(registers))


def for_each_copy(operation: Callable[..., str], *args: list[str]) -> list[str]:
    """Apply an operation to each vector of an unrolled step."""
    copies = max(map(len, args), default=1)
    return [operation(*(arg[copy % len(arg)] for arg in args)) for copy in range(copies)]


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
        self._packed = "pd" if precision.width == 64 else "ps"  # in the names of x86's instructions
        self._reads_tables = False
        self.fused_products: set[Node] = set()  # those to print by `multiply_by_fma`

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

    def sequence(self, element: str, values: Iterable[float]) -> str:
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
        """Print an operation that has no attribute."""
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

    def multiply_by_fma(self, a: str, b: str) -> str:
        """a·b + −0, which has the bits of a·b. An empty instruction hides the zero, or LLVM would drop it."""
        hide = f'call {self.floats} asm "", "={self.isa.register_class},0"({self.floats} {self.constant(-0.0)})'
        return self.apply("fma", a, b, self.function.emit_at_entry(hide))

    def print_node(self, node: Node, *args: str) -> str:
        """Print one node, given a register for each of its arguments."""
        match node.op:
            case "const":
                return self.constant(node.attr)
            case "truth":
                return f"splat (i1 {int(node.attr)})"
            case "bits":
                return self.from_bits(self.integer_steps(self.to_bits(args[0]), self.integer, *node.attr))
            case "inverse_root":
                return self._inverse_root(args[0])
        return self.apply(node.op, *args)

    # Lookups and inverse roots are for AVX-512. Without its registers they are emulated, for the tests.

    def lookup(self, table: Sequence[float], indices: Sequence[str]) -> list[str]:
        """Read a table that fills two registers, at the low bits of each vector of an unrolled step."""
        function = self.function
        memory = function.global_constant(f"<{len(table)} x {self.element}> <{', '.join(map(self._scalar, table))}>")
        if not self.isa.register_class:
            low_bits = "&", len(table) - 1
            return [self._gather(memory, self.integer_steps(self.to_bits(x), self.integer, low_bits)) for x in indices]
        # A volatile load stays between its scheduling barriers. Otherwise LLVM does all lookups first, and spills them.
        self._reads_tables = True
        halves = (self.emit(f"getelementptr {self.floats}, ptr {memory}, i64 {half}") for half in range(2))
        low, high = ((self.floats, self.emit(f"load volatile {self.floats}, ptr {half}")) for half in halves)
        name = f"x86.avx512.vpermi2var.{self._packed}.512"
        return [function.intrinsic(name, self.floats, low, (self.integers, self.to_bits(x)), high) for x in indices]

    def _gather(self, memory: str, places: str) -> str:
        pointers = self.of("ptr"), self.emit(f"getelementptr {self.element}, ptr {memory}, {self.integers} {places}")
        every = (self.truths, "splat (i1 true)"), (self.floats, "poison")
        name = f"masked.gather.{self.suffix(self.element)}.{self.suffix('ptr')}"
        return self.function.intrinsic(name, self.floats, pointers, *every)

    def _inverse_root(self, x: str) -> str:
        if not self.isa.register_class:
            return self.apply("div", self.constant(1), self.apply("sqrt", x))
        arguments = (self.floats, x), (self.floats, "poison"), ("i16", -1)
        return self.function.intrinsic("x86.avx512.rsqrt14.ps.512", self.floats, *arguments)

    def lanes_below(self, count: Word) -> str:
        """A mask of the first `count` lanes. The count must fit in 32 bits."""
        limit = self.splat(self.integer, count if self.integer == "i64" else self.emit(f"trunc i64 {count} to i32"))
        return self.emit(f"icmp slt {self.integers} {self.sequence(self.integer, range(self.lanes))}, {limit}")

    def in_any_lane(self, tests: Sequence[str]) -> Word:
        """A word that is not zero if any of the masks holds in any lane."""
        lanes = self.emit(f"bitcast {self.truths} {reduce(partial(self.apply, 'or'), tests)} to i{self.lanes}")
        return self.function.word(f"zext i{self.lanes} {lanes} to i64")

    def fold_lanes(self, op: str, value: str, group: int = 0) -> str:
        """Combine all lanes in halves, or those of each group of this size. Every lane gets the result."""
        distance = group or self.lanes
        while distance := distance // 2:
            partners = [lane ^ distance for lane in range(self.lanes)]
            value = self.apply(op, value, self.shuffle(self.element, value, "poison", partners))
        return value

    def least_magnitude(self, values: Sequence[str]) -> str:
        """The least |value| in each lane. It ignores a quiet NaN."""
        if self.isa.vector_bytes < 64 or not self.isa.register_class or len(values) == 1:
            return self.from_bits(self.unsigned_minimum([self.to_bits(self.apply("abs", x)) for x in values]))
        name = f"x86.avx512.mask.range.{self._packed}.512"
        least_unsigned, current_rounding = ("i32", 0b1010), ("i32", 4)
        options = least_unsigned, (self.floats, "poison"), (f"i{self.lanes}", -1), current_rounding
        while half := len(values) // 2:
            pairs = zip(values[:half], values[half:], strict=True)
            values = [
                self.function.intrinsic(name, self.floats, *((self.floats, x) for x in p), *options) for p in pairs
            ]
        return values[0]

    def unsigned_minimum(self, patterns: Sequence[str]) -> str:
        name, kind = f"umin.{self.suffix(self.integer)}", self.integers
        return reduce(lambda a, b: self.function.intrinsic(name, kind, (kind, a), (kind, b)), patterns)

    def scheduling_barrier(self, values: list[str]) -> list[str]:
        """An empty instruction that needs all the values, or LLVM would finish one polynomial before the next."""
        if not self.isa.register_class:
            return values
        kind = f"{{{', '.join([self.floats] * len(values))}}}"
        constraints = ",".join([f"={self.isa.register_class}"] * len(values) + list(map(str, range(len(values)))))
        ordered = "sideeffect" if self._reads_tables else ""  # which keeps loads from crossing it
        arguments = ", ".join(f"{self.floats} {value}" for value in values)
        tied = self.emit(f'call {kind} asm {ordered} "", "{constraints}"({arguments})')
        return [self.emit(f"extractvalue {kind} {tied}, {index}") for index in range(len(values))]
