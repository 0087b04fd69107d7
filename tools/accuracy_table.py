"""Write the tables of docs/accuracy.md: our swept errors, and each library's on the same sample of float32 inputs."""

import json
import math
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

import nonlin as nl
from nonlin import accuracy
from nonlin.bench.peers import PEERS, Case, to_numpy
from nonlin.runtime.cpu.jit import instruction_set

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/accuracy.md"
WORST_INPUTS = json.loads((ROOT / "tests/kernels/worst_inputs.json").read_text())
LIBRARIES = {"torch": "PyTorch", "jax.jit": "JAX", "scipy": "SciPy", "onnxruntime": "ONNX Runtime"}
SMALLEST_RESULT = 1e-30


def cell(worst: accuracy.Worst) -> str:
    if worst.ulps == 0:
        return "0"
    size = "∞" if math.isinf(worst.ulps) else f"{worst.ulps:.3g}".replace("e+0", "e").replace("e+", "e")
    return size if worst.passes else f"{size} at {worst.at[0]:.3g}"


def worst_of(prepare: Callable, f: nl.Activation, x: np.ndarray, order: int) -> accuracy.Worst | None:
    call = prepare(Case(f, [x], np.ones_like(x) if order else None))
    if call is None:
        return None
    result = call()
    got = to_numpy(result[1][0] if order and isinstance(result[1], tuple) else result[1] if order else result)
    return accuracy.measure(f, x, order=order, got=got)


def table(order: int) -> str:
    libraries = list(LIBRARIES)[: 2 if order else None]
    header = ["function", "nonlin", *map(LIBRARIES.get, libraries)]
    rows = [header, ["---"] * len(header)]
    sample = accuracy.samples("float32", 3_000_000)
    sample = sample[(abs(sample) > SMALLEST_RESULT) & (abs(sample) < 1 / SMALLEST_RESULT)]
    for name, by_instruction_set in WORST_INPUTS.items():
        f, wide = nl.get(name), sample.astype(np.float64)
        swept = np.float32([by_instruction_set[instruction_set().name][order]])
        exact = abs(f.derivative(wide) if order else f(wide))
        is_zero_by_design = (exact == 0) & (abs(wide) < 8)
        x = sample[(exact > SMALLEST_RESULT) | is_zero_by_design]
        errors = [
            accuracy.measure(f, swept, order=order),
            *(worst_of(PEERS[key].prepare, f, x, order) for key in libraries),
        ]
        if any(worst and worst.ulps > 1 for worst in errors):
            rows.append([f"`{name}`", *(cell(worst) if worst else "" for worst in errors)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    text = PAGE.read_text()
    for order, marker in enumerate(("values", "derivatives")):
        text = re.sub(rf"(<!-- {marker} -->\n).*?(<!-- end -->)", rf"\g<1>{table(order)}\g<2>", text, flags=re.DOTALL)
    PAGE.write_text(text)
