"""The front end for tensors: how the plain path reads them, and runs a program on them."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nonlin.frontends.base import Array, Frontend, PackedLayout
from nonlin.frontends.pytorch import devices, in_place, packed
from nonlin.frontends.pytorch.autograd import apply
from nonlin.frontends.pytorch.distributed import apply_distributed, is_distributed
from nonlin.frontends.pytorch.fast_path.calls import TensorFastPath
from nonlin.frontends.pytorch.internals import jit_tracing_paused
from nonlin.frontends.pytorch.nested import map_nested
from nonlin.frontends.pytorch.operands import (
    DTYPES,
    FLOATS,
    NAMES,
    SYMBOLIC_NUMBERS,
    TensorOrFloat,
    common_dtype,
    device_of,
    shape_and_dtype,
    tensors_in,
    to_tensor,
    unsqueezed,
)
from nonlin.frontends.pytorch.state import can_run_directly, is_jit_tracing, require_memory_if_eager
from nonlin.graph.program import Program
from nonlin.runtime.call import Call, OutputSpec, Request, Shape
from nonlin.runtime.checks import fitted_checks, run_checks
from nonlin.targets.emitter import NUMBER

_NUMBERS = (float, int, np.floating, np.integer)


def without_symbolic_numbers(operands: Sequence[Array]) -> list[Array]:
    """Make each number that varies under a compiler a product, which the compiler traces without fixing its value."""
    return [
        torch.ones((), dtype=torch.float64, device="cpu").mul(x) if isinstance(x, SYMBOLIC_NUMBERS) else x
        for x in operands
    ]


def _is_simply_packed(request: Request, x: Array, parameters: Sequence[Array]) -> bool:
    """Whether `PackedCall` can do this call."""
    are_numbers = all(type(value) is float for value in parameters) and request.dtype is None
    return are_numbers and isinstance(x, Tensor) and x.dtype in FLOATS and can_run_directly([x])


class TorchFrontend(Frontend):
    def fast_path(self, bound_values: tuple[Any, ...], *, is_single: bool) -> TensorFastPath:
        return TensorFastPath(self, bound_values, is_single=is_single)

    def evaluate(self, request: Request, values: Sequence[Array], out: Array = None) -> Sequence[Array]:
        if not any(x.is_nested for x in tensors_in(values)):
            return super().evaluate(request, values, out)
        if out is not None:
            raise TypeError(f"{request.program.name}: nested tensors take no out=")
        return map_nested(self.evaluate, request, values)

    def prepare(self, request: Request, values: Sequence[Array]) -> list[TensorOrFloat]:
        operands: list[TensorOrFloat] = []
        for value, name, role in zip(values, request.names, request.roles, strict=True):
            if role != "mask" and isinstance(value, _NUMBERS):
                value = float(value)
            elif not isinstance(value, (Tensor, *SYMBOLIC_NUMBERS)):
                is_untyped = role == "data" and isinstance(value, list | tuple)
                value = to_tensor(value, device_of(values)).to(torch.get_default_dtype() if is_untyped else None)
            elif isinstance(value, Tensor) and value.layout != torch.strided:
                raise TypeError(
                    f"{request.program.name}, argument {name}: expected a dense tensor, not {value.layout}: "
                    "use .to_dense()"
                )
            operands.append(value)
        require_memory_if_eager(operands)  # before a check or a copy reads one
        return operands

    def analyse(self, request: Request, operands: Sequence[Array]) -> Call:
        analyse = partial(super().analyse, request, operands)
        if not can_run_directly(operands):
            return analyse()
        are_readable = [x.is_cpu for x in tensors_in(operands)]
        key = Call, torch.get_default_dtype(), *map(shape_and_dtype, operands), *are_readable
        return request.recent(key, analyse)

    def describe(self, x: Array) -> tuple[str, Shape]:
        if isinstance(x, SYMBOLIC_NUMBERS):
            return NUMBER, ()
        if not is_jit_tracing():
            return super().describe(x)
        with jit_tracing_paused():  # the operator finds its sizes when it runs, so none need be traced
            dtype, shape = super().describe(x)
        return dtype, tuple(map(int, shape))

    def name_of(self, dtype: Any) -> str:
        return NAMES.get(dtype) or str(dtype)

    def common_dtype(self, data: Sequence[Array]) -> str:
        return NAMES[common_dtype(data)]

    def readable(self, x: Array) -> Any:
        if not isinstance(x, Tensor):
            return super().readable(x)
        if not x.is_cpu or not can_run_directly([x]):
            return None
        require_memory_if_eager([x])
        # Not by `Tensor.numpy`, after which the storage can never be resized, as FSDP must to free a parameter.
        return np.from_dlpack(x.detach().float() if x.dtype == torch.bfloat16 else x.detach())

    def run(self, program: Program, spec: OutputSpec, operands: Sequence[Array]) -> Sequence[Tensor]:
        run = apply_distributed if any(map(is_distributed, operands)) else apply
        return run(program, spec, without_symbolic_numbers(operands))

    def write(self, call: Call, operands: Sequence[Array], out: Array) -> None:
        self.write_tuple(call, operands, (out,))

    def write_tuple(self, call: Call, operands: Sequence[Array], outs: tuple[Array, ...]) -> list[Array]:
        targets = list(outs)  # with any reduced axes
        for index, out in enumerate(outs):
            if out is not None:
                in_place.check_out(out, call.result_shape(index), DTYPES[call.spec.dtypes[index]], operands)
                targets[index] = unsqueezed(out, call.squeezed[index])
        in_place.check_separate(tensors_in(outs))
        if any(map(is_distributed, operands)):
            kept = [x.clone() if any(x is out for out in outs) else x for x in operands]
            outputs: Sequence[Tensor] = in_place.copy_into(targets, self.run(call.program, call.spec, kept))
        else:
            outputs = in_place.write(call.program, call.spec, without_symbolic_numbers(operands), targets)
        return [
            self.squeeze(y, axes) if out is None else out
            for y, out, axes in zip(outputs, outs, call.squeezed, strict=True)
        ]

    def squeeze(self, y: Array, axes: tuple[int, ...]) -> Array:
        return reduce(Tensor.squeeze, axes, y)  # one axis at a time, which is all that older DTensors can do

    def as_array(self, x: Array) -> Tensor:
        return x if isinstance(x, Tensor) else to_tensor(x, torch.device("cpu"))

    def join(self, parts: Sequence[Array], *, interleave: bool) -> Tensor:
        return packed.join(parts, interleave=interleave)

    def identity_mask(self, size: int, like: Array) -> Tensor:
        return torch.eye(size, dtype=torch.bool, device=like.device)

    def random_uniform(self, shape: Shape, like: Array) -> Tensor:
        dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
        return torch.rand(shape, dtype=dtype, device=like.device)

    def packed(
        self, request: Request, x: Array, parameters: Sequence[Array], layout: PackedLayout, out: Array = None
    ) -> Array:
        if out is not None or not _is_simply_packed(request, x, parameters):
            return super().packed(request, x, parameters, layout, out)
        run_checks(fitted_checks(request.checks, NAMES[x.dtype]), (x, x, *parameters), self.readable)
        return packed.PackedCall(request.program, parameters, layout).value(x)

    def packed_gradient(
        self, request: Request, dy: Array, x: Array, parameters: Sequence[Array], layout: PackedLayout
    ) -> Array:
        is_simple = _is_simply_packed(request, x, parameters) and isinstance(dy, Tensor)
        if not is_simple or (dy.shape, dy.dtype) != (self.split(x, layout)[0].shape, x.dtype):
            return super().packed_gradient(request, dy, x, parameters, layout)
        run_checks(fitted_checks(request.checks, NAMES[x.dtype]), (x, x, *parameters), self.readable)
        return packed.PackedCall(request.program, parameters, layout).gradient(dy, x)

    def gated_product(self, request: Request, operands: Sequence[Array], x: Array) -> Tensor | None:
        return devices.gated_product(request, operands, x)

    def linear(self, x: Array, weight: Array) -> Tensor:
        require_memory_if_eager((x, weight))
        return torch.nn.functional.linear(x if x.is_floating_point() else x.to(weight.dtype), weight)


FRONTEND = TorchFrontend()
