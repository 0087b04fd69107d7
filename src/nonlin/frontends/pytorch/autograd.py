"""One differentiable call for every program. The derivatives of a program are programs, so it serves all orders.

A call takes the cheapest of three routes: straight to the kernel, through a light autograd node, or through an operator
that transforms, compilers, tracers and tensor subclasses can see.
"""

from collections.abc import Callable, Sequence
from importlib import import_module
from itertools import count
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _functorch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import Function, forward_ad
from torch.autograd.function import _SingleLevelFunction

from nonlin.frontends.pytorch.dispatcher import LIBRARY, OPERATOR
from nonlin.frontends.pytorch.encoding import decode_call, decode_program, encode_call, encode_program
from nonlin.frontends.pytorch.operands import Operand, restored, shape_of, tensors_in
from nonlin.frontends.pytorch.pullback import Pullback, needed, with_saved
from nonlin.frontends.pytorch.routes import is_ordinary, is_transformed
from nonlin.frontends.pytorch.shortcuts import NO_OPTIONS, Task, shortcuts_of
from nonlin.graph.program import Program
from nonlin.runtime.call import OutputSpec


def requiring_grad(operands: Sequence[Operand]) -> tuple[int, ...]:
    return needed([isinstance(x, Tensor) and x.requires_grad for x in operands]) if is_grad_enabled() else ()


def task_for(program: Program, spec: OutputSpec, operands: Sequence[Operand]) -> Task:
    """For ordinary operands. If they need it, the task records a light node."""
    if not (by := requiring_grad(operands)):
        return Task(program, spec)
    pullback = Pullback(program, spec, operands, by, may_save=True)
    return Task(*pullback.forward, _record, pullback)


def apply(program: Program, spec: OutputSpec, operands: Sequence[Operand]) -> Sequence[Tensor]:
    """The outputs, with any reduced axes kept, on whatever route the operands need."""
    shortcuts = shortcuts_of(program, spec)
    if outputs := shortcuts.call(tuple(operands), NO_OPTIONS):
        return outputs  # type: ignore[no-any-return]
    if is_ordinary(operands):
        shortcuts.learn(task := task_for(program, spec, operands), operands)
        return task.run(operands)
    if any(map(_functorch.is_legacy_batchedtensor, tensors_in(operands))):
        return _apply_batched(program, spec, operands)
    if torch._C._is_tracing() and torch.onnx.is_in_onnx_export():  # the older exporter never decomposes
        return import_module(f"{__package__}.onnx").translated(program, spec, operands)  # type: ignore[no-any-return]
    by = requiring_grad(operands)
    # A file holds the call alone, and a transform may differentiate the backward pass.
    is_plain = not (is_transformed() or torch._C._is_tracing() or torch.compiler.is_exporting())
    saves = by and is_plain and Pullback(program, spec, operands, by, may_save=True).saving
    call = encode_call(spec, operands, by if saves else ())
    return OPERATOR(tensors_in(operands), encode_program(program), call)[: len(program.outputs)]  # type: ignore[no-any-return]


def gradients(ctx: Any, cotangents: Sequence[Any]) -> Sequence[Any]:
    """One entry for each operand: its gradient, or None."""
    pullback: Pullback = ctx.pullback
    operands, saved = pullback.recall(ctx)
    if pullback.squeezed:
        cotangents = list(map(restored, cotangents, pullback.squeezed))
    outputs = pullback.shortcuts.call((*cotangents, *operands, *saved), NO_OPTIONS)
    outputs = outputs or _new_gradients(pullback, cotangents, operands, saved)
    if pullback.gives_all:
        return outputs
    entries: list[Any] = [None] * len(operands)
    for index, gradient in zip(pullback.by, outputs, strict=True):
        entries[index] = gradient
    return entries


def _new_gradients(
    pullback: Pullback, cotangents: Sequence[Tensor], operands: Sequence[Operand], saved: Sequence[Tensor]
) -> list[Tensor]:
    program, every = (
        pullback.program,
        (*(dy if dy.layout == torch.strided else dy.to_dense() for dy in cotangents), *operands),
    )
    if not is_grad_enabled() and not is_transformed():  # nothing will differentiate this pass
        program, every = pullback.saving.backward if pullback.saving else program, (*every, *saved)
        if is_ordinary(every) and all(dy.layout == torch.strided for dy in cotangents):
            pullback.shortcuts.learn(Task(program, pullback.spec, squeezed=pullback.leading), every)
    outputs = zip(apply(program, pullback.spec, every), pullback.leading, strict=True)
    return [y.view(y.shape[len(axes) :]) if axes else y for y, axes in outputs]


class Nonlin(Function):
    """The light node, for outputs that are computed already. Its name is what users see in `grad_fn`."""

    @staticmethod
    def forward(ctx: Any, pullback: Pullback, outputs: tuple[Tensor, ...], *operands: Operand) -> tuple[Tensor, ...]:
        pullback.remember(ctx, operands, outputs)
        return outputs[: pullback.results]

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Any, ...]:
        return None, None, *gradients(ctx, cotangents)


