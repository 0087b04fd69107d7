"""One differentiable call for every program. The derivatives of a program are programs, so it serves all orders.

A call takes one of two routes. If nothing is watching, its kernel runs directly, and a `Nonlin` node is attached to the
outputs. Otherwise it calls the operator, which compilers, transforms, tracers and tensor subclasses can see.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad

from nonlin.frontends.pytorch import internals
from nonlin.frontends.pytorch.backward import Apply, BackwardPlan
from nonlin.frontends.pytorch.compile import decompose, operator
from nonlin.frontends.pytorch.compile.encoding import decode_call, encode_call
from nonlin.frontends.pytorch.compile.operator import LIBRARY, OPERATOR, batch_first
from nonlin.frontends.pytorch.fast_path.table import run_kernel
from nonlin.frontends.pytorch.fast_path.task import Operands
from nonlin.frontends.pytorch.operands import shape_and_dtype, shape_of, tensors_in
from nonlin.frontends.pytorch.saved_values import saving_that_pays
from nonlin.frontends.pytorch.state import can_run_directly, is_recording_to_store
from nonlin.graph.program import Program
from nonlin.graph.storage import decode_program, encode_program
from nonlin.runtime.call import FLOATS, OutputSpec, common_shape


def requiring_grad(operands: Operands) -> tuple[int, ...]:
    """The positions of the operands whose gradients autograd may ask for."""
    if not torch.is_grad_enabled():
        return ()
    return tuple([index for index, x in enumerate(operands) if isinstance(x, Tensor) and x.requires_grad])


def gradient_positions(spec: OutputSpec, operands: Operands) -> tuple[int, ...]:
    """The positions of the operands that a call's node differentiates by. Integer outputs alone need no node."""
    return requiring_grad(operands) if _has_float_output(spec) else ()


def _has_float_output(spec: OutputSpec) -> bool:
    return any(dtype in FLOATS for dtype in spec.dtypes)


def apply(program: Program, spec: OutputSpec, operands: Operands) -> Sequence[Tensor]:
    """The outputs, with any reduced axes kept, by whichever route the operands need."""
    if not can_run_directly(operands):
        return _apply_operator(program, spec, operands)
    if not (by := gradient_positions(spec, operands)):
        return run_kernel(program, spec, operands)
    key = BackwardPlan, spec, by, *map(shape_and_dtype, operands)
    plan = program.recent(key, lambda: BackwardPlan(program, spec, operands, by, may_save=True))
    return attach_node(plan, run_kernel(*plan.forward, operands), *operands)


class NodePlan(Protocol):
    """What a `Nonlin` node does in each pass. `BackwardPlan` is the usual one."""

    def save(self, ctx: Any, operands: Any, outputs: Sequence[Tensor], /) -> Sequence[Tensor]: ...

    def gradients(self, ctx: Any, cotangents: Sequence[Any], apply: Apply, /) -> Sequence[Tensor | None]: ...


class Nonlin(Function):
    """The node of a direct call, whose outputs are computed already. Its name is what users see in `grad_fn`."""

    @staticmethod
    def forward(ctx: Any, plan: NodePlan, outputs: tuple[Tensor, ...], *operands: Any) -> Sequence[Tensor]:
        ctx.plan = plan
        return plan.save(ctx, operands, outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Any, ...]:
        return None, None, *ctx.plan.gradients(ctx, cotangents, apply)


# (plan, outputs, *operands) gives the results. Only a call that can run directly may use it.
attach_node: Callable[..., tuple[Tensor, ...]] = internals.unchecked_apply(Nonlin)


def _apply_operator(program: Program, spec: OutputSpec, operands: Operands) -> Sequence[Tensor]:
    if any(map(internals.is_legacy_batched, operands)):
        return _apply_under_legacy_vmap(program, spec, operands)
    if decompose.must_translate_at_once():
        return decompose.for_export(program, spec, operands)
    # A stored graph holds the call alone, and a transform may differentiate the backward pass.
    is_transformed, is_stored = internals.is_transformed(), is_recording_to_store()
    saves_for = () if is_transformed or is_stored else gradient_positions(spec, operands)
    if saves_for and not saving_that_pays(
        program, spec, saves_for, common_shape(program, list(map(shape_of, operands)))
    ):
        saves_for = ()
    tensors, texts = tensors_in(operands), (encode_program(program), encode_call(spec, operands, saves_for))
    if is_transformed and not is_stored and _AUTOGRAD_KEY is None:
        outputs = NonlinOperator.apply(OPERATOR, *texts, *tensors)  # type: ignore[no-untyped-call]
    else:
        outputs = OPERATOR(tensors, *texts)
    return outputs[: len(program.outputs)]  # type: ignore[no-any-return]


def _apply_under_legacy_vmap(program: Program, spec: OutputSpec, operands: Sequence[Any]) -> Sequence[Tensor]:
    """Unwrap one level after another, with each batch as a new first axis, and wrap the outputs again."""
    vmap = internals.legacy_vmap()
    assert vmap is not None  # or no operand would count as batched
    levels = []
    for level in count(1):
        axes = [0 if internals.is_legacy_batched(x) else None for x in operands]
        if 0 not in axes:
            break
        unwrapped = [x if axis is None else vmap.unwrap(x, level) for x, axis in zip(operands, axes, strict=True)]
        operands = batch_first(unwrapped, axes)
        levels.append(level)
    outputs = apply(program, spec, operands)
    for level in reversed(levels):
        outputs = [vmap.wrap(y, level) for y in outputs]
    return outputs


