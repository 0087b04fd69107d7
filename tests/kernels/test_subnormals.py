"""The code for processors that stall on subnormals. It runs on any, though only they can time it."""

import ctypes

import numpy as np
import pytest

import nonlin as nl
from nonlin import accuracy
from nonlin.graph.lowering import lower
from nonlin.graph.node import walk
from nonlin.graph.primitive import SINGLE
from nonlin.graph.rare import usual_args
from nonlin.runtime.cpu import jit
from nonlin.runtime.cpu.kernels import compiled
from nonlin.targets.llvm.kernel import Variant
from nonlin.targets.llvm.memory import Access
from nonlin.targets.llvm.subnormals import guarded_products

ISA = jit.instruction_set()._replace(stalls=True)
NAMES = ["sigmoid", "silu", "gelu", "gelu_tanh", "tanh", "elu", "softplus", "mish", "exponential", "squareplus"]
NORMAL = np.finfo(np.float32).tiny


def program_of(name, order):
    program = nl.get(name).definition.specialised(())
    return program.derivative() if order else program


def run(program, x):
    y = np.empty_like(x)
    kernel = compiled(program, Variant(ISA, SINGLE, (Access("float32", 1),) * 2))
    tables = [np.array(words, np.int64) for words in ([x.ctypes.data, y.ctypes.data], [0, 0], [4, 4])]
    ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(kernel.address)(*(table.ctypes.data for table in tables), 1, x.size)
    return y


@pytest.mark.parametrize("name", NAMES)
def test_the_detour_keeps_the_bounds_and_the_bits(name):
    x = accuracy.samples("float32", 60_000)
    order = np.argsort(abs(x))  # which changes the vectors that take the detour
    y = run(program_of(name, 0), x)
    assert accuracy.measure(nl.get(name), x, got=y).passes
    np.testing.assert_array_equal(run(program_of(name, 0), x[order]), y[order])


def operate(node, *args):
    """One operation in float64, so that an underflow can be seen."""
    if node.op in ("bits", "lookup"):
        pattern = args[0].astype(np.float32).view(np.uint32)
        if node.op == "lookup":
            return np.take(node.attr, pattern % 32)
        ((_, shift),) = node.attr
        return (pattern << shift).view(np.float32).astype(float)
    special = {"const": lambda: np.array([node.attr]), "fma": lambda a, b, c: a * b + c, "where": np.where}
    special["inverse_root"] = lambda x: x**-0.5
    names = {"sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negative", "min": "minimum"}
    names |= {"max": "maximum", "lt": "less", "le": "less_equal", "eq": "equal", "ne": "not_equal"}
    return (special.get(node.op) or getattr(np, names.get(node.op, node.op)))(*args)


def stalls(program, x):
    """The products and quotients that read or give a subnormal."""
    (y,) = lower(program.outputs, ISA.machine(SINGLE))
    values, found = {program.inputs[0]: x.astype(float)}, []
    spared = guarded_products([y], walk([y], usual_args))
    for node in walk([y], usual_args):
        if node.attr == "rarely":
            values[node] = values[node.args[2]]
        elif node not in values:
            args = [values[arg] for arg in node.args]
            exact = operate(node, *args)
            values[node] = exact if node.is_logical else exact.astype(np.float32).astype(float)
            is_seen = any(np.any((values[arg] != 0) & (abs(values[arg]) < 2.0**-80)) for arg in spared.get(node, ()))
            if node.op in ("mul", "div", "fma") and not is_seen:
                is_used = args[0] * args[1] != 0 if node.op == "fma" else abs(exact) > 1e-49
                if any(np.any(is_used & (value != 0) & (abs(value) < NORMAL)) for value in (*args, exact)):
                    found.append(node)
    return found


@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize("name", NAMES)
def test_no_other_product_meets_a_subnormal(name, order):
    normal = np.random.default_rng(0).normal(size=2000)
    for x in (normal * 20, normal - 100, normal * 1e-39):
        with np.errstate(all="ignore"):
            assert not stalls(program_of(name, order), x.astype(np.float32)), x[0]
