"""Compile programs to WebGPU pipelines, and run them on host arrays of any size, a piece at a time."""

import math
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from nonlin.graph.lowering import expand_rows
from nonlin.graph.node import Node, walk
from nonlin.graph.primitive import SINGLE
from nonlin.graph.program import Program
from nonlin.graph.stages import needs_whole_rows
from nonlin.runtime.chunks import Chunks
from nonlin.targets.source.routine import Argument, Routine, Span
from nonlin.targets.source.wgsl.functions import MACHINE
from nonlin.targets.source.wgsl.printer import ROW_LANES, WORKGROUP_SIZE, WgslPrinter

NDArray: TypeAlias = np.ndarray[Any, np.dtype[Any]]
HostValues: TypeAlias = NDArray | float  # the arrays of a call have one shape, but for those with a value for each row

# WebGPU's default limits, which every adapter has.
BINDING_ELEMENTS = (128 << 20) // 4
WORKGROUPS_PER_DIMENSION = 65_535
LONGEST_ROW = 1 << 20  # for one workgroup; drivers end a shader that loops for too long
LONGEST_SEARCHED_ROW = 1 << 18  # a search reads its row many times, and one workgroup does it all
_SHORT_ROW, _SHORT_ROW_LANES = 512, 32

_lock = threading.Lock()


@cache
def _device() -> Any:
    try:
        import wgpu
    except ImportError as error:
        raise ImportError(
            'running on WebGPU needs wgpu: install nonlin\'s "webgpu" extra, or pip install wgpu'
        ) from error
    try:
        adapter = wgpu.gpu.request_adapter_sync(power_preference="high-performance")
    except RuntimeError as error:
        raise RuntimeError(
            "WebGPU found no adapter. Install the Vulkan, Metal or Direct3D 12 driver of your GPU. With no GPU, "
            "install Mesa's software driver: on Debian or Ubuntu, apt-get install mesa-vulkan-drivers"
        ) from error
    return adapter.request_device_sync()


def adapter_info() -> dict[str, Any]:
    with _lock:
        return dict(_device().adapter.info)


def _without_unread_inputs(program: Program) -> tuple[Program, list[int]]:
    """Drop the inputs that serve only a derivative, which need no upload. Also return the positions of the others."""
    nodes = set(walk(expand_rows(program.outputs, MACHINE)))
    read = [index for index, x in enumerate(program.inputs) if x in nodes]
    return Program(program.name, [program.inputs[i] for i in read], program.outputs, per_row=program.per_row), read


