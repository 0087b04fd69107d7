"""A patched model works wherever the original did."""

import copy
import gc
import inspect
import io
import weakref
from contextlib import nullcontext

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from captum.attr import DeepLift
from tiny_models import SMALL, assert_alike, our_nodes
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torchscript import needs_torchscript
from transformers import LlamaConfig, activations
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from nonlin.frontends.pytorch import internals
from nonlin.torch import GatedMLP, checkpointing, patch

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def gated_layer(width=16, hidden=40, **options):
    return LlamaMLP(LlamaConfig(**SMALL | {"hidden_size": width, "intermediate_size": hidden}, **options))


def both(**options):
    """A small model, and a patched twin."""
    parts = LlamaRMSNorm(16), gated_layer(), nn.GELU(), nn.Linear(16, 16), activations.NewGELUActivation()
    ours = copy.deepcopy(theirs := nn.Sequential(*parts, nn.RMSNorm(16)))
    assert patch(ours, **options).replaced == ["0", "1", "2", "4", "5"]
    return ours, theirs


def results(model, x=None, call=None):
    x = (torch.linspace(-2, 2, 48).view(3, 16).sin() if x is None else x).detach().requires_grad_()
    y = (call or model)(x)
    return y, *torch.autograd.grad(y, (x, *model.parameters()), torch.arange(y.numel()).cos().view_as(y).to(y))


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_types_signatures_and_state_stay_and_undo_restores_everything():
    model = nn.Sequential(shared := nn.SiLU(), gated_layer(), shared)
    before = [(type(module), inspect.signature(module.forward), dict(vars(module))) for module in model.modules()]
    keys, text, report = list(model.state_dict()), repr(model), patch(model)
    assert report.replaced == ["0", "1", "2"] and (keys, text) == (list(model.state_dict()), repr(model))
    assert [(type(module), inspect.signature(module.forward)) for module in model.modules()] == [x[:2] for x in before]
    again = patch(model)
    again.undo()
    assert not again.replaced and our_nodes(model(torch.ones(16, requires_grad=True))) == 3
    report.undo()
    assert [vars(module) for module in model.modules()] == [x[2] for x in before]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
@pytest.mark.parametrize("recompute", [False, True])
def test_copies_are_patched_and_have_their_own_weights(duplicate, recompute):
    ours, theirs = both(recompute=recompute)
    count, twin = our_nodes(results(ours)[0]), duplicate(ours)
    nn.init.zeros_(ours[1].up_proj.weight)
    assert_alike(got := results(twin), results(theirs))
    assert our_nodes(got[0]) == count


@pytest.mark.parametrize("duplicate", [copy.copy, lambda module: module._replicate_for_data_parallel()])
def test_shallow_copies_and_replicas_use_their_own_children(duplicate):
    module, other = gated_layer(), gated_layer()
    patch(module)
    twin = duplicate(module)
    twin._modules = other._modules
    del module
    assert_alike(got := results(other, call=twin), results(other))
    assert our_nodes(got[0])


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_data_parallel():
    ours, theirs = (model.cuda() for model in both())
    x = torch.randn(6, 16, device="cuda")
    assert_alike(results(nn.DataParallel(ours, [0, 0]), x), results(theirs, x))


def test_a_dropped_model_is_freed_at_once():
    ours, _ = both()
    results(ours)
    weight = weakref.ref(ours[1].up_proj.weight)
    gc.disable()
    try:
        del ours
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda model: torch.jit.script(model), marks=needs_torchscript),
        torch.fx.symbolic_trace,
        pytest.param(lambda model: torch.jit.trace(model, torch.randn(3, 16)), marks=needs_torchscript),
        lambda model: torch.export.export(model, (torch.randn(3, 16),)).module(),
        lambda model: torch.export.export(model, (torch.randn(3, 16),), strict=True).module(),
        lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
    ],
    ids=["script", "fx", "trace", "export", "strict export", "compile"],
)
def test_compilers_and_tracers(convert, recompute):
    torch.compiler.reset()
    ours, theirs = both(recompute=recompute)
    converted = convert(ours)
    assert_alike(results(converted), results(theirs))
    assert "nonlin" not in str(getattr(converted, "inlined_graph", getattr(converted, "code", ""))).partition("#")[0]
    assert our_nodes(results(ours)[0])


def test_layers_share_one_compilation():
    torch.compiler.reset()
    graphs, layers = [], [both()[0] for _ in range(3)]

    def backend(graph, inputs):
        return graphs.append(graph) or graph

    for model in layers:
        model[1].forward = torch.compile(model[1].forward, backend=backend, fullgraph=True)
        assert_alike([model[1](x := torch.ones(2, 16))], [LlamaMLP.forward(model[1], x)])
    assert len(graphs) == 1


