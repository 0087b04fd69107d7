"""A first look: values, errors and speed, beside the same formulas in plain NumPy."""

import numpy as np
from rich.console import Console
from rich.table import Table

import nonlin as nl
from nonlin.bench.compare import OURS, compare, normal_case

console = Console()


def show(title: str, columns: list[str], rows: list[list[str]]) -> None:
    table = Table(title=title, title_justify="left")
    for index, column in enumerate(columns):
        table.add_column(column, justify="right" if index else "left")
    for row in rows:
        table.add_row(*row)
    console.print(table)


x = np.array([-20, -6, -1, 0, 1, 20], np.float32)
functions = (nl.step, nl.sigmoid, nl.tanh, nl.relu, nl.silu, nl.gelu, nl.gelu_tanh)
curves = {f.__name__: f(x) for f in functions} | {"sigmoid'": nl.sigmoid.derivative(x)}
show("Values in float32", ["x", *(f"{v:g}" for v in x)], [[n, *(f"{v:.4g}" for v in y)] for n, y in curves.items()])

print("softmax([100, 1000, -500, 200]) =", nl.softmax([100, 1000, -500, 200]))
print("softmax.jacobian([1, 2, 3]) =", nl.softmax.jacobian([1, 2, 3]).round(4).tolist())
print("swiglu([-1, 2], [3, 4]) =", nl.swiglu([-1, 2], [3, 4]), end="\n\n")

rows = []
for f in (nl.sigmoid, nl.tanh, nl.silu, nl.gelu_tanh, nl.mish, nl.swiglu, nl.softmax, nl.log_softmax):
    result = compare(normal_case(f, "float32", (256, 1000)), ["numpy"])
    times = [f"{result.seconds[who] * 1e6:.0f}" for who in (OURS, "numpy")]
    rows.append([f.__name__, *times, f"{result.score:.1f}x", *(f"{result.ulps[who]:.3g}" for who in (OURS, "numpy"))])
columns = ["", "nonlin µs", "NumPy µs", "speed-up", "nonlin ULP", "NumPy ULP"]
show(f"Time and worst error on 256,000 float32 values, {nl.get_num_threads()} threads", columns, rows)
