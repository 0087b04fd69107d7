"""Time the exported C array loops beside the textbook loops on libm. Both are built with -O3 -march=native.

Usage: python benchmarks/exported_c.py [COMPILER ...], where the compiler is `cc` by default.
"""

import ctypes
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import nonlin as nl
from nonlin.bench.timing import geometric_mean, race

ROWS, COLS = 64, 1024  # in the second-level cache, and too many values for a branch predictor to learn
TEXTBOOK = {
    "exponential": "expf(v)",
    "sigmoid": "1.0f / (1.0f + expf(-v))",
    "silu": "v / (1.0f + expf(-v))",
    "tanh": "tanhf(v)",
    "elu": "v > 0.0f ? v : expf(v) - 1.0f",
    "gelu": "0.5f * v * (1.0f + erff(v * 0.70710678f))",
    "gelu_tanh": "0.5f * v * (1.0f + tanhf(0.79788456f * (v + 0.044715f * v * v * v)))",
    "softplus": "log1pf(expf(v))",
    "mish": "v * tanhf(log1pf(expf(v)))",
}
HEAD = "void {name}(const float *x, float *y, size_t rows, size_t cols)"
TEXTBOOK_SOFTMAX = """
for (size_t row = 0; row < rows; row++, x += cols, y += cols) {
    float peak = x[0], sum = 0.0f;
    for (size_t i = 1; i < cols; i++) peak = x[i] > peak ? x[i] : peak;
    for (size_t i = 0; i < cols; i++) sum += y[i] = expf(x[i] - peak);
    for (size_t i = 0; i < cols; i++) y[i] /= sum;
}
"""


def source() -> str:
    bodies = {"ours_softmax": "nl_softmax(x, y, rows, cols);", "textbook_softmax": TEXTBOOK_SOFTMAX}
    for name, formula in TEXTBOOK.items():
        bodies[f"ours_{name}"] = f"nl_{name}_array(x, y, rows * cols);"
        bodies[f"textbook_{name}"] = f"for (size_t i = 0; i < rows * cols; i++) {{ float v = x[i]; y[i] = {formula}; }}"
    functions = [f"{HEAD.format(name=name)} {{ {body} }}" for name, body in bodies.items()]
    return "\n".join(["#include <math.h>", nl.export([*TEXTBOOK, "softmax"], "c"), *functions])


def build(compiler: list[str]) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "loops.c").write_text(source())
        flags = ["-O3", "-march=native", "-shared", "-fPIC"]
        subprocess.run([*compiler, *flags, "loops.c", "-o", "loops.so", "-lm"], cwd=folder, check=True)
        return ctypes.CDLL(str(Path(folder, "loops.so")))


def main() -> None:
    library = build(sys.argv[1:] or ["cc"])
    x = (np.random.default_rng(0).standard_normal((ROWS, COLS)) * 2).astype(np.float32)
    y, ratios = np.empty_like(x), []
    arguments = x.ctypes, y.ctypes, ctypes.c_size_t(ROWS), ctypes.c_size_t(COLS)
    print("| function | textbook, ns a value | exported | ratio |\n|---|---|---|---|")
    for name in [*TEXTBOOK, "softmax"]:
        calls = {kind: partial(library[f"{kind}_{name}"], *arguments) for kind in ("textbook", "ours")}
        for call in calls.values():
            call()
            np.testing.assert_allclose(y, nl.get(name)(x), rtol=1e-5, atol=1e-6)
        textbook, ours = (seconds * 1e9 / x.size for seconds in race(calls, rounds=21, seconds=0.0004).values())
        ratios.append(textbook / ours)
        print(f"| `{name}` | {textbook:.2f} | {ours:.2f} | {ratios[-1]:.1f} |")
    print(f"\nThe geometric mean of the ratios is {geometric_mean(ratios):.1f}.")


if __name__ == "__main__":
    main()