# Past the search for this method at each call.
Nonlin._backward_cls.apply = Nonlin.backward  # type: ignore[attr-defined]
# Past the checks for torch.func, which its callers have made.
_record: Callable[..., tuple[Tensor, ...]] = super(Function, Nonlin).apply


class NonlinOperator(_SingleLevelFunction):
    """The operator's node. As with a built-in one, each level of torch.func gets its own."""

    @staticmethod
    def forward(ctx: Any, keys: Any, text: str, call: str, *tensors: Tensor) -> tuple[Tensor, ...]:
        # The levels below this one must record too.
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
            outputs = _below_autograd(keys, list(tensors), text, call)
        program, (spec, operands, saves_for) = decode_program(text), decode_call(call, tensors)
        ctx.call, ctx.places = (program, spec, call), needed([isinstance(x, Tensor) for x in operands])
        ctx.mark_non_differentiable(*outputs[len(program.outputs) :])
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)  # a tangent of zeros could meet an infinite slope
        if by := tuple([ctx.places[index] for index in needed(ctx.needs_input_grad[3:])]):
            pullback = Pullback(program, spec, operands, by, may_save=by == saves_for)
            pullback.remember(ctx, operands, outputs if pullback.saving else outputs[: len(program.outputs)])
            ctx.blanks = [(y.shape, y.dtype, y.device) for y in outputs[: len(program.outputs)]]
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Any, ...]:
        given = [
            torch.zeros((), dtype=dtype, device=device).expand(shape) if dy is None else dy
            for dy, (shape, dtype, device) in zip(cotangents, ctx.blanks, strict=False)
        ]
        entries = gradients(ctx, given)
        return None, None, None, *[entries[place] for place in ctx.places]

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        (program, spec, call), tangents = ctx.call, tangents[3:]
        _, operands, saves_for = decode_call(call, ctx.saved_tensors)
        by = tuple([ctx.places[index] for index in needed([dx is not None for dx in tangents])])
        unused = len(with_saved(program, spec, saves_for)[1].dtypes) - len(spec.dtypes) if saves_for else 0
        return *apply(program.jvp(by), spec, (*tensors_in(tangents), *operands)), *[None] * unused


def _below_autograd(keys: Any, tensors: list[Tensor], program: str, call: str) -> list[Tensor]:
    with torch._C._AutoDispatchBelowAutograd():
        return OPERATOR.redispatch(keys & torch._C._after_autograd_keyset, tensors, program, call)  # type: ignore[no-any-return]


def _autograd_kernel(keys: Any, tensors: list[Tensor], program: str, call: str) -> list[Tensor]:
    if not is_transformed() and not (is_grad_enabled() and any(x.requires_grad for x in tensors)):
        return _below_autograd(keys, tensors, program, call)
    with enable_single_level_autograd_function():
        return list(NonlinOperator.apply(keys, program, call, *tensors))  # type: ignore[attr-defined]


def _batch_first(operands: Sequence[Any], batch_axes: Sequence[int | None]) -> list[Any]:
    """With the batch in front of every axis that any operand has, broadcasting does the rest."""
    pairs = list(zip(operands, batch_axes, strict=True))
    rank = max(len(shape_of(x)) + (axis is None) for x, axis in pairs)
    return [x if axis is None else x.movedim(axis, 0)[:, *[None] * (rank - x.ndim)] for x, axis in pairs]


def _batched_kernel(info: Any, batch_axes: Any, tensors: list[Tensor], program: str, call: str) -> tuple[Any, ...]:
    outputs = OPERATOR(_batch_first(tensors, batch_axes[0]), program, call)
    return outputs, [0] * len(outputs)


def _apply_batched(program: Program, spec: OutputSpec, operands: Sequence[Any]) -> Sequence[Tensor]:
    """For the older vmap behind `is_grads_batched` and `jacobian(vectorize=True)`, which takes no rules."""
    for level in count(1):
        axes = [0 if isinstance(x, Tensor) and _functorch.is_legacy_batchedtensor(x) else None for x in operands]
        if 0 not in axes:
            break
        bare = [
            x if axis is None else torch._remove_batch_dim(x, level, 1, 0)
            for x, axis in zip(operands, axes, strict=True)
        ]
        operands = _batch_first(bare, axes)
    outputs = apply(program, spec, operands)
    for inner in reversed(range(1, level)):
        outputs = [torch._add_batch_dim(y, 0, inner) for y in outputs]
    return outputs


LIBRARY.impl("evaluate", _autograd_kernel, "Autograd", with_keyset=True)
torch.library.register_vmap(OPERATOR, _batched_kernel, lib=LIBRARY)
