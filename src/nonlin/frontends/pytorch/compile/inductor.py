"""A pass over Inductor's joint graph, which holds the forward and the backward pass before they are partitioned.

A call of ours either keeps its kernel, with the arithmetic around it fused in, or is decomposed into ATen operators,
which Inductor fuses with their neighbours. `Step.keeps_kernel` is the rule. Importing this module adds the pass, which
leaves a graph with no call of ours untouched.
"""

from typing import Any

from torch import Tensor, fx

from nonlin.frontends.pytorch import internals
from nonlin.frontends.pytorch.compile.aten import decomposed
from nonlin.frontends.pytorch.compile.fusion import Fusion
from nonlin.frontends.pytorch.compile.steps import Step, fake_value, operator_calls, step_of


class _JointGraphPass:
    def __init__(self, inductor: internals.Inductor) -> None:
        self._inductor = inductor

    def apply(self, graph: fx.Graph) -> int:
        """Rewrite the graph. Inductor sorts and recompiles it if the result is not zero."""
        if not (calls := operator_calls(graph)):
            return 0
        with self._inductor.fake_mode_of(list(map(fake_value, calls))):
            if not self._inductor.emulates_precision_casts():  # a fused kernel rounds only its outputs
                Fusion(graph, self._inductor.storage_of).run()
            for node in operator_calls(graph):
                if (step := step_of(node)) and not step.keeps_kernel:
                    self._decompose(step)
        return len(calls)

    def _decompose(self, step: Step) -> None:
        graph, inputs = step.node.graph, step.node.all_input_nodes

        def compute(*tensors: Tensor) -> list[Tensor]:
            by_node = dict(zip(inputs, tensors, strict=True))
            return decomposed(step.program, step.spec, [by_node.get(x, x) for x in step.operands])

        traced = self._inductor.trace(compute, list(map(fake_value, inputs))).graph
        inherited = {key: value for key, value in step.node.meta.items() if key not in ("val", "eager_input_vals")}
        for node in traced.nodes:
            node.meta = inherited | node.meta
        with graph.inserting_before(step.node):
            placeholders = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
            outputs: Any = graph.graph_copy(traced, placeholders)
        for old, new in zip(step.outputs, outputs, strict=True):
            if old is not None:
                old.replace_all_uses_with(new)
        step.erase()


if (_INDUCTOR := internals.inductor()) is not None:
    _INDUCTOR.joint_passes.append(_JointGraphPass(_INDUCTOR))
