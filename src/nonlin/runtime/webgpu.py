"""Compile programs to WebGPU pipelines, and run them on host arrays of any size, a piece at a time."""

import math
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from nonlin.graph.lowering import lower
from nonlin.graph.node import Node, placeholder, substitute, walk
from nonlin.graph.passes import reduction_passes
from nonlin.graph.program import Program
from nonlin.targets.source.printer import Routine
from nonlin.targets.source.wgsl.functions import MACHINE
from nonlin.targets.source.wgsl.printer import ROW_LANES, WORKGROUP_SIZE, WgslPrinter

NDArray: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Operand: TypeAlias = NDArray | float  # the arrays of a call all have one shape

# WebGPU's default limits, which every adapter has.
BINDING_ELEMENTS = (128 << 20) // 4
WORKGROUPS_PER_DIMENSION = 65_535
LONGEST_ROW = 1 << 20  # for one workgroup; drivers end a shader that loops for too long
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


def run(program: Program, operands: Sequence[Operand], shape: tuple[int, ...]) -> NDArray:
    """The float32 output, of the operands' shape. Rows lie on the last axis, which a reduction leaves at 1."""
    if program.spans_rows and shape[-1] > LONGEST_ROW:
        return _run_in_stages(program, operands, shape)
    cols = shape[-1] if program.spans_rows else 1
    out = np.empty((*shape[:-1], 1) if program.reduces else shape, np.float32)
    if not out.size or not cols:
        return np.full_like(out, program.of_empty_row) if program.reduces else out
    rows = out.reshape(-1, 1 if program.reduces else cols)
    step = max(BINDING_ELEMENTS // cols, 1)
    for start in range(0, len(rows), step):
        piece = rows[start : start + step]
        span = slice(start * cols, (start + len(piece)) * cols)
        pieces = [
            x if isinstance(x, float) else (x.reshape(-1) if x.flags.c_contiguous else x.flat)[span] for x in operands
        ]
        with _lock:
            _dispatch(program, pieces, piece, cols)
    return out


def _pipeline(program: Program, is_scalar: tuple[bool, ...], row_lanes: int) -> Any:
    def build() -> Any:
        scalars = {node for node, flag in zip(program.inputs, is_scalar, strict=True) if flag}
        code = WgslPrinter("nl_", shader=True, scalars=scalars, row_lanes=row_lanes).file([Routine("run", program)], ())
        stage = {"module": _device().create_shader_module(code=code), "entry_point": "nl_run_main"}
        return _device().create_compute_pipeline(layout="auto", compute=stage)

    return program.cached(("webgpu", is_scalar, row_lanes), build)


def _dispatch(program: Program, operands: Sequence[Operand], out: NDArray, cols: int) -> None:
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


def _stages(program: Program) -> list[tuple[Node, Program]]:
    """One program for each reduction, then an elementwise one. Each gives the value of the input that it comes with."""
    (output,) = lower(program.outputs, MACHINE)
    results: dict[Node, Node] = {}
    stages = []
    for node in [*(node for group in reduction_passes([output]) for node in group), output]:
        (root,) = substitute([node], results)
        inputs = [leaf for leaf in walk([root]) if leaf.op == "input"]
        results[node] = placeholder("reduced", "parameter")
        stages.append((results[node], Program("stage", inputs, [root])))
    return stages


def _run_in_stages(program: Program, operands: Sequence[Operand], shape: tuple[int, ...]) -> NDArray:
    """Long rows, each cut among several workgroups. Their partial results are combined here between the passes."""
    *reductions, (_, last) = program.cached("webgpu stages", lambda: _stages(program))
    out = np.empty((*shape[:-1], 1) if program.reduces else shape, np.float32)
    whole = shape[-1] - shape[-1] % LONGEST_ROW
    cuts: list[Callable[[NDArray], NDArray]] = [lambda x: x[:whole].reshape(-1, LONGEST_ROW), lambda x: x[None, whole:]]
    for row in np.ndindex(shape[:-1]):
        known = {node: x if isinstance(x, float) else x[row] for node, x in zip(program.inputs, operands, strict=True)}
        for result, stage in reductions:
            parts = [_run_cut(stage, [known[x] for x in stage.inputs], cut) for cut in cuts[: 1 + (whole < shape[-1])]]
            combine = np.add if stage.outputs[0].op == "row_sum" else np.fmax
            with np.errstate(all="ignore"):
                known[result] = float(combine.reduce(np.concatenate(parts), axis=None, dtype=np.float64))
        out[row] = run(last, [known[x] for x in last.inputs], out.shape[-1:])
    return out


def _run_cut(stage: Program, operands: Sequence[Operand], cut: Callable[[NDArray], NDArray]) -> NDArray:
    pieces = [x if isinstance(x, float) else cut(x) for x in operands]
    return run(stage, pieces, next(x.shape for x in pieces if not isinstance(x, float)))
