"""What a backward pass keeps, and which program it runs. Every route keeps the same, as checkpointing needs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from nonlin.frontends.hints import KEEPS_RESULT
from nonlin.frontends.pytorch import internals
from nonlin.frontends.pytorch.fast_path.table import NO_OPTIONS, Table
from nonlin.frontends.pytorch.fast_path.task import Operands, Task
from nonlin.frontends.pytorch.operands import NAMES, shape_of, unsqueezed
from nonlin.frontends.pytorch.saved_values import saving_that_pays, with_saved_values
from nonlin.frontends.pytorch.state import can_run_directly
from nonlin.graph.node import walk
from nonlin.graph.program import Program
from nonlin.runtime.call import FLOATS, OutputSpec, common_shape

# `autograd.apply`, which a backward pass calls in turn when it may be differentiated itself.
Apply: TypeAlias = Callable[[Program, OutputSpec, Operands], Sequence[Tensor]]


def _inputs_read(program: Program) -> list[bool]:
    """For each input, whether a kernel needs it. A mask always counts, since no number can stand in for one."""
    nodes = set(walk(program.outputs))
    return [node in nodes or node.is_logical for node in program.inputs]


class GradientKernel(NamedTuple):
    """The gradients from the cotangents of some of the results."""

    differentiable: Program  # takes those cotangents, and the operands
    final: Program  # takes the saved values too, if there are any, and then cannot be differentiated
    spec: OutputSpec
    table: Table


class BackwardPlan:
    """How to get the gradients by the operands at the positions `by`, in all calls with one fast-path signature.

    `squeezed` names, for each result, the axes that the caller's tensor lacks.
    """

    def __init__(
        self,
        program: Program,
        spec: OutputSpec,
        operands: Operands,
        by: tuple[int, ...],
        *,
        may_save: bool = False,
        squeezed: Sequence[tuple[int, ...]] = (),
    ) -> None:
        self.by, self.result_count = by, len(program.outputs)
        self._program, self._spec = program, spec
        self._squeezed = squeezed if any(squeezed) else ()
        self._shape = common_shape(program, list(map(shape_of, operands)))
        self._gradient_shapes = [shape_of(operands[index]) for index in by]
        self._gradient_dtypes = tuple([NAMES[operands[index].dtype] for index in by])  # type: ignore[union-attr]
        # For each gradient, the leading axes that it lacks.
        self._missing_axes = tuple([tuple(range(-len(self._shape), -len(shape))) for shape in self._gradient_shapes])

        self.saving = saving_that_pays(program, spec, by, self._shape) if may_save else None
        self.forward = with_saved_values(program, spec, by) if self.saving else (program, spec)
        self._kernels: dict[tuple[int, ...], GradientKernel] = {}
        self._float_results = [index for index, dtype in enumerate(spec.dtypes) if dtype in FLOATS]

        self.keeps_result = program in KEEPS_RESULT and spec.dtypes == self._gradient_dtypes
        vjp = program.vjp(by)
        is_read = vjp.cached("inputs read", lambda: _inputs_read(vjp))[self.result_count :]
        needs_shapes = any(spec.collapsed(program))  # a cotangent then does not tell the operands' common shape
        self._kept = [i for i, x in enumerate(operands) if isinstance(x, Tensor) and (is_read[i] or needs_shapes)]
        # The usual case, which needs no bookkeeping.
        self._keeps_just_the_operands = len(self._kept) == len(operands) and self.saving is None
        self._differentiates_all = len(by) == len(operands)
        self._only_kernel = self.kernel_for((0,)) if self.result_count == 1 else None

    def kernel_for(self, results: tuple[int, ...]) -> GradientKernel:
        """The kernel for the cotangents of these results. Zeros for the others could meet an infinite slope."""
        if (kernel := self._kernels.get(results)) is None:
            vjp = self._program.select(results).vjp(self.by)
            spec = self._spec.of_gradients(vjp, self._gradient_shapes, self._shape, self._gradient_dtypes)
            final = self.saving.reading_saved(vjp) if self.saving else vjp
            table = final.cached((Table, spec, self._missing_axes), Table)
            kernel = self._kernels[results] = GradientKernel(vjp, final, spec, table)
        return kernel

    def save(self, ctx: Any, operands: Operands, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Keep in `ctx` what the gradients need. `outputs` are those of `forward`, and the results are returned."""
        if self._only_kernel is None:
            ctx.set_materialize_grads(False)
        if self._keeps_just_the_operands:
            ctx.save_for_backward(*(outputs if self.keeps_result else operands))
            return outputs
        ctx.numbers = [x if type(x) is float else 0.0 for x in operands]  # zero stands in for a tensor that is not read
        ctx.save_for_backward(*[operands[index] for index in self._kept], *outputs[self.result_count :])
        return outputs[: self.result_count]

    def _saved_arguments(self, ctx: Any) -> list[Any]:
        """The operands, and then the saved values of each row."""
        operands, tensors = ctx.numbers.copy(), ctx.saved_tensors
        for index, tensor in zip(self._kept, tensors, strict=False):
            operands[index] = tensor
        return [*operands, *tensors[len(self._kept) :]]

    def gradients(self, ctx: Any, cotangents: Sequence[Any], apply: Apply) -> Sequence[Tensor | None]:
        """For each operand, its gradient or None. Of several cotangents, any may be None."""
        if self._squeezed:
            pairs = zip(cotangents, self._squeezed, strict=True)
            cotangents = [dy if dy is None else unsqueezed(dy, axes) for dy, axes in pairs]
        if (kernel := self._only_kernel) is None:
            used = tuple([index for index in self._float_results if cotangents[index] is not None])
            if not used:
                return [None] * len(self._program.inputs)
            kernel, cotangents = self.kernel_for(used), [cotangents[index] for index in used]
        saved = ctx.saved_tensors if self._keeps_just_the_operands else self._saved_arguments(ctx)

        gradients = kernel.table.replay((*cotangents, *saved), NO_OPTIONS)
        if gradients is None:
            gradients = self._plain_gradients(kernel, cotangents, saved, apply)
        if self._differentiates_all:
            return gradients  # type: ignore[no-any-return]
        by_operand: list[Tensor | None] = [None] * len(self._program.inputs)
        for index, gradient in zip(self.by, gradients, strict=True):
            by_operand[index] = gradient
        return by_operand

    def _plain_gradients(
        self, kernel: GradientKernel, cotangents: Sequence[Tensor], saved: Operands, apply: Apply
    ) -> list[Tensor]:
        dense = [dy if dy.layout == torch.strided else dy.to_dense() for dy in cotangents]
        if torch.is_grad_enabled() or internals.is_transformed():  # this pass may be differentiated too
            outputs = apply(kernel.differentiable, kernel.spec, (*dense, *saved[: len(self._program.inputs)]))
        else:
            outputs = apply(kernel.final, kernel.spec, operands := (*dense, *saved))
            if can_run_directly(operands):
                kernel.table.record(Task(kernel.final, kernel.spec, squeezed=self._missing_axes), operands)
        pairs = zip(outputs, self._missing_axes, strict=True)
        return [y.view(y.shape[len(axes) :]) if axes else y for y, axes in pairs]
