"""Compile the kernels of a call for a GPU that is not there, and read the machine code."""

import re
import subprocess
import tempfile
from collections import Counter
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from nonlin.runtime.cuda.kernels import compile_for
from nonlin.runtime.cuda.launch import layout_of
from nonlin.runtime.cuda.planner import plan
from nonlin.targets.triton.printer import print_kernel
from nonlin.targets.triton.variant import WARP, Variant


class Binary(NamedTuple):
    variant: Variant
    ptx: str
    instructions: Counter  # by full name, such as LDG.E.128
    registers: int
    local_bytes: int
    shared_bytes: int

    def count(self, pattern):
        return sum(count for name, count in self.instructions.items() if re.match(pattern, name))

    @property
    def per_value(self):
        """Instructions in the text, for each value that a thread handles."""
        values = self.variant.rows * self.variant.columns / (self.variant.warps * WARP)
        return self.count("(?!NOP)") / values


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def steps_of(program, inputs, axes=(), outputs=None):
    """The plan for tensors without memory. Their storage counts as aligned, and as far from any other."""
    data = next(x for x in inputs if torch.is_tensor(x))
    shape = layout_of(inputs, axes).shape
    shape = [1 if program.reduces and axis in axes else size for axis, size in enumerate(shape)]
    operands = [*inputs, *(outputs or [empty(*shape, dtype=data.dtype) for _ in program.outputs])]
    addresses = [x.storage_offset() * x.element_size() if torch.is_tensor(x) else x for x in operands]
    precision = program.precision(str(data.dtype).removeprefix("torch."))
    return plan(program, precision, layout_of(operands, axes), addresses).steps


def binary(program, variant, capability):
    compiled = compile_for(GPUTarget("cuda", capability, WARP), print_kernel(program, variant), variant.warps)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        sass = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
    names = Counter(re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?([\w.]+)", sass))
    used = {name: int(size) for name, size in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    local_bytes = used["STACK"] + used["LOCAL"]
    return Binary(variant, compiled.asm["ptx"], names, used["REG"], local_bytes, compiled.metadata.shared)


def binaries(program, inputs, axes=(), outputs=None, capability=90):
    return [binary(program, step.variant, capability) for step in steps_of(program, inputs, axes, outputs)]
