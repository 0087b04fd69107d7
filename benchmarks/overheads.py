"""Fixed costs: start-up, a small call, a user's formula, half types, and inputs that are slow elsewhere."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import ml_dtypes
import numpy as np
from scipy.special import expit

import nonlin as nl
from nonlin.bench.timing import geometric_mean, race

FUNCTIONS = (nl.relu, nl.sigmoid, nl.tanh, nl.silu, nl.gelu, nl.gelu_tanh, nl.softplus, nl.mish, nl.elu, nl.softmax)
RANDOM = np.random.default_rng()


def start_up() -> None:
    scripts = ("import numpy", "import numpy, nonlin; nonlin.gelu(numpy.ones(256, 'f'))")
    times: list[list[float]] = [[], []]
    with tempfile.TemporaryDirectory() as bytecode:  # as after an installation
        environment = {**os.environ, "PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
        for _ in range(12):
            for script, samples in zip(scripts, times, strict=True):
                timed = f"import time; start = time.perf_counter(); {script}; print(time.perf_counter() - start)"
                samples.append(float(subprocess.check_output([sys.executable, "-c", timed], env=environment)))
    numpy, ours = (statistics.median(samples[1:]) for samples in times)
    print(f"import and first result: {ours * 1e3:.0f} ms, {ours / numpy:.2f} times NumPy's import")


def small_calls() -> None:
    x = RANDOM.normal(0, 2, 256).astype(np.float32)
    times = race({f.__name__: lambda f=f: f(x) for f in FUNCTIONS} | {"np.tanh": lambda: np.tanh(x)}, rounds=9)
    base = times.pop("np.tanh")
    low, high = min(times.values()), max(times.values())
    print(f"256 values: {low * 1e6:.2f} to {high * 1e6:.2f} µs, {low / base:.2f} to {high / base:.2f} times np.tanh")


def other_calls() -> None:
    x = RANDOM.normal(0, 2, (16, 32)).astype(np.float32)
    view, row = x[:, :16], x[0]
    calls = {
        "a keyword": lambda: nl.leaky_relu(x, slope=0.2),
        "an axis": lambda: nl.softmax(x, axis=0),
        "a view": lambda: nl.silu(view),
        "a broadcast": lambda: nl.swiglu(x, row),
        "a Python number": lambda: nl.sigmoid(0.5),
        "scipy.special.expit": lambda: expit(0.5),
    }
    print(", ".join(f"{name} {seconds * 1e6:.2f} µs" for name, seconds in race(calls, rounds=9).items()))


def new_shapes() -> None:
    """Each call has a shape that the caches of shapes have long forgotten."""
    arrays = [np.ones((rows, length), np.float32) for rows in range(9, 49) for length in range(33, 65)]

    def call_on_each(f: nl.Activation) -> None:
        for x in arrays:
            f(x)

    times = race({f.__name__: lambda f=f: call_on_each(f) for f in (nl.silu, nl.softmax)}, rounds=9)
    print(", ".join(f"{name} on a new shape {seconds / len(arrays) * 1e6:.2f} µs" for name, seconds in times.items()))


def first_calls() -> None:
    """Each in a process that has made one other call."""
    for name in ("silu", "softmax", "log_softmax", "rms_norm", "layer_norm", "sparsemax", "truncated_softmax"):
        script = (
            "import time, numpy, nonlin; x = numpy.ones((8, 1000), 'f'); nonlin.relu(x); start = time.perf_counter(); "
            f"nonlin.{name}(x); print(time.perf_counter() - start)"
        )
        seconds = statistics.median(float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(3))
        print(f"first call of {name}: {seconds * 1e3:.0f} ms")


def own_formula() -> None:
    def snake(x: np.ndarray, a: float = 1.0) -> np.ndarray:
        return x + np.sin(a * x) ** 2 / a

    x = RANDOM.normal(0, 2, 256 * 1024).astype(np.float32)
    start = time.perf_counter()
    compiled = nl.activation(snake)
    compiled(x, 1.5)
    ready = time.perf_counter() - start
    times = race({"ours": lambda: compiled(x, 1.5), "numpy": lambda: snake(x, 1.5)}, rounds=9)
    print(
        f"Snake on 256K values: ready in {ready * 1e3:.0f} ms, {times['numpy'] / times['ours']:.1f} times NumPy's speed"
    )


def half_types() -> None:
    for rows in (200, 4000, 32_000):
        x = 2 * RANDOM.standard_normal((rows, 1000), np.float32)
        arrays = {"float32": x, "float16": x.astype(np.float16), "bfloat16": x.astype(ml_dtypes.bfloat16)}
        races = [race({name: lambda f=f, y=y: f(y) for name, y in arrays.items()}) for f in FUNCTIONS]
        for name in ("float16", "bfloat16"):
            gains = [times["float32"] / times[name] for times in races]
            spread = f"{min(gains):.2f} to {max(gains):.2f}"
            print(f"{name} on {x.size:,} values: {geometric_mean(gains):.2f} times float32's speed ({spread})")


def awkward_values() -> None:
    usual = RANDOM.normal(0, 2, (100, 1000)).astype(np.float32)
    fills = {"-100": -100, "NaN": np.nan, "subnormals": 1e-40, "-inf": -np.inf, "1e30": 1e30}
    arrays = {"usual": usual} | {name: np.full_like(usual, value) for name, value in fills.items()}
    slowdowns = []
    for f in (nl.get(name) for name in nl.names() if name not in ("prelu", "cross_entropy", "sample")):
        times = race(
            {name: lambda f=f, y=y: f(*[y] * len(f.inputs)) for name, y in arrays.items()}, rounds=3, seconds=0.001
        )
        slowdowns += [(times[name] / times["usual"], f.__name__, name) for name in fills]
    print("slowest on awkward values: {:.2f} times the usual, {} on {}".format(*max(slowdowns)))


if __name__ == "__main__":
    for part in (start_up, small_calls, other_calls, new_shapes, first_calls, own_formula, half_types, awkward_values):
        if len(sys.argv) == 1 or part.__name__ in sys.argv:
            part()
