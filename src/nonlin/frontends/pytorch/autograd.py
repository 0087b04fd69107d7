"""One differentiable call for every program. The derivatives of a program are programs, so it serves all orders.

A call takes the cheapest of four routes: straight to the kernel, through a light autograd node, through a node that
torch.func can transform, or through an operator that compilers, tracers and tensor subclasses can see.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, is_inference_mode_enabled
from torch._C import _functorch
from torch.autograd import Function
from torch.autograd.graph import increment_version

from nonlin.frontends.base import Rows
from nonlin.frontends.pytorch.encoding import decode_call, decode_program, encode_call, encode_program
from nonlin.frontends.pytorch.launch import Launch, launch_for
from nonlin.frontends.pytorch.operands import Form, Operand, shape_of, shapes_of, tensors_in
from nonlin.frontends.pytorch.pullback import Pullback
from nonlin.frontends.pytorch.results import Results
from nonlin.frontends.pytorch.routes import find_launch, is_transformed
from nonlin.graph.program import Program


def direct(
    program: Program, operands: Sequence[Any], how: Form | Rows | None = None, out: Any = None
) -> Sequence[Tensor] | None:
    """The outputs for floats and ordinary tensors, and otherwise None. Without a form, it is that of a user's call."""
    launch: Launch | None = program.cache.get(how)
    if launch is None or not launch.fits(operands):
        launch = find_launch(program, operands, how)
        if launch is None:
            return None
    if launch.by and is_grad_enabled():
        return _record(launch, *operands) if out is None else None
    if out is None:
        return launch.run(operands)
    if out is not operands[0] or not launch.suits_in_place or (out.is_inference() and not is_inference_mode_enabled()):
        return None
    launch.run_into(operands, (out,))
    increment_version(out)
    return (out,)


def apply(program: Program, form: Form, operands: Sequence[Operand]) -> Sequence[Tensor]:
    """The outputs, with any reduced axes kept, on whatever route the operands need."""
    if (outputs := direct(program, operands, form)) is not None:
        return outputs
    if any(map(_functorch.is_legacy_batchedtensor, tensors_in(operands))):
        return _apply_batched(program, form, operands)
    innermost = _functorch.peek_interpreter_stack()
    if is_transformed() and (innermost is None or innermost.key() != _functorch.TransformType.Functionalize):
        return _Transformable.apply(_Call(program, form), *operands)  # type: ignore[no-any-return,no-untyped-call]
    return _call_operator(program, form, operands)


def gradients(pullback: Pullback, cotangents: Sequence[Any], operands: Sequence[Operand]) -> Sequence[Any]:
    """One entry for each operand: its gradient, or None."""
    outputs = apply(pullback.program, pullback.form, (*cotangents, *operands))
    if pullback.gives_all:
        return outputs
    entries: list[Any] = [None] * len(operands)
    for index, gradient, shape in zip(pullback.by, outputs, pullback.sums, strict=True):
        entries[index] = gradient if shape is None else gradient.sum_to_size(shape)
    return entries


def needed(flags: Sequence[bool]) -> tuple[int, ...]:
    return tuple([index for index, flag in enumerate(flags) if flag])


class Nonlin(Function):
    """The light node. Its name is what users see in `grad_fn`."""

    @staticmethod
    def forward(ctx: Any, launch: Launch, *operands: Operand) -> tuple[Tensor, ...]:
        outputs = launch.run(operands)
        launch.pullback.remember(ctx, operands, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Any, ...]:
        pullback = ctx.pullback
        return None, *gradients(pullback, cotangents, pullback.recall(ctx))


# Past the checks for torch.func, which `direct` has made.
_record: Callable[..., tuple[Tensor, ...]] = super(Function, Nonlin).apply


@dataclass(frozen=True)
class _Call:
    """Not a tuple, which torch.func would take apart."""

    program: Program
    form: Form


