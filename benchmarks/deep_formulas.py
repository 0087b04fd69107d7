"""The CPU time and the memory that it takes to compile and run the `vjp` of a deep formula, on 2 × 32 float32 values.

Each case runs in a process of its own. Both figures should grow in proportion to the depth. It needs Linux.
"""

import resource
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import nonlin as nl

STEPS = {"tanh(x)": np.tanh, "layer_norm(x) + x": lambda x: nl.layer_norm(x) + x}
DEPTHS = {"tanh(x)": (125, 500, 2000), "layer_norm(x) + x": (16, 64, 128)}


def measure(step: str, depth: int) -> tuple[float, int]:
    """Seconds, and the process's peak in MiB."""

    def formula(x: np.ndarray) -> np.ndarray:
        for _ in range(depth):
            x = STEPS[step](x)
        return x

    x = np.random.default_rng(0).standard_normal((2, 32), np.float32)
    nl.relu(x)  # this loads LLVM
    start = time.process_time()
    nl.activation(formula).vjp(x, x)
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def main() -> None:
    print("| step | depth | seconds | peak MiB |\n|---|--:|--:|--:|")
    for step, depths in DEPTHS.items():
        for depth in depths:
            with ProcessPoolExecutor(1) as pool:
                seconds, peak = pool.submit(measure, step, depth).result()
            print(f"| `{step}` | {depth} | {seconds:.1f} | {peak} |", flush=True)


if __name__ == "__main__":
    main()
