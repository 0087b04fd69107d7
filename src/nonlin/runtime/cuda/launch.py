"""Run a program on CUDA tensors: on their device and its current stream, with no synchronisation."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton

from nonlin.graph.node import to_single
from nonlin.graph.primitive import Precision
from nonlin.graph.program import Program
from nonlin.runtime import layout
from nonlin.runtime.call import Form, working_dtype
from nonlin.runtime.cuda.kernels import loaded
from nonlin.runtime.cuda.planner import plan
from nonlin.runtime.layout import Layout, View
from nonlin.targets.triton.variant import NUMBER, WIDEST_ACCESS


class _Launch(NamedTuple):
    run: Callable[..., None]
    blocks: int
    handles: tuple[Any, ...]
    leftovers: list[int]
    integers: tuple[int, ...]


class _Call(NamedTuple):
    """All that calls with one layout have in common."""

    launches: list[_Launch]
    workspace: int
    driver: Any  # None in the interpreter


def layout_of(operands: Sequence[Any], axes: tuple[int, ...]) -> Layout:
    """With strides that count elements."""
    views = [
        View(NUMBER) if isinstance(x, float) else View(str(x.dtype).removeprefix("torch."), x.shape, x.stride())
        for x in operands
    ]
    return layout.layout_of(views, axes)


def _prepare(
    program: Program, precision: Precision, operands: Sequence[Any], axes: tuple[int, ...], addresses: Sequence[Any]
) -> _Call:
    device, interpreted = operands[-1].device, bool(triton.knobs.runtime.interpret)
    # A kernel is given bare addresses, so this is the only check that it can reach them.
    devices = {operand.device for operand in operands if not isinstance(operand, float)}
    if len(devices) > 1 or not (interpreted or device.type == "cuda"):
        raise ValueError(
            f"a CUDA kernel needs tensors on one CUDA device, not {' and '.join(sorted(map(str, devices)))}"
        )
    steps, workspace = plan(program, precision, layout_of(operands, axes), addresses, interpreted=interpreted)
    launches = []
    with torch.cuda.device(-1 if interpreted else device.index):
        for variant, blocks, integers in steps:
            printed, run, handles = loaded(program, variant, device.index)
            arguments = tuple(integers[name] for name in printed.integers)
            launches.append(_Launch(run, blocks, handles, printed.leftovers, arguments))
    return _Call(launches, workspace, None if interpreted else triton.runtime.driver.active)


def _leftover(value: float) -> float:
    return value - rounded if math.isfinite(rounded := to_single(value)) else 0.0


def _enqueue(call: _Call, stream: int | None, arguments: list[Any]) -> None:
    for run, blocks, handles, leftovers, integers in call.launches:
        lost = [_leftover(arguments[operand]) for operand in leftovers] if leftovers else ()
        run(blocks, 1, 1, stream, *handles, *arguments, *lost, *integers)


def launch(program: Program, form: Form, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    """Write the outputs of `program`. Under TRITON_INTERPRET=1 the tensors may be on the CPU.

    Inputs are Python floats, or tensors that broadcast against one another. Outputs have the shapes that the form
    gives. They are not empty, and overlap an input only exactly.
    """
    if any(form.sums):
        whole, working = layout_of([*inputs, *outputs], ()).shape, getattr(torch, working_dtype(form.widest))
        shapes = form._replace(sums=()).shapes(program, whole)
        terms = [
            y.new_empty(own, dtype=working) if axes else y
            for y, own, axes in zip(outputs, shapes, form.sums, strict=True)
        ]
        launch(program, form._replace(sums=()), inputs, terms)
        for y, term, summed in zip(outputs, terms, form.sums, strict=True):
            if summed:
                y.copy_(term.sum(summed, keepdim=True))
        return
    operands, precision, axes = [*inputs, *outputs], form.precision(program), form.axes * program.spans_rows
    key: list[Any] = [precision.name, axes]
    arguments: list[Any] = []
    previous = 0
    for operand in operands:
        if isinstance(operand, float):
            key.append(None)
            arguments.append(operand)
        else:
            if not (address := operand.data_ptr()):
                raise RuntimeError("a tensor has no memory: its storage was freed or never allocated")
            gap = address - previous if 0 < address - previous < WIDEST_ACCESS else 0
            key += (operand.dtype, operand.shape, operand.stride(), operand.get_device(), address % WIDEST_ACCESS, gap)
            arguments.append(previous := address)
    call = program.recent(tuple(key), lambda: _prepare(program, precision, operands, axes, arguments))
    last, driver = operands[-1], call.driver
    if call.workspace:  # PyTorch's allocator hands it out again only to later work on the same stream
        workspace = last.new_empty(call.workspace, dtype=torch.float64 if precision.width == 64 else torch.float32)
        operands.append(workspace)
        arguments.append(workspace.data_ptr())
    if driver is None:
        _enqueue(call, None, operands)
    elif (device := last.get_device()) == driver.get_current_device():
        _enqueue(call, driver.get_current_stream(device), arguments)
    else:
        with torch.cuda.device(device):
            _enqueue(call, driver.get_current_stream(device), arguments)
