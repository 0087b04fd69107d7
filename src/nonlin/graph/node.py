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
| alternative | the first argument; or the second, which equals it, on a machine that skips passes |
| named, kept | the first argument, with a name for generated source, or as worth saving for a backward pass |

While a formula is traced, its graph also holds marks of shape and dtype. `graph.marks` lists and removes those.
"""

from __future__ import annotations

import math
import numbers
import operator
import os
import struct
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, NoReturn, TypeAlias
from weakref import WeakValueDictionary

from nonlin.graph import advice

Role: TypeAlias = Literal["data", "parameter", "mask", "index"]
# What an input may vary over. An array for "row" has length 1 along the row, and one for "dropped" lacks that axis.
Extent: TypeAlias = Literal["element", "row", "dropped", "scalar"]
# A limit on what a caller may pass for an input. "no shape" refuses a list or a tuple of ints.
Accepts: TypeAlias = Literal["anything", "booleans", "no booleans", "no shape"]
Operand: TypeAlias = "Node | float"


class Reduction(NamedTuple):
    identity: float
    combine: str  # the operation that joins two partial results


REDUCTIONS = {"row_sum": Reduction(0.0, "add"), "row_max": Reduction(-math.inf, "max")}
COMPARISONS = {"lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne}
_LOGICAL = frozenset({*COMPARISONS, "and", "or", "not", "truth"})
_PER_ROW = frozenset({"iterate", "length_of", "extreme", "shared", "restored"})  # whatever their arguments are
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}

# The table of spellings: what each function means on nodes, by its name in its own library. A function takes that
# library's arguments. `primitives` and `catalogue` fill these in.
NUMPY_FUNCTIONS: dict[str, Callable[..., Any]] = {}  # with SciPy's ufuncs
TORCH_FUNCTIONS: dict[str, Callable[..., Any]] = {}
METHODS: dict[str, Callable[..., Any]] = {}  # the methods that differ from the function of the same name


class FormulaError(TypeError):
    """A formula does something that cannot be compiled. The message says what to write instead."""


@dataclass(frozen=True, eq=False)
class Input:
    """An argument of a formula. Only `data` decides the dtype of the result."""

    name: str
    role: Role = "data"
    extent: Extent = "element"
    accepts: Accepts = "anything"
    length: int | None = None  # of the row, if the formula states it


def is_truth(value: Any) -> bool:
    """Whether NumPy and PyTorch would give this value a boolean dtype."""
    return value.is_logical if isinstance(value, Node) else type(value).__name__ == "bool"


def is_integer(value: Any) -> bool:
    """Whether this value is a Python int or an index such as `argmax` gives."""
    return value.op == "integer" if isinstance(value, Node) else isinstance(value, numbers.Integral)


def binary(op: str, first: Operand, second: Operand) -> Node:
    """Apply an operator as NumPy and PyTorch do, where its meaning depends on the types of its operands."""
    if op in ("and", "or"):
        return make(op, _boolean(first), _boolean(second))
    if op in _ARITHMETIC and is_truth(first) and is_truth(second):
        if op != "mul":
            raise FormulaError(advice.ARITHMETIC_ON_TRUTH_VALUES)
        return make("and", condition(first), condition(second))
    if op in ("eq", "ne"):
        first, second = _compared_with(first, second), _compared_with(second, first)
    result = make(op, number(first), number(second))
    stays_integer = op in ("add", "sub") and is_integer(first) and is_integer(second)
    return make("integer", result) if stays_integer else result


def _compared_with(value: Operand, other: Operand) -> Operand:
    """An input that is tested for equality with an index, as labels are with `argmax`, is an index too."""
    if isinstance(value, Node) and isinstance(other, Node) and other.op == "integer":
        source = value.args[0] if value.op == "restored" else value
        if source.op == "input" and source.attr.role == "data":
            return make("index", value)
    return value


def _boolean(value: Any) -> Node:
    """An operand of & | or ~. Those work on bits unless it is boolean, so an argument of a formula must then be."""
    if is_truth(value):
        return condition(value)
    if isinstance(value, Node) and value.op == "input":
        return condition(make("boolean", value))
    if isinstance(value, Node) and value.op == "restored":
        return condition(make("restored", number(_boolean(value.args[0]))))
    raise FormulaError(advice.LOGIC_ON_NUMBERS)


def _operator(op: str, *, swap: bool = False) -> Callable[[Node, Operand], Node]:
    def method(self: Node, other: Operand) -> Node:
        return binary(op, other, self) if swap else binary(op, self, other)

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
        if self.is_logical:
            raise FormulaError(advice.ARITHMETIC_ON_TRUTH_VALUES)
        return make("neg", number(self))

    def __pos__(self) -> Node:
        return self

    def __abs__(self) -> Node:
        return self if self.is_logical else make("abs", number(self))

    def __invert__(self) -> Node:
        return make("not", _boolean(self))

    def __pow__(self, exponent: Operand) -> Node:
        return _call_numpy("power", (self, exponent), {})

    def __rpow__(self, base: Operand) -> Node:
        return _call_numpy("power", (base, self), {})

    __bool__ = _refusal(advice.NO_BRANCHES)
    __float__ = __int__ = __index__ = __round__ = __trunc__ = _refusal(advice.NOT_A_PYTHON_NUMBER)
    __setitem__ = __len__ = __matmul__ = __rmatmul__ = _refusal(advice.NO_SLICES)
    __mod__ = __rmod__ = __floordiv__ = __rfloordiv__ = _refusal(advice.NO_REMAINDERS)
    __xor__ = __rxor__ = _refusal(advice.NO_XOR)
    __array__ = _refusal(advice.NO_CONVERSIONS)

    def __getitem__(self, index: Any) -> Node:
        if self.op == "extreme" and type(index) is int:
            return self.args[1:][index]
        if type(index) is tuple and len(index) == 2 and index[0] is ...:
            if index[1] is None:
                return marked("restored", self)
            if type(index[1]) is int and index[1] in (0, -1):
                return marked("dropped", self)
        if type(index) is tuple and any(entry is None for entry in index):
            raise FormulaError("a formula serves arrays of any rank, so it adds only a last axis: write x[..., None]")
        raise FormulaError(advice.NO_SLICES)

    def __iter__(self) -> Iterator[Node]:
        """`x.max(-1)` unpacks as it does in PyTorch. Nothing else does."""
        if self.op != "extreme":
            raise FormulaError(advice.NO_SLICES)
        return iter(self.args[1:])

    @property
    def values(self) -> Node:
        if self.op != "extreme":
            raise AttributeError(name="values", obj=self)
        return self.args[1]

    @property
    def indices(self) -> Node:
        if self.op != "extreme":
            raise AttributeError(name="indices", obj=self)
        return self.args[2]

    @property
    def shape(self) -> _Shape:
        return _Shape(self)

    @property
    def dtype(self) -> DTypeOf:
        return DTypeOf(self)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), options: Any = None) -> Any:
        for arg in (*args, *(options or {}).values()):
            if hasattr(arg, "requires_grad"):
                number(arg)  # raises
        name = function.__name__.removeprefix("special_").lstrip("_")
        if name not in TORCH_FUNCTIONS:
            raise FormulaError(advice.unavailable(name, TORCH_FUNCTIONS))
        return _call(name, TORCH_FUNCTIONS[name], args, options or {})

    def __array_ufunc__(self, function: Any, method: str, *args: Any, **options: Any) -> Node:
        name = function.__name__ if method == "__call__" else f"{function.__name__}.{method}"
        return _call_numpy(name, args, options)

    def __array_function__(self, function: Any, types: Any, args: Sequence[Any], options: dict[str, Any]) -> Node:
        return _call_numpy(function.__name__, args, options)

    def __repr__(self) -> str:
        return f"<{self.op}{'' if self.attr is None else f' {self.attr}'}>"


def install_methods() -> None:
    """Make each function a method of nodes too, as it is of an ndarray or a tensor."""
    for name, function in (NUMPY_FUNCTIONS | TORCH_FUNCTIONS | METHODS).items():
        setattr(Node, name, _as_method(name, function))


def _as_method(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **options: _call(name, function, args, options)


class DTypeOf:
    """What `x.dtype` gives in a formula. It is good only for a cast."""

    def __init__(self, node: Node) -> None:
        self.node = node

    __eq__ = __ne__ = _refusal(advice.NO_TESTS_OF_DTYPES)


class _Shape:
    """What `x.shape` gives in a formula. Only its last entry can be read."""

    def __init__(self, node: Node) -> None:
        self._node = node

    def __getitem__(self, axis: Any) -> Any:
        if axis == slice(-1, None):
            return (self[-1],)
        check_axis("shape", axis)
        return make("length_of", number(self._node))

    __iter__ = __len__ = _refusal("a formula knows only the length of its row: write x.shape[-1]")


def marked(mark: str, value: Any) -> Node:
    """`value` under a mark of shape. A truth value stays one, and so does an integer."""
    result = make(mark, number(value))
    if is_truth(value):
        return condition(result)
    return make("integer", result) if isinstance(value, Node) and is_integer(value) else result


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
    if op in REDUCTIONS or op in _PER_ROW:
        return False
    return op == "position" or any([arg.per_element for arg in args])  # noqa: C419 (a list is faster than a generator)


def _call_numpy(name: str, args: Sequence[Any], options: dict[str, Any]) -> Node:
    if name not in NUMPY_FUNCTIONS:
        raise FormulaError(advice.unavailable(name, NUMPY_FUNCTIONS))
    return _call(name, NUMPY_FUNCTIONS[name], args, options)  # type: ignore[no-any-return]


def _call(name: str, function: Callable[..., Any], args: Sequence[Any], options: dict[str, Any]) -> Any:
    """Call an entry of the table of spellings. Arguments that it lacks are refused in the name that the user wrote."""
    options = {key: value for key, value in options.items() if key not in ("out", "dtype") or value is not None}
    try:
        return function(*args, **options)
    except TypeError as error:
        if isinstance(error, FormulaError) or (refusal := advice.unavailable_arguments(name, error)) is None:
            raise
        raise FormulaError(refusal) from None


_interned: WeakValueDictionary[tuple[Any, ...], Node] = WeakValueDictionary()
_interning = threading.RLock()  # a weak dictionary's setdefault is not atomic
_budget: ContextVar[tuple[Iterator[int], Exception] | None] = ContextVar("budget", default=None)


def _renew_lock() -> None:
    """Replace the lock in a forked child, where the thread that held it may not exist."""
    global _interning
    _interning = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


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
    if args and (simpler := _simplify(op, args)) is not None:
        return simpler
    with _interning:
        return _interned.setdefault(key, Node(op, args, attr))


def const(value: float) -> Node:
    return make("const", attr=float(value))


def placeholder(name: str, role: Role = "data", extent: Extent = "element") -> Node:
    return make("input", attr=Input(name, role, extent))


def number(value: Any) -> Node:
    """`value` as a numeric node. A condition counts as 0 or 1."""
    if isinstance(value, Node):
        if value.op in ("integer", "extreme"):
            return value.args[0]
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
