"""A graph with its inputs and outputs: the unit that is differentiated, compiled and run."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from nonlin.cache import BoundedCache
from nonlin.graph.derivatives import chain, mixes_row, pushforward, slope, total
from nonlin.graph.float_mode import default_float_mode
from nonlin.graph.node import (
    Extent,
    Node,
    Operand,
    Role,
    make,
    node_budget,
    number,
    placeholder,
    rewrite,
    substitute,
    walk,
)
from nonlin.graph.ops import depending_on, length
from nonlin.graph.primitive import DOUBLE, HALF, SINGLE, Precision
from nonlin.graph.pullback import pullback

T = TypeVar("T")
MAX_NODES = 100_000  # in a formula, and in each of its derivatives
_RECENT_LIMIT = 256
ROW_LEAVES = ("position", "length", "state")
ANY_EXTENT = "any_extent"  # the `attr` of a sum whose term need not vary along the row


def entry_leaves(roots: Sequence[Node]) -> set[Node]:
    """The leaves that give these values one for each entry of the row: those that they read without a reduction."""
    nodes = walk(roots, lambda node: node.args if node.per_element else ())
    return {node for node in nodes if node.per_element and not node.args}


def reduces_shared_value(node: Node, new_args: Sequence[Node]) -> bool:
    """Whether a rewrite leaves a reduction with one value for its whole row. NumPy would not repeat that value.

    A maximum is the same either way.
    """
    if not mixes_row(node) or node.op == "row_max" or node.attr == ANY_EXTENT:
        return False
    return node.args[0].per_element and not new_args[0].per_element


class Returns(NamedTuple):
    """What a formula's caller gets, beyond the values. An index counts among the outputs."""

    is_tuple: bool = False
    integer: tuple[int, ...] = ()  # these outputs are int64. In the graph they are finite whole numbers.
    widened: tuple[int, ...] = ()  # these are float32 where the inputs have a half type
    keeps_axis: tuple[int, ...] = ()  # these keep the row's axis, though the others drop it
    reads: tuple[tuple[str, ...], ...] = ()  # for each output of a tuple, the inputs that decide its shape in NumPy

    def select(self, outputs: Sequence[int]) -> Returns:
        """The same facts about some of the outputs."""

        def renumbered(indices: tuple[int, ...]) -> tuple[int, ...]:
            return tuple([new for new, old in enumerate(outputs) if old in indices])

        reads = tuple([self.reads[index] for index in outputs]) if self.reads else ()
        integer, widened, keeps_axis = map(renumbered, (self.integer, self.widened, self.keeps_axis))
        return Returns(self.is_tuple, integer, widened, keeps_axis, reads)


ONE_FLOAT = Returns()


class Memo:
    """A base class that caches on an object whatever is derived or compiled from it, to be freed with it."""

    def __init__(self) -> None:
        self._lasting: dict[Hashable, Any] = {}
        self._recent: BoundedCache[Hashable, Any] = BoundedCache(_RECENT_LIMIT)
        self.recall = self._recent.get  # what `recent` holds for a key, or None

    def cached(self, key: Hashable, build: Callable[[], T]) -> T:
        """The first result of `build` under this key. Racing threads may both build, but get the same object."""
        if key not in self._lasting:
            with default_float_mode():
                self._lasting.setdefault(key, build())
        found: T = self._lasting[key]
        return found

    def recent(self, key: Hashable, build: Callable[[], T]) -> T:
        """Like `cached`, for keys that never run out, such as shapes. Only the latest are kept."""
        found: T = self._recent.get_or_build(key, build)
        return found


def _spans_rows(outputs: Sequence[Node]) -> bool:
    return any(node.op in ROW_LEAVES or mixes_row(node) for node in walk(outputs))


def _with_extent(x: Node, extent: Extent) -> Node:
    return make("input", attr=replace(x.attr, extent=extent))


