"""Time the host's share of a CUDA call, with no GPU.

CPU tensors take the CUDA route, through Triton's real launcher, to the tests' stand-in for libcuda. So the times leave
out the driver's own work, which any launch pays, and their results come from the CPU's allocator.
"""

import sys
import timeit
from collections.abc import Callable, Iterable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import pytest
import torch
import triton
from cuda.routing import install_machine
from routes import send_to_the_device_route

import nonlin as nl
from nonlin.runtime.cuda import kernels

CALLS, ROUNDS, WIDTH = 200, 15, 8


def route_to_the_stand_in() -> None:
    patches = pytest.MonkeyPatch()
    machine = install_machine(patches)
    machine.ignore_launches()
    machine.streams[-1], limits = 0, kernels.limits_of(0)  # a CPU tensor's device is -1
    torch.cuda.device_count, kernels.limits_of = lambda: 1, lambda _: limits
    send_to_the_device_route(patches, has_kernels=True)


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
    main()
