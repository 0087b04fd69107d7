"""Write the tables of docs/accuracy.md: our swept errors, and each library's on the same sample of float32 inputs."""

import json
import math
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

import nonlin as nl
from nonlin import accuracy
from nonlin.bench.peers import PEERS, Case, nonlin_call, to_numpy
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
    return f"{size} at {worst.at[0]:.4g}"


def library_cell(prepare: Callable, f: nl.Activation, x: np.ndarray, order: int) -> str:
    call = prepare(Case(f, [x], np.ones_like(x) if order else None))
    if call is None:
        return ""
    result = call()
    got = to_numpy(result[1][0] if order and isinstance(result[1], tuple) else result[1] if order else result)
    return cell(accuracy.measure(f, x, order=order, got=got))


def table(order: int) -> str:
    libraries = list(LIBRARIES)[: 2 if order else None]
    header = ["function", "bound", "nonlin, all inputs", "nonlin", *map(LIBRARIES.get, libraries)]
    rows = [header, ["---"] * len(header)]
    sample = accuracy.samples("float32", 3_000_000)
    sample = sample[(abs(sample) > SMALLEST_RESULT) & (abs(sample) < 1 / SMALLEST_RESULT)]
    for name, by_instruction_set in WORST_INPUTS.items():
        f, wide = nl.get(name), sample.astype(np.float64)
        swept = accuracy.measure(f, np.array([by_instruction_set[instruction_set().name][order]], np.float32), order=order)
        exact = abs(f.derivative(wide) if order else f(wide))
        is_zero_by_design = (exact == 0) & (abs(wide) < 8)
        x = sample[(exact > SMALLEST_RESULT) | is_zero_by_design]
        contenders = [nonlin_call, *(PEERS[library][0] for library in libraries)]
        rows.append([f"`{name}`", f"{swept.bound:g}", cell(swept), *(library_cell(c, f, x, order) for c in contenders)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    text = PAGE.read_text()
    for order, marker in enumerate(("values", "derivatives")):
        text = re.sub(rf"(<!-- {marker} -->\n).*?(<!-- end -->)", rf"\g<1>{table(order)}\g<2>", text, flags=re.DOTALL)
    PAGE.write_text(text)