class _Transformable(Function):
    @staticmethod
    def forward(call: _Call, *operands: Operand) -> tuple[Tensor, ...]:
        outputs = direct(call.program, operands, call.form)
        return tuple(outputs or _call_operator(call.program, call.form, operands))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.call, *operands = inputs
        ctx.numbers = [None if isinstance(x, Tensor) else x for x in operands]
        tensors = [x if isinstance(x, Tensor) else None for x in operands]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)  # a tangent of zeros could meet an infinite slope

    @staticmethod
    def _operands(ctx: Any) -> list[Operand]:
        return [number if x is None else x for x, number in zip(ctx.saved_tensors, ctx.numbers, strict=True)]

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Any, ...]:
        operands = _Transformable._operands(ctx)
        pullback = Pullback(ctx.call.program, ctx.call.form, shapes_of(operands), needed(ctx.needs_input_grad[1:]))
        return None, *gradients(pullback, [0.0 if dy is None else dy for dy in cotangents], operands)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        program = ctx.call.program.jvp(needed([dx is not None for dx in tangents]))
        return tuple(apply(program, ctx.call.form, (*tensors_in(tangents), *_Transformable._operands(ctx))))

    @staticmethod
    def vmap(info: Any, batch_axes: tuple[int | None, ...], call: _Call, *operands: Operand) -> tuple[Any, ...]:
        outputs = apply(call.program, call.form, _batch_first(operands, batch_axes[1:]))
        return tuple(outputs), (0,) * len(outputs)


def _batch_first(operands: Sequence[Any], batch_axes: Sequence[int | None]) -> list[Operand]:
    """With the batch in front of every axis that any operand has, broadcasting does the rest."""
    pairs = list(zip(operands, batch_axes, strict=True))
    rank = max(len(shape_of(x)) + (axis is None) for x, axis in pairs)
    return [x if axis is None else x.movedim(axis, 0)[:, *[None] * (rank - x.ndim)] for x, axis in pairs]


def _apply_batched(program: Program, form: Form, operands: Sequence[Any]) -> Sequence[Tensor]:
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
    outputs = apply(program, form, operands)
    for inner in reversed(range(1, level)):
        outputs = [torch._add_batch_dim(y, 0, inner) for y in outputs]
    return outputs


def _call_operator(program: Program, form: Form, operands: Sequence[Operand]) -> Sequence[Tensor]:
    tensors = tensors_in(operands)
    return _OPERATOR(tensors, encode_program(program), encode_call(form, operands))  # type: ignore[no-any-return]


def _run_operator(tensors: list[Tensor], program: str, call: str) -> list[Tensor]:
    form, operands = decode_call(call, tensors)
    return list(launch_for(decode_program(program), form, operands).run(operands))


def _fake_operator(tensors: list[Tensor], program: str, call: str) -> list[Tensor]:
    form, operands = decode_call(call, tensors)
    return Results(decode_program(program), form, operands).allocate(operands)


def _set_up_operator(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, program, call = inputs
    form, operands = decode_call(call, tensors)
    ctx.is_tensor = [isinstance(x, Tensor) for x in operands]
    by = needed([isinstance(x, Tensor) and x.requires_grad for x in operands])
    Pullback(decode_program(program), form, shapes_of(operands), by).remember(ctx, operands, output)


def _operator_backward(ctx: Any, cotangents: list[Tensor]) -> tuple[Any, ...]:
    entries = gradients(ctx.pullback, cotangents, ctx.pullback.recall(ctx))
    return [entries[index] for index in needed(ctx.is_tensor)], None, None


_LIBRARY = torch.library.Library("nonlin", "DEF")  # type: ignore[no-untyped-call]
_LIBRARY.define(  # type: ignore[no-untyped-call]
    "evaluate(Tensor[] tensors, str program, str call) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)
_LIBRARY.impl("evaluate", _run_operator, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
_OPERATOR = torch.ops.nonlin.evaluate.default
torch.library.register_fake(_OPERATOR, _fake_operator, lib=_LIBRARY)
torch.library.register_autograd(_OPERATOR, _operator_backward, setup_context=_set_up_operator, lib=_LIBRARY)
