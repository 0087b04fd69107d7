"""Reduce a row chunk by chunk: what each chunk leaves, and how those partial results merge.

Sums and maxima merge by summing and by taking the maximum, but each pass then reads the row again. The online method
does the first two passes in one reading. Each chunk subtracts its own peak in place of the row's; and a sum whose terms
hold k factors of exp(x − peak) is later put right by k factors of exp(the chunk's peak − the row's). That factor is the
graph's own exponential, with the chunk's peak for x. A sum that is not of this form waits for a later stage.
"""

from collections.abc import Sequence
from typing import NamedTuple

from nonlin.graph.node import REDUCTIONS, Node, make, placeholder, substitute, walk
from nonlin.graph.ops import row_sum, where
from nonlin.graph.passes import map_of, reduction_passes
from nonlin.targets.triton.hardware import EXPONENTIALS


class Partial(NamedTuple):
    chunk: Node  # a reduction, to be taken over one chunk
    slot: Node  # the input that stands for its results
    merged: Node  # the same reduction over several chunks, from the slots of its stage


def _plain(reduction: Node) -> Partial:
    slot = placeholder("partial")
    return Partial(reduction, slot, make(reduction.op, slot))


class _Online:
    """The sums that can be taken in the same reading as `peak`."""

    def __init__(self, peak: Node, sums: Sequence[Node]) -> None:
        self.peak, (logits,) = _plain(peak), peak.args
        nodes = map_of([node.args[0] for node in sums])
        levels = {peak} | {node for node in nodes if node.op == "max" and node.args[0] is peak and _is_floor(node)}
        # In a chunk whose peak is not the row's, no entry is on top.
        self.below_top = {
            node: make("truth", attr=False)
            for node in nodes
            if node.op == "eq" and node.args[0] is logits and node.args[1] in levels
        }
        gaps = {make("sub", logits, level) for level in levels}
        exponentials = [node for node in nodes if node.op == "call" and EXPONENTIALS[node.attr.name] == (1, 1)]
        self.weight = next((node for node in exponentials if substitute(node.args, self.below_top)[0] in gaps), None)
        self.partials = {peak: self.peak}
        if self.weight is not None:
            (self.factor,) = substitute([self.weight], {logits: self.peak.slot})
            for node in sums:
                self._add(node, self.weight)

    def _degree(self, term: Node) -> int | None:
        """k, if `term` is the weight to the power k times something that needs no reduction."""
        degrees: dict[Node, int | None] = {}
        for node in map_of([term]):
            if node is self.weight or node.op in REDUCTIONS:
                degrees[node] = 1 if node is self.weight else None
                continue
            found = [degree for arg in node.args if (degree := degrees[arg]) is not None]
            if len(found) < len(node.args):
                degrees[node] = None
            elif node.op in ("mul", "neg", "kept") or not any(found):
                degrees[node] = sum(found)
            elif node.op == "where" and not found[0]:
                branches = {degrees[arg] for arg in node.args[1:] if not arg.equals(0)}
                degrees[node] = branches.pop() if len(branches) == 1 else None
            else:
                degrees[node] = None
        return degrees[term]

    def _add(self, total: Node, weight: Node) -> None:
        (low_term,) = substitute(total.args, {**self.below_top, weight: weight})
        needed = {node for node in map_of(total.args) if node.op in REDUCTIONS}
        if not needed <= {self.peak.chunk} or (degree := self._degree(low_term)) is None:
            return
        low, rescaled = row_sum(low_term), low_term
        if not low_term.equals(0):
            rescaled = slot = self.partials[low].slot if low in self.partials else placeholder("partial")
            for _ in range(degree):
                rescaled = rescaled * self.factor
            self.partials[low] = Partial(low, slot, row_sum(rescaled))
        if total not in self.partials:
            slot = placeholder("partial")
            merged = row_sum(where(self.peak.slot == self.peak.merged, slot, rescaled))
            self.partials[total] = Partial(total, slot, merged)


def _is_floor(level: Node) -> bool:
    """Whether `level` raises the peak only from −inf, to some constant at the far end of the range."""
    return level.args[1].op == "const" and bool(level.args[1].attr < -1e38)


def stages_of(outputs: Sequence[Node]) -> list[list[Partial]]:
    """The reductions under `outputs`, grouped so that each group takes one reading of the row."""
    passes = reduction_passes(outputs)
    peaks = [node for node in walk(outputs) if node.op == "row_max" and node in passes[0]]
    online = {}
    if peaks:
        sums = [node for group in passes[:2] for node in group if node.op == "row_sum"]
        online = _Online(peaks[0], sums).partials
    rest = [[_plain(node) for node in group if node not in online] for group in passes]
    return [stage for stage in (list(online.values()), *rest) if stage]
