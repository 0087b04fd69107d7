"""Join a call of ours with the steps around it in a compiler's graph, so that one kernel does them all."""

import math
import operator
from collections.abc import Container, Iterator, Sequence
from typing import Any

from torch import Tensor, fx
from torch._inductor.fx_utils import get_node_storage

from nonlin.frontends.pytorch.compile.encoding import encode_call, encode_program
from nonlin.frontends.pytorch.compile.operator import OPERATOR
from nonlin.frontends.pytorch.compile.steps import Step, aten, fake_value, is_inside, is_same, pick, step_of
from nonlin.frontends.pytorch.outputs import OutputLayout
from nonlin.graph.lowering import expand_rows
from nonlin.graph.node import Node, number, placeholder, substitute, walk
from nonlin.graph.ops import where
from nonlin.graph.primitive import Machine, Precision
from nonlin.graph.program import Program
from nonlin.runtime.call import OutputSpec, widest, working_dtype

_MOST_OPERANDS = 16


def _may_join(first: Step, second: Step) -> bool:
    """Whether one kernel can do both, when the second reads outputs of the first."""
    steps, collapsed = (first, second), first.spec.collapsed(first.program)
    rows = {step.spec.axes for step in steps if step.program.spans_rows}
    summed = {axis for step in steps for axes in step.spec.sums for axis in axes}
    reads = [(y, at) for y, item in enumerate(first.outputs) for at, x in enumerate(second.operands) if x is item]
    return (
        is_same(first.shape, second.shape)
        and len(rows) < 2
        and all(summed.isdisjoint(axes) for axes in rows)
        and not all(step.program.spans_rows and step.keeps_kernel for step in steps)  # that would only crowd the cache
        and working_dtype(first.spec.widest) == working_dtype(second.spec.widest)
        and all(working_dtype(first.spec.dtypes[y]) == working_dtype(first.spec.widest) for y, _ in reads)
        and all(not collapsed[y] and second.program.inputs[at].per_element for y, at in reads)
        and sum(len(step.operands) + len(step.outputs) for step in steps) <= _MOST_OPERANDS
    )


def _picked(y: Node, index: Node, *, precision: Precision) -> Node:
    """`pick`, moved down to the inputs: it then needs no pass of its own, and the rest is done once for each row."""
    (y,) = expand_rows([y], Machine(precision), keep=("kept",))
    entries = walk([y], lambda node: node.args if node.per_element else ())
    leaves = {node: pick(number(node), index) for node in entries if node.per_element and not node.args}
    leaves = {node: value != 0 if node.is_logical else value for node, value in leaves.items()}
    (value,) = substitute([y], {node: node for node in entries if not node.per_element} | leaves)
    return where(is_inside(index), value, math.nan)


def _joined(first: Step, second: Step, kept: Sequence[int]) -> Step:
    """Its outputs are those of the second that are used, and those of the first in `kept`."""
    operands: dict[Node, Any] = {}  # for each input
    known: dict[Any, Node] = {}

    def inputs_of(step: Step) -> dict[Node, Node]:
        given = {}
        for node, x in zip(step.program.inputs, step.operands, strict=True):
            if (key := (x, node.per_element, node.is_logical)) not in known or not isinstance(x, fx.Node):
                known[key] = placeholder(node.attr.name, node.attr.role, node.attr.extent)
                operands[known[key]] = x
            given[node] = known[key]
        return given

    # Short polynomials serve only if each formula in the two would have had them.
    deciding = widest(*(step.spec.widest for step in (first, second) if step.node.target is OPERATOR))
    earlier = substitute(first.program.outputs, inputs_of(first))
    known |= {(item, True, False): y for item, y in zip(first.outputs, earlier, strict=True)}
    given = inputs_of(second)
    if second.node.target is aten.gather.default:
        later = [_picked(*given.values(), precision=first.program.precision(deciding))]
    else:
        later = substitute(second.program.outputs, given)
    picks = [(second, y, later[y]) for y, item in enumerate(second.outputs) if item is not None]
    picks += [(first, y, earlier[y]) for y in kept]
    program = Program(
        "_".join(dict.fromkeys(f"{first.program.name} {second.program.name}".replace("_", " ").split())),
        list(operands),
        [value for _, _, value in picks],
        short=min(first.program.short, second.program.short),
        per_row=[step.program.per_row[y] for step, y, _ in picks],
    )
    axes = (first if first.program.spans_rows else second).spec.axes
    sums = tuple([step.spec.sums[y] if step.spec.sums else () for step, y, _ in picks])
    spec = OutputSpec(axes, tuple([step.spec.dtypes[y] for step, y, _ in picks]), deciding, sums if any(sums) else ())
    return Step(second.node, program, spec, list(operands.values()), [step.outputs[y] for step, y, _ in picks])


