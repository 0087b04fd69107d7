"""A graph with its inputs and outputs: the unit that is differentiated, compiled and run."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

from nonlin.graph.derivatives import chain, pullback, pushforward, slope, total
from nonlin.graph.float_mode import default_float_mode
from nonlin.graph.node import Node, Role, const, make, placeholder, substitute, walk
from nonlin.graph.passes import is_per_row, mixes_row
from nonlin.graph.primitive import DOUBLE, HALF, SINGLE, Precision

T = TypeVar("T")
_RECENT_LIMIT = 256


def _decline(*_: Any) -> None:
    """The shortcut of a program that has compiled nothing yet."""


class Program:
    """Outputs as functions of inputs that broadcast together. Its derivatives are programs too.

    Whatever is derived or compiled from a program is cached on it, and so is freed with it.
    """

    def __init__(self, name: str, inputs: Sequence[Node], outputs: Sequence[Node], *, short: bool = False) -> None:
        self.name, self.inputs, self.outputs = name, tuple(inputs), tuple(outputs)
        self.short = short  # short polynomials are known to be enough for 16-bit results
        self.roles: tuple[Role, ...] = tuple(node.attr.role for node in inputs)
        self.names: tuple[str, ...] = tuple(node.attr.name for node in inputs)
        self.spans_rows = any(map(mixes_row, walk(self.outputs)))
        self.reduces = self.spans_rows and all(map(is_per_row, self.outputs))  # one value for each row
        self.cache: dict[Hashable, Any] = {}
        self._recent: dict[Hashable, Any] = {}
        self.recall = self._recent.get  # what `recent` holds for a key, or None
        self.shortcut: Callable[..., Any] = _decline  # see runtime.cpu.shortcut

    def cached(self, key: Hashable, build: Callable[[], T]) -> T:
        """The first result of `build` under this key. Racing threads may both build, but get the same object."""
        if key not in self.cache:
            with default_float_mode():
                self.cache.setdefault(key, build())
        found: T = self.cache[key]
        return found

    def recent(self, key: Hashable, build: Callable[[], T]) -> T:
        """Like `cached`, for keys that never run out, such as shapes. Only the latest are kept."""
        found: T | None = self._recent.get(key)
        if found is None:
            if len(self._recent) >= _RECENT_LIMIT:
                self._recent.clear()
            found = self._recent[key] = build()
        return found

    @property
    def of_empty_row(self) -> float:
        """The output of a program that reduces, on a row with no entries."""
        return self.outputs[0].attr.of_empty_row if self.outputs[0].op == "call" else 0.0

    def precision(self, dtype: str) -> Precision:
        """The precision to work in for results of the named dtype."""
        return DOUBLE if dtype == "float64" else HALF if dtype != "float32" and self.short else SINGLE

    def fixed(self, values: Mapping[str, float]) -> Program:
        """This program with the named inputs replaced by constants."""
        constants = {
            node: make("truth", attr=bool(values[name])) if node.is_logical else const(values[name])
            for name, node in zip(self.names, self.inputs, strict=True)
            if name in values
        }
        inputs = [node for node in self.inputs if node not in constants]
        return Program(self.name, inputs, substitute(self.outputs, constants), short=self.short)

    def derivative(self, order: int = 1, by: int = 0) -> Program:
        """The elementwise derivative by the input at position `by`. It takes the same inputs."""

        def build() -> Program:
            lower = self if order == 1 else self.derivative(order - 1, by)
            outputs = [slope(y, self.inputs[by]) for y in lower.outputs]
            return Program(f"{lower.name}_derivative", self.inputs, outputs, short=self.short and order == 1)

        return self.cached(("derivative", order, by), build)

    def vjp(self, by: tuple[int, ...]) -> Program:
        """Takes a cotangent for each output, then the inputs. Gives the gradient by each input in `by`.

        Each gradient has the broadcast shape. The caller sums it to the shape of its input.
        """

        def build() -> Program:
            cotangents = [placeholder("dy") for _ in self.outputs]
            gradients = pullback(self.outputs, cotangents, [self.inputs[index] for index in by])
            return self._derived("vjp", cotangents, gradients, by)

        return self.cached(("vjp", by), build)

    def jvp(self, by: tuple[int, ...]) -> Program:
        """Takes a tangent for each input in `by`, then the inputs. Gives the tangent of each output."""

        def build() -> Program:
            tangents = {self.inputs[index]: placeholder(f"d{self.names[index]}", self.roles[index]) for index in by}
            if self.spans_rows:
                changes = [pushforward(y, tangents) for y in self.outputs]
            else:
                changes = [total([chain(dx, slope(y, x)) for x, dx in tangents.items()]) for y in self.outputs]
            return self._derived("jvp", list(tangents.values()), changes, by)

        return self.cached(("jvp", by), build)

    def _derived(self, kind: str, seeds: list[Node], outputs: list[Node], by: tuple[int, ...]) -> Program:
        # Short polynomials are proved only for first derivatives by data; sums over rows cancel too much for them.
        is_first = not self.name.endswith(("_vjp", "_jvp", "_derivative"))
        short = self.short and is_first and not self.spans_rows and all(self.roles[index] == "data" for index in by)
        return Program(f"{self.name}_{kind}", [*seeds, *self.inputs], outputs, short=short)

    def __reduce__(self) -> tuple[Any, ...]:
        position = {node: index for index, node in enumerate(walk([*self.inputs, *self.outputs]))}
        nodes = [(node.op, node.attr, [position[arg] for arg in node.args]) for node in position]
        return restore_program, (self.name, nodes, len(self.inputs), [position[y] for y in self.outputs], self.short)


def restore_program(
    name: str, nodes: list[tuple[str, Any, list[int]]], input_count: int, outputs: list[int], short: bool
) -> Program:
    built: list[Node] = []
    for op, attr, args in nodes:
        built.append(make(op, *(built[index] for index in args), attr=attr))
    return Program(name, built[:input_count], [built[index] for index in outputs], short=short)