class NonlinOperator(Function):
    """The operator's node. `run(tensors, program, call)` computes the outputs, saved values included."""

    @staticmethod
    def forward(run: Callable[..., list[Tensor]], program: str, call: str, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(run(list(tensors), program, call))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
        _, text, call, *tensors = inputs
        program, (spec, operands, saves_for) = decode_program(text), decode_call(call, tensors)
        results, saved_values = output[: len(program.outputs)], output[len(program.outputs) :]
        ctx.program, ctx.call, ctx.output_count = program, call, len(output)
        ctx.tensor_positions = [index for index, x in enumerate(operands) if isinstance(x, Tensor)]
        ctx.mark_non_differentiable(*saved_values)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)  # a tangent of zeros could meet an infinite slope
        by = tuple([at for at, x in zip(ctx.tensor_positions, tensors, strict=True) if x.requires_grad])
        if by and _has_float_output(spec):
            ctx.plan = BackwardPlan(program, spec, operands, by, may_save=by == saves_for)
            ctx.plan.save(ctx, operands, output if ctx.plan.saving else results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Any, ...]:
        return None, None, None, *_tensor_gradients(ctx, cotangents)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        tangents = tangents[3:]  # those of the tensors
        spec, operands, _ = decode_call(ctx.call, ctx.saved_tensors)
        by = tuple([at for at, dx in zip(ctx.tensor_positions, tangents, strict=True) if dx is not None])
        changes: dict[int, Tensor] = {}
        if floats := tuple([index for index, dtype in enumerate(spec.dtypes) if dtype in FLOATS]):
            program = ctx.program.select(floats).jvp(by)
            outputs = apply(program, spec.of_outputs(floats), (*tensors_in(tangents), *operands))
            changes = dict(zip(floats, outputs, strict=True))
        return tuple(map(changes.get, range(ctx.output_count)))

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], run: Any, program: str, call: str, *tensors: Tensor) -> tuple[Any, int]:
        return NonlinOperator.apply(run, program, call, *batch_first(tensors, axes[3:])), 0  # type: ignore[no-untyped-call]


def _tensor_gradients(ctx: Any, cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
    """For each tensor that the operator took, its gradient or None."""
    cotangents = cotangents[: ctx.plan.result_count]
    if all(dy is None for dy in cotangents):
        return [None] * len(ctx.tensor_positions)
    gradients = ctx.plan.gradients(ctx, cotangents, apply)
    return [gradients[position] for position in ctx.tensor_positions]


def _register_at_autograd_key(key: internals.AutogradKey) -> None:
    """Record a node as a built-in operator does. Every transform then works, on a stored graph too."""
    record_node = key.single_level_apply(NonlinOperator)

    def autograd_kernel(keys: Any, tensors: list[Tensor], program: str, call: str) -> list[Tensor]:
        needs_grad = requiring_grad(tensors)
        if not needs_grad and can_run_directly(tensors):  # as in a compiled graph; this saves a second dispatch
            return operator.evaluate(tensors, program, call)
        run = partial(key.redispatch, OPERATOR, keys)
        if needs_grad or internals.is_transformed():
            return list(record_node(run, program, call, *tensors))
        return run(tensors, program, call)  # type: ignore[no-any-return]

    LIBRARY.impl("evaluate", autograd_kernel, "Autograd", with_keyset=True)


def _register_reverse_mode() -> None:
    """Use the public interface, which has no forward mode. Under a transform, `apply` then records the node itself."""

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        tensors, program, call = inputs
        NonlinOperator.setup_context(ctx, (None, program, call, *tensors), output)

    def backward(ctx: Any, cotangents: list[Tensor | None]) -> tuple[Any, ...]:
        return _tensor_gradients(ctx, cotangents), None, None

    torch.library.register_autograd(OPERATOR, backward, setup_context=setup_context, lib=LIBRARY)


def _refuse_tangents() -> None:
    """Raise for forward mode on a stored graph, whose tangents the kernel of `register_autograd` drops in silence."""
    reverse_mode: Any = torch.library.get_kernel(OPERATOR, "AutogradCPU")  # that kernel serves every device

    def autograd_kernel(keys: Any, tensors: list[Tensor], program: str, call: str) -> Any:
        # Inside `NonlinOperator.forward`, which has a rule for the tangents, PyTorch hides them.
        if any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):  # type: ignore[no-untyped-call]
            raise NotImplementedError(
                f"nonlin cannot do forward mode through an exported or traced graph on PyTorch {torch.__version__}: "
                "call the original model, or use reverse mode"
            )
        return reverse_mode.call_boxed(keys, tensors, program, call)

    # A device's own key takes precedence over "Autograd". Registering for that again would lose `reverse_mode`.
    for key in torch.DispatchKey.__members__:
        if key.startswith("Autograd") and key not in ("Autograd", "AutogradFunctionality"):
            with suppress(RuntimeError):  # PyTorch lists a few, such as AutogradVE, that it cannot parse
                LIBRARY.impl("evaluate", autograd_kernel, key, with_keyset=True)


if (_AUTOGRAD_KEY := internals.autograd_key()) is None:
    _register_reverse_mode()
    _refuse_tangents()
else:
    _register_at_autograd_key(_AUTOGRAD_KEY)
