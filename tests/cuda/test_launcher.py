"""The host side of a launch."""

import os
import subprocess
import sys

import pytest
import torch

import nonlin as nl
from nonlin.runtime.call import OutputSpec
from nonlin.runtime.cuda import kernels
from nonlin.runtime.cuda import launch as cuda

from . import mock_driver
from .compiling import H100


def run_python(*arguments, **environment):
    done = subprocess.run([sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_tritons_launcher_gets_the_right_arguments_device_and_stream(tmp_path):
    assert run_python("-P", mock_driver.__file__, **mock_driver.build(tmp_path)) == "ok\n"


def test_the_interpreter_as_users_turn_it_on():
    script = """
import sys, torch, nonlin as nl
import nonlin.frontends.pytorch, nonlin.torch
from nonlin.runtime.cuda import launch as cuda
x, y = torch.randn(3, 100), torch.empty(3, 100)
from nonlin.runtime.call import OutputSpec
request, operands = nl.softmax.resolve([x], {"scale": 0.5})
cuda.filler(request.program, OutputSpec((-1,), ("float32",), "float32"), operands, -1)(operands, [y])
torch.testing.assert_close(y, (0.5 * x).softmax(1))
print("llvmlite" in sys.modules)
"""
    assert run_python("-c", script, TRITON_INTERPRET="1") == "False\n"


def launch_relu(x, y):
    cuda.filler(nl.relu.resolve([x], {})[0].program, OutputSpec((), ("float32",), "float32"), [x], x.get_device())(
        [x], [y]
    )


def test_addresses_that_a_gpu_cannot_reach_are_refused(monkeypatch):
    monkeypatch.setattr(kernels, "_gpu", lambda device: H100)
    x, y = torch.zeros(11, 13), torch.zeros(11, 13)
    with pytest.raises(ValueError, match="one CUDA device, not cpu"):
        launch_relu(x, y)
    with pytest.raises(ValueError, match="not cuda:0 and cuda:1"):
        launch_relu(mock_driver.OnDevice(x, 0), mock_driver.OnDevice(y, 1))
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="no memory"):
        launch_relu(mock_driver.OnDevice(x), mock_driver.OnDevice(y))
