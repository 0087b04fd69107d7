"""The one node type, and the exact simplifications made as nodes are built.

A node is a number or a truth value, for each element or for each row. Equal nodes are one object, so shared work is
found by identity.

| operations | meaning |
|---|---|
| input, const, truth | leaves; `attr` is an `Input`, a float or a bool |
| add, sub, mul, div, neg, abs, sqrt, copysign, round | IEEE 754; `round` is to the nearest integer |
| fma | a·b + c, rounded once if the machine can |
| min, max | the first argument, unless the second is strictly beyond it: a NaN first argument survives |
| lt, le, eq, ne, and, or, not, where | comparisons, logic and selection |
| bits | `attr` is a list of (operator, integer) steps, applied to the bit pattern as an unsigned integer |
| lookup, inverse_root, exp2 | instructions of some machines; see `graph.ops.OPTIONAL` |
| leftover | what rounding a Python number to the working precision lost |
| row_sum, row_max | the `REDUCTIONS` along the row; `row_max` may ignore NaN |
| position, length | an entry's place in its row, from 0; and the number of entries |
| iterate, state, result | a loop over passes; see `graph.loops` |
| call | the `Primitive` in `attr` |
| stated, twin, frozen | the first argument, with other derivatives |
| named, kept | the first argument, with a name for generated source, or as worth saving for a backward pass |
| dropped, restored | while tracing: the first argument, without the row's axis or with it again |
| filled | while tracing: the first argument, a constant, with the shape of the second |
"""

from __future__ import annotations

import math
import numbers
import operator
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partialmethod
from typing import Any, Literal, NamedTuple, NoReturn, TypeAlias
from weakref import WeakValueDictionary

Role: TypeAlias = Literal["data", "parameter", "mask", "index"]
# What an input may vary over. An array for "row" has length 1 along the row, and one for "dropped" lacks that axis.
Extent: TypeAlias = Literal["element", "row", "dropped", "scalar"]
Operand: TypeAlias = "Node | float"


class Reduction(NamedTuple):
    identity: float
    combine: str  # the operation that joins two partial results


REDUCTIONS = {"row_sum": Reduction(0.0, "add"), "row_max": Reduction(-math.inf, "max")}
COMPARISONS = {"lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne}
_LOGICAL = frozenset({*COMPARISONS, "and", "or", "not", "truth"})
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}

# What NumPy's functions mean on a node, and PyTorch's where they differ. The primitives and the catalogue add them.
NUMPY_FUNCTIONS: dict[str, Callable[..., Any]] = {}
TORCH_FUNCTIONS: dict[str, Callable[..., Any]] = {}
METHODS: dict[str, Callable[..., Any]] = {}  # those that are not simply a function of the same name


_NO_SLICES = (
    "a formula cannot pick elements: write np.where(condition, a, b) for x[condition], and pass each slice or matrix "
    "product as an argument"
)


class FormulaError(TypeError):
    """A formula does something that cannot be compiled. The message says what to write instead."""


@dataclass(frozen=True, eq=False)
class Input:
    """An argument of a formula. Only `data` decides the dtype of the result."""

    name: str
    role: Role = "data"
    extent: Extent = "element"


def _operator(op: str, *, swap: bool = False) -> Callable[[Node, Operand], Node]:
    def method(self: Node, other: Operand) -> Node:
        convert = condition if op in ("and", "or") else number
        first, second = convert(self), convert(other)
        return make(op, second, first) if swap else make(op, first, second)

    return method


def _refusal(message: str) -> Callable[..., NoReturn]:
    def method(*_: Any, **__: Any) -> NoReturn:
        raise FormulaError(message)

    return method


