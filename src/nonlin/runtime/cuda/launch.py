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
from nonlin.runtime.cuda.plans import Place, Plan, Step
from nonlin.runtime.cuda.symbols import Trace
from nonlin.runtime.cuda.tiling import Chip
from nonlin.runtime.layout import View, layout_of
from nonlin.targets.emitter import NUMBER
from nonlin.targets.triton.printer import print_kernel
from nonlin.targets.triton.variant import Variant

Fill: TypeAlias = Callable[[Sequence[Any], Sequence[Any]], Any]
Launcher: TypeAlias = Callable[[Sequence[Any], Sequence[Any]], bool]  # False if it declines

_CLASSES_KEPT = 64


def _traced(chip: Chip, program: Program, spec: OutputSpec, operands: Sequence[Any], trace: Trace) -> Plan:
    views, addresses = [], []
    for index, x in enumerate(operands):
        if isinstance(x, float):
            views.append(View(NUMBER))
            addresses.append(0)
            continue
        shape = [trace.leaf(f"n{index}_{axis}", size) for axis, size in enumerate(x.shape)]
        strides = [trace.leaf(f"s{index}_{axis}", stride) for axis, stride in enumerate(x.stride())]
        views.append(View(str(x.dtype).removeprefix("torch."), shape, strides))
        addresses.append(trace.leaf(f"a{index}", x.data_ptr()))
        if not addresses[-1] > 0:
            raise RuntimeError("a tensor has no memory: its storage was freed or never allocated")
    return plan(chip, program, spec, layout_of(views, spec.axes * program.spans_rows), addresses)


class _Writer:
    """The source of a `Launcher`."""

    def __init__(self, device: int, operands: Sequence[Any], inputs: int) -> None:
        self.device, self.inputs = device, inputs
        self.names = [f"x{index}" for index in range(len(operands))]
        self.ranks = {index: len(x.shape) for index, x in enumerate(operands) if not isinstance(x, float)}
        self.scope: dict[str, Any] = {"torch": torch, "leftover": lost_in_single}
        self.wanted: list[Any] = []

    def _integer(self, value: Any) -> str:
        self.wanted.append(value)
        return str(value)

    def _pointer(self, place: Place) -> str:
        if place.operand is None:
            return f"base + {self._integer(place.offset)}"
        return f"a{place.operand}" if place.operand in self.ranks else f"x{place.operand}"

    def _argument(self, step: Step, name: str) -> str:
        if name.startswith("operand"):
            return self._pointer(step.places[int(name.removeprefix("operand"))])
        if name.startswith("leftover"):
            return f"leftover(x{step.places[int(name.removeprefix('leftover'))].operand})"
        value = step.integers[name]
        return self._pointer(Place(None, value)) if name == "workspace" else self._integer(value)

    def _launches(self, found: Plan) -> list[str]:
        lines = []
        if torch.cuda.device_count() != 1:
            lines += [
                f"if torch.cuda.current_device() != {self.device}:",
                f"    with torch.cuda.device({self.device}):",
                "        return launch(inputs, outputs)",
            ]
        lines.append(f"stream = current_stream({self.device})")
        if found.workspace is not None:  # PyTorch's allocator hands it out again only to later work on the same stream
            allocate = f"{self.names[-1]}.new_{'zeros' if found.is_zeroed else 'empty'}"
            lines += [f"workspace = {allocate}({self._integer(found.workspace)}, dtype=torch.uint8)"]
            lines += ["base = workspace.data_ptr()"]
        for number, step in enumerate(found.steps):
            signature, launcher = _kernel_for(step.program, step.variant, self.device)
            handles = {f"handle{number}_{index}": each for index, each in enumerate(launcher.handles)}
            self.scope |= {f"run{number}": launcher.run, "current_stream": launcher.current_stream, **handles}
            arguments = [*handles, *(self._argument(step, name) for name in signature)]
            lines.append(f"run{number}({self._integer(step.blocks)}, 1, 1, stream, {', '.join(arguments)})")
        return lines

    def launcher(self, found: Plan, trace: Trace) -> Launcher:
        launches = self._launches(found)
        statements, guards = trace.source(self.wanted)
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
        launcher: Launcher = self.scope["launch"]
        return launcher


def _kernel_for(program: Program, variant: Variant, device: int) -> kernels.Kernel:
    return program.cached((variant, device), lambda: kernels.load_kernel(print_kernel(program, variant), device))


def _launcher(
    chip: Chip, program: Program, spec: OutputSpec, inputs: Sequence[Any], outputs: Sequence[Any]
) -> Launcher:
    operands, trace = [*inputs, *outputs], Trace()
    # A kernel is given bare addresses, so this is the only check that it can reach them.
    if len(devices := {x.device for x in operands if not isinstance(x, float)}) > 1:
        raise ValueError(
            f"a CUDA kernel needs tensors on one CUDA device, not {' and '.join(sorted(map(str, devices)))}"
        )
    found = _traced(chip, program, spec, operands, trace)
    return _Writer(outputs[0].get_device(), operands, len(inputs)).launcher(found, trace)


def filler(program: Program, spec: OutputSpec, operands: Sequence[Any], device: int) -> Fill:
    """Gives `fill(inputs, outputs)`, for inputs with the dtypes, ranks and devices of `operands`.

    Those are Python floats, or tensors that broadcast against one another. Outputs have the shapes and dtypes that the
    spec gives. They are not empty, and overlap an input only exactly.
    """
    chip = kernels.chip_of(device)
    kinds = [None if type(x) is float else (x.dtype, x.ndim, x.get_device()) for x in operands]
    classes: list[Launcher] = program.cached((chip, spec, device, *kinds), lambda: [lambda inputs, outputs: False])

    def fill(inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        if classes[0](inputs, outputs):  # the latest
            return
        for launch in classes.copy():
            if launch(inputs, outputs):
                break
        else:
            launch = _launcher(chip, program, spec, inputs, outputs)
            if not launch(inputs, outputs):
                raise RuntimeError(f"the plan for {program.name} refuses the layout that it was made for")
        classes[:] = [launch, *(other for other in classes[:_CLASSES_KEPT] if other is not launch)]

    return fill