def _results(step: Step) -> list[Tensor] | None:
    """Fake ones, unless they would lie otherwise than those that they replace."""
    operands = list(map(fake_value, step.operands))
    results = OutputLayout(step.program, step.spec, operands).allocate(operands)
    for new, old in zip(results, map(fake_value, step.outputs), strict=True):
        if not is_same(new.shape, old.shape) or new.device != old.device:
            return None
        if not all(
            is_same([size], [1]) or is_same([a], [b])
            for size, a, b in zip(new.shape, new.stride(), old.stride(), strict=True)
        ):
            return None
    return results


def _merged(first: Step, second: Step, readers: Sequence[fx.Node]) -> fx.Node | None:
    """Do two steps in one call. `readers` are the other nodes that then take the first's outputs from there."""
    kept = [y for y, item in enumerate(first.outputs) if item is not None and not set(readers).isdisjoint(item.users)]
    place = min([second.node, *readers])
    if not _may_join(first, second) or any(x >= place for x in second.node.all_input_nodes if x not in first.outputs):
        return None
    is_one_more = second.node.target is not OPERATOR and second.is_whole(second.node)
    # Inductor may need no store for such arithmetic, unless the other readers follow it here.
    is_one_more &= len(kept) == sum(map(bool, first.outputs))
    if is_one_more and not all((other := step_of(user)) and _may_join(first, other) for user in readers):
        return None
    if (results := _results(step := _joined(first, second, kept))) is None:
        return None
    graph, tensors = place.graph, [x for x in step.operands if isinstance(x, fx.Node)]
    call = encode_call(step.spec, list(map(fake_value, step.operands)))
    with graph.inserting_before(place):
        node = graph.call_function(OPERATOR, (tensors, encode_program(step.program), call))
        node.meta = {key: x for key, x in second.node.meta.items() if key != "tensor_meta"} | {"val": results}
        node.meta["eager_input_vals"] = (list(map(fake_value, tensors)), *node.args[1:]), {}
        for index, old in enumerate(filter(None, step.outputs)):
            item = graph.call_function(operator.getitem, (node, index))
            item.meta = {key: x for key, x in old.meta.items() if key != "eager_input_vals"} | {"val": results[index]}
            for user in [user for user in old.users if old in second.outputs or user in readers]:
                user.replace_input_with(old, item)
    second.erase()
    if not first.users:
        first.erase()
    return node


def _is_alike(first: fx.Node, second: fx.Node, backward: Container[fx.Node]) -> bool:
    """Whether they belong to one pass, and to one checkpoint if to any."""
    is_tagged_alike = all(first.meta.get(key) == second.meta.get(key) for key in ("recompute", "ac_graph_id"))
    return first in backward if second in backward else first not in backward and is_tagged_alike


def _pairs(step: Step, backward: Container[fx.Node]) -> Iterator[tuple[fx.Node, list[fx.Node]]]:
    """What a step might be merged with, and who would then read its outputs from there."""
    # The backward pass does a step again if that keeps no more for it than the step's result would.
    if len(step.outputs) == 1 and not step.program.spans_rows and sum(map(step.is_whole, step.operands)) < 2:
        later = [user for user in step.users if user in backward]
        yield from ((user, [other for other in later if other is not user]) for user in later)
    whole = filter(step.is_whole, step.node.all_input_nodes) if step.keeps_kernel else ()
    siblings = [user for x in whole for user in x.users if user.target is OPERATOR and user > step.node]
    for node in (*step.users, *siblings):
        if _is_alike(step.node, node, backward):
            yield node, [user for user in step.users if user is not node]


def _merge_near(node: fx.Node, backward: Container[fx.Node], changed: set[int | None]) -> fx.Node | None:
    for first in filter(None, map(step_of, (*node.all_input_nodes, node))):
        if not changed.isdisjoint(map(get_node_storage, first.node.all_input_nodes)):
            continue  # done later, it could read the new values
        for other, readers in _pairs(first, backward):
            second = step_of(other)
            is_worth = second and second.node is other and (first.keeps_kernel or second.keeps_kernel)
            if second and is_worth and (merged := _merged(first, second, readers)):
                return merged
    return None


def merge(graph: fx.Graph) -> None:
    backward = {node for node in graph.find_nodes(op="placeholder") if "tangents" in str(node.target)}
    for node in graph.nodes:
        if node.op != "output" and not backward.isdisjoint(node.all_input_nodes):  # that holds both passes' results
            backward.add(node)
    changed = {
        get_node_storage(node.all_input_nodes[0])
        for node in graph.find_nodes(op="call_function", target=aten.copy_.default)
    }
    seen: list[fx.Node] = []
    while seen != (calls := graph.find_nodes(op="call_function", target=OPERATOR)):  # a merge may allow a refused one
        seen = calls.copy()
        while calls:
            if not (node := calls.pop())._erased and (merged := _merge_near(node, backward, changed)):
                backward.update(() if backward.isdisjoint(merged.all_input_nodes) else (merged, *merged.users))
                calls.append(merged)
