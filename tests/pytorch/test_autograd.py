import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nonlin as nl


@nl.activation
def telu(x, beta=1.0):
    return x * np.tanh(np.exp(beta * x))


def leaf(*shape, device="cpu", dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, device=device, requires_grad=True)


def saved_by(call):
    """The tensors that a call keeps for its backward pass, and its result."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        return saved, call()


@pytest.mark.parametrize("name", [name for name in nl.names() if name != "sample"])
def test_every_function_passes_gradcheck_to_second_order(name, device):
    f = nl.get(name)
    inputs = [leaf(2, 3, device=device) for _ in range(2 if name == "prelu" else len(f.inputs))]
    if f in (nl.logit, nl.log1mexp, nl.softplus_inverse):  # into their domains
        inputs = [x.detach().sigmoid().requires_grad_() for x in inputs]
    assert gradcheck(f, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(f, inputs, fast_mode=True)


CALLS = {
    "user's": (telu, [(2, 3), ()]),
    "channel slopes": (nl.prelu, [(2, 3, 2), (3, 1)]),
    "broadcast gate": (nl.swiglu, [(3,), (2, 1), (1,)]),
    "relu": (nl.relu, [(5,)]),
    "packed": (lambda x: nl.geglu.packed(x, layout="interleaved"), [(2, 4)]),
    "packed, gate last": (lambda x: nl.glu.packed(x, layout="gate_last"), [(2, 4)]),
    "scale and bias": (lambda x, s, b: nl.softmax(x, 0, scale=s, bias=b), [(3, 2), (), (3, 1)]),
    "mask": (lambda x: nl.log_softmax(x, where=np.array([True, False, True]))[:, ::2], [(2, 3)]),
    "scattered rows": (lambda x: nl.logsumexp(x, (0, 2)), [(2, 3, 2)]),
    "derivative": (nl.silu.derivative, [(4,)]),
    "vjp": (nl.softmax.vjp, [(2, 3), (2, 3)]),
    "in place": (lambda x: nl.silu(y := x * 2, out=y), [(4,)]),
    "relu in place on a view": (lambda x: (nl.relu(v := (y := x * 2)[1:], out=v), y)[1], [(5,)]),
    "overlapping out": (lambda x: (nl.tanh((y := x * 2)[1:], out=y[:-1]), y)[1], [(5,)]),
}


@pytest.mark.parametrize("name", CALLS)
def test_parameters_axes_and_layouts_pass_gradcheck_in_every_mode(name, device):
    call, shapes = CALLS[name]
    inputs = [leaf(*shape, device=device) for shape in shapes]
    assert gradcheck(call, inputs, check_forward_ad=True, check_batched_grad=True, check_batched_forward_grad=True)
    assert gradgradcheck(call, inputs, check_fwd_over_rev=True, check_batched_grad=True, fast_mode=True)


def test_forward_mode(device):
    x, dx = torch.randn(2, 50, device=device)
    with forward_ad.dual_level():
        got, want = (forward_ad.unpack_dual(f(forward_ad.make_dual(x, dx))).tangent for f in (nl.mish, F.mish))
    assert_close(got, want)


PAIRS = {
    "gelu": (nl.gelu, F.gelu),
    "softmax": (lambda x: nl.softmax(x, 0), lambda x: x.softmax(0)),
    "logsumexp": (lambda x: nl.logsumexp(x, None), lambda x: x.flatten().logsumexp(0)),
    "swiglu": (lambda x: nl.swiglu(x, x[0]), lambda x: F.silu(x) * x[0]),
    "packed": (lambda x: nl.glu.packed(x, layout="gate_last"), lambda x: x[..., :2] * x[..., 2:].sigmoid()),
}
TRANSFORMS = {
    "vmap": lambda f: func.vmap(f, in_dims=1, out_dims=-1),
    "vmap twice": lambda f: lambda x: func.vmap(func.vmap(f, 2))(x[None].expand(2, -1, -1, -1).mT),
    "grad": lambda f: func.grad(lambda x: f(x).square().sum()),
    "per-sample grad": lambda f: func.vmap(func.grad(lambda x: f(x).square().sum())),
    "jacrev": func.jacrev,
    "jacfwd": func.jacfwd,
    "hessian": lambda f: func.hessian(lambda x: f(x).square().sum()),
    "forward twice": lambda f: func.jacfwd(func.jacfwd(f)),
    "functionalize": func.functionalize,
    "vectorised jacobian": lambda f: lambda x: torch.autograd.functional.jacobian(f, x, vectorize=True),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", PAIRS)
def test_torch_func(name, transform, device):
    x = torch.randn(2, 2, 4, dtype=torch.float64, device=device)
    ours, theirs = (TRANSFORMS[transform](f)(x) for f in PAIRS[name])
    assert_close(ours, theirs)


def test_vmap_over_a_parameter_of_lower_rank(device):
    x, slopes = torch.randn(3, 4, device=device), torch.rand(4, device=device)
    want = torch.stack([F.leaky_relu(x, float(slope)) for slope in slopes])
    assert_close(func.vmap(lambda slope: nl.prelu(x, slope))(slopes), want)


def test_a_parameter_gradient_is_summed_in_float32_from_unrounded_terms(device):
    x = torch.randn(64, 1000, device=device).bfloat16()
    beta = torch.ones(64, 1, device=device, requires_grad=True)
    y = nl.swish(x, beta)
    y.backward(torch.ones_like(y))
    wide = x.double()
    assert y.dtype == torch.bfloat16
    assert_close(beta.grad, (wide**2 * wide.sigmoid() * (-wide).sigmoid()).sum(1, True).float(), rtol=1e-5, atol=0)


def test_autocast(device):
    layer, slope, x = torch.nn.Linear(8, 8).to(device), leaf(8, device=device, dtype=torch.float32), torch.randn(4, 8)
    results = []
    for f in (nl.prelu, F.prelu):
        with torch.autocast(device, torch.bfloat16):
            y = f(layer(x.to(device)), slope)
        results.append((y, *torch.autograd.grad(y.sum(), (layer.weight, slope))))
    assert_close(*results, rtol=2e-2, atol=2e-2)


def test_inference_mode(device):
    with torch.inference_mode():
        x = torch.randn(9, device=device)
        want = F.silu(x)
        assert nl.silu(leaf(3, device=device)).grad_fn is None
        assert_close(nl.silu(x, out=x), want)
    assert_close(nl.relu(x), F.relu(want))
    with pytest.raises(RuntimeError, match="inference tensor"):
        nl.relu(x, out=x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, device):
    x, y = leaf(3, 8, device=device), leaf(3, 8, device=device)
    checkpoint(lambda x: nl.swiglu(nl.relu(x), x), x, use_reentrant=reentrant).backward(y.detach())
    assert_close(x.grad, torch.autograd.grad(F.silu(F.relu(x)) * x, x, y)[0])


def test_backward_twice_overwrites_nothing(device):
    gate, up, dy = (leaf(4, 33, device=device) for _ in range(3))
    before = [x.detach().clone() for x in (gate, up, dy)]
    y = nl.swiglu(gate, up)
    first = torch.autograd.grad(y, (gate, up), dy, retain_graph=True)
    assert_close(torch.autograd.grad(y, (gate, up), dy), first, rtol=0, atol=0)
    assert_close([gate, up, dy], before, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="second time"):
        y.sum().backward()


def test_backward_keeps_only_what_it_reads(device):
    gate, up = leaf(8, device=device), leaf(8, device=device)

    def kept(call):
        return [x.data_ptr() for x in saved_by(call)[0]]

    assert kept(lambda: nl.swiglu(gate, up)) == [gate.data_ptr(), up.data_ptr()]
    assert kept(lambda: nl.swiglu(gate.detach(), up)) == [gate.data_ptr()]
    assert kept(lambda: nl.identity(gate)) == []
    saved, y = saved_by(lambda: nl.relu(gate))
    assert [x.data_ptr() for x in saved] == [y.data_ptr()]


def test_out_bumps_the_version(device):
    x = leaf(5, device=device)
    y = x.exp()
    with torch.no_grad():
        nl.relu(torch.ones_like(x), out=y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_out_replaces_the_history_of_what_it_overwrites(device):
    x, z = leaf(5, device=device), leaf(5, device=device)
    for source in (z, z.detach()):
        y = nl.tanh(source, out=x * 2)
        assert_close(torch.autograd.grad(y.sum() + x.sum(), x)[0], torch.ones_like(x))


def test_a_leaf_is_refused_as_out_before_it_is_written(device):
    x = leaf(5, device=device)
    before = x.detach().clone()
    for out in (x, x[:]):
        with pytest.raises(RuntimeError, match="leaf Variable"):
            nl.sigmoid(x, out=out)
    assert torch.equal(x, before)


def test_hard_gradients(device):
    def slope(f, values, pick=...):
        x = torch.tensor(values, device=device, requires_grad=True)
        return torch.autograd.grad(f(x)[pick].sum(), x)[0].tolist()

    assert slope(nl.sigmoid, [20.0, 0.0]) == pytest.approx([2.0612e-9, 0.25], rel=1e-4, abs=0)
    assert slope(nl.tanh, [10.0]) == pytest.approx([8.2446e-9], rel=1e-4, abs=0)
    assert slope(nl.log_softmax, [0.0, -18.0], 0)[0] == pytest.approx(1.5230e-8, rel=1e-4, abs=0)
    assert slope(nl.elu, [100.0]) == slope(nl.gelu_tanh, [1e20]) == [1]
    assert slope(nl.softmax, [-np.inf, -np.inf], 0) == [0, 0]
    np.testing.assert_equal(slope(nl.relu, [-1.0, 0.0, 1e-45, np.nan]), [0, 0, 1, np.nan])
