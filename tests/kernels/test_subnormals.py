"""The code for processors that stall on subnormals. It runs on any, though only they can time it."""

import ctypes

import numpy as np
import pytest

import nonlin as nl
from nonlin import accuracy
from nonlin.graph.lowering import lower
from nonlin.graph.node import placeholder, walk
from nonlin.graph.ops import fma
from nonlin.graph.primitive import HALF, SINGLE
from nonlin.graph.program import Program
from nonlin.graph.rare import usual_args
from nonlin.runtime.cpu import jit
from nonlin.targets.llvm.kernel import KERNEL_NAME, Variant
from nonlin.targets.llvm.memory import Access
from nonlin.targets.llvm.printer import print_kernel
from nonlin.targets.llvm.subnormals import guarded_products
from nonlin.targets.llvm.versions import GUARDED_CALLS

ISA = jit.instruction_set()._replace(stalls=True)
pytestmark = pytest.mark.skipif(not ISA.fused or ISA.family != "x86_64", reason="only AVX2 and AVX-512 have this code")
NAMES = ["sigmoid", "silu", "gelu", "gelu_tanh", "tanh", "elu", "softplus", "mish", "exponential", "squareplus"]
NORMAL = np.finfo(np.float32).tiny
RANDOM = np.random.default_rng(0)


def program_of(name, order):
    program = nl.get(name).definition.specialised(())
    return program.derivative() if order else program


class SwitchingKernel:
    """The kernel for a processor that stalls, with a handle on its choice of version."""

    def __init__(self, program, precision=SINGLE, traversal="flat"):
        self.outputs, accesses = len(program.outputs), (Access("float32", 1),) * len(program.inputs + program.outputs)
        text = print_kernel(program, Variant(ISA, precision, accesses, traversal)).text
        self.code = jit.Code(text, KERNEL_NAME, GUARDED_CALLS)
        self.guarded_calls = ctypes.c_int64.from_address(self.code.addresses[1])

    def __call__(self, *inputs):
        """On matrices of one shape."""
        arrays = [*inputs, *(np.empty_like(inputs[0]) for _ in range(self.outputs))]
        tables = np.array([[x.ctypes.data, *x.strides] for x in arrays], np.int64).T.copy()
        function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(self.code.addresses[0])
        function(*(table.ctypes.data for table in tables), *inputs[0].shape)
        return np.array(arrays[len(inputs) :])

    def both_versions(self, *inputs):
        """The plain results, taken in stretches too short for a switch; and the guarded ones. All NaNs are alike."""
        plain = []
        for row in zip(*inputs, strict=True):
            self.guarded_calls.value = 0
            plain.append(self(*(x[None] for x in row)))
        self.guarded_calls.value = 1
        return [np.where(np.isnan(y), np.nan, y) for y in (np.concatenate(plain, 1), self(*inputs))]


def hard_values():
    """Floats of every size, and more of those where a guard or a recipe changes its ways."""
    x = accuracy.samples("float32", 60_000)
    small = RANDOM.uniform(-1, 1, 20_000) * 2.0 ** RANDOM.integers(-60, -20, 20_000)
    parts = x, small, RANDOM.uniform(-110, 110, 20_000), RANDOM.uniform(-15, -13, 5000), [0.0, -0.0]
    return np.resize(RANDOM.permutation(np.concatenate(parts, dtype=np.float32)), (110, 1000))


def assert_same_bits(plain, guarded):
    np.testing.assert_array_equal(plain, guarded)
    np.testing.assert_array_equal(np.signbit(plain), np.signbit(guarded))


@pytest.mark.parametrize("name", NAMES)
def test_both_versions_keep_the_bounds_and_the_bits(name):
    x, value, slope = hard_values(), program_of(name, 0), program_of(name, 1)
    both = Program(name, value.inputs, [*value.outputs, *slope.outputs])
    plain, guarded = SwitchingKernel(both).both_versions(x)
    assert_same_bits(plain, guarded)
    assert accuracy.measure(nl.get(name), x.ravel(), got=guarded[0].ravel()).passes
    assert_same_bits(*SwitchingKernel(value, HALF).both_versions(x))


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, y: (np.log1p(x), np.expm1(x), np.log(y), np.sinh(x), np.arctanh(x), np.arcsinh(y)),
        lambda x, y: (nl.erf(x), nl.normal_cdf(y), nl.laplace(x, y)),
        lambda x, y: (nl.geglu(x, y), nl.swish(x, y), nl.squareplus(x, abs(y)), abs(x) ** y),
    ],
)
def test_both_versions_of_other_primitives(formula):
    program = nl.activation(formula).definition.program
    assert_same_bits(*SwitchingKernel(program).both_versions(hard_values(), hard_values()))


@pytest.mark.parametrize("traversal", ["along", "grouped"])
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "layer_norm"])
def test_both_versions_of_a_row_function(name, traversal):
    sizes = np.float32([1e-42, 1e-30, 1e-12, 1e-9, 1, 30, 100] * 4)[:, None]
    dy, x = RANDOM.standard_normal((2, len(sizes), 200), np.float32) * sizes
    assert_same_bits(
        *SwitchingKernel(program_of(name, 0).vjp((0,)), SINGLE, traversal).both_versions(dy[::-1].copy(), x)
    )


def test_a_guarded_multiply_add_rounds_once():
    """Each exact result lies just off a tie of float32, by less than float64 can hold."""
    inputs = [placeholder(name) for name in "abc"]
    kernel = SwitchingKernel(Program("fma", inputs, [fma(*inputs)]))
    c = np.float32([[2**24 + 2, -(2**24) - 2, 2**24 + 4, -(2**24) - 4] * 16]) * np.float32(2.0**-100)
    a, b = (np.full_like(c, x) for x in ((1 + 2**-23) * 2.0**-100, 1 - 2**-23))
    for result in kernel.both_versions(a, b, c):
        np.testing.assert_array_equal(result[0], c)


def test_a_kernel_switches_when_it_meets_a_subnormal_and_back_later():
    kernel, ordinary = SwitchingKernel(program_of("sigmoid", 0)), np.ones((1, 10_000), np.float32)
    assert np.float32(1e-30) * np.float32(1e-10) > 0  # the caller's flags say nothing about the call
    kernel(ordinary)
    assert kernel.guarded_calls.value == 0
    kernel(-100 * ordinary)
    for _ in range(kernel.guarded_calls.value - 1):
        kernel(ordinary)
    assert kernel.guarded_calls.value == 1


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