class Node:
    """A value inside a formula. Arithmetic on it builds the graph."""

    __slots__ = ("__weakref__", "args", "attr", "op", "per_element")

    def __init__(self, op: str, args: tuple[Node, ...], attr: Any) -> None:
        self.op, self.args, self.attr = op, args, attr
        self.per_element: bool = _is_per_element(op, args, attr)  # or else it is the same along a row

    @property
    def is_logical(self) -> bool:
        return self.op in _LOGICAL or (self.op == "input" and self.attr.role == "mask")

    def equals(self, value: float) -> bool:
        """Whether this is that constant."""
        return self.op == "const" and bool(self.attr == value)

    def named(self, name: str) -> Node:
        """The same value, with a name for generated source."""
        return make("named", self, attr=name)

    __hash__ = object.__hash__
    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __and__, __rand__ = _operator("and"), _operator("and", swap=True)
    __or__, __ror__ = _operator("or"), _operator("or", swap=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swap=True)
    __le__, __ge__ = _operator("le"), _operator("le", swap=True)
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]

    def __neg__(self) -> Node:
        return make("neg", number(self))

    def __pos__(self) -> Node:
        return number(self)

    def __abs__(self) -> Node:
        return make("abs", number(self))

    def __invert__(self) -> Node:
        return make("not", condition(self))

    def __pow__(self, exponent: Operand) -> Node:
        return _call_numpy("power", (self, exponent), {})

    def __rpow__(self, base: Operand) -> Node:
        return _call_numpy("power", (base, self), {})

    __bool__ = _refusal(
        "a formula runs on all elements at once, so it cannot branch on a value: write np.where(x > 0, a, b) for `if`, "
        "& | ~ for `and` `or` `not`, and np.maximum or np.minimum for max or min"
    )
    __float__ = __int__ = __index__ = __round__ = __trunc__ = _refusal(
        "an argument of a formula is not one Python number: write np.exp(x) for math.exp(x), nl.erf(x) for "
        "math.erf(x), and so on; keep loop counts out of the arguments"
    )
    __setitem__ = __iter__ = __len__ = __matmul__ = __rmatmul__ = _refusal(_NO_SLICES)
    __mod__ = __rmod__ = __floordiv__ = __rfloordiv__ = __xor__ = __rxor__ = _refusal(
        "%, // and ^ are not available in a formula: write x ** 2 for a power, and np.sin or np.cos for a period"
    )
    __array__ = _refusal(
        "an argument of a formula needs no conversion: drop np.asarray or np.array, and use it as it is. If another "
        "library's array or variable asks for one, pass that as an argument too"
    )

    def __getitem__(self, index: Any) -> Node:
        if not (type(index) is tuple and len(index) == 2 and index[0] is ... and index[1] is None):
            raise FormulaError(_NO_SLICES)
        return make("restored", number(self))

    @property
    def shape(self) -> _Shape:
        return _Shape()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), options: Any = None) -> Any:
        for arg in (*args, *(options or {}).values()):
            if hasattr(arg, "requires_grad"):
                number(arg)  # raises
        name = function.__name__.removeprefix("special_")
        if name in TORCH_FUNCTIONS:
            return TORCH_FUNCTIONS[name](*args, **(options or {}))
        return _call_numpy(name, args, options or {})

    def __array_ufunc__(self, function: Any, method: str, *args: Any, **options: Any) -> Node:
        return _call_numpy(
            function.__name__ if method == "__call__" else f"{function.__name__}.{method}", args, options
        )

    def __array_function__(self, function: Any, types: Any, args: Sequence[Any], options: dict[str, Any]) -> Node:
        return _call_numpy(function.__name__, args, options)

    def __repr__(self) -> str:
        return f"<{self.op}{'' if self.attr is None else f' {self.attr}'}>"


def teach_methods() -> None:
    """Make each function a method too, as it is of an ndarray or a tensor."""
    for name, function in (NUMPY_FUNCTIONS | TORCH_FUNCTIONS | METHODS).items():
        setattr(Node, name, partialmethod(function))


