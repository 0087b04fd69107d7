"""This checkout beside another one, on the cases of the array matrix or the tensor matrix.

python benchmarks/against_release.py PATH_TO_OTHER_SRC [--tensors]

Each version runs in a process of its own, and the two take turns on the same shapes.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

import nonlin as nl
from nonlin.bench.compare import draw_shape, normal_case
from nonlin.bench.peers import nonlin_call, to_tensor

FUNCTIONS = "relu,sigmoid,tanh,silu,gelu,gelu_tanh,softplus,mish,elu,swiglu,geglu,softmax,log_softmax"
DTYPES, SIZES, ROUNDS = ("float32", "float64", "bfloat16"), (4_000_000, 200_000, 20_000, 300), 5


def prepare(name, dtype, shape, backward, on_tensors):
    case = normal_case(nl.get(name), dtype, shape, backward=backward)
    if not on_tensors:
        return nonlin_call(case)
    import torch

    inputs = [to_tensor(x).requires_grad_(backward) for x in case.inputs]
    forward, dy = partial(case.activation, *inputs), to_tensor(case.dy) if backward else None
    return (lambda: torch.autograd.grad(forward(), inputs, dy)) if backward else forward


def burst(call):
    """Seconds for one call, over at least 3 ms."""
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < 0.003:
        for _ in range(step := count // 2 + 1):
            call()
        count += step
    return elapsed / count


def serve():
    """Each line of input is a case to prepare, or null to time the last one again."""
    for line in sys.stdin:
        if case := json.loads(line):
            call = prepare(*case)
            for _ in range(4):
                call()
        burst(call)
        seconds = burst(call)
        time.sleep(0.012)  # until this process's threads have stopped spinning
        print(seconds, flush=True)


def ask(worker, case=None):
    print(json.dumps(case), file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other", help="the src folder of the other version")
    parser.add_argument("--tensors", action="store_true")
    options, random, ratios = parser.parse_args(), np.random.default_rng(), defaultdict(list)
    start = partial(subprocess.Popen, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    workers = [
        start([sys.executable, __file__, "--serve"], env=os.environ | {"PYTHONPATH": str(source)})
        for source in (options.other, Path(__file__).parents[1] / "src")
    ]
    for name, dtype, backward, size in product(FUNCTIONS.split(","), DTYPES, (False, True), SIZES):
        case = name, dtype, draw_shape(size, random), backward, options.tensors
        rounds = [[ask(worker, None if index else case) for worker in workers] for index in range(ROUNDS)]
        theirs, ours = map(statistics.median, zip(*rounds, strict=True))
        for group in ("all", name, dtype, f"{size} values", "with backward" if backward else "forward"):
            ratios[group].append(theirs / ours)
    print("The other version's time over this one's, as a geometric mean:")
    for group, values in sorted(ratios.items()):
        print(f"{group:16}{statistics.geometric_mean(values):6.3f}")


if __name__ == "__main__":
    serve() if "--serve" in sys.argv else main()
