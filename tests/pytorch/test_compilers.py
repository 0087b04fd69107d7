import base64
import pickle
import subprocess
import sys
import zlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import nonlin as nl
import nonlin.torch

telu = nl.activation(lambda x, beta=1.0: x * np.tanh(np.exp(beta * x)))
unused = nl.activation(lambda x, a=1.0, b=2.0: a * x + b)
steep = nl.leaky_relu.bind(slope=0.3)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def everything(x, slope):
    y = nl.swiglu(nl.gelu(x), telu(x, beta=0.5)) + steep(x) + nl.prelu(x, slope) + nl.hard_tanh(x, high=np.inf)
    y = nl.softmax(y, scale=0.5, where=x > -1) + nl.logsumexp(y.mT, 0)[:, None] + nl.relu(y)
    y = y + nl.silu.derivative(x) + nl.tanh.vjp(y, x) + nl.sigmoid.jvp(y, x)
    return nl.geglu.packed(torch.cat([nl.mish(y, out=y), x], -1), layout="interleaved")


def with_gradients(call, *inputs):
    y = call(*inputs)
    return y, *torch.autograd.grad(y.square().sum(), inputs)


def leaves(device, *shapes):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_graph_serves_every_shape(device):
    compiled = torch.compile(everything, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows, columns in ((3, 8), (5, 14), (9, 2)):
        inputs = leaves(device, (rows, columns), (columns,))
        assert_close(with_gradients(compiled, *inputs), with_gradients(everything, *inputs))


def test_inductor_agrees_on_strides_and_values(device):
    def call(x):
        return nl.log_softmax(nl.swiglu(x.permute(2, 0, 1), 2.0), 0)

    compiled = torch.compile(call, fullgraph=True, dynamic=True)
    for shape in ((2, 3, 4), (5, 6, 7)):
        (x,) = leaves(device, shape)
        with torch.no_grad():
            assert_close(compiled(x), call(x), check_stride=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: unused.bind(a=0.2)(x),
        lambda x: nl.gated(unused)(x, x),
        lambda x: nl.get("gelu_new")(x),
        lambda x: nl.gated_mlp(x, x, x, x),
        lambda x: nl.softmax.jacobian(x),
        lambda x: nl.glu.packed.vjp(x[:, :2], x, layout="gate_last"),
        lambda x: nl.glu.packed.jvp(x, x, layout="gate_last"),
        lambda x: nl.glu.packed.jacobian(x, layout="gate_last"),
        lambda x: torch.func.vmap(torch.func.grad(lambda row: nl.gelu(row).sum()))(x),
    ],
)
def test_the_rest_of_the_interface_compiles_whole(call):
    x = torch.randn(4, 4)
    assert_close(torch.compile(call, backend="aot_eager", fullgraph=True)(x), call(x))


def test_a_compiled_call_follows_its_activation_and_parameters():
    compiled = torch.compile(lambda f, x, *values: f(x, *values), backend="aot_eager", fullgraph=True)
    x, twins = torch.randn(8), [nl.activation(lambda x, k=k: x * k) for k in (2.0, 3.0)]
    for f, *values in ((twins[0],), (twins[1],), (nl.elu, 0.5), (nl.elu, 2.0), (nl.elu.bind(alpha=3.0),)):
        assert_close(compiled(f, x, *values), f(x, *values))


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.arguments = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "nonlin":
            self.arguments.append(args)
        return operator(*args, **(kwargs or {}))


def test_opcheck(device):
    x, slope = leaves(device, (3, 4), (4,))
    with Calls() as calls:
        nl.logsumexp(nl.prelu(x.mT.contiguous().mT, slope), 0, scale=2.0).sum().backward()
    assert len(calls.arguments) == 4
    for tensors, *texts in calls.arguments:
        tensors = [x.detach().requires_grad_() for x in tensors]
        torch.library.opcheck(torch.ops.nonlin.evaluate.default, (tensors, *texts))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nonlin.torch.GatedMLP(4, 8, nl.gated(telu))
        self.act = nonlin.torch.PReLU(4)

    def forward(self, x):
        return nl.softmax(self.act(self.mlp(x)), 0)


def export(model, x, strict=False):
    return torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("rows", min=2)},), strict=strict)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_runs_and_trains(strict, device):
    model, (example, x) = Model().to(device), leaves(device, (3, 4), (7, 4))
    program = export(model, example, strict)
    assert_close(with_gradients(program.module(), x), with_gradients(model, x))
    assert_close(program.run_decompositions().module()(x), model(x))


def test_another_process_loads_an_export_and_compiles_its_first_call(tmp_path):
    model, x = Model(), torch.randn(5, 4)
    torch.export.save(export(model, x), tmp_path / "model.pt2")
    torch.save((x, model(x).detach()), tmp_path / "case.pt")
    script = """
import torch, nonlin as nl
x, want = torch.load("case.pt")
first = torch.compile(lambda x: nl.gelu(x), backend="aot_eager", fullgraph=True)(x)
torch.testing.assert_close(first, torch.nn.functional.gelu(x))
import nonlin.torch
torch.testing.assert_close(torch.export.load("model.pt2").module()(x), want)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120, cwd=tmp_path)


def test_the_operator_reads_only_programs():
    text = "other:" + base64.b64encode(zlib.compress(pickle.dumps(range(3)))).decode()
    with pytest.raises(pickle.UnpicklingError, match="not part of a nonlin program"):
        torch.ops.nonlin.evaluate([torch.ones(1)], text, '{"numbers": [null], "axes": [], "dtypes": ["float32"]}')


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tracers_of_real_tensors_see_the_call():
    example, x = torch.randn(2, 5)

    def call(x):
        return nl.mish(x)

    for trace in (make_fx(call), make_fx(call, pre_dispatch=True), lambda example: torch.jit.trace(call, example)):
        for _ in range(3):  # so that the quickest route is open
            call(example)
        assert_close(trace(example)(x), F.mish(x))
