"""A pass that Inductor runs on each graph, before it parts the forward pass from the backward one.

A call of ours either keeps its kernel, with the arithmetic around it merged in, or becomes ordinary operations, which
Inductor fuses with their neighbours. `Step.keeps_kernel` is the rule. Importing this module enters the pass.
"""

from typing import Any

from torch import Tensor, fx
from torch._guards import detect_fake_mode
from torch._inductor import config
from torch._inductor.fx_passes import joint_graph
from torch._inductor.pattern_matcher import fwd_only

from nonlin.frontends.pytorch.compile.aten import decomposed
from nonlin.frontends.pytorch.compile.fusion import merge
from nonlin.frontends.pytorch.compile.operator import OPERATOR
from nonlin.frontends.pytorch.compile.steps import Step, fake_value, step_of


def _decompose(step: Step) -> None:
    graph, tensors = step.node.graph, step.node.all_input_nodes

    def trace(*values: Tensor) -> list[Tensor]:
        given = dict(zip(tensors, values, strict=True))
        return decomposed(step.program, step.spec, [given.get(x, x) for x in step.operands])

    traced = fwd_only(trace, list(map(fake_value, tensors))).graph
    for node in traced.nodes:
        node.meta = {key: x for key, x in step.node.meta.items() if key not in ("val", "eager_input_vals")} | node.meta
    with graph.inserting_before(step.node):
        outputs: Any = graph.graph_copy(traced, dict(zip(traced.find_nodes(op="placeholder"), tensors, strict=True)))
    for old, new in zip(step.outputs, outputs, strict=True):
        if old is not None:
            old.replace_all_uses_with(new)
    step.erase()


class _Pass:
    def apply(self, graph: fx.Graph) -> int:
        if not (calls := graph.find_nodes(op="call_function", target=OPERATOR)):
            return 0
        with detect_fake_mode(list(map(fake_value, calls))):  # type: ignore[union-attr]
            if not config.emulate_precision_casts:  # one kernel rounds only its results
                merge(graph)
            for node in graph.find_nodes(op="call_function", target=OPERATOR):
                if (step := step_of(node)) and not step.keeps_kernel:
                    _decompose(step)
        return len(calls)


joint_graph.pass_patterns.append(_Pass())  # type: ignore[arg-type]
