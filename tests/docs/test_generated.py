"""What the tools write from the definitions is current, and does its job."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import nonlin as nl

TOOLS = Path(__file__).parents[2] / "tools"


def test_the_catalogue_is_current():
    tool, advice = runpy.run_path(TOOLS / "write_catalogue.py"), "run python tools/write_catalogue.py"
    written = tool["PAGE"].read_text(encoding="utf-8")
    assert written == tool["page"](), advice
    assert sorted(re.findall(r"^\| \[`(\w+)", written, re.MULTILINE)) == nl.names()
    for section, functions in tool["members"]().items():
        with Image.open(tool["picture"](section)) as picture:
            assert picture.text["Description"] == tool["caption"](functions), advice


def test_the_reference_is_current():
    tool = runpy.run_path(str(TOOLS / "write_reference.py"))
    written = {page.name: page.read_text(encoding="utf-8") for page in tool["FOLDER"].glob("*.md")}
    assert written == tool["pages"](), "run python tools/write_reference.py"


def test_the_stub_is_current():
    tool = runpy.run_path(TOOLS / "write_stub.py")
    assert tool["STUB"].read_text(encoding="utf-8") == tool["stub"](), "run python tools/write_stub.py"


RIGHT = [
    "nl.logsumexp(x, dim=0, keepdim=True, dtype=x.dtype)",
    "nl.cross_entropy(x, [0, 1], label_smoothing=0.1)",
    "nl.leaky_relu(x, slope=0.2, out=x)",
    "nl.elu.derivative(x, 2.0, order=2)",
    "nl.prelu.vjp(x, x, x, wrt='slope')",
    "nl.swiglu.jvp((x, x), x, x, beta=2)",
    "nl.hard_tanh.bind(low=0).bind(high=6)(x)",
    "nl.prelu.bind(slope=0.25)(x)",
    "nl.logsumexp(x, (0,), where=x > 0, keepdims=True)",
    "nl.clamped_swiglu.packed(x, layout='interleaved', limit=5)",
    "nl.swiglu.packed.vjp(x[:, :1], x, layout='gate_first', beta=2)",
    "nl.gated(nl.elu)(x, x, alpha=2)",
    "nl.gated_mlp(x, x, x, x, nl.geglu)",
]
WRONG = [
    "nl.leaky_relu(x, negative_slope=0.2)",
    "nl.gelu(x, approximate='tanh')",
    "nl.elu.derivative(x, beta=2)",
    "nl.prelu.vjp(x, x)",
    "nl.swish.vjp(x, x, alpha=2)",
    "nl.swiglu.jvp((x, x), x)",
    "nl.hard_tanh.bind(min_val=0)",
    "nl.hard_tanh.bind(low=0)(x, max_val=6)",
    "nl.softmax(x, axes=0)",
    "nl.softmax.jacobian(x, keepdims=True)",
    "nl.glu.packed(x)",
    "nl.glu.packed(x, layout='first')",
    "nl.swiglu.packed.vjp(x, x, layout='gate_first', limit=2)",
    "nl.gleu(x)",
]


def test_mypy_accepts_the_calls_that_run_and_rejects_the_others(tmp_path):
    lines = ["import numpy as np", "import nonlin as nl", "x = np.ones((2, 2))", *RIGHT, *WRONG]
    (tmp_path / "user.py").write_text("\n".join(lines))
    # The optional libraries take mypy a minute to read, and no signature of ours mentions them.
    skipped = "torch.*,jax.*,dask.*,xarray.*,pandas.*,triton.*,matplotlib.*,transformers.*,onnx.*"
    (tmp_path / "mypy.ini").write_text(f"[mypy]\n[mypy-{skipped}]\nfollow_imports = skip\n")
    command = [sys.executable, "-m", "mypy", "user.py"]
    report = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True).stdout
    rejected = {lines[int(number) - 1] for number in re.findall(r"^user.py:(\d+): error", report, re.MULTILINE)}
    assert rejected == set(WRONG), report

    names = {"nl": nl, "x": np.ones((2, 2))}
    for line in RIGHT:
        eval(line, names)
    for line in WRONG:
        with pytest.raises((TypeError, ValueError, AttributeError)):
            eval(line, names)
