import copy
import inspect
import pickle
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tiny_models import kept_sizes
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


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *[("RMSNorm", arguments) for arguments in [(6,), ((3, 6), 0.1), (6, 0.1, False)]],
        *[("LayerNorm", arguments) for arguments in [(6,), ((3, 6), 0.1), (6, 0.1, False), (6, 0.1, True, False)]],
    ],
)
def test_norms_agree_with_torch_nn(name, arguments, device):
    theirs, ours = (getattr(home, name)(*arguments).to(device) for home in (nn, nonlin.torch))
    for weight in theirs.parameters():
        nn.init.normal_(weight)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 3, 6, device=device, requires_grad=True)
    assert_close(results(ours, x), results(theirs, x))
    with warnings.catch_warnings(action="ignore"), torch.autocast(device, torch.bfloat16):
        assert ours(x.bfloat16()).dtype == theirs(x.bfloat16()).dtype
    with pytest.raises(RuntimeError, match="shape ends in"):
        ours(x[..., :1])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(5,), (4, 5), (4, 5, 3)])
def test_the_loss_agrees_with_torch_nn(shape, reduction, device):
    x, axis = torch.randn(shape, device=device, requires_grad=True), min(len(shape) - 1, 1)
    options = {"weight": torch.rand(5), "reduction": reduction, "label_smoothing": 0.1}
    theirs, ours = (home.CrossEntropyLoss(**options).to(device) for home in (nn, nonlin.torch))
    for target in (torch.rand_like(x).argmax(axis), torch.rand_like(x).softmax(axis)):
        assert_close(*[(y := f(x, target), torch.autograd.grad(y.square().sum(), x)) for f in (ours, theirs)])


def test_counterparts_compile_as_one_graph():
    model = nn.Sequential(*(getattr(nonlin.torch, name)(*ARGUMENTS.get(name, [()])[0]) for name in NAMES))
    x = torch.randn(2, 4, 6)
    each = torch.compile(lambda x: [module(x) for module in model], backend="eager", fullgraph=True)
    assert_close(each(x), [module(x) for module in model])


def test_fx_traces_every_counterpart():
    modules = [getattr(nonlin.torch, name)(*ARGUMENTS.get(name, [()])[-1]) for name in NAMES]
    x, labels = torch.randn(2, 4, 6), torch.randint(4, (2, 6))
    for module in (*modules, nonlin.torch.RMSNorm(6), nonlin.torch.LayerNorm(6)):
        assert_close(torch.fx.symbolic_trace(module)(x), module(x))
    loss = nonlin.torch.CrossEntropyLoss()
    assert_close(torch.fx.symbolic_trace(loss)(x, labels), loss(x, labels))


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


@pytest.mark.parametrize(("bias", "recompute"), [(True, False), (True, True), (False, True)])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("shape", [(8,), (2, 3, 8), (0, 8)])
def test_gated_mlp_matches_eager(shape, autocast, bias, recompute, device):
    mlp = GatedMLP(8, 24, bias=bias, recompute=recompute, device=device)
    x = torch.randn(shape, device=device, requires_grad=True)
    both = []
    for call in (mlp, lambda x: eager(mlp, x)):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            y = call(x)
        y += 1  # as a residual connection may
        both.append((y, *torch.autograd.grad(y.sum(), (x, *mlp.parameters()))))
    assert_close(*both, **({"rtol": 3e-2, "atol": 3e-2} if autocast else {}))


