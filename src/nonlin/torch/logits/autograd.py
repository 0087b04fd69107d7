"""Gradients of a call on `Logits`. In general the backward pass computes each chunk of logits again.

That product is saved where the gradients are known in the forward pass but for a factor. This is so if only one result
gets a cotangent, and either all rows get the same one, as in a sum, or no gradient adds up over rows, as with a frozen
weight. The forward pass then takes the gradients for a cotangent of 1, and the backward pass scales them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint

from nonlin.catalogue import registry
from nonlin.frontends.pytorch import FRONTEND, internals
from nonlin.frontends.pytorch.state import PLAIN_TENSOR_TYPES, is_eager
from nonlin.graph.node import Node, walk
from nonlin.graph.program import Program
from nonlin.runtime.call import FLOATS, OutputSpec
from nonlin.torch.logits.chunks import run_in_chunks
from nonlin.torch.logits.operands import RowOperand, chunk_size, flattened, grouped, row_count
from nonlin.torch.logits.operator import run_as_operator


@registry.activation
def scaled(x: Any, factor: Any) -> Any:
    return x * factor


def run_differentiably(program: Program, spec: OutputSpec, operands: Sequence[RowOperand]) -> Sequence[Tensor]:
    """Compute the results by ordinary calls on each chunk. It serves transforms, subclasses and higher derivatives."""

    def run_chunk(rows: slice) -> Sequence[Tensor]:
        return FRONTEND.run(program, spec, [operand.computed(rows) for operand in operands])

    size = max(chunk_size(operand.weight) for operand in operands if operand.is_logits)
    chunks = [slice(start, start + size) for start in range(0, row_count(operands), size)]
    if len(chunks) < 2:
        return run_chunk(slice(None))
    parts = [checkpoint(run_chunk, rows, use_reentrant=False) if is_eager() else run_chunk(rows) for rows in chunks]
    return [torch.cat(pieces) for pieces in zip(*parts, strict=True)]


def _differentiable_results(program: Program, by: tuple[int, ...]) -> list[int]:
    """List the results through which a gradient can reach these inputs."""

    def passes_gradients_to(node: Node) -> Sequence[Node]:
        return () if node.op == "frozen" or node.is_logical else node.args

    def build() -> list[int]:
        inputs = {program.inputs[index] for index in by}
        return [i for i, y in enumerate(program.outputs) if not inputs.isdisjoint(walk([y], passes_gradients_to))]

    return program.cached(("differentiable results", by), build)


class _LastBackwardPass:
    """The results of a program that got a cotangent in its latest backward pass, if it has had one."""

    used: list[int] | None = None


class ChunkedCall:
    """One call that runs as a loop over chunks. Its methods take the operands' fields, as `flattened` lists them."""

    def __init__(self, program: Program, spec: OutputSpec, operands: Sequence[RowOperand], *, is_summed: bool) -> None:
        self.program, self.spec, fields = program, spec, flattened(operands)
        is_recorded = torch.is_grad_enabled()
        flags = [is_recorded and isinstance(x, Tensor) and x.requires_grad for x in fields]
        self.wanted, self.needs_gradients = grouped(flags), any(flags)
        self.layouts = [(x.shape, x.dtype) if is_wanted else None for x, is_wanted in zip(fields, flags, strict=True)]
        # A compiler traces with subclasses of its own.
        self.is_traced = any(isinstance(x, Tensor) and type(x) not in PLAIN_TENSOR_TYPES for x in fields)

        pairs = [(operand, own) for operand, own in zip(operands, self.wanted, strict=True) if any(own)]
        self.has_row_gradients_only = all(x.has_own_rows and not (own.weight or own.bias) for x, own in pairs)
        may_underflow = any(x.values.dtype is torch.float16 for x, _ in pairs)  # without the factor of a loss scaler
        self.can_scale = (is_summed or self.has_row_gradients_only) and not may_underflow
        by = tuple([index for index, own in enumerate(self.wanted) if any(own)])
        self.differentiable = [i for i in _differentiable_results(program, by) if spec.dtypes[i] in FLOATS]
        self.last_backward = program.cached(_LastBackwardPass, _LastBackwardPass)

    def values(self, fields: Sequence[Any]) -> list[Tensor]:
        unwanted = grouped([False] * len(fields))
        return self._run(self.program, self.spec, fields, [None] * len(self.spec.dtypes), unwanted)[0]

    def _run(self, program: Program, spec: OutputSpec, fields: Sequence[Any], *more: Any) -> tuple[list[Tensor], Any]:
        return (run_as_operator if self.is_traced else run_in_chunks)(program, spec, grouped(fields), *more)

    def _ones(self, fields: Sequence[Any]) -> Tensor:
        x: Tensor = next(operand.values for operand in grouped(fields) if operand.is_logits)
        return x.new_ones((x.shape[0], 1), dtype=torch.promote_types(x.dtype, torch.float32))

    def _likely_result(self) -> int | None:
        """Return the result that will probably be the only one to get a cotangent, or None.

        Of several, such as a log-probability and an entropy that is only logged, a training loop uses the same at each
        step. A wrong guess costs one product, and changes no bit of any gradient.
        """
        if not self.can_scale or not self.differentiable:
            return None
        if len(self.differentiable) == 1:
            return self.differentiable[0]
        if self.is_traced:  # a wrong guess would be compiled in for good
            return None
        used = self.last_backward.used or self.differentiable[:1]
        return used[0] if len(used) == 1 else None

    def forward(self, fields: Sequence[Any]) -> tuple[list[Tensor], dict[int, list[Tensor | None]]]:
        """Return the results, and by the index of a result any gradients that were taken for a cotangent of 1."""
        if (likely := self._likely_result()) is None:
            return self.values(fields), {}
        cotangents = [self._ones(fields) if index == likely else None for index in range(len(self.spec.dtypes))]
        results, gradients = self._run(self.program, self.spec, fields, cotangents, self.wanted)
        return results, {likely: gradients}

    def gradients(self, fields: Sequence[Any], cotangents: Sequence[Any], early: dict[int, Any]) -> list[Tensor | None]:
        """Return a gradient or None for each field. Those in `early`, from `forward`, are used up."""
        used = self.last_backward.used = [index for index in self.differentiable if cotangents[index] is not None]
        if not used:
            return [None] * len(fields)
        program, spec = self.program.select(tuple(used)), self.spec.of_outputs(used)
        given = [dy if dy.layout == torch.strided else dy.to_dense() for dy in map(cotangents.__getitem__, used)]
        if torch.is_grad_enabled() or internals.is_transformed() or any(map(internals.is_legacy_batched, given)):
            return self._differentiable_gradients(program, spec, fields, given)
        gradients = early.pop(used[0], None) if len(used) == 1 else None
        early.clear()
        if len(used) > 1 or not self.can_scale:
            return self._finished(self._run(program, spec, fields, given, self.wanted)[1], None)
        if gradients is None:
            gradients = self._run(program, spec, fields, [self._ones(fields)], self.wanted)[1]
        return self._finished(gradients, given[0] if self.has_row_gradients_only else given[0][:1].sum())

    def _finished(self, gradients: Sequence[Any], factor: Tensor | None) -> list[Tensor | None]:
        """Drop any padded classes, multiply by the factor, and round each gradient once to the dtype of its tensor."""
        finished: list[Tensor | None] = []
        for gradient, layout in zip(gradients, self.layouts, strict=True):
            if layout is not None:
                shape, dtype = layout
                gradient = gradient[: shape[0]] if shape else gradient
                if factor is None:
                    gradient = gradient.to(dtype)
                else:
                    out = gradient if gradient.dtype == dtype and not self.is_traced else None
                    gradient = scaled(gradient, factor.to(gradient.device), dtype=dtype, out=out)
            finished.append(gradient)
        return finished

    def _differentiable_gradients(
        self, program: Program, spec: OutputSpec, fields: Sequence[Any], cotangents: Sequence[Tensor]
    ) -> list[Tensor | None]:
        """Compute the gradients for a backward pass that is itself differentiated or batched."""
        flags, is_recorded = flattened(self.wanted), torch.is_grad_enabled()
        with torch.enable_grad():
            # Views, so that no gradient goes on from an input to a weight that it was computed from.
            own = [x.view_as(x) if is_wanted else x for x, is_wanted in zip(fields, flags, strict=True)]
            results = run_differentiably(program, spec, grouped(own))
            by = [x for x, is_wanted in zip(own, flags, strict=True) if is_wanted]
            found = iter(torch.autograd.grad(results, by, cotangents, create_graph=is_recorded, allow_unused=True))
        return [next(found) if is_wanted else None for is_wanted in flags]