def test_transforms_and_second_derivatives():
    ours, theirs = (model.double() for model in both(recompute=True))
    x = torch.randn(16, dtype=torch.float64)
    for transform in (
        lambda f: torch.func.jacfwd(f)(x),
        lambda f: torch.autograd.functional.hessian(lambda x: f(x).cos().sum(), x),
        lambda f: torch.autograd.functional.jacobian(f, x, vectorize=True),
    ):
        assert_close(transform(ours), transform(theirs))


@pytest.mark.filterwarnings("ignore")
def test_deep_lift_finds_activations_by_their_type():
    ours = nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1), nn.Sigmoid())
    theirs, x = copy.deepcopy(ours), 3 * torch.randn(4, 2)
    assert patch(ours).replaced == ["3", "5"]
    assert_close(DeepLift(ours).attribute(x), DeepLift(theirs).attribute(x))


@pytest.mark.filterwarnings("ignore")
def test_fusion_and_static_quantisation():
    quantization = torch.ao.quantization
    parts = nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.ReLU(), nn.ELU(), nn.Sigmoid()
    ours = nn.Sequential(quantization.QuantStub(), *parts, quantization.DeQuantStub()).eval()
    theirs, x, outputs = copy.deepcopy(ours), torch.randn(1, 2, 3, 3), []
    patch(ours)
    for model in (ours, theirs):
        model = quantization.fuse_modules(model, ["1", "2", "3"])
        model.qconfig = quantization.default_qconfig
        (model := quantization.prepare(model))(x)
        outputs.append(quantization.convert(model)(x))
    assert_close(*outputs)


@pytest.mark.filterwarnings("ignore")
def test_dynamic_quantisation():
    ours, theirs = (torch.ao.quantization.quantize_dynamic(model[1], {nn.Linear}) for model in both())
    assert_alike([ours(x := torch.randn(3, 16))], [theirs(x)], 2e-2)


@pytest.mark.filterwarnings("ignore")
def test_inputs_that_are_not_dense_floats_get_the_original():
    class Tagged(torch.Tensor):
        pass

    squared, tanh = activations.ReLUSquaredActivation(), nn.Tanh()
    patch(nn.ModuleList([squared, tanh]))
    assert squared(torch.tensor([16_777_217])).tolist() == [16_777_217**2]
    for x in (
        torch.tensor([1 + 2j]),
        torch.tensor([True]),
        torch.tensor(0.5),
        torch.ones(0, 3),
        torch.eye(2).to_sparse(),
        torch.ones(2, device="meta"),
        torch.ones(2).as_subclass(Tagged),
    ):
        y = tanh(input=x)
        assert type(y) is type(x)
        assert_close(y, torch.tanh(x))
    assert tanh(torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])).is_nested


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_dtypes_under_autocast_are_the_originals(half, device):
    modules = [activations.ACT2FN[name] for name in activations.ACT2CLS]
    modules += [gated_layer(hidden_act=name) for name in ("silu", "relu2", "gelu_new")]
    modules += [
        nn.Softmax(-1),
        nn.LogSoftmax(-1),
        nn.Softplus(),
        nn.RMSNorm(16),
        LlamaRMSNorm(16),
        LlamaRMSNorm(16).to(half),
    ]
    theirs = nn.ModuleList(modules).to(device)
    patch(ours := copy.deepcopy(theirs))
    for x in (2 * torch.randn(3, 16, device=device, dtype=dtype) for dtype in (torch.float32, half)):
        for pair in zip(ours, theirs, strict=True):
            got, want = (results(module, x, torch.autocast(device, half)(module)) for module in pair)
            assert_alike(got, want, 5e-2)
    if device == "cuda":  # its square is beyond float16
        squared = ours[list(activations.ACT2CLS).index("relu2")]
        assert torch.autocast(device, half)(squared)(torch.full((1,), 512, dtype=half, device=device)) == 512**2


def test_hooks_from_before_and_after_patching_run():
    mlp, seen, x = gated_layer(), [], torch.randn(3, 16, requires_grad=True)
    mlp.register_forward_hook(lambda module, args, y: seen.append(y))
    patch(mlp, recompute=True)
    for part in (mlp.act_fn, mlp.gate_proj, mlp.up_proj, mlp.down_proj):
        with part.register_forward_hook(lambda module, args, y: seen.append(None) or y * 0):
            mlp(x).sum().backward()
        assert not seen.pop().any() and [seen.pop()] == [None] and not seen
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: seen.append(module)):
        mlp(x=x)
    assert seen[:4] == [mlp.gate_proj, mlp.act_fn, mlp.up_proj, mlp.down_proj]


