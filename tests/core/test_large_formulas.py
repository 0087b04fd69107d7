"""Formulas too large for one function: right results, a small stack frame, linear size, and a quick refusal."""

import re
import subprocess
import sys

import numpy as np
import pytest
import random_rows
import torch
from numpy.testing import assert_allclose, assert_array_equal

import nonlin as nl
from nonlin.graph import partition, pullback
from nonlin.graph.node import walk
from nonlin.graph.primitive import SINGLE
from nonlin.runtime.cpu import jit
from nonlin.targets.llvm.kernel import Variant
from nonlin.targets.llvm.memory import Access
from nonlin.targets.llvm.printer import print_kernel

RANDOM = np.random.default_rng(0)
LARGEST_FRAME = 40 << 10  # bytes


def repeated(step, count):
    def formula(x):
        for _ in range(count):
            x = step(x)
        return x

    return formula


def residual_norm(x):
    return (torch.layer_norm(x, x.shape[-1:]) if isinstance(x, torch.Tensor) else nl.layer_norm(x)) + x


def all_live_at_once(count):
    """Every term is needed again after the last one has been computed."""

    def formula(x):
        terms = [x * (x + index) for index in range(count)]
        product = x
        for term in terms:
            product = product * term
        return sum(term / product for term in terms) - x.mean(-1, keepdims=True)

    return formula


def printed(program, traversal="along"):
    operands = (Access("float32", 1),) * (len(program.inputs) + len(program.outputs))
    traversal = traversal if program.spans_rows else "flat"
    return print_kernel(program, Variant(jit.instruction_set(), SINGLE, operands, traversal, "scratch")).text


def frame_sizes(text):
    """The bytes that each function takes from the stack, from x86-64 assembly with no probes in it."""
    machine = jit.target_machine("x86_64-pc-windows-msvc", "skylake-avx512")
    assembly = jit.emit(text, machine, assembly=True)
    small, large = r"subq\s+\$(\d+), %rsp", r"movl\s+\$(\d+), %eax\s+movabsq\s+\$__chkstk"
    return [int(size) for pattern in (small, large) for size in re.findall(pattern, assembly)]


ON_A_SMALL_STACK = """
import threading, numpy as np, nonlin as nl
from concurrent.futures import ThreadPoolExecutor

def formula(x):
    for _ in range(20):
        x = nl.layer_norm(x) + x
    return x

x, dy = np.load("arguments.npy")
threading.stack_size(128 << 10)
np.save("gradient.npy", ThreadPoolExecutor(1).submit(nl.activation(formula).vjp, dy, x).result())
"""


def test_the_gradient_of_nested_norms_runs_on_a_small_stack(tmp_path):
    x, dy = arguments = RANDOM.normal(size=(2, 2, 32))
    np.save(tmp_path / "arguments.npy", arguments)
    subprocess.run([sys.executable, "-c", ON_A_SMALL_STACK], cwd=tmp_path, check=True)
    _, torch_pullback = torch.func.vjp(repeated(residual_norm, 20), torch.tensor(x))
    assert_allclose(np.load(tmp_path / "gradient.npy"), torch_pullback(torch.tensor(dy))[0], rtol=1e-9)


@pytest.mark.parametrize("depth", [2, pytest.param(8, marks=pytest.mark.slow)])
def test_a_double_backward_of_nested_norms(depth):
    x, dy = torch.tensor(RANDOM.normal(size=(2, 2, 32)))
    x.requires_grad_()

    def curvature(f):
        (slope,) = torch.autograd.grad(f(x), x, dy, create_graph=True)
        return torch.autograd.grad(slope.sin().sum(), x)[0]

    formula = repeated(residual_norm, depth)
    assert_allclose(curvature(nl.activation(formula)), curvature(formula), rtol=1e-8, atol=1e-10)


@pytest.mark.skipif(jit.instruction_set().family != "x86_64", reason="it reads x86-64 assembly")
@pytest.mark.parametrize("traversal", ["along", pytest.param("grouped", marks=pytest.mark.slow), "across"])
@pytest.mark.parametrize("count", [90, pytest.param(400, marks=pytest.mark.slow)])
def test_the_frame_stays_small(count, traversal):
    sizes = frame_sizes(printed(nl.activation(all_live_at_once(count)).definition.program, traversal))
    assert 4096 < max(sizes) < LARGEST_FRAME


