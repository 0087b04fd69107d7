"""Time the host's share of a CUDA call, with no GPU.

CPU tensors take the CUDA route, through Triton's real launcher, to the tests' stand-in for libcuda. So the times leave
out the driver's own work, which any launch pays, and their results come from the CPU's allocator.
"""

import os
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable, Iterable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "cuda"))
import mock_driver
import torch
import triton

import nonlin as nl
from nonlin.frontends.pytorch import devices, launch
from nonlin.runtime.cuda import kernels

CALLS, ROUNDS, WIDTH = 200, 15, 8


def route_to_the_stand_in() -> None:
    machine, chip = mock_driver.Machine(), kernels.chip_of(0)
    machine.hook.value, machine.streams[-1] = None, 0
    torch.cuda.device_count = lambda: 1
    devices.runs_kernels, launch.runs_plans, kernels.chip_of = lambda _: True, lambda _: False, lambda _: chip


def microseconds(call: Callable, counts: Iterable[int]) -> float:
    """Rows are short, so that the allocator keeps the memory of the results, as it would on a GPU."""
    inputs = iter([torch.empty(count, WIDTH, dtype=torch.bfloat16) for count in counts])
    return min(timeit.repeat(lambda: call(next(inputs)), number=CALLS, repeat=ROUNDS)) / CALLS * 1e6


def main() -> None:
    route_to_the_stand_in()
    weight = torch.empty(WIDTH, dtype=torch.bfloat16)
    print(f"Triton {triton.__version__}\n\n| µs a call | the same shape | a new shape each time |\n|---|--:|--:|")
    for name, call in {
        "gelu": nl.gelu,
        "swiglu": lambda x: nl.swiglu(x, x),
        "softmax": nl.softmax,
        "rms_norm": lambda x: nl.rms_norm(x, weight),
    }.items():
        same, new = (microseconds(call, counts) for counts in ([100] * CALLS * ROUNDS, range(2, 2 + CALLS * ROUNDS)))
        print(f"| {name} | {same:.1f} | {new:.1f} |")


if __name__ == "__main__":
    if sys.argv[1:] == ["--beside-the-stand-in"]:
        main()
    else:
        with tempfile.TemporaryDirectory() as folder:
            environment = os.environ | mock_driver.build(Path(folder))
            subprocess.run([sys.executable, __file__, "--beside-the-stand-in"], env=environment, check=True)