@pytest.mark.parametrize("recompute", [False, True])
def test_gated_mlp_passes_gradcheck_to_second_order(recompute, device):
    mlp = GatedMLP(2, 3, nl.swiglu.bind(beta=2), recompute=recompute, device=device, dtype=torch.float64)
    names = [name for name, _ in mlp.named_parameters()]

    def call(x, *weights):
        return torch.func.functional_call(mlp, dict(zip(names, weights, strict=True)), x)

    inputs = (torch.randn(2, 2, dtype=torch.float64, device=device, requires_grad=True), *mlp.parameters())
    assert gradcheck(call, inputs, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(call, inputs)


@pytest.mark.parametrize("recompute", [False, True])
def test_gated_mlp_takes_an_activation_along_the_row(recompute):
    centred = nl.activation(lambda gate, up: (gate - gate.mean(-1, keepdims=True)) * up)
    mlp, x = GatedMLP(2, 3, centred, recompute=recompute, dtype=torch.float64), torch.randn(2, 2, dtype=torch.float64)
    assert gradcheck(mlp, x.requires_grad_())


def hidden_tensors_kept(call):
    return kept_sizes(call).count(5 * 24)


def test_gated_mlp_keeps_two_hidden_tensors_where_eager_keeps_four(device):
    mlp, x = GatedMLP(8, 24, device=device), torch.randn(5, 8, device=device, requires_grad=True)
    compiled = torch.compile(mlp, backend="aot_eager", fullgraph=True)
    assert_close(results(compiled, x), results(mlp, x))
    assert [hidden_tensors_kept(lambda f=f: f(x)) for f in (mlp, compiled, lambda x: eager(mlp, x))] == [2, 2, 4]
    mlp.recompute = True
    assert [hidden_tensors_kept(lambda f=f: f(x)) for f in (mlp, compiled)] == [0, 0]
    mlp.requires_grad_(False).recompute = False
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


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    "beta", [[1.0, 2.0, 3.0], (1, 2, 3), [2.0], np.float32(2), np.array([1.0, 2.0, 3.0])], ids=repr
)
def test_gated_mlp_takes_any_kind_of_parameter(beta, recompute):
    mlp, x = GatedMLP(4, 3, nl.swiglu.bind(beta=beta), recompute=recompute), torch.randn(5, 4, requires_grad=True)
    gate = mlp.gate_proj(x)
    want = mlp.down_proj(gate * torch.sigmoid(torch.tensor(beta).float() * gate) * mlp.up_proj(x))
    assert_close(*[(y, torch.autograd.grad(y.square().sum(), (x, *mlp.parameters()))) for y in (mlp(x), want)])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_the_binary_loss_agrees_with_torch_nn(reduction, device):
    x, target = torch.randn(4, 5, device=device, requires_grad=True), torch.rand(4, 5, device=device)
    for options in ({}, {"weight": torch.rand(4, 1), "pos_weight": 3 * torch.rand(5)}):
        theirs, ours = (
            home.BCEWithLogitsLoss(reduction=reduction, **options).to(device) for home in (nn, nonlin.torch)
        )
        assert isinstance(ours, type(theirs)) and list(ours.state_dict()) == list(theirs.state_dict())
        for loss in (ours, torch.fx.symbolic_trace(ours)):
            assert_close(*[(y := f(x, target), torch.autograd.grad(y.square().sum(), x)) for f in (loss, theirs)])
    with pytest.raises(ValueError, match="target's shape"):
        ours(x, target[0])


def test_activation_takes_a_plain_function_and_values_for_its_inputs(device):
    def formula(weight, x, shift, beta=1.0):
        return weight * torch.tanh(beta * x + shift)

    module = Activation(formula, weight=nn.Parameter(torch.rand(3)), shift=0.5, beta=2.0).to(device)
    assert (
        list(module.state_dict()) == ["weight"] and repr(module) == "Activation(formula, shift=0.5, beta=2.0, weight)"
    )
    x = torch.randn(4, 3, device=device, requires_grad=True)
    want = (y := formula(module.weight, x, 0.5, 2.0)), *torch.autograd.grad(y.sum(), (x, module.weight))
    for twin in (module, pickle.loads(pickle.dumps(module)), torch.compile(module, backend="eager", fullgraph=True)):
        assert_close(((y := twin(x)), *torch.autograd.grad(y.sum(), (x, twin.weight))), want)
    with pytest.raises(TypeError, match=r"takes the inputs \(x\), but got 2"):
        module(x, x)
    assert_close(Activation(lambda x: x * torch.sigmoid(x))(x), F.silu(x))


@pytest.mark.parametrize("function", [torch.tanh, F.silu, F.gelu, F.leaky_relu, nn.ELU(2.0), nn.Softmax(-1)])
def test_activation_takes_pytorchs_own_functions(function):
    x = torch.linspace(-3, 3, 8).view(2, 4)
    module = Activation(function)
    assert_close(module(x), function(x))
    assert_close(pickle.loads(pickle.dumps(module))(x), function(x))


def test_activation_takes_ufuncs_and_freezes_no_parameter():
    x = torch.linspace(-3, 3, 8)
    assert_close(Activation(np.tanh)(x), x.tanh())
    assert_close(Activation(np.logaddexp)(x, -x), torch.logaddexp(x, -x))
    with pytest.raises(nl.FormulaError):
        Activation(nn.PReLU())
