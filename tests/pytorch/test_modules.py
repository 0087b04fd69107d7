import copy
import inspect
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import nonlin as nl
import nonlin.torch
from nonlin.torch import Activation, GatedMLP

NAMES = sorted(set(nn.modules.activation.__all__) - {"MultiheadAttention", "RReLU"})
ARGUMENTS = {
    "CELU": [(0.5,)],
    "ELU": [(), (2,)],
    "GELU": [(), ("tanh",)],
    "GLU": [(), (1,)],
    "Hardshrink": [(1,)],
    "Hardtanh": [(), (-2, 0.5)],
    "LeakyReLU": [(), (-0.3,)],
    "LogSoftmax": [(2,)],
    "PReLU": [(), (4, 0.1)],
    "Softmax": [(-1,), (0,), ()],
    "Softmin": [(1,)],
    "Softplus": [(), (2, 1)],
    "Softshrink": [(), (1,)],
    "Threshold": [(0.5, -2)],
}


def results(module, x):
    y = module(x * 1)
    return y, *torch.autograd.grad((y * y.detach().cos()).sum(), (x, *module.parameters()))


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize("name", NAMES)
def test_counterparts_agree_with_torch_nn(name, device):
    x = 3 * torch.randn(2, 4, 3, 6, dtype=torch.float64, device=device)
    x[0, 0, 0] = torch.tensor([0, 0.5, -1, 1, 6, 25])
    x.requires_grad_()
    can_be_in_place = "inplace" in inspect.signature(getattr(nn, name)).parameters
    for arguments in ARGUMENTS.get(name, [()]):
        theirs = getattr(nn, name)(*arguments).to(x)
        for options in [{}, {"inplace": True}][: 1 + can_be_in_place]:
            ours = getattr(nonlin.torch, name)(*arguments, **options).to(x)
            ours.load_state_dict(theirs.state_dict())
            assert isinstance(ours, type(theirs))
            assert_close(results(ours, x), results(theirs, x))
            assert (ours(y := x.detach().clone()) is y) == bool(options)


def test_counterparts_compile_as_one_graph():
    model = nn.Sequential(*(getattr(nonlin.torch, name)(*ARGUMENTS.get(name, [()])[0]) for name in NAMES))
    x = torch.randn(2, 4, 6)
    each = torch.compile(lambda x: [module(x) for module in model], backend="eager", fullgraph=True)
    assert_close(each(x), [module(x) for module in model])


def test_activation_holds_numbers_buffers_and_parameters(device):
    module = Activation(nl.selu.bind(scale=np.full(3, 2.0)), alpha=nn.Parameter(torch.ones(3))).to(device)
    assert list(module.state_dict()) == ["alpha", "scale"]
    x = torch.randn(4, 3, device=device)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), module):
        y = twin(x)
        y.sum().backward()
        assert_close((y, twin.alpha.grad), (2 * F.elu(x), 2 * x.clamp(max=0).expm1().sum(0)))
    assert_close(Activation("softmax", axis=0)(x), x.softmax(0))
    assert repr(Activation("LeakyReLU", slope=0.2)) == "Activation(leaky_relu, slope=0.2)"
    with pytest.raises(TypeError, match="no parameter 'slop'"):
        Activation(nl.leaky_relu, slop=1)


def eager(mlp, x):
    return mlp.down_proj(F.silu(mlp.gate_proj(x)) * mlp.up_proj(x))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("shape", [(8,), (2, 3, 8), (0, 8)])
def test_gated_mlp_matches_eager(shape, autocast, device):
    mlp, x = GatedMLP(8, 24, bias=True, device=device), torch.randn(shape, device=device, requires_grad=True)
    both = []
    for call in (mlp, lambda x: eager(mlp, x)):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            y = call(x)
        y += 1  # as a residual connection may
        both.append((y, *torch.autograd.grad(y.sum(), (x, *mlp.parameters()))))
    assert_close(*both, **({"rtol": 3e-2, "atol": 3e-2} if autocast else {}))


def test_gated_mlp_passes_gradcheck_to_second_order(device):
    mlp = GatedMLP(2, 3, nl.swiglu.bind(beta=2), device=device, dtype=torch.float64)
    names = [name for name, _ in mlp.named_parameters()]

    def call(x, *weights):
        return torch.func.functional_call(mlp, dict(zip(names, weights, strict=True)), x)

    inputs = (torch.randn(2, 2, dtype=torch.float64, device=device, requires_grad=True), *mlp.parameters())
    assert gradcheck(call, inputs, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(call, inputs)


def hidden_tensors_kept(call, rows=5, hidden=24):
    kept = {}

    def note(x):
        if x.numel() == rows * hidden:
            kept[x.data_ptr()] = x
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        call()
    return len(kept)


def test_gated_mlp_keeps_two_hidden_tensors_where_eager_keeps_four(device):
    mlp, x = GatedMLP(8, 24, device=device), torch.randn(5, 8, device=device, requires_grad=True)
    compiled = torch.compile(mlp, backend="aot_eager", fullgraph=True)
    assert_close(results(compiled, x), results(mlp, x))
    assert [hidden_tensors_kept(lambda f=f: f(x)) for f in (mlp, compiled, lambda x: eager(mlp, x))] == [2, 2, 4]
    mlp.requires_grad_(False)
    assert hidden_tensors_kept(lambda: mlp(x)) == 2


def test_gated_mlp_calls_a_hooked_projection_and_learns_a_parameter():
    mlp, x = GatedMLP(8, 24), torch.randn(5, 8)
    want = mlp(x)
    mlp.down_proj.register_forward_hook(lambda module, args, y: -y)
    assert_close(mlp(x), -want)
    learned = GatedMLP(8, 24, nl.swiglu.bind(beta=nn.Parameter(torch.ones(24))))
    learned(x).sum().backward()
    assert dict(learned.named_parameters())["act_fn.beta"].grad.all()
    with pytest.raises(TypeError, match="gate and an up"):
        GatedMLP(8, 24, nl.gelu)
