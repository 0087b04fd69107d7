"""A program as plain torch operations: for devices that have no kernel of ours, for compilers, and for exports."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nonlin.graph.loops import parts_of
from nonlin.graph.node import REDUCTIONS, Node, lost_in_single, make, walk
from nonlin.graph.primitive import HALF, SINGLE, Machine, Precision
from nonlin.graph.program import Program
from nonlin.targets.emitter import BIT_STEPS, ArrayEmitter, array_operations, lowered

_REDUCERS = {"add": torch.sum, "max": torch.amax}
EXPONENTIALS: dict[str, Callable[..., Tensor]] = dict.fromkeys(("exp", "decay", "bounded_exp"), torch.exp)
# On the CPU these are within 1 ULP, subnormals included. On a GPU they are not.
_LIBRARY = EXPONENTIALS | {
    **{name: getattr(torch, name) for name in ("expm1", "log", "log2", "log1p", "tanh", "sin", "cos")},
    "decay_m1": torch.expm1,
    "bounded_log1p": torch.log1p,
}
_FOR_HALVES = EXPONENTIALS | {"bell": lambda a: torch.exp(-0.5 * a * a)}


def _leftover(x: Tensor | float) -> Tensor | float:
    """What float32 loses of a Python number, which a compiler may pass as a float64 tensor."""
    if not isinstance(x, Tensor):
        return lost_in_single(x)
    if x.ndim or x.dtype != torch.float64:
        return 0.0
    return torch.where((lost := x - x.float().double()).abs() < math.inf, lost, 0)


class Emitter(ArrayEmitter):
    """Evaluates a graph with eager torch operations. `shape` is that of the operands together."""

    def __init__(self, precision: Precision, shape: Sequence[int], axes: tuple[int, ...], device: torch.device) -> None:
        self.precision, self.shape, self.axes, self.device = precision, shape, axes, device
        self.operations, self.working = array_operations(torch), getattr(torch, f"float{precision.width}")
        self.native = self.native_primitives()
        self.divides_roughly = precision is SINGLE and device.type != "cpu"  # under Inductor: to 2 ULP

    def native_primitives(self) -> dict[str, Callable[..., Tensor]]:
        return {}

    @property
    def row(self) -> list[int]:
        """The shape of one row, with all the axes."""
        return [size if axis in self.axes else 1 for axis, size in enumerate(self.shape, -len(self.shape))]

    def constant(self, value: float) -> Tensor:
        return torch.full((), value, dtype=self.working, device=self.device)

    def leaf(self, node: Node) -> Tensor:
        if node.op == "position":
            return torch.arange(math.prod(self.row), device=self.device).to(self.working).view(self.row)
        if node.op == "truth":
            return torch.full((), node.attr, device=self.device)
        return self.constant(math.prod(self.row) if node.op == "length" else self.precision.round(node.attr))

    def apply(self, node: Node, *args: Any) -> Any:
        return self.native[node.attr.name](*args) if node.op == "call" else super().apply(node, *args)

    def to_bits(self, x: Tensor) -> Tensor:
        return x.view(getattr(torch, f"int{self.precision.width}"))

    def from_bits(self, pattern: Tensor) -> Tensor:
        return pattern.view(self.working)

    def edit_bits(self, x: Tensor, steps: Sequence[tuple[str, int]]) -> Tensor:
        """Edit a float's bits. torch shifts only signed integers, so constants wrap and a right shift needs a mask."""
        width = self.precision.width
        pattern, half = self.to_bits(x), 1 << (width - 1)
        for step, amount in steps:
            pattern = BIT_STEPS[step](pattern, (amount + half) % (2 * half) - half)
            pattern = pattern & ((1 << (width - amount)) - 1) if step == ">>" else pattern
        return self.from_bits(pattern)

    def reduce(self, op: str, terms: Tensor) -> Tensor:
        (identity, combine), whole = REDUCTIONS[op], terms.expand(self.shape)
        if any(type(size) is int and size == 0 for size in self.row):
            return self.constant(identity)
        return _REDUCERS[combine](whole, self.axes, keepdim=True) if self.axes else whole  # type: ignore[operator]

    def repeat(self, test: Callable[..., Any], step: Callable[..., list[Any]], states: list[Any]) -> Sequence[Any]:
        while test(*states).any():
            states = step(*states)
        return states

    def compute(self, program: Program, operands: Sequence[Tensor | float]) -> list[Tensor]:
        """The outputs in the working type, not yet broadcast."""
        # These operations may go on to a compiler that reorders, as a lazy device's does.
        machine = Machine(self.precision, fused=False, reorders=True, wide_scalars=True, native=frozenset(self.native))
        outputs, given = lowered(program, machine), {}
        read = set(walk(outputs))
        for node, x in zip(program.inputs, operands, strict=True):
            if node in read:
                given[node] = self._input(x, torch.bool if node.is_logical else self.working)
            if (leftover := make("leftover", node)) in read:
                given[leftover] = self._input(_leftover(x), self.working)
        return self.evaluate(outputs, given)

    def _input(self, x: Tensor | float, dtype: torch.dtype) -> Tensor:
        return x.to(self.device, dtype) if isinstance(x, Tensor) else self.constant(self.precision.round(x))


class TracedEmitter(Emitter):
    """Evaluates a graph while a tracer records the operations, for Inductor or for a file."""

    def native_primitives(self) -> dict[str, Callable[..., Tensor]]:
        own = _LIBRARY if self.device.type == "cpu" else {}
        return own | _FOR_HALVES if self.precision is HALF else own

    def apply(self, node: Node, *args: Any) -> Any:
        value = super().apply(node, *args)
        if node.op == "div" and self.divides_roughly:  # one step of Newton's method mends that
            excess = (value * args[1] - args[0]) / args[1]
            return torch.where((excess != 0) & (excess.abs() < math.inf), value - excess, value)
        return value

    def _loop(self, loop: Node, fixed: dict[Node, Any]) -> Sequence[Any]:
        """Record a `while_loop`, whose body may read only its arguments, and whose states must keep their shape."""
        states, first, following, test, _ = parts_of(loop)
        whole = torch.zeros(self.shape, dtype=torch.bool, device=self.device)

        def at(roots: Sequence[Node], values: Sequence[Tensor]) -> list[Tensor]:
            inner = type(self)(self.precision, values[-1].shape, self.axes, self.device)
            return inner.of_rows(inner.evaluate(roots, dict(zip([*states, *fixed], values, strict=False))))

        return torch.ops.higher_order.while_loop(  # type: ignore[no-any-return]
            lambda *values: at([test], values)[0].any(),
            lambda *values: tuple(at(following, values)),
            tuple(self.of_rows([fixed[x] for x in first])),
            (*fixed.values(), whole),
        )

    def of_rows(self, values: Sequence[Tensor]) -> list[Tensor]:
        """Contiguous copies with one value for each row."""
        shape = [1 if axis in self.axes else size for axis, size in enumerate(self.shape, -len(self.shape))]
        return [value.expand(shape).clone(memory_format=torch.contiguous_format) for value in values]
