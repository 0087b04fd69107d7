"""Primitives, and what a target tells them about its machine."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeVar

from nonlin.graph.node import Node, Operand, make, number, to_single

Rule = TypeVar("Rule", bound=Callable[..., Any])


@dataclass(frozen=True)
class Precision:
    """The type that arithmetic is done in, and how many of its bits must be right."""

    name: str
    width: int
    fraction_bits: int
    exponent_bias: int

    @property
    def largest(self) -> float:
        return math.ldexp(2 - 2.0**-self.fraction_bits, self.exponent_bias)

    def round(self, value: float) -> float:
        return value if self.width == 64 else to_single(value)


DOUBLE = Precision("double", 64, 52, 1023)
SINGLE = Precision("single", 32, 23, 127)
HALF = Precision("half", 32, 23, 127)  # float32 arithmetic on short polynomials, for a 16-bit result


@dataclass(frozen=True)
class Machine:
    """What a recipe may rely on."""

    precision: Precision
    fused: bool = True  # fma certainly rounds once
    reorders: bool = False  # the compiler may reassociate, so (x + c) - c does not round
    wide_scalars: bool = False  # the target prints `leftover` of an input
    native: frozenset[str] = frozenset()  # primitives that the target prints itself
    branches: Literal["never", "by block", "by vector"] = "never"  # how the target skips the slow side of `rarely`
    skips_passes: bool = False  # the target runs a pass over a row only if its `guard` holds
    # A subnormal makes a product many times slower. A recipe may avoid them, but must give the same bits either way.
    stalls: bool = False
    divides_subnormals_slowly: bool = False  # true even of CPUs that do not stall
    has_windows: bool = False  # a pass visits only the positions in its `Pass.window`
    instructions: frozenset[str] = frozenset()  # those of `graph.ops.OPTIONAL` that it prints
    saves_values: bool = True  # a forward pass may save values of each row for its backward pass

    def has(self, op: str) -> bool:
        return op in self.instructions


class Primitive:
    """A function with its own derivatives, and a recipe that builds it from simpler nodes.

    Decorate the recipe, `(machine, *args) -> Node`. Then give an elementwise primitive its `slopes`.
    """

    by_name: ClassVar[dict[str, Primitive]] = {}
    slope_rule: Callable[..., Operand | tuple[Operand, ...]]
    growth: Primitive | None = None  # if this is an exponential p: the one for which p(a + b) = p(a)·growth(b)
    # For `graph.full_range`: the same function as a formula whose factors a float can hold, though it cannot hold their
    # product; and what stands in for a primitive that assumes the range of a float.
    unfolded: Callable[..., Node] | None = None
    unclamped: Primitive | None = None

    def __init__(self, recipe: Callable[..., Node]) -> None:
        self.recipe = recipe
        self.name = recipe.__name__
        self.__doc__ = recipe.__doc__
        self.by_name[self.name] = self

    def __call__(self, *args: Operand) -> Node:
        return make("call", *map(number, args), attr=self)

    def slopes(self, rule: Rule) -> Rule:
        """Set the rule `(*args) -> slope`, which returns a tuple if there are several arguments."""
        self.slope_rule = rule
        return rule

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return find_primitive, (self.name,)


class RowPrimitive(Primitive):
    """A primitive that mixes the entries of a row. It leaves out those where its first argument is −inf.

    It has one argument. `pushforward(x, tangent)` and `pullback(x, cotangent)` multiply by its Jacobian and by the
    transpose.
    """

    pushforward: Callable[[Node, Node], Node]
    pullback: Callable[[Node, Node], Node]
    reduces = False


class RowReduction(RowPrimitive):
    """A row primitive with one result for each row. Its `slopes` are those by each entry of each argument."""

    reduces = True


def find_primitive(name: str) -> Primitive:
    return Primitive.by_name[name]
