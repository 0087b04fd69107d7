import base64
import os
import pickle
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torchscript import needs_torchscript

import nonlin as nl
import nonlin.torch
from nonlin import accuracy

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
        self.act = nonlin.torch.Activation(nl.prelu, slope=torch.nn.Parameter(torch.rand(4)))

    def forward(self, x):
        return nl.softmax(self.act(self.mlp(x)), 0)


def export(model, x, strict=False):
    return torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("rows", min=2)},), strict=strict)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_runs_and_trains(strict, device):
    model, (example, x) = Model().to(device), leaves(device, (3, 4), (7, 4))
    program = export(model, example, strict)
    assert_close(with_gradients(program.module(), x), with_gradients(model, x))
    core = program.run_decompositions()
    assert "nonlin" not in {getattr(node.target, "namespace", None) for node in core.graph.nodes}
    assert_close(core.module()(x), model(x))


class Many(torch.nn.Module):
    functions = nl.gelu, nl.softplus, nl.tanh_shrink, nl.softmax, nl.entmax

    def forward(self, x, rows):
        return [f(rows if isinstance(f, nl.RowActivation) else x) for f in self.functions]


def test_a_decomposed_export_keeps_the_bounds():
    x, rows = accuracy.samples("float32", 4000), np.random.default_rng(0).normal(0, 9, (4, 5000)).astype("float32")
    inputs = torch.tensor(x), torch.tensor(rows)
    for f, y in zip(
        Many.functions, torch.export.export(Many(), inputs).run_decompositions().module()(*inputs), strict=True
    ):
        measure, at = (accuracy.measure_rows, rows) if isinstance(f, nl.RowActivation) else (accuracy.measure, x)
        assert (worst := measure(f, at, got=y.numpy())).passes, (f, worst)


@pytest.mark.slow
def test_an_aot_inductor_package_needs_no_nonlin(tmp_path):
    model, x = Model(), torch.randn(5, 4)
    options = {"aot_inductor.precompile_headers": False, "aot_inductor.compile_wrapper_opt_level": "O0"}
    path = str(tmp_path / "model.pt2")
    torch._inductor.aoti_compile_and_package(export(model, x), package_path=path, inductor_configs=options)
    torch.save((x, model(x).detach()), tmp_path / "case.pt")
    script = """
import sys, torch
sys.modules["nonlin"] = None
x, want = torch.load("case.pt")
assert torch.allclose(torch._C._aoti.AOTIModelPackageLoader("model.pt2", "model", False, 1, -1).run([x])[0], want)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120, cwd=tmp_path)


def test_another_process_loads_an_export_and_compiles_its_first_call(tmp_path):
    model, x = Model(), torch.randn(5, 4)
    torch.export.save(export(model, x), tmp_path / "model.pt2")
    torch.save((x, model(x).detach()), tmp_path / "case.pt")
    script = """
import torch, nonlin as nl
x, want = torch.load("case.pt")
assert "outputs" not in vars(nl.gelu.definition.program)  # its formula has not been traced yet
first = torch.compile(lambda x: nl.gelu(x), backend="aot_eager", fullgraph=True)(x)
torch.testing.assert_close(first, torch.nn.functional.gelu(x))
import nonlin.torch
torch.testing.assert_close(torch.export.load("model.pt2").module()(x), want)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120, cwd=tmp_path)


def test_a_repeated_call_of_the_operator_is_still_seen_when_it_must_be():
    x, slope = torch.randn(2, 5)
    module = make_fx(lambda x, slope: nl.selu(x, 2.0, slope))(x, slope)
    for _ in range(3):
        assert_close(module(x := torch.randn(5), slope), slope * F.elu(x, 2.0))
    with Calls() as calls:
        module(x, slope)
    assert len(calls.arguments) == 1
    assert_close(torch.autograd.grad(module(x, slope.requires_grad_()).sum(), slope)[0], F.elu(x, 2.0))


def test_the_operator_reads_only_programs():
    text = "other:" + base64.b64encode(zlib.compress(pickle.dumps(range(3)))).decode()
    with pytest.raises(pickle.UnpicklingError, match="not part of a nonlin program"):
        torch.ops.nonlin.evaluate([torch.ones(1)], text, '{"numbers": [null], "axes": [], "dtypes": ["float32"]}')


jit_trace = pytest.param(lambda call, example: torch.jit.trace(call, example), marks=needs_torchscript, id="jit")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "trace", [lambda call, x: make_fx(call)(x), lambda call, x: make_fx(call, pre_dispatch=True)(x), jit_trace]
)
def test_tracers_of_real_tensors_see_the_call(trace):
    example, x = torch.randn(2, 5)

    def call(x):
        return nl.mish(x)

    for _ in range(3):  # so that the fast path knows the call
        call(example)
    assert_close(trace(call, example)(x), F.mish(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "error::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "trace", [jit_trace, lambda model, _: pickle.loads(pickle.dumps(torch.fx.symbolic_trace(model)))]
)
def test_a_traced_model_runs_and_trains_on_other_sizes(trace):
    model, (example, x) = Model(), leaves("cpu", (3, 4), (7, 4))
    assert_close(with_gradients(trace(model, example), x), with_gradients(model, x))


def test_fx_sees_each_method_as_one_node():
    def call(x, slope, labels):
        y = nl.leaky_relu.bind(slope=slope)(x) + telu.derivative(x) + nl.tanh.vjp(x, x) + nl.sigmoid.jvp(x, x)
        y = nl.glu.packed(y, layout="gate_last") + nl.logsumexp(y, dim=1, keepdim=True)
        return nl.cross_entropy(y, labels)

    traced, inputs = torch.fx.symbolic_trace(call), (torch.randn(3, 4), torch.randn(4), torch.tensor([0, 1, 1]))
    assert {"leaky_relu", "tanh", "logsumexp", "cross_entropy"} <= {node.name for node in traced.graph.nodes}
    assert_close(traced(*inputs), call(*inputs))


@pytest.mark.slow
def test_compiling_a_call_changes_no_setting_and_its_graph_is_cached(tmp_path):
    script = """
import torch, nonlin as nl
from torch._dynamo.utils import counters
from torch._functorch._aot_autograd import autograd_cache
from torch._inductor import config

def settings():
    return [each.save_config_portable() for each in (config, torch._functorch.config, torch._dynamo.config)]

def check_and_run(module, inputs):
    for node in module.graph.nodes:
        autograd_cache.check_node_safe(node)  # it raises for a function that keeps a graph out of the cache
    return module

before = settings()
for backend in (check_and_run, "inductor"):
    torch.compile(lambda x: nl.gelu(x), backend=backend, fullgraph=True)(torch.ones(3))
assert settings() == before and counters["aot_autograd"]["autograd_cache_saved"] == 1
"""
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300, env=environment)


def test_a_graph_of_torch_fx_that_version_0_2_pickled():
    """It calls a bound activation, `jvp`, a lambda, `packed`, the loss and `jacobian`, each by a stored name."""
    traced, inputs, want = pickle.loads((Path(__file__).parents[1] / "stored/0.2/symbolic_trace.pickle").read_bytes())
    assert_close(traced(*inputs), want)
