"""Reduce a row chunk by chunk: the partial results of each chunk, and how they merge.

Sums and maxima merge by summing and by taking the maximum, but each pass then reads the row again. Online softmax
does the first two passes in one reading. Each chunk subtracts its own peak in place of the row's; and a sum whose terms
hold k factors of exp(x − peak) is later rescaled by k factors of exp(the chunk's peak − the row's). A sum that is not
of this form waits for a later stage.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from nonlin.graph.node import REDUCTIONS, Node, make, placeholder, substitute, walk
from nonlin.graph.ops import at_least, row_sum, where
from nonlin.graph.primitive import Precision
from nonlin.graph.schedule import entry_work, levels


class Partial(NamedTuple):
    """A reduction that is taken chunk by chunk."""

    chunk: Node  # a reduction, to be taken over one chunk
    slot: Node  # the input that stands for its results
    merged: Node  # the same reduction over several chunks, from the slots of its stage


class Divided(NamedTuple):
    """Each stage takes one reading of the row. The outputs follow from the merged reductions of all stages."""

    stages: list[list[Partial]]
    outputs: list[Node]


def plain(reduction: Node) -> Partial:
    """A reduction whose partial results merge by the same reduction."""
    slot = placeholder("partial")
    return Partial(reduction, slot, make(reduction.op, slot))


def _passes(outputs: Sequence[Node]) -> list[list[Node]]:
    return levels(outputs, {node for node in walk(outputs) if node.op in REDUCTIONS})


def _exponentials(total: Node) -> list[Node]:
    return [node for node in entry_work(total.args) if node.op == "call" and node.attr.growth]


def _degree(term: Node, weights: Collection[Node]) -> int | None:
    """The k for which `term` is a product of k weights and of something that needs no reduction, if there is one."""
    degrees: dict[Node, int | None] = {}
    for node in walk([term], lambda node: () if node in weights or node.op in REDUCTIONS else node.args):
        if node in weights or node.op in REDUCTIONS:
            degrees[node] = 1 if node in weights else None
            continue
        found = [degree for arg in node.args if (degree := degrees[arg]) is not None]
        if len(found) < len(node.args):
            degrees[node] = None
        elif node.op in ("mul", "neg") or not any(found):
            degrees[node] = sum(found)
        elif node.op == "where" and not found[0]:
            branches = {degrees[arg] for arg in node.args[1:] if not arg.equals(0)}
            degrees[node] = branches.pop() if len(branches) == 1 else None
        else:
            degrees[node] = None
    return degrees[term]


def _times_power(value: Node, factor: Node, degree: int) -> Node:
    return _times_power(value * factor, factor, degree - 1) if degree else value


def _is_level(node: Node, peak: Node) -> bool:
    """Whether this is a *level*: the peak, clamped from below by a constant so that it is never −inf."""
    if node.op != "max" or node.args[0] is not peak:
        return False
    return all(leaf.op in ("const", "call") for leaf in walk(node.args[1:]) if not leaf.args)


def _shifted_by_level(total: Node, peak: Node, precision: Precision) -> Node:
    """Rewrite a sum of exp(x − any per-row value) as a sum of exp(x − a level), times a factor."""
    for weight in _exponentials(total):
        (gap,) = weight.args
        if gap.op == "sub" and gap.args[0] is peak.args[0] and not (shift := gap.args[1]).per_element:
            degree = _degree(total.args[0], {weight})
            if degree and not _is_level(shift, peak):
                level = at_least(peak, -precision.largest)
                (shifted,) = substitute([total], {gap: gap.args[0] - level})
                return _times_power(shifted, weight.attr.growth(level - shift), degree)
    return total


def _add_online_sum(peak: Partial, total: Node, partials: dict[Node, Partial]) -> None:
    """Add `total` to the partials, if it can be taken in the same reading as `peak`."""
    (logits,), nodes = peak.chunk.args, walk(total.args, lambda node: () if node.op in REDUCTIONS else node.args)
    level = next((node for node in nodes if _is_level(node, peak.chunk)), None)
    if level is None or any(node.op in REDUCTIONS and node is not peak.chunk for node in nodes):
        return
    below_top = {logits == level: make("truth", attr=False)}  # in a chunk whose peak is not the row's
    weights = {node: node for node in _exponentials(total) if substitute(node.args, below_top)[0] is logits - level}
    (low_term,) = substitute(total.args, below_top | weights)
    if (degree := _degree(low_term, weights)) is None:
        return
    low, rescaled, is_highest = row_sum(low_term), low_term, peak.slot == peak.merged
    if not low_term.equals(0):
        rescaled = slot = partials[low].slot if low in partials else placeholder("partial")
        if degree:
            own, common = (substitute([level], {peak.chunk: top})[0] for top in (peak.slot, peak.merged))
            rescaled = _times_power(slot, next(iter(weights)).attr.growth(where(is_highest, 0, own - common)), degree)
        partials[low] = Partial(low, slot, row_sum(rescaled))
    if total not in partials:
        slot = placeholder("partial")
        partials[total] = Partial(total, slot, row_sum(where(is_highest, slot, rescaled)))


def divide(outputs: Sequence[Node], precision: Precision) -> Divided:
    """Divide a graph into stages. It must have no loops, and only its row primitives may be expanded."""
    passes = iter(_passes(outputs))
    first, second = next(passes, []), next(passes, [])
    partials = {node: plain(node) for node in first}
    sums = [node for node in second if node.op == "row_sum"]
    for peak in (node for node in first if node.op == "row_max"):
        shifted = {total: _shifted_by_level(total, peak, precision) for total in sums}
        outputs = substitute(outputs, shifted)
        sums = [node for group in _passes(list(shifted.values()))[1:] for node in group]
        for total in sums:
            _add_online_sum(partials[peak], total, partials)
    later = levels(outputs, {node for node in walk(outputs) if node.op in REDUCTIONS and node not in partials})
    stages = [list(partials.values()), *(list(map(plain, group)) for group in later)]
    return Divided([stage for stage in stages if stage], list(outputs))
