"""One short run of each PyTorch flow in the manual, against PyTorch's own functions. `make test-versions` runs this."""

import copy
import logging
import subprocess
import sys

import numpy as np
import onnx.reference
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close
from torchscript import needs_torchscript

import nonlin as nl
import nonlin.torch

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")]
LOOSELY = {"rtol": 1e-4, "atol": 1e-5}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    torch.compiler.reset()


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nonlin.torch.RMSNorm(8), nonlin.torch.GatedMLP(8, 16)

    def forward(self, x):
        return nl.log_softmax(nl.gelu(x + self.mlp(self.norm(x))))

    def reference(self, x):
        h, mlp = F.rms_norm(x, (8,), self.norm.weight), self.mlp
        return F.log_softmax(F.gelu(x + mlp.down_proj(F.silu(mlp.gate_proj(h)) * mlp.up_proj(h))), -1)


def with_gradient(function, x):
    x = x.clone().requires_grad_()
    y = function(x)
    return y, *torch.autograd.grad(y.square().sum(), x)


def test_no_probe_of_an_internal_fails():
    """A failed probe costs only speed, so no other test would show it."""
    script = f"""
import logging, torch, nonlin.torch
logging.basicConfig()
logging.getLogger("nonlin").setLevel({logging.INFO})
model = nonlin.torch.GatedMLP(8, 16)
for run in (model, model, model, torch.compile(model, backend="aot_eager")):
    nonlin.softmax(run(torch.ones(2, 8))).square().sum().backward()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "INFO:nonlin" not in result.stderr


def test_repeated_calls_and_function_transforms():
    block, x = Block(), torch.randn(3, 8)
    for _ in range(3):
        assert_close(with_gradient(block, x), with_gradient(block.reference, x), **LOOSELY)
    assert_close(torch.func.vmap(torch.func.jacfwd(nl.softmax))(x), nl.softmax.jacobian(x))
    assert torch.autograd.gradgradcheck(nl.swiglu, [x.double().requires_grad_() for x in torch.randn(2, 4)])
    with torch.inference_mode():
        assert_close(nl.gelu(x.bfloat16()), F.gelu(x).bfloat16(), rtol=0.05, atol=1e-3)


def test_inductor_compiles_one_graph_for_any_size():
    block = Block()
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    for x in (torch.randn(3, 8), torch.randn(5, 8)):
        assert_close(with_gradient(compiled, x), with_gradient(block.reference, x), **LOOSELY)


@pytest.mark.parametrize("strict", [False, True])
def test_export_saves_loads_and_decomposes(strict, tmp_path):
    block, x = Block(), torch.randn(3, 8)
    program = torch.export.export(block, (x,), strict=strict)
    torch.export.save(program, tmp_path / "block.pt2")
    loaded = torch.export.load(tmp_path / "block.pt2").module()
    assert_close(with_gradient(loaded, x), with_gradient(block.reference, x), **LOOSELY)
    plain = program.run_decompositions()
    assert not [node for node in plain.graph.nodes if "nonlin" in str(node.target)]
    assert_close(plain.module()(x), block.reference(x), **LOOSELY)


def test_onnx():
    block, x = Block().eval(), torch.randn(3, 8)
    model = torch.onnx.export(block, (x,), dynamo=True, verbose=False).model_proto
    onnx.checker.check_model(model, full_check=True)
    (y,) = onnx.reference.ReferenceEvaluator(model).run(None, {model.graph.input[0].name: x.numpy()})
    np.testing.assert_allclose(y, block.reference(x).detach(), **LOOSELY)


@pytest.mark.parametrize(
    "trace",
    [
        pytest.param(lambda model, x: torch.fx.symbolic_trace(model), id="fx"),
        pytest.param(lambda model, x: torch.jit.trace(model, x), id="jit", marks=needs_torchscript),
    ],
)
def test_tracers(trace):
    block, x = Block(), torch.randn(3, 8)
    assert_close(with_gradient(trace(block, torch.randn(2, 8)), x), with_gradient(block.reference, x), **LOOSELY)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_patched_model_trains_without_its_logits(is_compiled):
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 40, "num_attention_heads": 2}
    original = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, use_cache=False, **sizes))
    patched, tokens = copy.deepcopy(original), torch.randint(50, (2, 6))
    assert "model.layers.0.mlp" in nonlin.torch.patch(patched, fuse_loss=True, recompute=True).replaced
    run = torch.compile(patched, backend="aot_eager", fullgraph=True) if is_compiled else patched
    got, want = run(tokens, labels=tokens), original(tokens, labels=tokens)
    assert got.logits is None
    assert_close(got.loss, want.loss)
    gradients = [torch.autograd.grad(y.loss, list(m.parameters())) for y, m in ((got, patched), (want, original))]
    assert_close(*gradients, **LOOSELY)
