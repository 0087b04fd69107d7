"""What the targets share: the walk over a lowered graph, and an evaluator built on an array library."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Sequence
from typing import Any

from nonlin.graph.loops import invariants, parts_of
from nonlin.graph.lowering import lower
from nonlin.graph.node import COMPARISONS, REDUCTIONS, Node, walk
from nonlin.graph.primitive import Machine
from nonlin.graph.program import Program

NUMBER = "number"  # the format of a Python number: a float64 that all elements share
BIT_STEPS = {"<<": operator.lshift, ">>": operator.rshift, "&": operator.and_, "|": operator.or_, "+": operator.add}


def lowered(program: Program, machine: Machine) -> list[Node]:
    """The outputs of a program, lowered for a machine."""
    return program.cached(("lowered", machine), lambda: lower(program.outputs, machine))


def pending(
    roots: Sequence[Node], known: Container[Node], needs: Callable[[Node], Sequence[Node]] = lambda node: node.args
) -> list[Node]:
    """The nodes that `roots` still need, each after its arguments."""
    return [node for node in walk(roots, lambda node: () if node in known else needs(node)) if node not in known]


def array_operations(library: Any) -> dict[str, Callable[..., Any]]:
    """The function for each operation but `bits`, in NumPy, jax.numpy or torch."""
    return {
        **COMPARISONS,
        **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
        **{name: getattr(library, name) for name in ("sqrt", "copysign", "round", "where")},
        "div": operator.truediv,
        "and": operator.and_,
        "or": operator.or_,
        "not": operator.invert,
        "fma": lambda a, b, c: a * b + c,
        "min": lambda a, b: library.where(b < a, b, a),
        "max": lambda a, b: library.where(b > a, b, a),
    }


def _needs(node: Node) -> Sequence[Node]:
    return invariants(node) if node.op == "iterate" else node.args


class ArrayEmitter(ABC):
    """Evaluates a graph with an array library's own operations, which that library may run or compile."""

    operations: dict[str, Callable[..., Any]]

    @abstractmethod
    def leaf(self, node: Node) -> Any:
        """Make a constant, a truth value, `position` or `length`."""

    @abstractmethod
    def edit_bits(self, x: Any, steps: Sequence[tuple[str, int]]) -> Any: ...

    @abstractmethod
    def reduce(self, op: str, terms: Any) -> Any:
        """Reduce along the row. Its axes stay, with length 1."""

    @abstractmethod
    def repeat(self, test: Callable[..., Any], step: Callable[..., list[Any]], states: list[Any]) -> Sequence[Any]:
        """Step the states for as long as the test holds anywhere."""

    def apply(self, node: Node, *args: Any) -> Any:
        if not args:
            return self.leaf(node)
        if node.op in REDUCTIONS:
            return self.reduce(node.op, *args)
        if node.op == "bits":
            return self.edit_bits(args[0], node.attr)
        return args[0][node.attr] if node.op == "result" else self.operations[node.op](*args)

    def evaluate(self, roots: Sequence[Node], given: dict[Node, Any]) -> list[Any]:
        nodes, values = pending(roots, given, _needs), dict(given)
        last_use = {arg: node for node in nodes for arg in _needs(node)} | dict.fromkeys(roots)
        for node in nodes:
            args = {arg: values[arg] for arg in _needs(node)}
            values[node] = (
                self._loop(node, args) if node.op == "iterate" else self.apply(node, *map(args.get, node.args))
            )
            for arg in args:  # an eager library holds a whole array for each live value
                if last_use[arg] is node:
                    del values[arg]
        return [values[root] for root in roots]

    def _loop(self, loop: Node, fixed: dict[Node, Any]) -> Sequence[Any]:
        states, first, following, test, _ = parts_of(loop)

        def at(roots: Sequence[Node], values: Sequence[Any]) -> list[Any]:
            return self.evaluate(roots, fixed | dict(zip(states, values, strict=True)))

        return self.repeat(lambda *now: at([test], now)[0], lambda *now: at(following, now), [fixed[x] for x in first])
