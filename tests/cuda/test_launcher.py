"""The host side of a launch, through Triton's own loader and launcher."""

import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import nonlin as nl
from nonlin.runtime.call import OutputSpec
from nonlin.runtime.cuda import launch
from nonlin.runtime.cuda.product import gated_product

from .routing import OnGpu, on_gpu


def call(machine, f, x, index=0, **options):
    """Return the result, and the record of its last launch."""
    y, dtype = torch.empty_like(x), str(x.dtype).removeprefix("torch.")
    request, operands = f.resolve([x], options)
    operands = on_gpu(operands, index)
    with machine.launching(x, y):
        launch.filler(request.program, OutputSpec((-1,), (dtype,), dtype), operands, index)(operands, [OnGpu(y, index)])
    return y, machine.records[-1]


def test_a_new_shape_or_value_compiles_nothing(machine):
    x = torch.randn(3, 8, 1024)
    _, first = call(machine, nl.soft_shrink, x.view(-1)[:5000], lambd=0.1)
    y, second = call(machine, nl.soft_shrink, x, lambd=1.0)
    assert (first.launch.blocks, second.launch.blocks) == (5, 24) and first.module is second.module
    assert torch.equal(y, F.softshrink(x, 1.0))


def test_equal_formulas_share_a_kernel(machine):
    first, second = (call(machine, nl.activation(lambda x: x * x), torch.randn(64))[1] for _ in range(2))
    assert first.module is second.module


def test_a_launch_takes_its_tensors_device_and_that_devices_current_stream(machine):
    machine.streams |= {0: 0x7F00_0000_1000, 1: 0x7000}
    for index in (0, 1):
        _, record = call(machine, nl.relu, torch.randn(64), index)
        assert (record.stream, record.device, record.module.device) == (machine.streams[index], index, index)
        assert machine.device == 0


def test_the_gated_product_may_be_a_threads_first_cuda_call(machine):
    """This is Hopper's kernel, which the emulator cannot run. Each descriptor holds where its last matrix begins."""
    machine.executes = False
    x, (w_up, w_gate) = torch.empty(1000, 64, dtype=torch.bfloat16), torch.empty(2, 8192, 64, dtype=torch.bfloat16)
    program = nl.reglu.resolve([w_gate] * 2, {})[0].program
    gated_product(program, [], *on_gpu([x, w_gate, w_up]))  # loading a kernel makes a context current
    with ThreadPoolExecutor(1) as thread:
        y = thread.submit(gated_product, program, [], *on_gpu([x, w_gate, w_up])).result()
    _, record = machine.records
    descriptors = [raw[:8] for raw in record.launch.arguments.values() if len(raw) == 128]
    assert descriptors == [struct.pack("Q", matrix.data_ptr()) for matrix in (x, w_gate, y)]
    assert (record.launch.blocks, record.launch.threads) == (132, 256)


def test_addresses_that_a_gpu_cannot_reach_are_refused(machine):
    def launch_relu(x, y):
        program, spec = nl.relu.resolve([x], {})[0].program, OutputSpec((), ("float32",), "float32")
        launch.filler(program, spec, [x], x.get_device())([x], [y])

    x, y = torch.zeros(11, 13), torch.zeros(11, 13)
    with pytest.raises(ValueError, match="one CUDA device, not cpu"):
        launch_relu(x, y)
    with pytest.raises(ValueError, match="not cuda:0 and cuda:1"):
        launch_relu(OnGpu(x, 0), OnGpu(y, 1))
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="no memory"):
        launch_relu(OnGpu(x), OnGpu(y))


def test_the_cuda_back_end_does_not_import_the_cpus_compiler():
    script = "import sys, nonlin.torch, nonlin.runtime.cuda.launch; sys.exit('llvmlite' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
