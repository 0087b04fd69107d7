"""`nl.get` beside the installed libraries, by value. Names come from each library, so a new one there is noticed."""

import importlib
import os

import jax
import numpy as np
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator
from transformers.activations import ACT2FN, XIELUActivation

import nonlin as nl

# It crosses every kink, and reaches where gelu_10 clips. The tanh and exact GELUs differ by 5e-4 on it.
X = (np.arange(-120, 120, dtype=np.float32) / 10 + 0.01).reshape(-1, 4)[:, ::-1].copy()
X[0] = [0, 1, -0.5, 3]


def assert_same(name, source, theirs, *others):
    f = nl.get(name, source=source)
    ours = f.packed(X, layout="gate_last") if f is nl.glu else f(X, *others)
    np.testing.assert_allclose(ours, np.asarray(theirs), rtol=3e-6, atol=2e-6, strict=True)


@pytest.fixture(scope="module")
def keras():
    os.environ["KERAS_BACKEND"] = "jax"
    return importlib.import_module("keras")


TORCH_MODULES = set(torch.nn.modules.activation.__all__) - {"MultiheadAttention", "RReLU", "Softmax2d", "Softmin"}
TORCH_ARGUMENTS = {"Softmax": [-1], "LogSoftmax": [-1], "Threshold": [1, 0]}  # these have no usable default there


@pytest.mark.parametrize("name", sorted(TORCH_MODULES))
def test_torch_modules(name):
    module = getattr(torch.nn, name)(*TORCH_ARGUMENTS.get(name, ()))
    assert_same(name, "torch", module(torch.from_numpy(X)).detach())


def test_torch_functions():
    names = {module.lower() for module in TORCH_MODULES - {"PReLU", *TORCH_ARGUMENTS}}
    functions = [name for name in dir(torch.nn.functional) if name.islower() and name.replace("_", "") in names]
    assert len(functions) >= len(names)
    for name in functions:
        if not name.endswith("_"):
            assert_same(name, "torch", getattr(torch.nn.functional, name)(torch.from_numpy(X)))


@pytest.mark.parametrize("name", list(ACT2FN))
def test_hugging_face(name):
    module = XIELUActivation(dtype=torch.float32) if name == "xielu" else ACT2FN[name]  # else it rounds 0.8 to bfloat16
    assert_same(name, "hf", module(torch.from_numpy(X)).detach())


def test_keras_functions(keras):
    others = {"get", "serialize", "deserialize", "sparsemax"}
    names = [name for name in dir(keras.activations) if not name.startswith("_") and name not in others]
    assert len(names) >= 30
    for name in names:
        assert_same(name, "keras", getattr(keras.activations, name)(X, *((1, 0) if name == "threshold" else ())))
    assert_same("logsumexp", "keras", keras.ops.logsumexp(X))


@pytest.mark.parametrize("name", ["ELU", "LeakyReLU", "PReLU", "ReLU", "Softmax"])
def test_keras_layers(keras, name):
    assert_same(name, "keras", getattr(keras.layers, name)()(X))


JAX_OTHERS = ("dot_", "get_", "scaled_", "initializers", "log1mexp", "logmeanexp", "one_hot", "standardize", "_")


@pytest.mark.parametrize("name", [name for name in dir(jax.nn) if not name.startswith(JAX_OTHERS)])
def test_jax(name):
    assert_same(name, "jax", getattr(jax.nn, name)(X))


def onnx_model(operator, inputs, opset):
    def described(name):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, None)

    node = helper.make_node(operator, list(inputs), ["y"])
    graph = helper.make_graph([node], operator, list(map(described, inputs)), [described("y")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


@pytest.mark.parametrize(
    "name",
    "Celu Elu Exp Gelu HardSigmoid HardSwish Identity LeakyRelu LogSoftmax Mish PRelu ReduceLogSumExp Relu Selu "  # noqa: SIM905
    "Shrink Sigmoid Softmax Softplus Softsign Tanh ThresholdedRelu".split(),
)
def test_onnx_runtime(name):
    feed = {"x": X, "slope": X[1]} if name == "PRelu" else {"x": X}
    model = onnx_model(name, feed, 21).SerializeToString()
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    assert_same(name, "onnx", session.run(None, feed)[0], *list(feed.values())[1:])


@pytest.mark.parametrize(("name", "opset"), [("Swish", 24), ("SwiGLU", 28), ("GeGLU", 29)])
def test_newer_onnx_operators(name, opset):
    feed = {"x": X} if name == "Swish" else {"x": X, "up": X[::-1] / 12}
    (theirs,) = ReferenceEvaluator(onnx_model(name, feed, opset)).run(None, feed)
    assert_same(name, "onnx", theirs, *list(feed.values())[1:])


def test_names_without_a_source():
    assert nl.get("GELU") is nl.get("gelu_python", source="jax") is nl.gelu
    assert nl.get("LeakyReLU") is nl.get("leaky-relu") is nl.leaky_relu
    assert all(nl.get(name.upper()) is getattr(nl, name) for name in nl.names())


def test_mistakes():
    with pytest.raises(ValueError, match=r"Did you mean .*'gelu'"):
        nl.get("gleu")
    with pytest.raises(ValueError, match="'keras'"):
        nl.get("gelu", source="tensorflow")
    with pytest.raises(TypeError, match=r"nl\.activation"):
        nl.get(np.tanh)


def test_the_other_differences_that_the_manual_lists(keras):
    tensor, images = torch.from_numpy(X), X.reshape(2, 3, 10, 4)
    weight = np.array([0.1, 0.2, 0.3], np.float32)
    pairs = [
        (nl.prelu(images, weight[:, None, None]), torch.prelu(torch.from_numpy(images), torch.from_numpy(weight))),
        (nl.softmax(X, 0, scale=-1), torch.nn.functional.softmin(tensor, 0)),
        (nl.gelu_tanh(X), keras.ops.gelu(X)),
        (nl.hard_tanh(X, 0, 2), keras.activations.relu(X, max_value=2.0)),
    ]
    for ours, theirs in pairs:
        np.testing.assert_allclose(ours, np.asarray(theirs), atol=2e-6)
    assert [jax.grad(f)(0.0) for f in (jax.nn.leaky_relu, nl.leaky_relu)] == [1, np.float32(0.01)]
    assert [jax.grad(f)(1.0) for f in (jax.nn.hard_tanh, nl.hard_tanh)] == [1, 0]
    nothing = np.full(2, -np.inf, np.float32)
    for row in (nothing, torch.tensor(nothing), jax.numpy.asarray(nothing)):  # where their own softmax gives NaN
        assert nl.softmax(row).tolist() == [0, 0]
