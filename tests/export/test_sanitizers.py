"""The C header under AddressSanitizer and UBSan, with buffers of exactly the documented sizes."""

import numpy as np
import pytest
from export import cases
from export.c_kernels import write_kernels
from export.tools import SANITIZERS, driver

import nonlin as nl

pytestmark = pytest.mark.linux

slow = pytest.mark.slow
SOME = {name: cases.ALL[name] for name in ("gelu", "swiglu", "softmax", "logsumexp", "top_five")}


@pytest.mark.parametrize(
    ("functions", "dtype", "compiler"),
    [
        pytest.param(SOME, "float32", "gcc -O0", id="gcc"),
        pytest.param(SOME, "float32", "clang -O0 -march=native", id="clang"),
        pytest.param(cases.BUILT_INS, "float32", "clang -O0", id="clang-all", marks=slow),
        pytest.param(SOME, "float64", "gcc -O1 -march=native", id="gcc-double", marks=slow),
    ],
)
def test_touches_only_its_buffers(tmp_path, functions, dtype, compiler):
    names = write_kernels(tmp_path, functions, dtype)
    with driver(tmp_path, names, ["kernels.c"], linker=[*compiler.split(), *SANITIZERS]) as call:
        cases.check(call, functions, dtype)
        for length in range(20):
            x = np.linspace(-3, 3, length, dtype=dtype)
            cases.assert_close(call("gelu", x), nl.gelu(x.astype(float)), 1e-6)


def test_a_buffer_that_is_one_short_is_caught(tmp_path, capfd):
    names = write_kernels(tmp_path, {"softmax": nl.softmax}, "float32")
    with (
        driver(tmp_path, names, ["kernels.c"], linker=["gcc", *SANITIZERS]) as call,
        pytest.raises(AssertionError, match="it crashed"),
    ):
        call("softmax", np.zeros(6, np.float32), out=np.zeros(7, np.float32), shape=(1, 7))
    assert "AddressSanitizer" in capfd.readouterr().err
