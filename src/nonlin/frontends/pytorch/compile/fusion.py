"""Fuse our calls with the steps around them in Inductor's joint graph, so that one kernel does several."""

import operator
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor, fx

from nonlin.frontends.pytorch.compile.encoding import encode_call
from nonlin.frontends.pytorch.compile.joining import can_join, joined
from nonlin.frontends.pytorch.compile.operator import OPERATOR
from nonlin.frontends.pytorch.compile.steps import Step, are_known_equal, aten, fake_value, operator_calls, step_of
from nonlin.frontends.pytorch.outputs import OutputLayout
from nonlin.graph.storage import encode_program


class Fusion:
    """One run over a graph. `storage_of` tells which nodes share memory."""

    def __init__(self, graph: fx.Graph, storage_of: Callable[[fx.Node], int | None]) -> None:
        self._graph, self._storage_of = graph, storage_of
        # The nodes of the backward pass are those that depend on a tangent.
        self._backward = {node for node in graph.find_nodes(op="placeholder") if "tangents" in str(node.target)}
        for node in graph.nodes:
            if node.op != "output" and not self._backward.isdisjoint(node.all_input_nodes):
                self._backward.add(node)
        mutations = graph.find_nodes(op="call_function", target=aten.copy_.default)
        self._mutated_storages = {storage_of(node.all_input_nodes[0]) for node in mutations}

    def run(self) -> None:
        """Fuse until nothing changes, since one fusion may allow another that was refused."""
        before: list[fx.Node] = []
        while before != (pending := operator_calls(self._graph)):
            before = pending.copy()
            while pending:
                node = pending.pop()
                if node.users and (fused := self._fuse_around(node)):  # a node that was erased has no users
                    if not self._backward.isdisjoint(fused.all_input_nodes):
                        self._backward.update((fused, *fused.users))
                    pending.append(fused)

    def _fuse_around(self, call: fx.Node) -> fx.Node | None:
        """Make one fusion that starts at this call or at one of its inputs, and return the new call."""
        for first in filter(None, map(step_of, (*call.all_input_nodes, call))):
            if not self._mutated_storages.isdisjoint(map(self._storage_of, first.node.all_input_nodes)):
                continue  # done later, it could read the new values
            for node, readers in self._candidates(first):
                second = step_of(node)
                if second is None or second.node is not node or not (first.keeps_kernel or second.keeps_kernel):
                    continue
                if fused := _fuse(first, second, readers):
                    return fused
        return None

    def _candidates(self, step: Step) -> Iterator[tuple[fx.Node, list[fx.Node]]]:
        """Each node that a step might be fused with, and the other nodes that would then read the fused call."""
        # The backward pass recomputes a step if that keeps no more memory than the step's output would.
        is_cheap = len(step.outputs) == 1 and not step.program.spans_rows
        if is_cheap and len(list(filter(step.is_full_size, step.operands))) < 2:
            later = [user for user in step.users if user in self._backward]
            for user in later:
                yield user, [other for other in later if other is not user]
        shared_inputs = filter(step.is_full_size, step.node.all_input_nodes) if step.keeps_kernel else ()
        siblings = [user for x in shared_inputs for user in x.users if user.target is OPERATOR and user > step.node]
        for node in (*step.users, *siblings):
            if self._run_together(step.node, node):
                yield node, [user for user in step.users if user is not node]

    def _run_together(self, first: fx.Node, second: fx.Node) -> bool:
        """Whether two nodes belong to one pass, and in the forward pass to one checkpoint if to any."""
        if first in self._backward or second in self._backward:
            return first in self._backward and second in self._backward
        return all(first.meta.get(key) == second.meta.get(key) for key in ("recompute", "ac_graph_id"))


def _fuse(first: Step, second: Step, readers: Sequence[fx.Node]) -> fx.Node | None:
    """Replace two steps with one call, if that can be done and pays. `readers` take the first's outputs from it."""
    kept = [y for y in first.used_outputs if not set(readers).isdisjoint(y.users)]
    place = min([second.node, *readers])
    needs_later_value = any(x >= place for x in second.node.all_input_nodes if x not in first.outputs)
    if needs_later_value or not can_join(first, second):
        return None
    # Inductor might fuse such arithmetic into its consumer, and store nothing. We would store one more tensor, unless
    # the other readers follow it into this kernel.
    adds_a_store = not second.is_our_call and second.is_full_size(second.node) and kept == first.used_outputs
    if adds_a_store and not all((other := step_of(user)) and can_join(first, other) for user in readers):
        return None
    step = joined(first, second, kept)
    operands = list(map(fake_value, step.operands))
    outputs = OutputLayout(step.program, step.spec, operands).allocate(operands)
    if not all(map(_lie_alike, outputs, map(fake_value, step.outputs))):
        return None

    with place.graph.inserting_before(place):
        call = _insert_call(step, outputs)
        for index, old in enumerate(step.used_outputs):
            new = place.graph.call_function(operator.getitem, (call, index))
            new.meta = {key: value for key, value in old.meta.items() if key != "eager_input_vals"}
            new.meta["val"] = outputs[index]
            for user in [user for user in old.users if old in second.outputs or user in readers]:
                user.replace_input_with(old, new)
    second.erase()
    if not first.users:
        first.erase()
    return call


def _lie_alike(new: Tensor, old: Tensor) -> bool:
    """Whether one fake tensor can replace another, whose strides the rest of the graph may rely on."""
    if new.device != old.device or not are_known_equal(new.shape, old.shape):
        return False
    axes = zip(new.shape, new.stride(), old.stride(), strict=True)
    return all(are_known_equal([size], [1]) or are_known_equal([ours], [theirs]) for size, ours, theirs in axes)


def _insert_call(step: Step, outputs: list[Tensor]) -> fx.Node:
    tensors = [x for x in step.operands if isinstance(x, fx.Node)]
    texts = encode_program(step.program), encode_call(step.spec, list(map(fake_value, step.operands)))
    call = step.node.graph.call_function(OPERATOR, (tensors, *texts))
    call.meta = {key: value for key, value in step.node.meta.items() if key != "tensor_meta"}
    call.meta["val"] = outputs
    call.meta["eager_input_vals"] = (list(map(fake_value, tensors)), *texts), {}  # the strides that Inductor must give
    return call
