"""The arithmetic of the kernels: one thread, 16 × 1,024 float32 values in the cache, in ns a value.

Each cell is the forward pass and then the `vjp`. The columns are ordinary values; the same with the code for
processors that stall on subnormals, whatever this processor is; and wide values, which reach the tails.
"""

import argparse
import time
from collections.abc import Callable
from unittest import mock

import numpy as np

import nonlin as nl
from nonlin.runtime.cpu import jit, tiling

NAMES = ["relu", "sigmoid", "tanh", "silu", "gelu", "swiglu", "geglu", "softmax", "rms_norm", "layer_norm"]
# A heading, the standard deviation of the inputs, and whether the processor counts as one that stalls.
COLUMNS = [("N(0, 2²)", 2, False), ("as on Intel", 2, True), ("N(0, 20²)", 20, False)]
BURST = 10  # calls


def aligned_copy(x: np.ndarray) -> np.ndarray:
    memory = np.empty(x.nbytes + 64, np.uint8)
    copy = memory[-memory.ctypes.data % 64 :][: x.nbytes].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def compiled_call(f: nl.Activation, arrays: np.ndarray, *, backward: bool, stalls: bool) -> Callable[[], object]:
    """A call that has been planned for such a processor. Plans are cached by rank, so each kind has its own."""
    dy, *inputs = arrays[:, None] if stalls else arrays
    inputs = inputs[: len(f.inputs)]
    call = (lambda: f.vjp(dy, *inputs)) if backward else (lambda: f(*inputs))
    isa = jit.instruction_set()._replace(stalls=stalls)
    with mock.patch.object(tiling, "instruction_set", lambda: isa):
        for _ in range(3):
            call()
    return call


def time_function(f: nl.Activation, shape: tuple[int, int], rounds: int) -> list[list[float]]:
    """The least time of each column's forward pass and vjp. The columns take turns, and share their arrays."""
    normal = np.random.default_rng(0).standard_normal((3, *shape), np.float32)
    arrays = aligned_copy(normal)
    calls = [[compiled_call(f, arrays, backward=b, stalls=stalls) for b in (False, True)] for *_, stalls in COLUMNS]
    best = np.full((len(COLUMNS), 2), np.inf)
    for turn in range(rounds):
        # This moves the results about in the heap, so that the least time does not depend on the luck of alignment.
        _padding = np.empty(normal[0].nbytes + 16 * (turn % 16), np.uint8)
        for column, (_, deviation, _) in enumerate(COLUMNS):
            np.multiply(normal[1:], deviation, out=arrays[1:])
            for index, call in enumerate(calls[column]):
                call()
                start = time.perf_counter_ns()
                for _ in range(BURST):
                    call()
                best[column, index] = min(best[column, index], time.perf_counter_ns() - start)
    return (best / (BURST * normal[0].size)).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--shape", type=int, nargs=2, default=(16, 1024))
    parser.add_argument("--rounds", type=int, default=200)
    options = parser.parse_args()
    nl.set_num_threads(1)
    print(f"| {jit.instruction_set().name} | {' | '.join(heading for heading, *_ in COLUMNS)} |")
    print("|---" * (len(COLUMNS) + 1) + "|")
    for name in options.names:
        times = time_function(nl.get(name), tuple(options.shape), options.rounds)
        print(f"| `{name}` | {' | '.join(f'{forward:.3f}, {vjp:.3f}' for forward, vjp in times)} |", flush=True)


if __name__ == "__main__":
    main()