class _Shape:
    def __getitem__(self, axis: Any) -> Node:
        check_axis("shape", axis)
        return make("length")

    __iter__ = __len__ = _refusal("a formula knows only the length of its row: write x.shape[-1]")


def check_axis(function: str, axis: Any) -> None:
    if isinstance(axis, Node) or axis not in (-1, (-1,), [-1]):
        raise FormulaError(
            f"in a formula, {function} works along the row only, not along axis={axis}: write axis=-1, and pass axis= "
            "when you call the activation"
        )


def _is_per_element(op: str, args: tuple[Node, ...], attr: Any) -> bool:
    if op == "input":
        return bool(attr.extent == "element")
    if op == "call" and hasattr(attr, "reduces"):
        return not attr.reduces
    if op in REDUCTIONS or op == "iterate":
        return False
    return op == "position" or True in [arg.per_element for arg in args]


def _call_numpy(name: str, args: Sequence[Any], options: dict[str, Any]) -> Node:
    if name not in NUMPY_FUNCTIONS:
        raise FormulaError(
            f"{name} is not available in a formula. Write it with arithmetic, any activation, nl.erf, "
            f"nl.normal_cdf, or NumPy's {', '.join(sorted(NUMPY_FUNCTIONS))}"
        )
    if "out" in options or "where" in options or "dtype" in options:
        raise FormulaError(f"np.{name} takes no out=, where= or dtype= in a formula: use its result, and np.where")
    return NUMPY_FUNCTIONS[name](*args, **options)  # type: ignore[no-any-return]


_interned: WeakValueDictionary[tuple[Any, ...], Node] = WeakValueDictionary()
_budget: ContextVar[tuple[Iterator[int], Exception] | None] = ContextVar("budget", default=None)


@contextmanager
def node_budget(count: int, error: Exception) -> Iterator[None]:
    """Raise `error` once this thread has built `count` more nodes."""
    token = _budget.set((iter(range(count)), error))
    try:
        yield
    finally:
        _budget.reset(token)


def make(op: str, *args: Node, attr: Any = None) -> Node:
    """The node for an operation, simplified only in ways that keep its value in every precision."""
    if args and (budget := _budget.get()) and next(budget[0], None) is None:
        raise budget[1]
    key = (op, attr.hex() if op == "const" else attr, *map(id, args))
    if (found := _interned.get(key)) is not None:
        return found
    simpler = _simplify(op, args) if args else None
    return _interned.setdefault(key, Node(op, args, attr)) if simpler is None else simpler


def const(value: float) -> Node:
    return make("const", attr=float(value))


def placeholder(name: str, role: Role = "data", extent: Extent = "element") -> Node:
    return make("input", attr=Input(name, role, extent))


def number(value: Any) -> Node:
    """`value` as a numeric node. A condition counts as 0 or 1."""
    if isinstance(value, Node):
        return make("where", value, const(1), const(0)) if value.is_logical else value
    if type(value) in (float, int):
        return const(value)
    # Any other library's scalar may be learned or changed later, and a formula would hold its present value for good.
    is_fixed = type(value).__module__.startswith(("numpy", "ml_dtypes")) and getattr(value, "ndim", 1) == 0
    scalar = value.item() if is_fixed and not getattr(value, "mask", False) else value
    if not isinstance(scalar, numbers.Real):
        raise FormulaError(
            f"a formula cannot hold a {type(value).__name__}, only real numbers: pass an array or a learned value as "
            "an argument, or write float(value) for one that never changes"
        )
    return const(float(scalar))


def condition(value: Any) -> Node:
    """`value` as a logical node. A number is true unless it is zero."""
    return value if isinstance(value, Node) and value.is_logical else make("ne", number(value), const(0))


def to_single(value: float) -> float:
    """`value` rounded to float32."""
    overflows = abs(value) >= 2.0**128 - 2.0**103
    return math.copysign(math.inf, value) if overflows else float(struct.unpack("f", struct.pack("f", value))[0])