@pytest.mark.parametrize(
    ("step", "depth"), [(np.tanh, 40), (residual_norm, 8), (lambda x: nl.sparsemax(x) + nl.softmax(x) * x, 6)]
)
def test_code_grows_linearly_with_depth(step, depth):
    shallow, deep = (nl.activation(repeated(step, count)).definition.program.vjp((0,)) for count in (depth, 4 * depth))
    assert len(walk(deep.outputs)) < 5 * len(walk(shallow.outputs))
    assert len(printed(deep)) < 5 * len(printed(shallow))


def test_a_derivative_past_the_limit_is_refused():
    f = nl.activation(repeated(np.tanh, 12_000))
    with pytest.raises(ValueError, match=r"the derivative of formula has more than 100,000 nodes"):
        f.vjp(1.0, 0.5)


@pytest.fixture
def cut_everywhere(monkeypatch):
    """Programs compiled from now on are cut into pieces of a few operations."""

    def cut():
        for name in ("_WHOLE", "_PIECE"):
            monkeypatch.setattr(partition, name, partition._Limits(operations=40, reductions=2, live_values=8))

    return cut


# Rows along, grouped and across; an axis that is strided; rows of no entries.
@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((2, 301), -1, "float32"),
        ((7, 37), -1, "float64"),
        ((150, 5), -1, "bfloat16"),
        pytest.param((300, 70), 0, "float32", marks=pytest.mark.slow),
        ((2, 0), -1, "float32"),
    ],
)
def test_pieces_give_the_bits_of_the_whole(shape, axis, dtype, cut_everywhere):
    def formula(x, weight=0.5):
        y = nl.sparsemax(np.where(x > 1, np.sin(1e6 * x), x) * weight)
        return nl.swiglu(y - 100 * (x < -1), x) + x.sum(-1, keepdims=True)

    x, dy = RANDOM.normal(size=(2, *shape)).astype(dtype)
    weight = RANDOM.normal(size=shape[-1]).astype(dtype)

    def results():
        f, in_place = nl.activation(formula), x.copy()
        f(in_place, weight, axis=axis, out=in_place)
        return [y.tobytes() for y in (in_place, *f.vjp(dy, x, weight, axis=axis, wrt=("x", "weight")))]

    whole = results()
    cut_everywhere()
    assert results() == whole


def test_elementwise_pieces_with_summed_gradients(cut_everywhere):
    x, dy = RANDOM.normal(size=(2, 5, 3001)).astype("float32")
    arguments = x[:, ::-1], np.float32(0.7), RANDOM.normal(size=3001).astype("float32")

    def results():
        f = nl.activation(lambda x, a=1.0, b=0.0: nl.gelu(np.tanh(a * x) + b) * np.exp(a))
        return f(*arguments), *f.vjp(dy, *arguments, wrt=("x", "a", "b"))

    y, dx, da, db = results()
    cut_everywhere()
    got = results()
    assert_array_equal(got[:2], (y, dx))
    assert_allclose(got[2], da, rtol=1e-5)
    assert_allclose(got[3], db, rtol=1e-5, atol=1e-5)


def test_gradients_with_a_joint_at_most_nodes(monkeypatch):
    monkeypatch.setattr(pullback, "_MOST_JOINTS", 1)
    for f, reference in random_rows.draw(3, seed=1):
        arguments = RANDOM.normal(size=(2, 9)), RANDOM.uniform(0.5, 1.5, 9), np.array(0.3)
        y, torch_pullback = torch.func.vjp(reference, *map(torch.tensor, arguments))
        dy = RANDOM.normal(size=y.shape)
        gradients = f.vjp(dy, *arguments, wrt=("x", "weight", "shift"))
        for got, want in zip(gradients, torch_pullback(torch.tensor(dy)), strict=True):
            assert_allclose(got, want, rtol=1e-9, atol=1e-11)