def run(program: Program, operands: Sequence[HostValues], shape: tuple[int, ...]) -> NDArray:
    """Return the float32 output for a shape that is not empty. Rows lie on the last axis, which a reduction keeps."""
    if needs_whole_rows(program) and shape[-1] > LONGEST_SEARCHED_ROW:
        raise ValueError(f"on WebGPU, {program.name} takes rows of up to {LONGEST_SEARCHED_ROW:,}, not {shape[-1]:,}")
    if program.spans_rows and shape[-1] > LONGEST_ROW and not needs_whole_rows(program):
        return _run_in_chunks(program, operands, shape)
    program, read = program.cached("without unread inputs", lambda: _without_unread_inputs(program))
    operands = [operands[index] for index in read]
    cols = shape[-1] if program.spans_rows else 1
    out = np.empty((*shape[:-1], 1) if program.reduces else shape, np.float32)
    rows = out.reshape(-1, 1 if program.reduces else cols)
    step = max(BINDING_ELEMENTS // cols, 1)
    for start in range(0, len(rows), step):
        piece = rows[start : start + step]
        stop = start + len(piece)
        pieces = [
            _flat_slice(x, start * cols, stop * cols) if node.per_element else _flat_slice(x, start, stop)
            for x, node in zip(operands, program.inputs, strict=True)
        ]
        with _lock:
            _dispatch(program, pieces, piece, cols)
    return out


def _flat_slice(x: HostValues, start: int, stop: int) -> HostValues:
    """Return a range of an array's values in row-major order. Only that range is ever copied."""
    if isinstance(x, float):
        return x
    return x.reshape(-1)[start:stop] if x.flags.c_contiguous else x.flat[start:stop]


def _routine(program: Program, is_scalar: Sequence[bool]) -> Routine:
    """Describe a program of one output to the printer. Indices travel as floats, in both directions."""
    inputs = []
    for x, flag in zip(program.inputs, is_scalar, strict=True):
        span: Span = "scalar" if flag else "element" if x.per_element else "row"
        inputs.append(Argument(x.attr.name, (x,), span, "mask" if x.is_logical else "real"))
    output = Argument("y", program.outputs, "row" if program.reduces else "element")
    return Routine("run", tuple(inputs), (output,), has_rows=program.spans_rows, is_elementwise=not program.spans_rows)


def _pipeline(program: Program, is_scalar: tuple[bool, ...], row_lanes: int) -> Any:
    def build() -> Any:
        printer = WgslPrinter("nl_", shader=True, row_lanes=row_lanes, inputs_repeat=False)
        code = printer.file([_routine(program, is_scalar)], ())
        stage = {"module": _device().create_shader_module(code=code), "entry_point": "nl_run_main"}
        return _device().create_compute_pipeline(layout="auto", compute=stage)

    return program.cached(("webgpu", is_scalar, row_lanes), build)


def _dispatch(program: Program, operands: Sequence[HostValues], out: NDArray, cols: int) -> None:
    """Fill `out`, which fits in one binding. The buffers are in the order that the printer documents."""
    device, is_scalar = _device(), tuple(isinstance(x, float) for x in operands)
    pipeline = _pipeline(program, is_scalar, _SHORT_ROW_LANES if cols <= _SHORT_ROW else ROW_LANES)

    def upload(values: Any, dtype: type, usage: str = "STORAGE") -> Any:
        with np.errstate(all="ignore"):
            return device.create_buffer_with_data(data=np.ascontiguousarray(values, dtype), usage=usage)

    inputs = zip(program.inputs, operands, strict=True)
    buffers = [
        upload(x, np.uint32 if node.is_logical else np.float32) for node, x in inputs if not isinstance(x, float)
    ]
    buffers.append(result := device.create_buffer(size=out.nbytes, usage="STORAGE|COPY_SRC"))
    if program.spans_rows:
        buffers.append(upload([cols], np.uint32, "UNIFORM"))
    if any(is_scalar):
        buffers.append(upload([x for x in operands if isinstance(x, float)], np.float32))
    entries = [{"binding": number, "resource": {"buffer": buffer}} for number, buffer in enumerate(buffers)]
    workgroups = len(out) if program.spans_rows else math.ceil(len(out) / WORKGROUP_SIZE)
    height = math.ceil(workgroups / WORKGROUPS_PER_DIMENSION)
    encoder = device.create_command_encoder()
    compute = encoder.begin_compute_pass()
    compute.set_pipeline(pipeline)
    compute.set_bind_group(0, device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries))
    compute.dispatch_workgroups(math.ceil(workgroups / height), height)
    compute.end()
    device.queue.submit([encoder.finish()])
    out[...] = np.frombuffer(device.queue.read_buffer(result), np.float32).reshape(out.shape)
    for buffer in buffers:
        buffer.destroy()


def _split_outputs(program: Program) -> list[Program]:
    """Return a program for each output, since a shader here has one."""

    def alone(y: Node, flag: bool) -> Program:
        return Program(program.name, program.inputs, [y], per_row=[flag])

    return program.cached("each output", lambda: list(map(alone, program.outputs, program.per_row)))


class _LongRow(Chunks[HostValues]):
    """One long row, cut among several workgroups."""

    def __init__(self, length: int) -> None:
        self.length = length

    def _run(self, program: Program, operands: Sequence[HostValues], shape: tuple[int, ...]) -> NDArray:
        return run(program, [x if isinstance(x, float) else x.reshape(shape) for x in operands], shape).ravel()

    def reduce(self, program: Program, operands: Sequence[HostValues]) -> list[HostValues]:
        whole = self.length - self.length % LONGEST_ROW
        cuts = [(slice(whole), (whole // LONGEST_ROW, LONGEST_ROW)), (slice(whole, None), (1, self.length - whole))]
        return [
            np.concatenate(
                [
                    self._run(each, [x if isinstance(x, float) else x[cut] for x in operands], shape)
                    for cut, shape in cuts
                    if shape[1]
                ]
            )
            for each in _split_outputs(program)
        ]

    def merge(self, program: Program, partials: Sequence[HostValues]) -> list[HostValues]:
        return [self._run(each, partials, (1, np.size(partials[0]))).item() for each in _split_outputs(program)]

    def finish(self, program: Program, operands: Sequence[HostValues], outputs: Sequence[int]) -> list[HostValues]:
        return [self._run(program, operands, (max(map(np.size, operands)),))]


def _run_in_chunks(program: Program, operands: Sequence[HostValues], shape: tuple[int, ...]) -> NDArray:
    out = np.empty((*shape[:-1], 1) if program.reduces else shape, np.float32)
    for row in np.ndindex(shape[:-1]):
        own = [x if isinstance(x, float) else x[row] if x.shape[-1] > 1 else float(x[row][0]) for x in operands]
        (out[row],) = _LongRow(shape[-1]).run(program, SINGLE, own, float(shape[-1]))
    return out
