"""Plan and compile the kernels of a call for a GPU that is not there, and read the machine code."""

import re
import subprocess
import tempfile
from collections import Counter
from typing import NamedTuple

import torch
import triton

from nonlin.frontends import frontend_for
from nonlin.graph.saving import saving
from nonlin.runtime.call import OutputSpec
from nonlin.runtime.cuda.kernels import compile_without_spills
from nonlin.runtime.cuda.planner import plan
from nonlin.runtime.cuda.tiling import DeviceLimits
from nonlin.runtime.layout import View, broadcast, layout_of
from nonlin.targets.emitter import NUMBER
from nonlin.targets.triton.printer import print_kernel
from nonlin.targets.triton.variant import WARP, Variant

H100 = DeviceLimits()
# Limits so low that rows of some hundreds take the methods for long rows.
SMALL = {
    "register_values": 512,
    "chunk": 256,
    "partial_slots": 8,
    "few_blocks": 4,
    "min_ragged_length": 64,
    "multiprocessors": 8,
}
SMALL_DEVICE = DeviceLimits(**SMALL)


class Binary(NamedTuple):
    variant: Variant
    ptx: str
    sass: str
    registers: int
    local_bytes: int
    shared_bytes: int

    def count(self, pattern):
        """Instructions are matched by their full names, such as LDG.E.128."""
        names = Counter(re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?([\w.]+)", self.sass))
        return sum(count for name, count in names.items() if re.match(pattern, name))

    @property
    def usual_path(self):
        """The instructions on the shortest way to the end. It takes no rare branch, and never works alone."""
        lines = re.findall(r"^(\.L\w+):|/\*[0-9a-f]{4,}\*/\s+(@!?\w+\s+)?([\w.]+)([^;]*);", self.sass, re.MULTILINE)
        places = {label: place for place, (label, *_) in enumerate(lines)}
        paths, queue = {0: ()}, [0]
        for place in queue:
            _, guard, name, rest = lines[place]
            if name == "EXIT" and (not guard or any(each.startswith("STG") for each in paths[place])):
                return [name for name in paths[place] if name]
            targets = [places[label] for label in re.findall(r"\.L\w+", rest)] if name.startswith("BRA") else []
            for target in {*targets, *[place + 1] * bool(guard or not targets)} - paths.keys():
                paths[target] = (*paths[place], name)
                queue.append(target)
        raise AssertionError("the kernel has no end")

    def usual(self, pattern):
        return sum(bool(re.match(pattern, name)) for name in self.usual_path)

    @property
    def per_value(self):
        """Instructions on that path, for each value that a thread handles."""
        return len(self.usual_path) / (self.variant.rows * self.variant.width / (self.variant.warps * WARP))


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def name_of(x):
    return str(x.dtype).removeprefix("torch.")


class Case(NamedTuple):
    """A launch on tensors without memory. Their storage counts as aligned, and as far from any other."""

    program: object
    spec: OutputSpec
    inputs: list
    given: list | None = None  # outputs that are not simply allocated

    @property
    def shape(self):
        return broadcast([x.shape for x in self.inputs if torch.is_tensor(x)])

    @property
    def outputs(self):
        shapes = zip(self.spec.shapes(self.program, self.shape), self.spec.dtypes, strict=True)
        return self.given or [empty(*shape, dtype=getattr(torch, dtype)) for shape, dtype in shapes]

    def plan(self, limits=H100):
        operands = [*self.inputs, *self.outputs]
        views = [View(name_of(x), x.shape, x.stride()) if torch.is_tensor(x) else View(NUMBER) for x in operands]
        storages = [id(x if x._base is None else x._base) if torch.is_tensor(x) else 0 for x in operands]
        offsets = [x.storage_offset() * x.itemsize if torch.is_tensor(x) else 0 for x in operands]
        addresses = [(storage << 40) + offset for storage, offset in zip(storages, offsets, strict=True)]
        layout = layout_of(views, self.spec.axes if self.program.spans_rows else ())
        return plan(limits, self.program, self.spec, layout, addresses)

    def strategies(self, limits=H100):
        return " ".join(step.variant.strategy for step in self.plan(limits).launches)

    def binaries(self, capability=90, limits=H100):
        steps = self.plan(limits).launches
        return [binary(print_kernel(step.program, step.variant), step.variant, capability) for step in steps]


def forward(f, *inputs, **options):
    request, operands = f.resolve(inputs, options)
    frontend = frontend_for(operands)
    operands = frontend.prepare(request, operands)
    call = frontend.analyse(request, operands)
    return Case(call.program, call.spec, list(call.aligned(operands)))


def backward(f, *inputs, saved=False, **options):
    """By each input of floats. With `saved`, it is the pass that autograd runs."""
    case = forward(f, *inputs, **options)
    by = tuple(i for i, x in enumerate(case.inputs) if torch.is_tensor(x) and x.is_floating_point())
    program, operands, sources = case.program.vjp(by), [*case.outputs, *case.inputs], [case.inputs[i] for i in by]
    spec = case.spec.of_gradients(program, [x.shape for x in sources], case.shape, list(map(name_of, sources)))
    if saved:
        passes = saving(case.program, by, spec.precision(case.program))
        program = passes.backward
        shape = [1 if axis in spec.axes else size for axis, size in enumerate(case.shape, -len(case.shape))]
        operands += [empty(*shape, dtype=torch.float32) for _ in range(passes.extra)]
    return Case(program, spec, operands)


def resources(cubin_path):
    """The registers that a thread takes and the bytes that it spills, according to ptxas."""
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin_path], text=True)
    used = {name: int(size) for name, size in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    return used["REG"], used["STACK"] + used["LOCAL"]


def binary(printed, variant=None, capability=90):
    compiled = compile_without_spills(printed, capability)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        sass = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
        return Binary(variant, compiled.asm["ptx"], sass, *resources(file.name), compiled.metadata.shared)