class Program(Memo):
    """Outputs as functions of inputs that broadcast together. Its derivatives are programs too.

    `per_row` says of each output whether it has one value for each row. By default each output of a tuple has that if
    it does not vary along the row, and the outputs of any other program have it if none does.

    `short` counts the orders, from the value up, at which short polynomials are enough for 16-bit results.
    """

    def __init__(
        self,
        name: str,
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        *,
        short: int = 0,
        per_row: Sequence[bool] | None = None,
        returns: Returns = ONE_FLOAT,
    ) -> None:
        super().__init__()
        self.returns = returns
        self.name, self.inputs, self.outputs, self.short = name, tuple(inputs), tuple(outputs), int(short)
        self.roles: tuple[Role, ...] = tuple(node.attr.role for node in inputs)
        self.names: tuple[str, ...] = tuple(node.attr.name for node in inputs)
        self.spans_rows = any(per_row or ()) or _spans_rows(self.outputs)
        is_constant_along_row = tuple([self.spans_rows and not y.per_element for y in self.outputs])
        if not returns.is_tuple:
            is_constant_along_row = (all(is_constant_along_row),) * len(self.outputs)
        self._formula: tuple[Node, ...] = ()  # in a vjp or a jvp, the outputs that were differentiated
        self._stated_per_row = None if per_row is None else tuple(per_row)
        self.per_row = self._stated_per_row or is_constant_along_row
        if not (self.spans_rows or all(x.per_element for x in inputs)):  # with no rows, a kernel may run any way
            free = {x: _with_extent(x, "element") for x in self.inputs if not x.per_element}
            self.inputs, self.outputs = tuple(substitute(self.inputs, free)), tuple(substitute(self.outputs, free))

    @property
    def reduces(self) -> bool:
        """Whether every output has one value for each row."""
        return all(self.per_row)

    def precision(self, dtype: str) -> Precision:
        """The precision to work in for results of the named dtype."""
        return DOUBLE if dtype == "float64" else HALF if dtype != "float32" and self.short else SINGLE

    def rewritten(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> Program:
        """A program like this one, with another graph."""
        per_row = self._stated_per_row
        program = Program(self.name, inputs, outputs, short=self.short, per_row=per_row, returns=self.returns)
        program._formula = self._formula
        return program

    def fixed(self, values: Mapping[str, Operand]) -> Program:
        """This program with the named inputs replaced by constants. Its results keep their shapes."""
        constants = {
            node: make("truth", attr=bool(values[name])) if node.is_logical else number(values[name])
            for name, node in zip(self.names, self.inputs, strict=True)
            if name in values
        }
        inputs, outputs = [x for x in self.inputs if x not in constants], substitute(self.outputs, constants)
        if self.spans_rows:
            # A constant may settle a `where`, but in NumPy the branch that is not taken still shapes the result.
            for index, old in enumerate(self.outputs):
                lost = entry_leaves([old]) - entry_leaves([outputs[index]]) - constants.keys()
                for leaf in filter(lost.__contains__, walk([old]) if lost else ()):
                    outputs[index] = depending_on(outputs[index], leaf)
        return self.rewritten(inputs, self._still_spanning_rows(outputs))

    def select(self, outputs: tuple[int, ...]) -> Program:
        """The program that gives only these outputs. It takes the same inputs."""

        def build() -> Program:
            nodes = self._still_spanning_rows([self.outputs[index] for index in outputs])
            per_row = None if self.returns.is_tuple and not self._stated_per_row else self.per_row
            per_row = per_row and tuple([per_row[index] for index in outputs])
            returns = self.returns.select(outputs)
            return Program(self.name, self.inputs, nodes, short=self.short, per_row=per_row, returns=returns)

        return self if outputs == tuple(range(len(self.outputs))) else self.cached(("select", outputs), build)

    def _still_spanning_rows(self, outputs: list[Node]) -> list[Node]:
        """Simpler outputs, kept along a row if this program works along one: its axis still has a meaning."""
        if self.spans_rows and not _spans_rows(outputs):
            return [depending_on(outputs[0], length()), *outputs[1:]]
        return outputs

    def sharing(self, shared: tuple[int, ...]) -> Program:
        """This program for a call in which the inputs at these positions are the same along each row."""
        written = set(walk(self._formula or self.outputs))  # a sum that differentiation added is never ambiguous

        def refuse_shared_terms(node: Node, args: list[Node]) -> None:
            if node in written and reduces_shared_value(node, args):
                names = " and ".join(x.attr.name for x in walk(node.args[:1]) if x in new)
                raise ValueError(
                    f"{self.name} reduces {names} along a row that only other arguments span, or takes its length, so "
                    "the result is ambiguous: broadcast it to the row's length, or do that outside the formula"
                )

        new = {self.inputs[index]: _with_extent(self.inputs[index], "row") for index in shared}
        inputs = [new.get(node, node) for node in self.inputs]
        return self.rewritten(inputs, self._still_spanning_rows(rewrite(self.outputs, refuse_shared_terms, new)))

    def derivative(self, order: int = 1, by: int = 0) -> Program:
        """The elementwise derivative by the input at position `by`. It takes the same inputs."""

        def build() -> Program:
            lower = self if order == 1 else self.derivative(order - 1, by)
            outputs = [slope(y, self.inputs[by]) for y in lower.outputs]
            name, short = f"{lower.name}_derivative", max(lower.short - 1, 0)
            return Program(name, self.inputs, outputs, short=short, returns=self.returns)

        return self._cached_derivative(("derivative", order, by), build)

    def vjp(self, by: tuple[int, ...]) -> Program:
        """The program that takes a cotangent for each output and the inputs, and gives the gradients by those in `by`.

        A gradient has the extent of its input. The call says over which other axes it is summed.
        """

        def build() -> Program:
            cotangents = [placeholder("dy", "data", "row" if flag else "element") for flag in self.per_row]
            inputs = [self.inputs[index] for index in by]
            gradients = pullback(self.outputs, cotangents, inputs, self.per_row)
            return self._derived("vjp", cotangents, gradients, by, [not x.per_element for x in inputs])

        return self._cached_derivative(("vjp", by), build)

    def jvp(self, by: tuple[int, ...]) -> Program:
        """The program that takes a tangent for each input in `by` and the inputs, and gives the outputs' tangents."""

        def build() -> Program:
            inputs = [self.inputs[index] for index in by]
            tangents = {x: placeholder(f"d{x.attr.name}", x.attr.role, x.attr.extent) for x in inputs}
            if self.spans_rows:
                changes = [pushforward(y, tangents) for y in self.outputs]
            else:
                changes = [total([chain(dx, slope(y, x)) for x, dx in tangents.items()]) for y in self.outputs]
            return self._derived("jvp", list(tangents.values()), changes, by, self.per_row)

        return self._cached_derivative(("jvp", by), build)

    def _cached_derivative(self, key: Hashable, build: Callable[[], Program]) -> Program:
        """Build a derivative once, and refuse it as soon as it is plainly past the limit of a formula."""

        def build_within_limit() -> Program:
            too_large = ValueError(
                f"the derivative of {self.name} has more than {MAX_NODES:,} nodes, the limit for a formula and for "
                "each of its derivatives: split the formula into several activations"
            )
            with node_budget(5 * MAX_NODES, too_large):  # many nodes are built twice, or are not used
                derived = build()
            if len(walk(derived.outputs)) > MAX_NODES:
                raise too_large
            return derived

        return self.cached(key, build_within_limit)

    def _derived(
        self, kind: str, seeds: list[Node], outputs: list[Node], by: tuple[int, ...], per_row: Sequence[bool]
    ) -> Program:
        # Short polynomials are proved only for derivatives by data; sums over rows cancel too much for them.
        is_proved = not self.spans_rows and all(self.roles[index] == "data" for index in by)
        short = max(self.short - 1, 0) if is_proved else 0
        name, returns = f"{self.name}_{kind}", self.returns if kind == "jvp" else ONE_FLOAT
        derived = Program(name, [*seeds, *self.inputs], outputs, short=short, per_row=per_row, returns=returns)
        derived._formula = self._formula or self.outputs
        return derived

    def flattened(self) -> tuple[Any, ...]:
        """The arguments, after the name, from which `restore_program` builds this program again.

        This is a stored format, in pickles and through `graph.storage`: a new field goes last, and has a default.
        """
        position = {node: index for index, node in enumerate(walk([*self.inputs, *self.outputs]))}
        nodes = [(node.op, node.attr, [position[arg] for arg in node.args]) for node in position]
        outputs = [position[y] for y in self.outputs]
        return nodes, len(self.inputs), outputs, self.short, self._stated_per_row, tuple(self.returns)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore_program, (self.name, *self.flattened())


class Deferred(Program):
    """A program whose graph is built at its first use. Building all the built-ins would slow the import."""

    def __init__(self, name: str, inputs: Sequence[Node], build: Callable[[], Node], *, short: int) -> None:
        super().__init__(name, [], [], short=short)
        self.inputs, self._build = tuple(inputs), build
        self.roles, self.names = tuple(x.attr.role for x in inputs), tuple(x.attr.name for x in inputs)
        del self.outputs, self.spans_rows, self.per_row

    def _built(self) -> Program:
        return self.cached("built", lambda: self.rewritten(self.inputs, [self._build()]))

    outputs = cached_property(lambda self: self._built().outputs)
    spans_rows = cached_property(lambda self: self._built().spans_rows)
    per_row = cached_property(lambda self: self._built().per_row)


def restore_program(
    name: str,
    nodes: list[tuple[str, Any, list[int]]],
    input_count: int,
    outputs: list[int],
    short: int,
    per_row: Sequence[bool] | None = None,
    returns: Sequence[Any] = (),
) -> Program:
    """The inverse of `Program.flattened`. Pickles name this function, so it cannot move."""
    built: list[Node] = []
    for op, attr, args in nodes:
        built.append(make(op, *(built[index] for index in args), attr=attr))
    inputs, results = built[:input_count], [built[index] for index in outputs]
    return Program(name, inputs, results, short=short, per_row=per_row, returns=Returns(*map(_as_tuples, returns)))


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list | tuple) else value
