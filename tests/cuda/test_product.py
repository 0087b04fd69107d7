"""The activation inside the matrix product, against float64."""

import numpy as np
import pytest
import torch
from torch.nn.functional import linear

import nonlin as nl
from nonlin.catalogue.gates import hidden_values
from nonlin.runtime.cuda import product
from nonlin.targets.triton.product import ProductTile, print_product
from nonlin.torch import GatedMLP

from .checking import assert_close, widened
from .compiling import binary, empty
from .pairs import all_pairs, name_of

SNAKE = nl.gated(nl.activation(lambda x, rate=1.0: x + np.sin(rate * x) ** 2)).bind(rate=0.7)


@pytest.fixture
def fused(monkeypatch, device, set_limits):
    """Gives the list of results that one kernel has computed, on a GPU that any product fills."""
    if device == "cuda" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    results, launch = [], product.gated_product

    def noted(*args):
        y = launch(*args)
        results.extend([] if y is None else [y])
        return y

    monkeypatch.setattr(product, "gated_product", noted)
    set_limits(multiprocessors=1, is_hopper=True)
    return results


def matrices(device, tokens, depth, hidden, dtype=torch.float16):
    x, weights = torch.randn(tokens, depth, device=device), torch.randn(2, hidden, depth, device=device) / depth**0.5
    return x.to(dtype), *weights.to(dtype)


def check_product(f, x, w_gate, w_up):
    assert_close(hidden_values(f, x, w_gate, w_up), f(widened(x) @ widened(w_gate).T, widened(x) @ widened(w_up).T))


@pytest.mark.parametrize(
    ("tokens", "f"),
    all_pairs([200, 3, 40], [nl.swiglu, nl.clamped_swiglu.bind(limit=1.1), SNAKE], [(200, nl.swiglu), (3, nl.swiglu)]),
    ids=name_of,
)
def test_any_gated_activation_and_either_order_in_memory(device, fused, f, tokens):
    for dtype in (torch.float16, torch.bfloat16):
        x, first, second = matrices(device, tokens, 136, 200, dtype)
        check_product(f, x, first, second)
        check_product(f, x[None], second, first)
    assert len(fused) == 4
    nl.relu(x)


def test_other_operands_take_the_usual_route(device, fused):
    x, w_gate, w_up = matrices(device, 200, 72, 200)
    for operands in (
        (x.float(), w_gate.float(), w_up.float()),
        (x[:, 1:65], w_gate[:, :64], w_up[:, :64]),
        (x, w_gate[:-1], w_up[:-1]),
        (x, w_gate.T.contiguous().T, w_up),
        (x, w_gate, w_gate),
        (x, w_gate.clone().requires_grad_(), w_up),
        (x[:0], w_gate, w_up),
    ):
        assert torch.equal(
            hidden_values(nl.swiglu, *operands), nl.swiglu(*(linear(operands[0], w) for w in operands[1:]))
        )
    assert not fused


def test_layers_fuse_when_gate_and_up_are_not_kept(device, fused):
    layer, x = GatedMLP(64, 256, device=device, dtype=torch.float16), torch.randn(2, 100, 64, device=device).half()
    want = layer(x)
    gradients = torch.autograd.grad(want.sum(), list(layer.parameters()))
    assert not fused
    layer.recompute = True
    torch.testing.assert_close(torch.autograd.grad(layer(x).sum(), list(layer.parameters())), gradients)
    with torch.no_grad():
        for got in (layer(x), nl.gated_mlp(x, *layer.parameters())):
            torch.testing.assert_close(got, want, rtol=2e-3, atol=2e-3)
    assert len(fused) == 3


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(3000, 576, 1536), (1024, 2048, 8192), (8, 2048, 8192)])
def test_full_sizes_in_a_graph(sizes):
    x, *weights = matrices("cuda", *sizes, torch.bfloat16)
    check_product(nl.geglu, x[-9:], *weights)
    hidden_values(nl.geglu, x, *weights)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = hidden_values(nl.geglu, x, *weights)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(
        y.float(), nl.geglu(*(linear(x.float(), w.float()) for w in weights)), rtol=0.02, atol=0.02
    )


def test_it_uses_hoppers_matrix_units_and_spills_nothing():
    program = nl.swiglu.resolve([empty(1)] * 2, {})[0].program
    found = binary(print_product(program, "bfloat16", ProductTile(128, 128, 64, 8, 3, is_up_first=False)))
    assert found.count("HGMMA") and found.count("UTMALDG") and not found.local_bytes
