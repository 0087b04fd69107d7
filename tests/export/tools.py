"""Compilers, and a process that runs what they built."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np

EXAMPLES = Path(__file__).parents[2] / "examples"
ZIG = [sys.executable, "-m", "ziglang"]
_WARNINGS = "all extra pedantic conversion double-promotion shadow float-equal undef error"
STRICT = [f"-W{warning}" for warning in _WARNINGS.split()]
_LINKERS = {
    None: ["gcc"],
    "aarch64": ["aarch64-linux-gnu-gcc", "-static"],
    "riscv64": ["riscv64-linux-gnu-gcc", "-static"],
}
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all", "-DSANITIZED"]
_MOST_OPERANDS = 16  # as in driver.c
_FENCE = b"\xa5" * 64


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-4000:] or done.stdout[-4000:]
    return done.stdout + done.stderr


@contextmanager
def driver(folder, names, objects, *, processor=None, linker=None):
    """Link `objects`, which define kernel0, kernel1 and so on for `names`, and yield a function that calls them."""
    symbols = [f"kernel{index}" for index in range(len(names))]
    table = f"typedef void kernel(); kernel {', '.join(symbols)}; kernel *const kernels[] = {{{', '.join(symbols)}}};"
    (folder / "table.c").write_text(table)
    sources = [Path(__file__).with_name("driver.c"), "table.c", *objects]
    run(*(linker or _LINKERS[processor]), *sources, "-o", "driver", cwd=folder)
    command = [f"qemu-{processor}", folder / "driver"] if processor else [folder / "driver"]
    environment = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0"}  # the leak checker needs ptrace
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as process:
        yield lambda name, *arrays, **options: _call(process, names.index(name), *arrays, **options)


def _call(process, kernel, *inputs, out=None, shape=None, in_place=None):
    """The output, shaped like `out` or else the first input. A tuple for `out` gives a tuple.

    `in_place` numbers the input that the first output replaces.
    """
    rows, cols = shape or np.atleast_2d(inputs[0]).shape
    outputs = out if isinstance(out, tuple) else (np.zeros_like(inputs[0]) if out is None else out,)
    operands, memory, offsets = [np.atleast_2d(x) for x in (*inputs, *outputs)], bytearray(_FENCE), []
    for x in operands:
        offsets.append(len(memory))
        memory += x.tobytes("A") + _FENCE[: -x.nbytes % 8] + _FENCE
    if in_place is not None:
        offsets[len(inputs)] = offsets[in_place]
    strides = [[x.strides[axis] if x.shape[axis] > 1 else 0 for x in operands] for axis in (0, 1)]
    request = [kernel, rows, cols, len(memory)]
    for table in ([*offsets, -1], [x.nbytes for x in operands], *strides):
        request += table + [0] * (_MOST_OPERANDS - len(table))
    process.stdin.write(np.array(request, np.int64).tobytes() + memory)
    process.stdin.flush()
    reply, results = process.stdout.read(len(memory)), []
    assert len(reply) == len(memory), "it crashed"
    for start, y in zip(offsets[len(inputs) :], outputs, strict=True):
        memory[start : start + y.nbytes] = written = reply[start : start + y.nbytes]
        results.append(np.frombuffer(written, y.dtype).reshape(y.shape, order="F" if np.isfortran(y) else "C"))
    assert reply == memory, "it wrote outside its output"
    return tuple(results) if isinstance(out, tuple) else results[0]
