"""PyTorch tensors on any device, with autograd."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from nonlin.frontends.base import Array, Frontend, PackedLayout, Rows, check_cotangent
from nonlin.frontends.pytorch import containers, in_place, packed
from nonlin.frontends.pytorch.autograd import apply, direct
from nonlin.frontends.pytorch.operands import (
    FLOATS,
    Form,
    Operand,
    common_shape,
    form_of,
    prepare,
    shape_of,
    shapes_of,
    tensors_in,
    to_tensor,
)
from nonlin.frontends.pytorch.pullback import Pullback
from nonlin.frontends.pytorch.routes import is_ordinary
from nonlin.frontends.shortcuts import SHORTCUTS
from nonlin.graph.program import Program


def _apply(program: Program, form: Form, operands: Sequence[Operand]) -> Sequence[Tensor]:
    is_distributed = any(map(containers.is_distributed, operands))
    return (containers.apply_distributed if is_distributed else apply)(program, form, operands)


def _is_simply_packed(x: Array, parameters: Sequence[Array]) -> bool:
    are_numbers = all(type(value) is float for value in parameters)
    return are_numbers and isinstance(x, Tensor) and x.dtype in FLOATS and is_ordinary([x])


class TorchFrontend(Frontend):
    def evaluate(
        self, program: Program, operands: Sequence[Array], rows: Rows | None = None, out: Array = None
    ) -> tuple[Array, ...]:
        is_simple = out is None and (rows is None or type(rows.axis) is int)
        if is_simple and (outputs := direct(program, operands, rows)) is not None:
            if rows is not None and program.reduces and not rows.keepdims:
                return tuple([y.squeeze(rows.axis) for y in outputs])
            return tuple(outputs)
        if any(x.is_nested for x in tensors_in(operands)):
            if rows is not None or out is not None:
                raise TypeError(f"{program.name}: nested tensors take only elementwise functions, without out=")
            return containers.map_nested(lambda parts: self.evaluate(program, parts), operands)
        prepared = prepare(program, operands)
        form = form_of(program, prepared, rows)
        dropped = form.axes if rows is not None and program.reduces and not rows.keepdims else ()
        if out is None:  # one axis at a time, which is all that older DTensors can squeeze
            return tuple([reduce(Tensor.squeeze, dropped, y) for y in _apply(program, form, prepared)])
        shape = list(common_shape(program, prepared))
        for axis in form.axes if program.reduces else ():
            shape[axis] = 1
        result_shape = tuple(size for axis, size in enumerate(shape, -len(shape)) if axis not in dropped)
        in_place.check_out(out, result_shape, form.widest, prepared)
        target = out.view(shape) if dropped else out
        if any(map(containers.is_distributed, prepared)):
            target.copy_(_apply(program, form, [x.clone() if x is out else x for x in operands])[0])
        else:
            in_place.write(program, form, prepared, target)
        return (out,)

    def gradients(
        self, program: Program, by: tuple[int, ...], dy: Array, operands: Sequence[Array], rows: Rows | None = None
    ) -> tuple[Array, ...]:
        backward = program.vjp(by)
        prepared = prepare(backward, (self.aligned_cotangent(program, dy, operands, rows), *operands))
        form, result = form_of(backward, prepared, rows), common_shape(program, prepared[1:])
        check_cotangent(program, shape_of(prepared[0]), result, common_shape(backward, prepared))
        pullback, entries = Pullback(program, form, shapes_of(prepared[1:]), by), []
        for index, gradient, total in zip(by, _apply(backward, pullback.form, prepared), pullback.sums, strict=True):
            x = prepared[1 + index]
            is_own = program.roles[index] == "parameter" and isinstance(x, Tensor) and x.dtype in FLOATS
            dtype = x.dtype if is_own else form.widest if program.roles[index] == "data" else gradient.dtype  # type: ignore[union-attr]
            entries.append((gradient if total is None else gradient.sum_to_size(total)).to(dtype))
        return tuple(entries)

    def as_array(self, x: Array) -> Tensor:
        return x if isinstance(x, Tensor) else to_tensor(x, torch.device("cpu"))

    def join(self, parts: Sequence[Array], *, interleave: bool) -> Tensor:
        return packed.join(parts, interleave=interleave)

    def identity_mask(self, size: int, like: Array) -> Tensor:
        return torch.eye(size, dtype=torch.bool, device=like.device)

    def packed(
        self, program: Program, x: Array, parameters: Sequence[Array], layout: PackedLayout, out: Array = None
    ) -> Array:
        if out is None and torch.is_grad_enabled() and _is_simply_packed(x, parameters) and x.requires_grad:
            return packed.NonlinPacked.apply(x, program, parameters, layout)  # type: ignore[no-untyped-call]
        return super().packed(program, x, parameters, layout, out)

    def packed_gradient(
        self, program: Program, dy: Array, x: Array, parameters: Sequence[Array], layout: PackedLayout
    ) -> Array:
        is_simple = _is_simply_packed(x, parameters) and isinstance(dy, Tensor)
        if is_simple and (dy.shape, dy.dtype) == (self.split(x, layout)[0].shape, x.dtype):
            return packed.gradient(program, x.dtype, dy, x, parameters, layout)
        return super().packed_gradient(program, dy, x, parameters, layout)

    def linear(self, x: Array, weight: Array) -> Tensor:
        return torch.nn.functional.linear(x if x.is_floating_point() else x.to(weight.dtype), weight)


FRONTEND = TorchFrontend()
SHORTCUTS[Tensor] = direct
