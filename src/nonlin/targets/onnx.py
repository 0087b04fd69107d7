"""A program as those torch operations that the ONNX exporters translate without loss."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from nonlin.graph.loops import limit_of, parts_of
from nonlin.graph.node import Node, to_single
from nonlin.graph.program import Program
from nonlin.targets.aten import EXPONENTIALS, TracedEmitter


def _copysign(size: Tensor, sign: Tensor) -> Tensor:
    return torch.where(sign < 0, -size.abs(), size.abs())


class OnnxEmitter(TracedEmitter):
    """ONNX has no log1p or expm1, and cannot read the bits of a float, so arithmetic does that.

    `functions` says, by name, what further calls in the graph become.
    """

    def __init__(self, *args: Any, functions: Mapping[str, Callable[..., Tensor]] | None = None) -> None:
        super().__init__(*args)
        self.operations["copysign"], self.divides_roughly = _copysign, False
        self.native |= functions or {}

    def native_primitives(self) -> dict[str, Callable[..., Tensor]]:
        return EXPONENTIALS | {name: getattr(torch, name) for name in ("log", "sin", "cos")}

    def constant(self, value: float) -> Tensor:
        """A constant has an axis, since the exporter's optimiser takes a scalar under 1e-8 for 0, or near 1 for 1."""
        if not isinstance(value, float) or not math.isfinite(value) or to_single(value) == value:
            return torch.full((1,), value, dtype=self.working, device=self.device)
        mantissa, exponent = math.frexp(value)  # the exporter rounds a Python float to float32, but not an integer
        digits = torch.full((1,), int(math.ldexp(mantissa, 53)), device=self.device).to(self.working)
        return digits * 2.0**-52 * self._power(self.constant(exponent - 1))

    def compute(self, program: Program, operands: Sequence[Tensor | float]) -> list[Tensor]:
        return [y if self.shape else y.reshape(()) for y in super().compute(program, operands)]

    def _power(self, exponent: Tensor) -> Tensor:
        return torch.pow(self.constant(2), exponent)

    def to_bits(self, x: Tensor) -> Tensor:
        fraction, bias = self.precision.fraction_bits, self.precision.exponent_bias
        guess = (x.log() / math.log(2) + 0.5).floor().clamp(1.0 - bias, float(bias))  # one too high at most
        exponent = torch.where(self._power(guess) > x, guess - 1, guess).clamp(min=1.0 - bias)
        return (exponent + (bias - 1)).long() * (1 << fraction) + (x / self._power(exponent) * 2.0**fraction).long()

    def _shifted_right(self, pattern: Tensor, count: int) -> Tensor:
        """Shift by way of a float, which is exact since no more than an exponent's bits are left."""
        return ((pattern - pattern % (1 << count)).to(self.working) * 2.0**-count).long()

    def from_bits(self, pattern: Tensor) -> Tensor:
        fraction, bias = self.precision.fraction_bits, self.precision.exponent_bias
        field = self._shifted_right(pattern, fraction).to(self.working).clamp(min=1.0)
        mantissa = (pattern - (field - 1).long() * (1 << fraction)).to(self.working) * 2.0**-fraction
        return mantissa * self._power(field - bias)

    def edit_bits(self, x: Tensor, steps: Sequence[tuple[str, int]]) -> Tensor:
        """Edit bits as our recipes do: each builds a power of two or keeps the sign, and masks one run of bits."""
        if list(steps) == [("<<", fraction := self.precision.fraction_bits)]:
            field = x - 1.5 * 2.0**fraction
            return torch.where(field > 0, self._power(field - self.precision.exponent_bias), self.constant(0))
        pattern = self.to_bits(x.abs())
        for step, amount in steps:
            if step == "&":
                below_top = pattern % (1 << amount.bit_length()) if amount.bit_length() < 63 else pattern
                pattern = below_top - pattern % (amount & -amount)
            else:  # an "or" sets only bits that are clear
                pattern = self._shifted_right(pattern, amount) if step == ">>" else pattern + amount
        return _copysign(self.from_bits(pattern), x)


class JitOnnxEmitter(OnnxEmitter):
    """For the older exporter, which records with torch.jit.trace."""

    def leaf(self, node: Node) -> Tensor:
        if node.op == "length":  # the tracer's sizes are tensors
            return torch.ones(self.row, dtype=self.working, device=self.device).sum()
        return super().leaf(node)

    def _loop(self, loop: Node, fixed: dict[Node, Any]) -> Sequence[Any]:
        """The tracer records no loop, so unroll it to the most iterations that it can have."""
        states, first, following, *_ = parts_of(loop)
        values = [fixed[x] for x in first]
        for _ in range(limit_of(loop)):
            values = self.evaluate(following, fixed | dict(zip(states, values, strict=True)))
        return values