def _can_be_saved(x: Any) -> bool:
    """A teacher's tensors may come from inference mode."""
    return isinstance(x, Tensor) and not x.is_inference()


class NonlinLogits(Function):
    """The autograd node of a `ChunkedCall`."""

    @staticmethod
    def forward(ctx: Any, call: ChunkedCall, *fields: Any) -> tuple[Tensor, ...]:
        results, ctx.early = call.forward(fields)
        ctx.call, ctx.unsaved = call, [None if _can_be_saved(x) else x for x in fields]
        ctx.save_for_backward(*[x if _can_be_saved(x) else None for x in fields])
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[y for y in results if not y.is_floating_point()])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Any, ...]:
        fields = [other if x is None else x for x, other in zip(ctx.saved_tensors, ctx.unsaved, strict=True)]
        return None, *ctx.call.gradients(fields, cotangents, ctx.early)


def run_with_autograd(
    program: Program, spec: OutputSpec, operands: Sequence[RowOperand], *, is_summed: bool
) -> Sequence[Tensor]:
    """Compute the results as one loop over chunks, and record one autograd node for it."""
    call, fields = ChunkedCall(program, spec, operands, is_summed=is_summed), flattened(operands)
    return NonlinLogits.apply(call, *fields) if call.needs_gradients else call.values(fields)  # type: ignore[no-untyped-call]