def lost_in_single(value: float) -> float:
    """What rounding `value` to float32 loses, or zero if that overflows."""
    return value - rounded if math.isfinite(rounded := to_single(value)) else 0.0


def _simplify(op: str, args: tuple[Node, ...]) -> Node | None:
    first, last = args[0], args[-1]
    is_constant = first.op == last.op == "const" and all(arg.op == "const" for arg in args)
    if is_constant and (folded := _fold(op, [arg.attr for arg in args])) is not None:
        return folded
    match op:
        case "mul" | "div" if last.equals(1):
            return first
        case "mul" | "div" if last.equals(-1):
            return make("neg", first)
        case "mul" if first.equals(1) or first.equals(-1):
            return make("mul", last, first)
        case "fma" if first.equals(1) or args[1].equals(1):
            return make("add", make("mul", first, args[1]), last)
        case "add" | "sub" if last.equals(0) and (math.copysign(1, last.attr) < 0) == (op == "add"):
            return first
        case "min" | "max" if last.equals(math.inf if op == "min" else -math.inf):
            return first
        case "min" | "max" if first.op == op and first.args[1] is last:
            return first
        case "neg" | "not" if first.op == op:
            return first.args[0]
        case "abs" if first.op in ("abs", "neg"):
            return make("abs", first.args[0])
        case "where" if first.op == "truth":
            return args[1] if first.attr else last
        case "where" if args[1] is last:
            return last
        case "where" if any(arg.op == "where" and arg.args[0] is first for arg in args[1:]):
            taken = (args[i].args[i] if args[i].op == "where" and args[i].args[0] is first else args[i] for i in (1, 2))
            return make("where", first, *taken)
        case "row_sum" if not first.per_element:
            return first if first.equals(0) else make("mul", first, make("length"))
        case "row_max" if not first.per_element:
            return first
        case "not" if first.op == "truth":
            return make("truth", attr=not first.attr)
        case "and" | "or" if first.op == "truth" or last.op == "truth":
            known, other = (first, last) if first.op == "truth" else (last, first)
            return other if known.attr == (op == "and") else known
    return None


def _fold(op: str, values: list[float]) -> Node | None:
    """The result of an operation on constants, where float32 and float64 agree on it."""
    singles = [to_single(value) for value in values]
    if op in COMPARISONS and COMPARISONS[op](*values) == COMPARISONS[op](*singles):
        return make("truth", attr=COMPARISONS[op](*values))
    if op in ("neg", "abs"):
        return const(getattr(operator, op)(*values))
    if op == "div" and values == singles and abs(math.frexp(values[1])[0]) == 0.5:  # by a power of two
        return _fold("mul", [values[0], 1 / values[1]])
    if op in _ARITHMETIC and values == singles and to_single(result := _ARITHMETIC[op](*values)) == result:
        return const(result)
    return None


def walk(roots: Iterable[Node], children: Callable[[Node], Sequence[Node]] = lambda node: node.args) -> list[Node]:
    """Every node under `roots`, each after its arguments. Iterative, since formulas may be very deep."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack += [(child, False) for child in reversed(children(node)) if child not in seen]
    return order


def rewrite(
    roots: Sequence[Node], rule: Callable[[Node, list[Node]], Node | None], given: Mapping[Node, Node] | None = None
) -> list[Node]:
    """The roots, rebuilt from the leaves up. `rule(node, its new arguments)` may give a node to take its place."""
    new = dict(given or {})
    for node in walk(roots, lambda node: () if node in new else node.args):
        if node not in new:
            args = [new[arg] for arg in node.args]
            replacement = rule(node, args)
            new[node] = make(node.op, *args, attr=node.attr) if replacement is None else replacement
    return [new[root] for root in roots]


def substitute(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """The roots with some nodes replaced."""
    return rewrite(roots, lambda node, args: None, replacements)
