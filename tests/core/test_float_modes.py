"""Results have the same bits in any floating-point mode of the caller, and that mode is left as it was."""

import ctypes
import os
import platform
import subprocess
import sys

import numpy as np
import pytest

import nonlin as nl

# Where <fenv.h> puts the two bits of the rounding direction.
SHIFT = 8 if sys.platform == "win32" else 10 if platform.machine() == "x86_64" else 22
SCRIPT = """
import ctypes, hashlib, sys
import numpy as np

library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
wide = np.random.default_rng(0).normal(0, 30, (100, 1000))
arrays = [wide, wide.astype(np.float32), wide[:3, :9].astype(np.float16)]
library.fesetround(mode := int(sys.argv[1]))
import nonlin as nl

own = nl.activation(lambda x, a=0.25: np.sin(x / 3) + np.log(abs(x)) * (1 / (a + 7)) + np.exp(2.0**-3 * x))
functions = [nl.exponential, nl.tanh, nl.gelu_tanh, nl.softplus.bind(beta=0.1), nl.erf.derivative, nl.softmax, own]

def digests():
    return [hashlib.sha256(b"".join(f(x).tobytes() for x in arrays)).hexdigest() for f in functions]

exported = nl.export({"a": "gelu", "b": "softmax", "c": own}, "c")
exported += str(nl.int8_table("tanh", nl.Quantization(input_scale=0.03, output_scale=0.01)))
inside = digests()
assert library.fegetround() == mode
library.fesetround(0)
assert digests() == inside
print(*inside, exported.encode())
"""


def printed_in(direction):
    command = [sys.executable, "-c", SCRIPT, str(direction << SHIFT)]
    result = subprocess.run(command, env={**os.environ, "NONLIN_NUM_THREADS": "2"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_importing_tracing_compiling_and_calling_in_each_rounding_mode():
    nearest = printed_in(0)
    for direction in (1, 2, 3):
        assert printed_in(direction) == nearest


def test_a_formula_that_fails_restores_the_mode():
    library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    library.fesetround(1 << SHIFT)
    try:
        with pytest.raises(nl.FormulaError):
            nl.activation(lambda x: x if x > 0 else 0)
        assert library.fegetround() == 1 << SHIFT
    finally:
        library.fesetround(0)


def test_subnormals_survive_a_caller_that_flushes_them():
    import torch  # here, so that the other tests run under Wine

    x = np.full(1 << 18, -100, np.float32)
    tiny = nl.activation(lambda x: 0 * x + 1e-40)
    torch.set_flush_denormal(True)
    try:
        results = nl.exponential(x), tiny(x), nl.exponential(torch.from_numpy(x)).numpy()
        assert sys.float_info.min / 2 == 0
    finally:
        torch.set_flush_denormal(False)
    for result, right in zip(results, (np.exp(-100.0), 1e-40, np.exp(-100.0)), strict=True):
        assert (result == np.float32(right)).all()
