"""Run a program on CUDA tensors: on their device and its current stream, with no synchronisation.

A plan is made once for a class of layouts, and printed as a Python function. That checks the plan's guards, works out
its integers from the sizes at hand, and launches.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from nonlin.graph.node import lost_in_single
from nonlin.graph.program import Program
from nonlin.runtime.call import OutputSpec
from nonlin.runtime.cuda import kernels
from nonlin.runtime.cuda.planner import plan
from nonlin.runtime.cuda.plans import Buffer, KernelLaunch, LaunchPlan
from nonlin.runtime.cuda.symbolic import GuardTracer
from nonlin.runtime.cuda.tiling import DeviceLimits
from nonlin.runtime.layout import View, layout_of
from nonlin.targets.emitter import NUMBER
from nonlin.targets.triton.printer import print_kernel
from nonlin.targets.triton.variant import Variant

Fill: TypeAlias = Callable[[Sequence[Any], Sequence[Any]], Any]
CompiledPlan: TypeAlias = Callable[[Sequence[Any], Sequence[Any]], bool]  # False if it declines

_MAX_COMPILED_PLANS = 64


def _symbolic_plan(
    limits: DeviceLimits, program: Program, spec: OutputSpec, operands: Sequence[Any], tracer: GuardTracer
) -> LaunchPlan:
    views, addresses = [], []
    for index, x in enumerate(operands):
        if isinstance(x, float):
            views.append(View(NUMBER))
            addresses.append(0)
            continue
        shape = [tracer.leaf(f"n{index}_{axis}", size) for axis, size in enumerate(x.shape)]
        strides = [tracer.leaf(f"s{index}_{axis}", stride) for axis, stride in enumerate(x.stride())]
        views.append(View(str(x.dtype).removeprefix("torch."), shape, strides))
        addresses.append(tracer.leaf(f"a{index}", x.data_ptr()))
        if not addresses[-1] > 0:
            raise RuntimeError("a tensor has no memory: its storage was freed or never allocated")
    return plan(limits, program, spec, layout_of(views, spec.axes if program.spans_rows else ()), addresses)


class _PlanCompiler:
    """Prints a plan as a Python function. Operand i is `xi` there, its address `ai`, and its sizes `ni_0` and so on."""

    def __init__(self, device: int, operands: Sequence[Any], inputs: int) -> None:
        self.device, self.inputs = device, inputs
        self.names = [f"x{index}" for index in range(len(operands))]
        self.ranks = {index: len(x.shape) for index, x in enumerate(operands) if not isinstance(x, float)}
        self.scope: dict[str, Any] = {"torch": torch, "leftover": lost_in_single}
        self.wanted: list[Any] = []

    def _integer(self, value: Any) -> str:
        self.wanted.append(value)
        return str(value)

    def _pointer(self, buffer: Buffer) -> str:
        if buffer.operand is None:
            return f"base + {self._integer(buffer.offset)}"
        return f"a{buffer.operand}" if buffer.operand in self.ranks else f"x{buffer.operand}"

    def _argument(self, launch: KernelLaunch, name: str) -> str:
        if name.startswith("operand"):
            return self._pointer(launch.buffers[int(name.removeprefix("operand"))])
        if name.startswith("leftover"):
            return f"leftover(x{launch.buffers[int(name.removeprefix('leftover'))].operand})"
        value = launch.integers[name]
        return self._pointer(Buffer(None, value)) if name == "workspace" else self._integer(value)

    def _launches(self, launch_plan: LaunchPlan) -> list[str]:
        lines = []
        if torch.cuda.device_count() != 1:
            lines += [
                f"if torch.cuda.current_device() != {self.device}:",
                f"    with torch.cuda.device({self.device}):",
                "        return launch(inputs, outputs)",
            ]
        lines.append(f"stream = current_stream({self.device})")
        # PyTorch's allocator hands the workspace out again only to later work on the same stream.
        if launch_plan.workspace is not None:
            allocate = self.names[-1] + (".new_zeros" if launch_plan.is_zeroed else ".new_empty")
            lines += [f"workspace = {allocate}({self._integer(launch_plan.workspace)}, dtype=torch.uint8)"]
            lines += ["base = workspace.data_ptr()"]
        for number, launch in enumerate(launch_plan.launches):
            signature, launcher = _kernel_for(launch.program, launch.variant, self.device)
            handles = {f"handle{number}_{index}": each for index, each in enumerate(launcher.handles)}
            self.scope |= {f"run{number}": launcher.run, "current_stream": launcher.current_stream, **handles}
            arguments = [*handles, *(self._argument(launch, name) for name in signature)]
            lines.append(f"run{number}({self._integer(launch.blocks)}, 1, 1, stream, {', '.join(arguments)})")
        return lines

    def compile(self, launch_plan: LaunchPlan, tracer: GuardTracer) -> CompiledPlan:
        launches = self._launches(launch_plan)
        statements, guards = tracer.source(self.wanted)
        lines = [
            f"[{', '.join(self.names[: self.inputs])}] = inputs",
            f"[{', '.join(self.names[self.inputs :])}] = outputs",
        ]
        for index, rank in self.ranks.items():
            for letter, field in (("n", "shape"), ("s", "stride()")):
                lines.append(f"[{', '.join(f'{letter}{index}_{axis}' for axis in range(rank))}] = x{index}.{field}")
            lines.append(f"a{index} = x{index}.data_ptr()")
        lines += [*statements, f"if not ({' and '.join(guards)}): return False", *launches, "return True"]
        text = "\n    ".join(["def launch(inputs, outputs):", *lines])
        exec(text, self.scope)
        compiled: CompiledPlan = self.scope["launch"]
        return compiled


def _kernel_for(program: Program, variant: Variant, device: int) -> kernels.LoadedKernel:
    return program.cached((variant, device), lambda: kernels.load_kernel(print_kernel(program, variant), device))


def _compile_plan(
    limits: DeviceLimits, program: Program, spec: OutputSpec, inputs: Sequence[Any], outputs: Sequence[Any]
) -> CompiledPlan:
    operands, tracer = [*inputs, *outputs], GuardTracer()
    # A kernel is given bare addresses, so this is the only check that it can reach them.
    devices = sorted({str(x.device) for x in operands if not isinstance(x, float)})
    if len(devices) > 1:
        raise ValueError(f"a CUDA kernel needs tensors on one CUDA device, not {' and '.join(devices)}")
    launch_plan = _symbolic_plan(limits, program, spec, operands, tracer)
    return _PlanCompiler(outputs[0].get_device(), operands, len(inputs)).compile(launch_plan, tracer)


def _decline(inputs: Sequence[Any], outputs: Sequence[Any]) -> bool:
    return False


def filler(program: Program, spec: OutputSpec, operands: Sequence[Any], device: int) -> Fill:
    """Return `fill(inputs, outputs)`, for inputs with the dtypes, ranks and devices of `operands`.

    Those are Python floats, or tensors that broadcast against one another. Outputs have the shapes and dtypes that the
    spec gives. They are not empty, and overlap an input only exactly.
    """
    limits = kernels.limits_of(device)
    kinds = [None if type(x) is float else (x.dtype, x.ndim, x.get_device()) for x in operands]
    # Plans are found by their guards, not by a key. The one last used comes first.
    compiled_plans: list[CompiledPlan] = program.cached((limits, spec, device, *kinds), lambda: [_decline])

    def fill(inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        if compiled_plans[0](inputs, outputs):
            return
        for launch in compiled_plans.copy():
            if launch(inputs, outputs):
                break
        else:
            launch = _compile_plan(limits, program, spec, inputs, outputs)
            if not launch(inputs, outputs):
                raise RuntimeError(f"the plan for {program.name} refuses the layout that it was made for")
        compiled_plans[:] = [launch, *(other for other in compiled_plans[:_MAX_COMPILED_PLANS] if other is not launch)]

    return fill
