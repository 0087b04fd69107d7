"""What the text holds, what is refused, and that names and docstrings cannot break it."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from export import cases
from export.tools import STRICT, ZIG, run
from hypothesis import example, given, settings
from hypothesis import strategies as st

import nonlin as nl
from nonlin.runtime import webgpu as runtime

TARGETS = ["c", "zig", "wgsl"]
CODES = nl.Quantization(input_scale=0.1, output_scale=0.1)


def assert_compiles(folder, functions, to, **options):
    source = nl.export(functions, to, shader=to == "wgsl", **options)
    (folder / f"a.{to}").write_text(source, encoding="utf-8")
    if to == "c":
        run("gcc", "-std=c99", *STRICT, "-Wno-shadow", "-fsyntax-only", "a.c", cwd=folder)
    elif to == "zig":
        run(*ZIG, "fmt", "--check", "--ast-check", "a.zig", cwd=folder)
    else:
        runtime._device().create_shader_module(code=source)
    return source


@pytest.mark.parametrize("to", TARGETS)
def test_holds_only_what_was_asked_for(to):
    source = nl.export(["relu"], to, derivatives=False)
    assert "max(x, 0)" in source
    assert ("Error: at most 4 ULP" in source) == (to != "wgsl")
    assert ("Relative error: under 1e-4" in source) == (to == "wgsl")
    assert not re.search("exp|fma|erivative|@compute", source.replace("expect", ""))
    both = nl.export(["sigmoid", "silu", "swiglu", nl.silu], to)
    assert len(re.findall(r"(?:fn|float) (?:nl_)?logistic\(", both)) == 1


def test_comments_give_parameters_and_formulas():
    telu = nl.activation(lambda x, beta=1.5: x * np.tanh(np.exp(beta * x)), name="telu")
    source = nl.export([telu, nl.swish.bind(beta=2)], "c")
    assert "Formula: x * tanh(exp(beta * x)).\n * Here beta = 1.5." in source
    assert "Here beta = 2.\n * Error: at most 4 ULP + 4 eps * |x * f'(x)|." in source


def test_is_deterministic_and_loads_late():
    script = (
        "import sys, nonlin as nl; assert not any(name.startswith('nonlin.targets.source') for name in sys.modules);"
        "print([nl.export(['gelu', 'laplace', 'geglu', 'log_softmax'], to) for to in ('c', 'zig', 'wgsl')])"
    )
    environments = [{**os.environ, "PYTHONHASHSEED": seed} for seed in "12"]
    first, second = (subprocess.check_output([sys.executable, "-c", script], env=env) for env in environments)
    assert first == second


@pytest.mark.parametrize("to", TARGETS)
@settings(max_examples=6)
@given(doc=st.text(st.sampled_from("*/\\?\n\r\t\0\x0b\x85\u2028\u202e\ud800$é{}x "), max_size=30))
@example(doc="ends */ int oops; /* here ??/\nand \\")
def test_a_docstring_stays_a_comment(tmp_path, to, doc):
    def code_of(text):
        def formula(x):
            return x * x

        formula.__doc__ = text
        source = assert_compiles(tmp_path, [nl.activation(formula)], to)
        return re.sub(r"/\*.*?\*/|//[^\n]*|ACTIVATIONS_\w+", "", source, flags=re.DOTALL).split()

    assert code_of(doc) == code_of("Plain.")


@pytest.mark.parametrize("to", TARGETS)
def test_no_variable_is_numbered(to):
    functions = [*cases.ROWS, "geglu", "mish", "laplace", "sample", "cross_entropy", "js_divergence"]
    source = nl.export({name: cases.ALL.get(name, name) for name in functions}, to)
    assert re.findall(r"\b[a-z]\w*_\d+\b(?= =)", source) == []


@pytest.mark.parametrize("to", TARGETS)
def test_deep_and_constant_formulas(tmp_path, to):
    def deep(x):
        for step in range(1500):
            x = x * 0.999 + step
        return x

    constant = nl.activation(lambda x: np.exp(nl.gelu(0.5)), name="fixed")
    assert_compiles(tmp_path, [nl.activation(deep), constant], to, derivatives=False)


@pytest.mark.parametrize(
    ("functions", "to", "options", "message"),
    [
        (["gelu"], "wgls", {}, "Did you mean 'wgsl'"),
        (["gleu"], "c", {}, "Did you mean"),
        ([], "c", {}, "nothing to export"),
        (["gelu"], "wgsl", {"dtype": "float64"}, "must be float32"),
        (["gelu"], "c", {"shader": True}, "is for wgsl"),
        (["gelu"], "c", {"prefix": "9 lives"}, "prefix '9 lives' is not a valid identifier"),
        (["gelu"], "c", {"prefix": "nl_\n"}, "not a valid identifier"),
        (["gelu"], "c", {"prefix": "int"}, "prefix 'int' is a keyword"),
        ({"a-b": "gelu"}, "zig", {}, "name 'a-b' is not a valid identifier"),
        ({"class": "gelu"}, "c", {}, r"keyword of C or C\+\+"),
        ({"test": "gelu"}, "zig", {}, "keyword of Zig"),
        ({"u7": "gelu"}, "zig", {}, "reserved in Zig"),
        ({"loop": "gelu"}, "wgsl", {}, "keyword of WGSL"),
        ({"filter": "gelu"}, "wgsl", {"prefix": ""}, "reserved in WGSL"),
        (["tanh"], "c", {"prefix": ""}, "reserved in C"),
        (["elu", nl.elu.bind(alpha=2)], "c", {}, "two functions would be named nl_elu"),
        ([nl.prelu.bind(slope=np.ones(3))], "c", {}, "an array for slope"),
        ([nl.softmax.bind(axis=0)], "c", {}, "last axis"),
        (["gelu"], "c", {"dtype": "int8"}, "needs both"),
        (["softmax"], "c", {"dtype": "int8", "quantization": CODES}, "elementwise activation of one input"),
        ([nl.activation(lambda x: np.log(x))], "c", {"dtype": "int8", "quantization": CODES}, "NaN at -12.8"),
    ],
)
def test_refusals(functions, to, options, message):
    with pytest.raises(ValueError, match=message):
        nl.export(functions, to, **options)


@pytest.mark.parametrize("field", [{"input_scale": 0}, {"output_scale": np.nan}, {"input_zero_point": 128}])
def test_meaningless_quantization(field):
    with pytest.raises(ValueError, match=next(iter(field))):
        nl.Quantization(**{"input_scale": 1, "output_scale": 1, **field})
