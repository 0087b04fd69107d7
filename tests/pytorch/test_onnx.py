"""Models go through torch.onnx.export, and run in ONNX Runtime."""

import io

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch.testing import assert_close

import nonlin as nl
import nonlin.torch
from nonlin import accuracy

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Model(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x):
        return self.call(x)


def exported(call, example, *, dynamo=True):
    """The operators in the file, and a function that runs it on any number of rows."""
    if dynamo:
        model = torch.onnx.export(Model(call).eval(), (example,), dynamic_shapes=({0: "n"},), verbose=False).model_proto
    else:
        options = {"dynamo": False, "input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}}
        torch.onnx.export(Model(call), (example,), file := io.BytesIO(), **options)
        model = onnx.load_from_string(file.getvalue())
    onnx.checker.check_model(model)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return [node.op_type for node in model.graph.node], lambda x: session.run(None, {"x": np.asarray(x)})


def assert_runs_alike(run, call, x, atol=2e-6):
    assert_close(list(map(torch.tensor, run(x))), list(call(x)), rtol=2e-5, atol=atol)


OPERATORS = {
    "Relu": nl.relu,
    "Gelu": nl.gelu,
    "Sigmoid": nl.sigmoid,
    "Tanh": nl.tanh,
    "Exp": nl.exponential,
    "Mish": nl.mish,
    "Softsign": nl.softsign,
    "Softplus": nl.softplus.bind(beta=2),
    "LeakyRelu": nl.leaky_relu.bind(slope=0.2),
    "PRelu": lambda x: nl.prelu(x, x[0]),
    "ThresholdedRelu": nl.threshold,
    "Elu": nl.elu.bind(alpha=0.5),
    "Celu": nl.celu.bind(alpha=0.5),
    "Selu": nl.selu,
    "HardSwish": nl.hard_swish,
    "HardSigmoid": nl.hard_sigmoid,
    "Clip": nl.hard_tanh.bind(low=-2),
    "Shrink": lambda x: nl.soft_shrink(x) + nl.hard_shrink(x, 1.0),
    "Mul": lambda x: torch.cat([nl.swiglu(x, x, 1.5), nl.geglu_tanh(x, x), nl.silu(x), nl.quick_gelu(x), nl.relu6(x)]),
    "Softmax": lambda x: nl.softmax(x, dim=0, scale=0.5, where=x > 0),
    "LogSoftmax": lambda x: nl.log_softmax(x, bias=x[0]),
    "ReduceLogSumExp": nl.logsumexp,
    "Hardmax": nl.hardmax,
    "LayerNormalization": lambda x: nl.layer_norm(x, x[0], x[1]) + nl.rms_norm(x, x[0]),
    "SoftmaxCrossEntropyLoss": lambda x: nl.cross_entropy(x, x.argmin(1)),
}


def test_a_built_in_that_onnx_has_becomes_that_operator():
    operators, run = exported(call := lambda x: [f(x) for f in OPERATORS.values()], torch.randn(3, 16))
    assert set(OPERATORS) <= set(operators)
    assert len(operators) < 5 * len(OPERATORS)
    assert_runs_alike(run, call, 3 * torch.randn(5, 16), atol=1e-5)  # with the accuracy of its operators


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_other_built_ins_keep_their_bounds(dtype):
    functions = (nl.log_sigmoid, nl.tanh_shrink, nl.softcap, nl.logit) if dtype == "float32" else (nl.gelu,)
    x = accuracy.samples(dtype, 4000)
    _, run = exported(lambda x: [f(x) for f in functions], torch.tensor(x[:3]))
    for f, got in zip(functions, run(x), strict=True):
        assert (worst := accuracy.measure(f, x, got=got)).passes, (f, worst)


@nl.activation
def softmax_with_sink(x, sink=0.0):
    top = np.maximum(x.max(axis=-1, keepdims=True), sink)
    e = np.exp(x - top)
    return e / (np.sum(e, axis=-1, keepdims=True) + np.exp(sink - top))


own_relu = nl.activation(lambda x: np.log1p(x * x) + np.sin(x) + np.exp2(x), name="relu")


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("dynamo", [True, False])
def test_formulas_and_row_functions(dynamo):
    mlp = nonlin.torch.GatedMLP(16, 8).requires_grad_(False)

    def call(x):
        loss = nl.cross_entropy(x, x.argmin(1), label_smoothing=0.1)
        return own_relu(x), softmax_with_sink(x, dim=0), nl.sparsemax(x), loss, mlp(x), nl.gelu(x)

    assert_runs_alike(exported(call, torch.randn(3, 16), dynamo=dynamo)[1], call, 3 * torch.randn(5, 16))
