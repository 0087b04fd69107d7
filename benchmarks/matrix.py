"""The main benchmark: each function, dtype, size and direction, beside every installed peer, through NumPy arrays."""

import argparse
import json
import os
import sys
from collections import defaultdict
from pathlib import Path

import c_peers
import numpy as np

import nonlin as nl
from nonlin.bench.compare import OURS, compare, draw_shape, normal_case
from nonlin.bench.peers import nonlin_call
from nonlin.bench.timing import geometric_mean, race

FUNCTIONS = "relu,sigmoid,tanh,silu,gelu,gelu_tanh,softplus,mish,elu,swiglu,geglu,softmax,log_softmax"
# The limit: kernels that read and write the same arrays on the same threads, and do next to nothing else.
MOVERS = {1: nl.activation(lambda x: x * x), 2: nl.activation(lambda gate, up: gate * up)}
# What holds each library to AVX2. ONNX Runtime has no such setting, so it keeps AVX-512 if it runs.
ONLY_AVX2 = {
    "NONLIN_ISA": "avx2",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


def arguments() -> argparse.Namespace:
    def listed(text: str) -> list[str]:
        return text.split(",")

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--functions", type=listed, default=FUNCTIONS)
    parser.add_argument("--dtypes", type=listed, default="float32,float64,bfloat16")
    parser.add_argument("--sizes", type=listed, default="300,20000,200000,4000000")
    parser.add_argument("--passes", type=listed, default="forward,both")
    parser.add_argument("--peers", type=listed, help="default: all that are installed, but onednn, sleef and libmvec")
    parser.add_argument("--spread", type=float, default=2, help="standard deviation of the inputs")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seed", type=int, help="default: fresh shapes in each run")
    parser.add_argument("--avx2", action="store_true", help="hold nonlin and its peers to AVX2")
    parser.add_argument("--json", type=Path, help="write every measurement here")
    return parser.parse_args()


def run_case(
    name: str, dtype: str, size: int, passes: str, options: argparse.Namespace, random: np.random.Generator
) -> dict:
    shape = draw_shape(size, random)
    case = normal_case(nl.get(name), dtype, shape, backward=passes == "both", spread=options.spread)
    result = compare(case, options.peers, rounds=options.rounds)
    moving = nonlin_call(case._replace(activation=MOVERS[len(case.inputs)]))
    beside = race({OURS: nonlin_call(case), "copy": moving}, rounds=options.rounds)
    contenders = "  ".join(
        f"{who} {seconds * 1e6:.4g}" + (f" ({result.ulps[who]:.2g} ULP)" if who in result.ulps else "")
        for who, seconds in result.seconds.items()
    )
    print(f"{name:12}{dtype:9}{passes:8}{shape!s:14}{result.score:6.2f}x  µs: {contenders}", flush=True)
    facts = {"function": name, "dtype": dtype, "size": size, "passes": passes, "shape": shape}
    facts["over_copy"] = beside[OURS] / beside["copy"]
    return {**facts, "score": result.score, "peer": result.fastest_peer, **result._asdict()}


def summarise(records: list[dict]) -> None:
    records = [record for record in records if record["peer"]]
    for key in ("function", "dtype", "size", "passes"):
        groups = defaultdict(list)
        for record in records:
            groups[record[key]].append(record["score"])
        print(f"by {key}: " + ", ".join(f"{value} {geometric_mean(scores):.2f}" for value, scores in groups.items()))
    print("worst cases:")
    for record in sorted(records, key=lambda record: record["score"])[:10]:
        print("  {score:.2f}x {function} {dtype} {passes} {shape} against {peer};".format(**record), end=" ")
        print(f"{record['over_copy']:.2f} times a copy")
    short = [record for record in records if record["score"] < 2 and record["over_copy"] > 1.15]
    print(f"{len(short)} cases are neither twice the fastest peer nor within 15% of a copy")
    print(f"geometric mean of {len(records)} cases: {geometric_mean(record['score'] for record in records):.2f}")


def main() -> None:
    options = arguments()
    if options.avx2 and not ONLY_AVX2.items() <= os.environ.items():  # libraries read these as they load
        os.execve(sys.executable, sys.orig_argv, os.environ | ONLY_AVX2)
    if options.peers:  # these run only when they are named
        c_peers.register()
    random = np.random.default_rng(options.seed)
    records = [
        run_case(name, dtype, size, passes, options, random)
        for name in options.functions
        for dtype in options.dtypes
        for passes in options.passes
        for size in sorted(map(int, options.sizes), reverse=True)  # torch.compile tunes to the first size
    ]
    summarise(records)
    if options.json:
        options.json.write_text(json.dumps(records))


if __name__ == "__main__":
    main()