def test_undo_beneath_another_librarys_wrapper():
    module, x = nn.GELU(), torch.ones(2, requires_grad=True)
    report = patch(module)
    add_hook_to_module(module, ModelHook())
    assert our_nodes(module(x)) and our_nodes(copy.deepcopy(module)(x))
    report.undo()
    assert not our_nodes(module(x))


def _hook(part):
    return lambda mlp: getattr(mlp, part).register_forward_hook(lambda *_: None)


@pytest.mark.parametrize(
    "watcher", [_hook("act_fn"), _hook("down_proj"), _hook("up_proj"), lambda _: FlopCounterMode(display=False)]
)
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("kind", ["patched", "GatedMLP"])
def test_checkpointing_while_hooks_come_and_go(kind, recompute, watcher):
    """All tensors are 4 by 4, so that a mix-up gives wrong gradients and no error."""
    theirs, x = gated_layer(4, 4), torch.randn(4, 4, requires_grad=True)
    ours = GatedMLP(4, 4) if kind == "GatedMLP" else copy.deepcopy(theirs)
    ours.load_state_dict(theirs.state_dict())
    patch(ours, recompute=recompute)
    want = torch.autograd.grad(theirs(theirs(x)).sum() * 2, (x, *theirs.parameters()))
    for in_backward in (False, True):
        ours.zero_grad()
        x.grad = None
        with watcher(ours):
            watched = checkpoint(lambda x: ours(ours(x)), x, use_reentrant=False)
        unwatched = checkpoint(lambda x: ours(checkpoint(ours, x, use_reentrant=False)), x, use_reentrant=False)
        with watcher(ours) if in_backward else nullcontext():
            (watched + unwatched).sum().backward()
        assert_alike([x.grad, *[weight.grad for weight in ours.parameters()]], want)
    assert our_nodes(unwatched)


@pytest.mark.parametrize("recompute", [False, True])
def test_selective_checkpointing(recompute):
    ours, theirs = both(recompute=recompute)

    def contexts():
        return torch.utils.checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.mm.default])

    got = results(ours, call=lambda x: checkpoint(ours, x, use_reentrant=False, context_fn=contexts))
    assert_alike(got, results(theirs))


@needs_torchscript
def test_torchscript_is_left_alone():
    report = patch(torch.jit.trace(gated_layer(), torch.ones(16)))
    assert (report.replaced, report.skipped) == ([], {"": "it is TorchScript"})


def test_recomputing_never_changes_the_live_module():
    """Another thread may be running it during the backward pass."""
    mlp, x, seen = gated_layer(), torch.randn(3, 16, requires_grad=True), []

    class Watcher(nn.Linear):
        def forward(self, x):
            seen.append((type(mlp.gate_proj), id(vars(mlp)), mlp.training, self.training))
            return super().forward(x)

    mlp.up_proj = Watcher(16, 40)
    nn.utils.parametrizations.weight_norm(mlp.gate_proj)
    want = results(mlp, x)
    patch(mlp, recompute=True)
    got = results(mlp, x, lambda x: (mlp(x), mlp.eval())[0])
    assert_alike(got, want)
    live = type(mlp.gate_proj), id(vars(mlp))
    assert seen == [(*live, True, True), (*live, True, True), (*live, False, True)]


def test_a_layer_whose_part_another_library_has_wrapped_runs_once():
    mlp, calls = gated_layer(), []
    patch(mlp, recompute=True)
    mlp.up_proj.forward = lambda x: calls.append(1) or nn.Linear.forward(mlp.up_proj, x)
    assert our_nodes(results(mlp)[0]) and calls == [1]


@pytest.mark.parametrize("probe", ["checkpointing", "_mode_switches"])
@pytest.mark.parametrize("kind", ["patched", "GatedMLP"])
def test_results_stay_right_without_pytorchs_private_names(kind, probe, monkeypatch):
    theirs = gated_layer(16, 16)
    ours = GatedMLP(16, 16) if kind == "GatedMLP" else copy.deepcopy(theirs)
    ours.load_state_dict(theirs.state_dict())
    patch(ours, recompute=True)
    monkeypatch.setattr(checkpointing if probe == "checkpointing" else internals, probe, lambda: None)

    def hooked_for_the_first_pass(x):
        with _hook("act_fn")(ours):
            return checkpoint(ours, x, use_reentrant=False)

    for call in (ours, hooked_for_the_first_pass):
        assert_alike(results(ours, call=call), results(theirs))
