"""`nl.get` beside the installed libraries, by value. Names come from each library, so a new one there is noticed."""

import pickle

import jax
import keras
import numpy as np
import onnxruntime
import pytest
import torch
from flax import nnx
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator
from transformers.activations import ACT2FN, XIELUActivation

import nonlin as nl

# It crosses every kink, and reaches where gelu_10 clips. The tanh and exact GELUs differ by 5e-4 on it.
X = (np.arange(-120, 120, dtype=np.float32) / 10 + 0.01).reshape(-1, 4)[:, ::-1].copy()
X[0] = [0, 1, -0.5, 3]


def assert_same(name, source, theirs, *others):
    ours = nl.get(name, source=source)(X, *others)
    np.testing.assert_allclose(ours, np.asarray(theirs), rtol=3e-6, atol=2e-6, strict=True)


def assert_same_epsilon(name, source, theirs, *others):
    small = X * 1e-4
    np.testing.assert_allclose(nl.get(name, source=source)(small, *others), theirs(small), rtol=1e-3, atol=1e-6)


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


def test_keras_functions():
    others = {"get", "serialize", "deserialize"}
    names = [name for name in dir(keras.activations) if not name.startswith("_") and name not in others]
    assert len(names) >= 30
    for name in names:
        assert_same(name, "keras", getattr(keras.activations, name)(X, *((1, 0) if name == "threshold" else ())))
    assert_same("logsumexp", "keras", keras.ops.logsumexp(X))


@pytest.mark.parametrize("name", ["ELU", "LeakyReLU", "PReLU", "ReLU", "Softmax"])
def test_keras_layers(name):
    assert_same(name, "keras", getattr(keras.layers, name)()(X))


JAX_OTHERS = ("dot_", "get_", "scaled_", "initializers", "logmeanexp", "one_hot", "standardize", "_")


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
    "Erf Hardmax Shrink Sigmoid Softmax Softplus Softsign Tanh ThresholdedRelu".split(),
)
def test_onnx_runtime(name):
    feed = {"x": X, "slope": X[1]} if name == "PRelu" else {"x": X}
    model = onnx_model(name, feed, 21).SerializeToString()
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    assert_same(name, "onnx", session.run(None, feed)[0], *list(feed.values())[1:])


def test_the_norms_have_each_librarys_epsilon():
    def by_torch(module):
        return lambda x: module(4)(torch.from_numpy(x)).detach()

    def by_onnx(name):
        return lambda x: ReferenceEvaluator(onnx_model(name, "xw", 23)).run(None, {"x": x, "w": X[1]})[0]

    for kind, function in (("Layer", "layer_normalization"), ("RMS", "rms_normalization")):
        short, long = f"{kind}Norm", f"{kind}Normalization"
        assert_same_epsilon(short, "torch", by_torch(getattr(torch.nn, short)))
        assert_same_epsilon(short, "jax", getattr(nnx, short)(4, rngs=nnx.Rngs(0)))
        assert_same_epsilon(long, "keras", getattr(keras.layers, long)())
        assert_same_epsilon(function, "keras", getattr(keras.ops, function))
        assert_same_epsilon(long, "onnx", by_onnx(long), X[1])


def test_the_loss():
    logits, labels = X.reshape(4, 6, 10), np.arange(40).reshape(4, 10) % 6
    theirs = torch.nn.CrossEntropyLoss()(torch.from_numpy(logits), torch.from_numpy(labels))
    assert nl.get("CrossEntropyLoss", source="torch")(logits, labels) == pytest.approx(theirs.item())
    feed = {"x": logits, "labels": labels}
    (theirs,) = ReferenceEvaluator(onnx_model("SoftmaxCrossEntropyLoss", feed, 21)).run(None, feed)
    assert nl.get("SoftmaxCrossEntropyLoss", source="onnx")(logits, labels) == pytest.approx(theirs)
    for name in ("categorical_crossentropy", "SparseCategoricalCrossentropy"):
        with pytest.raises(ValueError, match=r"takes \(labels, probabilities\)"):
            nl.get(name, source="keras")
    theirs = keras.losses.sparse_categorical_crossentropy(labels[0], logits[0].T, from_logits=True)
    np.testing.assert_allclose(nl.cross_entropy(logits[0].T, labels[0], reduction="none"), theirs, 1e-5, 1e-6)


@pytest.mark.parametrize("axis", [-1, 0])
def test_glu_of_one_array(axis):
    glu, x = pickle.loads(pickle.dumps(nl.get("glu", source="torch"))), torch.tensor(X, requires_grad=True)
    want = torch.nn.functional.glu(x, axis)
    (gradient,) = torch.autograd.grad(want, x, dy := want.detach())
    torch.testing.assert_close(glu(x, dim=axis), want)
    torch.testing.assert_close(glu(x.detach(), axis, out=torch.empty_like(dy)), dy)
    torch.testing.assert_close(glu.vjp(dy, x, axis), gradient)
    np.testing.assert_allclose(glu.jvp(X, X, axis=axis), jax.jvp(lambda x: jax.nn.glu(x, axis), [X], [X])[1], 0, 1e-5)
    np.testing.assert_allclose(glu.jacobian(X[0]), jax.jacrev(jax.nn.glu)(X[0]), 0, 1e-6)
    np.testing.assert_array_equal(glu(X, X), nl.glu(X, X))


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


def test_the_other_differences_that_the_manual_lists():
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
    assert (jax.grad(nl.leaky_relu)(0.0), jax.grad(nl.hard_tanh)(1.0)) == (np.float32(0.01), 0)
    nothing = np.full(2, -np.inf, np.float32)
    for row in (nothing, torch.tensor(nothing), jax.numpy.asarray(nothing)):  # where their own softmax gives NaN
        assert nl.softmax(row).tolist() == [0, 0]
