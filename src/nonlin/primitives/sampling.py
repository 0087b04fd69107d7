"""Draw one entry of a row, by a search over positions. No running total is ever written out."""

import math

from nonlin.graph.loops import iterate
from nonlin.graph.node import Node, Operand
from nonlin.graph.ops import at_most, length, position, row_max, row_sum, where
from nonlin.graph.primitive import Machine, RowReduction
from nonlin.primitives.rounding import ceil
from nonlin.primitives.rows import Row


def _is_between(start: Operand, stop: Node) -> Node:
    """A target may skip the entries outside such a range: see `Pass.window`."""
    return (position() >= start) & (position() < stop)


@RowReduction
def draw(machine: Machine, logits: Node, is_out: Node, uniform: Node) -> Node:
    """The first position at which the running total of softmax exceeds `uniform`, over the entries that are not out.

    The result is -1 if there are none, or if one is NaN.
    """
    weights = where(is_out == 0, Row(logits).weight, 0)
    # Each pass cuts the range into parts. Halves cost least, unless every pass must visit the whole row.
    bits_per_pass = 1 if machine.has_windows else 3
    parts = 2**bits_per_pass

    def step(start: Node, stop: Node, target: Node) -> tuple[Node, Node, Node]:
        """Narrow the range to one of its parts. `target` is the weight that the draw must pass within the range."""
        part = ceil((stop - start) * (1 / parts)).named("part")
        cuts = [at_most(start + index * part, stop - 1).named("cut") for index in range(1, parts)]
        is_summed = _is_between(start, cuts[-1])
        new_start, new_target = start, target
        for cut in cuts:
            before = row_sum(where(is_summed & (position() < cut), weights, 0)).named("before")
            is_passed = before <= target
            new_start, new_target = where(is_passed, cut, new_start), where(is_passed, target - before, new_target)
        return new_start, at_most(new_start + part, stop), new_target

    total = row_sum(weights).named("total")
    most_passes = math.ceil((machine.precision.fraction_bits + 1) / bits_per_pass)
    _, stop, _ = iterate((0, length(), uniform * total), lambda start, stop, _: stop - start > 1, step, most_passes)
    # Sums of the parts may round to less than the target. The search then runs past the last entry with any weight.
    drawn = row_max(where(_is_between(0, stop) & (weights > 0), position(), -math.inf)).named("drawn")
    return where(total > 0, drawn, -1)


draw.slopes(lambda logits, is_out, uniform: (0, 0, 0))
