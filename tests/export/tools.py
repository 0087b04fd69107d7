"""Compilers, and a process that runs what they built."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np

EXAMPLES = Path(__file__).parents[2] / "examples"
ZIG = [sys.executable, "-m", "ziglang"]
_WARNINGS = "all extra pedantic conversion double-promotion shadow float-equal undef error"
STRICT = [f"-W{warning}" for warning in _WARNINGS.split()]
_LINKERS = {None: ["gcc"], "aarch64": ["aarch64-linux-gnu-gcc", "-static"]}
_FENCE = b"\xa5" * 64


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-4000:] or done.stdout[-4000:]
    return done.stdout + done.stderr


@contextmanager
def driver(folder, names, objects, *, processor=None):
    """Link `objects`, which define kernel0, kernel1 and so on for `names`, and yield a function that calls them."""
    symbols = [f"kernel{index}" for index in range(len(names))]
    table = f"typedef void kernel(); kernel {', '.join(symbols)}; kernel *const kernels[] = {{{', '.join(symbols)}}};"
    (folder / "table.c").write_text(table)
    run(*_LINKERS[processor], Path(__file__).with_name("driver.c"), "table.c", *objects, "-o", "driver", cwd=folder)
    command = [f"qemu-{processor}"] * bool(processor) + [folder / "driver"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield lambda name, *arrays, **options: _call(process, names.index(name), *arrays, **options)


def _call(process, kernel, *inputs, out=None, shape=None, in_place=None):
    """The output, shaped like `out` or else the first input. `in_place` numbers the input that it replaces."""
    rows, cols = shape or np.atleast_2d(inputs[0]).shape
    out = np.zeros_like(inputs[0]) if out is None else out
    operands, memory, offsets = [np.atleast_2d(x) for x in (*inputs, out)], bytearray(_FENCE), []
    for x in operands:
        offsets.append(len(memory))
        memory += x.tobytes("A") + _FENCE[: -x.nbytes % 8] + _FENCE
    if in_place is not None:
        offsets[-1] = offsets[in_place]
    strides = [[x.strides[axis] * (x.shape[axis] > 1) for x in operands] for axis in (0, 1)]
    tables = [word for table in ([*offsets, -1], *strides) for word in (table + [0] * 8)[:8]]
    process.stdin.write(np.array([kernel, rows, cols, len(memory), *tables], np.int64).tobytes() + memory)
    process.stdin.flush()
    reply, start, stop = process.stdout.read(len(memory)), offsets[-1], offsets[-1] + out.nbytes
    assert reply[:start] + reply[stop:] == memory[:start] + memory[stop:], "it crashed, or wrote outside its output"
    return np.frombuffer(reply[start:stop], out.dtype).reshape(out.shape, order="F" if np.isfortran(out) else "C")
