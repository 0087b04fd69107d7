"""PyTorch tensors on any device, with autograd."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nonlin.frontends.base import Array, Frontend, PackedLayout
from nonlin.frontends.pytorch import containers, decomposing, devices, in_place, packed  # noqa: F401
from nonlin.frontends.pytorch.autograd import apply
from nonlin.frontends.pytorch.lessons import TensorFastPath, task_of
from nonlin.frontends.pytorch.operands import (
    DTYPES,
    FLOATS,
    NAMES,
    SYMBOLS,
    Operand,
    common_dtype,
    device_of,
    tensors_in,
    to_tensor,
)
from nonlin.frontends.pytorch.routes import is_ordinary, untraced
from nonlin.frontends.pytorch.shortcuts import NO_OPTIONS, shortcuts_of
from nonlin.graph.program import Program
from nonlin.runtime.call import Call, OutputSpec, Request, Shape, run_checks
from nonlin.targets.emitter import NUMBER

_NUMBERS = (float, int, np.floating, np.integer)


def _as_tensors(operands: Sequence[Array]) -> list[Array]:
    """A number that varies under a compiler becomes a product, which it can trace without fixing the value."""
    return [torch.ones((), dtype=torch.float64, device="cpu").mul(x) if isinstance(x, SYMBOLS) else x for x in operands]


def _is_simply_packed(request: Request, x: Array, parameters: Sequence[Array]) -> bool:
    are_numbers = all(type(value) is float for value in parameters) and request.dtype is None
    return are_numbers and isinstance(x, Tensor) and x.dtype in FLOATS and is_ordinary([x])


class TorchFrontend(Frontend):
    def fast_path(self, bound_values: tuple[Any, ...], *, is_single: bool) -> TensorFastPath:
        return TensorFastPath(self, bound_values, is_single=is_single)

    def evaluate(self, request: Request, values: Sequence[Array], out: Array = None) -> Sequence[Array]:
        shortcuts, outs = shortcuts_of(request), () if out is None else (out,)
        if outputs := shortcuts.call((*values, *outs), NO_OPTIONS):
            return outputs  # type: ignore[no-any-return]
        if any(x.is_nested for x in tensors_in(values)):
            if out is not None:
                raise TypeError(f"{request.program.name}: nested tensors take no out=")
            return containers.map_nested(self.evaluate, request, values)
        operands = self.prepare(request, values)
        if is_ordinary(args := (*operands, *outs)):
            if any(x is not y and type(x) is Tensor and not x.is_cpu for x, y in zip(operands, values, strict=True)):
                run_checks(request.checks, values[request.seeds :], self.readable)  # before they went to the device
            if not (outputs := shortcuts.call(args, NO_OPTIONS)) and (task := task_of(self, request, operands, out)):
                shortcuts.learn(task, operands, outs)
                outputs = shortcuts.call(args, NO_OPTIONS)
        return outputs or super().evaluate(request, values, out)

    def prepare(self, request: Request, values: Sequence[Array]) -> list[Operand]:
        operands: list[Operand] = []
        for value, name, role in zip(values, request.names, request.roles, strict=True):
            if role != "mask" and isinstance(value, _NUMBERS):
                value = float(value)
            elif isinstance(value, SYMBOLS):
                pass
            elif not isinstance(value, Tensor):
                is_untyped = role == "data" and isinstance(value, list | tuple)
                value = to_tensor(value, device_of(values)).to(torch.get_default_dtype() if is_untyped else None)
            elif value.layout != torch.strided:
                raise TypeError(
                    f"{request.program.name}, argument {name}: expected a dense tensor, not {value.layout}: "
                    "use .to_dense()"
                )
            operands.append(value)
        return operands

    def describe(self, x: Array) -> tuple[str, Shape]:
        if isinstance(x, SYMBOLS):
            return NUMBER, ()
        if not torch._C._is_tracing():
            return super().describe(x)
        with untraced():
            return super().describe(x)

    def name_of(self, dtype: Any) -> str:
        return NAMES.get(dtype) or str(dtype)

    def common_dtype(self, data: Sequence[Array]) -> str:
        return NAMES[common_dtype(data)]

    def readable(self, x: Array) -> Any:
        if not isinstance(x, Tensor):
            return super().readable(x)
        if not x.is_cpu or not is_ordinary([x]):
            return None
        return (x.detach().float() if x.dtype == torch.bfloat16 else x.detach()).numpy()

    def run(self, program: Program, spec: OutputSpec, operands: Sequence[Array]) -> Sequence[Tensor]:
        is_distributed = any(map(containers.is_distributed, operands))
        return (containers.apply_distributed if is_distributed else apply)(program, spec, _as_tensors(operands))

    def write(self, call: Call, operands: Sequence[Array], out: Array) -> None:
        in_place.check_out(out, call.result_shape(0), DTYPES[call.spec.dtypes[0]], operands)
        target = out.view(call.spec.shapes(call.program, call.shape)[0]) if call.squeezed[0] else out
        if any(map(containers.is_distributed, operands)):
            target.copy_(self.run(call.program, call.spec, [x.clone() if x is out else x for x in operands])[0])
        else:
            in_place.write(call.program, call.spec, _as_tensors(operands), target)

    def squeeze(self, y: Array, axes: tuple[int, ...]) -> Array:
        return reduce(Tensor.squeeze, axes, y)  # one axis at a time, which is all that older DTensors can do

    def as_array(self, x: Array) -> Tensor:
        return x if isinstance(x, Tensor) else to_tensor(x, torch.device("cpu"))

    def join(self, parts: Sequence[Array], *, interleave: bool) -> Tensor:
        return packed.join(parts, interleave=interleave)

    def identity_mask(self, size: int, like: Array) -> Tensor:
        return torch.eye(size, dtype=torch.bool, device=like.device)

    def packed(
        self, request: Request, x: Array, parameters: Sequence[Array], layout: PackedLayout, out: Array = None
    ) -> Array:
        if out is None and torch.is_grad_enabled() and _is_simply_packed(request, x, parameters) and x.requires_grad:
            run_checks(request.checks, (x, x, *parameters), self.readable)
            return packed.NonlinPacked.apply(x, request.program, parameters, layout)  # type: ignore[no-untyped-call]
        return super().packed(request, x, parameters, layout, out)

    def packed_gradient(
        self, request: Request, dy: Array, x: Array, parameters: Sequence[Array], layout: PackedLayout
    ) -> Array:
        is_simple = _is_simply_packed(request, x, parameters) and isinstance(dy, Tensor)
        if is_simple and (dy.shape, dy.dtype) == (self.split(x, layout)[0].shape, x.dtype):
            run_checks(request.checks, (x, x, *parameters), self.readable)
            return packed.gradient(request.program, x.dtype, dy, x, parameters, layout)
        return super().packed_gradient(request, dy, x, parameters, layout)

    def gated_product(self, request: Request, operands: Sequence[Array], x: Array) -> Tensor | None:
        return devices.gated_product(request, operands, x)

    def linear(self, x: Array, weight: Array) -> Tensor:
        return torch.nn.functional.linear(x if x.is_floating_point() else x.to(weight.dtype), weight)


FRONTEND = TorchFrontend()
