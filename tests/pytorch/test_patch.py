"""What `patch` recognises, and what it leaves."""

import copy
import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from tiny_models import SMALL, assert_alike, our_nodes
from torch import nn
from torch.testing import assert_close
from transformers import LlamaConfig, activations
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

import nonlin as nl
import nonlin.torch
from nonlin.torch import Activation, patch


def results(module, x):
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    y = module(x * 1)
    learned = [weight for weight in module.parameters() if weight.requires_grad]
    return y, *torch.autograd.grad(y, (x, *learned), torch.randn_like(y), materialize_grads=True)


def check(module, x, *, is_ours=True, **options):
    want, report = results(module, x), patch(module, **options)
    got = results(module, x)
    assert_alike(got, want, 1e-9 if x.dtype == torch.float64 else 2e-5)
    assert ("" in report.replaced) == is_ours, report
    assert our_nodes(got[0]) or not is_ours
    with torch.no_grad():
        torch.manual_seed(1)
        assert_alike([module(x.clone())], want[:1])
    return report


NO_GAIN = {"hardswish", "leaky_relu", "linear", "prelu", "relu", "relu6"}


@pytest.mark.parametrize("name", sorted(activations.ACT2CLS))
def test_every_activation_of_transformers_alone_and_in_a_gated_layer(name):
    x = torch.linspace(-12, 12, 96, dtype=torch.float64).view(6, 16)
    check(activations.ACT2FN[name].double(), x, is_ours=name not in NO_GAIN)
    check(LlamaMLP(LlamaConfig(**SMALL, hidden_act=name)).double(), x, is_ours=name != "prelu")


@pytest.mark.parametrize(
    "module",
    [
        *[nn.CELU(0.5), nn.ELU(2), nn.GELU(), nn.GELU("tanh"), nn.GLU(), nn.LogSigmoid(), nn.LogSoftmax(2), nn.Mish()],
        *[nn.SELU(), nn.SiLU(), nn.Sigmoid(), nn.Softmax(0), nn.Softmax2d(), nn.Softmin(1), nn.Softplus(2, 1)],
        *[nn.Softsign(), nn.Tanh(), nn.Tanhshrink(), nn.SiLU(inplace=True), nn.ELU(inplace=True)],
    ],
    ids=repr,
)
def test_curved_activations_of_torch_nn(module, device):
    module = copy.deepcopy(module)
    check(module, 3 * torch.randn(2, 3, 4, dtype=torch.float64, device=device))
    assert (module(x := torch.ones(2, 3, 4, device=device)) is x) == getattr(module, "inplace", False)


@pytest.mark.parametrize("name", ["gelu_new", "gelu_fast", "gelu_python"])
def test_a_formula_that_is_spelled_out_gets_the_tails_of_the_built_in(name):
    module = activations.ACT2FN[name]
    patch(module)
    assert module(torch.tensor([-6.0])).item() == pytest.approx(-5.9195e-9 if "python" in name else -8.4396e-11, 1e-4)


def test_what_gains_nothing_is_left_alone():
    model = nn.Sequential(nn.ReLU(), nn.LeakyReLU(), nn.Hardtanh(), nn.PReLU(), nn.RReLU(), nn.Linear(2, 2))
    before, report = [dict(vars(module)) for module in model], patch(model)
    assert not report.replaced and [vars(module) for module in model] == before
    assert report.skipped == {
        **dict.fromkeys("0123", "PyTorch's own kernel is as fast and as exact"),
        "4": "its slopes are random",
    }
    assert model[0](torch.tensor([16_777_217])).item() == 16_777_217


class Parts(nn.Module):
    """What the layers below are made of."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.both = (nn.Linear(16, width, bias=False) for width in (40, 40, 80))
        self.c, self.biased, self.one = nn.Linear(40, 16, bias=False), nn.Linear(16, 40), nn.Linear(16, 1)
        self.act, self.drop, self.norm = nn.SiLU(inplace=True), nn.Dropout(0.3), nn.LayerNorm(40)
        self.own = Activation(nl.activation(lambda x, k=1.0: x * nl.tanh(k * x)), k=1.5)
        self.learned, self.pair = Activation(nl.swish, beta=nn.Parameter(torch.ones(40))), Activation(nl.geglu)
        self.ours, self.gain, self.limit, self.log = nonlin.torch.GELU(), nn.Parameter(torch.rand(16)), 0.5, []


def layer(forward):
    return type("Layer", (Parts,), {"forward": forward})()


def up_first(self, x):
    up = self.b(x)
    return self.c(up * self.act(self.a(x)))


def halves(self, x):
    up, gate = self.both(x).chunk(2, dim=-1)
    return self.c(F.gelu(gate) * up)


def interleaved(self, x):
    both = self.both(x)
    return self.c(torch.tanh(both[..., 1::2]) * both[..., ::2])


def clamped(self, x):
    gate, up = self.a(x).clamp(max=self.limit), self.b(x).clamp(-self.limit, self.limit)
    return self.c((up + 1) * gate * torch.sigmoid(1.7 * gate))


GATED = {
    "function": lambda self, x: self.c(F.silu(self.a(x)) * self.b(x)),
    "up first": up_first,
    "halves": halves,
    "interleaved": interleaved,
    "clamped": clamped,
    "bias": lambda self, x: self.c(self.a(x).relu() * self.biased(x)),
    "one gate for a row": lambda self, x: self.c(self.one(x).sigmoid() * self.b(x)),
    "a user's activation": lambda self, x: self.c(self.own(self.a(x)) * self.b(x)),
    "a learned parameter": lambda self, x: self.c(self.learned(self.a(x)) * self.b(x)),
    "a gated activation": lambda self, x: self.c(self.pair(self.b(x), self.a(x))),
    "our module": lambda self, x: self.c(self.ours(self.a(x)) * self.b(x)),
    "more after it": lambda self, x: x + self.gain * self.c(self.drop(self.norm(self.act(self.a(x)) * self.b(x)))) / 2,
    "nothing after it": lambda self, x: self.act(self.a(x)) * self.b(x),
}


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("name", GATED)
def test_gated_layers_however_they_are_written(name, recompute, device):
    check(layer(GATED[name]).to(device), torch.randn(2, 3, 16, device=device), recompute=recompute)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, dy: -dy)


calls = []


def sets_an_attribute(self, x):
    self.gate = self.a(x)
    return self.c(F.silu(self.gate) * self.b(x))


def uses_the_gate_twice(self, x):
    gate = self.a(x)
    return self.c(F.silu(gate) * self.b(x)) + self.c(gate)


def without_gradient(self, x):
    with torch.no_grad():
        gate = F.silu(self.a(x))
    return self.c(gate * self.b(x))


DOUBTFUL = {
    "another backward pass": lambda self, x: self.c(F.silu(Reversed.apply(self.a(x))) * self.b(x)),
    "detached": lambda self, x: self.c(F.silu(self.a(x).detach()) * self.b(x)),
    "by shape": lambda self, x: self.c(F.silu(self.a(x)) * self.b(x)) if x.shape[0] == 2 else x * 2,
    "by value": lambda self, x: self.c(F.silu(self.a(x)) * self.b(x)) if x.min() > 0 else x * 2,
    "by chance": lambda self, x: self.c(F.silu(self.a(x)) * self.b(x)) * torch.rand(()),
    "a side effect": lambda self, x: torch.manual_seed(1) and self.c(F.silu(self.a(x)) * self.b(x)),
    "a global list": lambda self, x: calls.append(1) or self.c(F.silu(self.a(x)) * self.b(x)),
    "its own list": lambda self, x: self.log.append(1) or self.c(F.silu(self.a(x)) * self.b(x)),
    "rounded on purpose": lambda self, x: self.c(F.silu(self.a(x).bfloat16().float()) * self.b(x)),
    "its input changes": lambda self, x: self.c(F.silu(self.a(x.mul_(2))) * self.b(x)),
    "sets an attribute": sets_an_attribute,
    "uses the gate twice": uses_the_gate_twice,
    "without gradient": without_gradient,
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_what_may_be_another_function_is_skipped_with_a_reason(name):
    module = layer(DOUBTFUL[name])
    calls.clear()
    assert "" in patch(module).skipped and not calls and not module.log
    check(layer(DOUBTFUL[name]), torch.randn(3, 16), is_ours=False)


class Snake(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_alpha = nn.Parameter(torch.randn(16))

    def forward(self, x):
        alpha = self.log_alpha.exp()
        return x + torch.sin(alpha * x) ** 2 / alpha


class NearlyGELU(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.0447 * x**3)))


@pytest.mark.parametrize("module", [Snake(), NearlyGELU(), activations.ClippedGELUActivation(-0.1, 1)], ids=repr)
def test_an_activation_of_any_formula_is_compiled_as_it_is(module):
    assert check(module.double(), torch.randn(3, 16, dtype=torch.float64)).runs == {"": "compiled_formula"}


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.randn(16)), 0.1


def norm(forward):
    return type("RMSNorm", (Normed,), {"forward": forward})()


NORMS = {
    "torch.nn": nn.RMSNorm(16),
    "two axes": nn.RMSNorm((3, 16), eps=0.1),
    "no weight": nn.RMSNorm(16, elementwise_affine=False),
    "Llama": LlamaRMSNorm(16, 0.1),
    "Gemma": GemmaRMSNorm(16, 0.1),
    "T5": T5LayerNorm(16, 0.1),
    "a division": norm(lambda self, x: 2 * self.weight * x / torch.sqrt((x * x).mean(dim=-1, keepdim=True) + self.eps)),
    "first axis": norm(lambda self, x: x * (x.square().mean(0, True) + self.eps) ** -0.5 * self.weight),
}
OTHER_NORMS = {
    "eps outside": lambda self, x: self.weight * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + self.eps),
    "centred": lambda self, x: (x - x.mean(-1, keepdim=True)) * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps),
    "fourth power": lambda self, x: x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + self.eps),
    "a bias": lambda self, x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps) + self.weight,
    "squared": lambda self, x: x * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps),
}


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("name", NORMS)
def test_rms_norms_however_they_are_written(name, device):
    theirs, x = copy.deepcopy(NORMS[name]).to(device), torch.randn(2, 3, 16, device=device)
    for weight in theirs.parameters():
        nn.init.normal_(weight)
    ours = copy.deepcopy(theirs)
    assert check(ours, x).runs == {"": "rms_norm"}
    for weights, inputs in [(torch.float32, torch.bfloat16), (torch.bfloat16,) * 2, (torch.bfloat16, torch.float32)]:
        assert_alike(got := results(ours.to(weights), x.to(inputs)), results(theirs.to(weights), x.to(inputs)), 3e-2)
        assert our_nodes(got[0])


@pytest.mark.parametrize("name", OTHER_NORMS)
def test_other_norms_are_skipped(name):
    assert "" in check(norm(OTHER_NORMS[name]), torch.randn(3, 16), is_ours=False).skipped


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_loss_module_of_torch_nn(dtype):
    theirs = nn.CrossEntropyLoss(torch.rand(5).to(dtype), label_smoothing=0.1)
    ours = copy.deepcopy(theirs)
    assert patch(ours).runs == {"": "cross_entropy"}
    for shape, labels in [
        ((4, 5), torch.arange(4)),
        ((4, 5), torch.rand(4, 5).to(dtype)),
        ((2, 5, 3), torch.eye(2, 3).long()),
    ]:
        x = torch.randn(shape, dtype=dtype, requires_grad=True)
        got, want = ((y := module(x, labels), *torch.autograd.grad(y, x)) for module in (ours, theirs))
        assert_alike(got, want, 1e-12 if dtype == torch.float64 else 3e-2)
        assert bool(our_nodes(got[0])) == (x.ndim == 2)


def test_weights_that_have_diverged_give_nan_and_no_error():
    for module in (Snake(), nn.RMSNorm(16), LlamaMLP(LlamaConfig(**SMALL, hidden_act="xielu"))):
        for weight in module.parameters():
            nn.init.constant_(weight, math.nan)
        assert patch(module).replaced == [""]
        assert results(module, torch.ones(2, 16))[1].isnan().all()


def test_attributes_and_children_that_change_later_are_followed():
    ours, x = layer(GATED["more after it"]), torch.randn(3, 16)
    for module, changes in [
        (ours, [lambda m: m.eval(), lambda m: m.train(), lambda m: setattr(m, "act", nn.Tanh())]),
        (layer(clamped), [lambda m, k=k: setattr(m, "limit", k) for k in (0.1, nn.Parameter(torch.tensor(0.1)))]),
        (layer(up_first), [lambda m: setattr(m.act, "forward", torch.sin)]),
        (
            layer(halves),
            [lambda m: m.both.register_forward_hook(lambda *args: args[2].double()), lambda m: m.c.double()],
        ),
    ]:
        theirs = copy.deepcopy(module)
        patch(module)
        module(x)
        for change in changes:
            change(module), change(theirs)
            if module.both._forward_hooks and module.c.weight.dtype == torch.float32:
                continue
            assert_alike(results(module, x), results(theirs, x))


def test_an_attribute_that_is_annealed_stops_compiling():
    module, x = nn.Softplus(), torch.randn(5, requires_grad=True)
    patch(module)
    for module.beta in range(1, 30):
        assert_close(y := module(x), F.softplus(x, module.beta))
    assert not our_nodes(y)


def test_the_report_names_what_it_saw_and_left():
    hooked = nn.GELU()
    hooked.forward = torch.sin
    model = nn.ModuleList(
        [nn.TransformerEncoderLayer(8, 2, 8, activation="gelu"), hooked, nonlin.torch.SiLU(), nn.Mish(), nn.Mish()]
    )
    assert str(patch(model)).splitlines() == [
        "2 replaced",
        "  * (2): mish",
        "3 skipped",
        "  0: it calls gelu in the midst of other work",
        "  1: its forward was replaced on the instance",
        "  2: it runs on nonlin already",
    ]
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module"):
        patch([hooked])


BETA, gain, ACTIVATION = 1.0, 1.0, F.silu
SETTINGS, TABLE, GLOBAL_MODULE = SimpleNamespace(beta=1.0), {"beta": 1.0}, nn.Softplus()


def with_a_default(x, beta=1.0, *, shift=0.0):
    return x * torch.sigmoid(beta * x + shift)


def with_a_mutable_default(x, settings=SETTINGS):
    return x * torch.sigmoid(settings.beta * x)


def reads_a_global(x):
    return x * torch.sigmoid(BETA * x)


def closure():
    beta = 1.0

    def forward(self, x):
        return x * torch.sigmoid(beta * x)

    return forward


def activation(forward):
    """A module with a number in each place that code might read one from."""
    members = {"forward": forward, "BETA": 1.0, "doubled": property(lambda self: 2 * BETA)}
    module = type("Activation", (nn.Module,), members)()
    module.beta, module.config = 1.0, SimpleNamespace(beta=1.0)
    module.settings_class, module.partial = type("Settings", (), {"beta": 1.0}), partial(with_a_default, beta=1.0)
    return module


HERE = globals()
# The code; the object or dict, from the module, that holds a number; its name there; and whether the patch stays on.
READS = {
    "an upper-case global": (lambda self, x: x * torch.sigmoid(BETA * x), lambda _: HERE, "BETA", True),
    "a lower-case global": (lambda self, x: x * torch.sigmoid(gain * x), lambda _: HERE, "gain", True),
    "a helper's global": (lambda self, x: reads_a_global(x), lambda _: HERE, "BETA", True),
    "a property's global": (lambda self, x: x * torch.sigmoid(self.doubled * x), lambda _: HERE, "BETA", True),
    "a library's constant": (lambda self, x: x * torch.sigmoid(math.tau * x), lambda _: math, "tau", True),
    "an attribute": (lambda self, x: x * torch.sigmoid(self.beta * x), lambda m: m, "beta", True),
    "a new attribute": (lambda self, x: x * torch.sigmoid(getattr(self, "k", 1.0) * x), lambda m: m, "k", True),
    "a class attribute": (lambda self, x: x * torch.sigmoid(self.BETA * x), type, "BETA", True),
    "by __class__": (lambda self, x: x * torch.sigmoid(self.__class__.BETA * x), type, "BETA", True),
    "a config": (lambda self, x: x * torch.sigmoid(self.config.beta * x), lambda m: m.config, "beta", True),
    "a class as config": (
        lambda self, x: x * torch.sigmoid(self.settings_class.beta * x),
        lambda m: m.settings_class,
        "beta",
        True,
    ),
    "a partial's keyword": (lambda self, x: self.partial(x), lambda m: m.partial.keywords, "beta", True),
    "a keyword's default": (lambda self, x: with_a_default(x), lambda _: with_a_default.__kwdefaults__, "shift", True),
    "a mutable default": (lambda self, x: with_a_mutable_default(x), lambda _: SETTINGS, "beta", True),
    "a global object": (lambda self, x: x * torch.sigmoid(SETTINGS.beta * x), lambda _: SETTINGS, "beta", True),
    "a global dict": (lambda self, x: x * torch.sigmoid(TABLE["beta"] * x), lambda _: TABLE, "beta", False),
    "a global module": (lambda self, x: x * GLOBAL_MODULE(x), lambda _: GLOBAL_MODULE, "beta", True),
    "a function's attribute": (
        lambda self, x: x * torch.sigmoid(getattr(reads_a_global, "beta", 1.0) * x),
        lambda _: vars(reads_a_global),
        "beta",
        False,
    ),
    "a closure": (closure(), lambda m: type(m).forward.__closure__[0], "cell_contents", False),
}


@pytest.mark.parametrize("name", READS)
def test_a_number_that_changes_after_patching_is_never_frozen(name, monkeypatch):
    forward, holder_of, key, is_patched = READS[name]
    module, x = activation(forward), torch.tensor([-1.0, 0.5], requires_grad=True)
    assert patch(module).replaced == [""] * is_patched
    assert_close(before := module(x), forward(module, x))
    holder = holder_of(module)
    monkeypatch.setitem(holder, key, 5.0) if isinstance(holder, dict) else monkeypatch.setattr(holder, key, 5.0, False)
    assert_close(after := module(x), forward(module, x))
    assert not torch.allclose(before, after) and bool(our_nodes(after)) == is_patched


def test_a_function_or_a_default_that_changes_after_patching_is_followed(monkeypatch):
    module, x = activation(lambda self, x: ACTIVATION(x) + F.mish(x) + with_a_default(x)), torch.linspace(-2, 2, 5)
    patch(module)
    for change in (
        lambda: None,
        lambda: monkeypatch.setitem(HERE, "ACTIVATION", F.gelu),
        lambda: monkeypatch.setattr(F, "mish", torch.sin),
        lambda: monkeypatch.setattr(with_a_default, "__defaults__", (5.0,)),
    ):
        change()
        assert_close(y := module(x.requires_grad_()), type(module).forward(module, x))
        assert our_nodes(y)


def catches_everything(self, x):
    try:
        return F.silu(x) * x.shape[0]
    except:  # noqa: E722
        return F.silu(x)


MISREAD = {
    "a sum of booleans": lambda self, x: torch.tanh(x) * ((x > 0) + (x.abs() > 1)),
    "a boolean plus True": lambda self, x: torch.tanh(x) * ((x > 0) + True),
    "a sum of converted booleans": lambda self, x: torch.tanh(x) * ((x > 0).float() + (x.abs() > 1).float()),
    "a product of booleans": lambda self, x: torch.tanh(x) * ((x > 0) * (x < 1)),
    "a boolean result": lambda self, x: x.abs() > 1,
    "an integer result": lambda self, x: (x.abs() > 1) * 3,
    "the method where": lambda self, x: x.tanh().where(x > 0, x.sin()),
    "a number divided": lambda self, x: 2 / (1 + x.exp()),
    "a division that rounds": lambda self, x: torch.div(x.exp(), 2, rounding_mode="floor"),
    "an addend with alpha": lambda self, x: torch.add(x, x.tanh(), alpha=3),
    "the largest entry": lambda self, x: (x - x.max()).exp(),
    "the larger of two": lambda self, x: torch.max(x.sin(), x.cos()),
    "an implicit axis": lambda self, x: F.softmax(x, None),
    "a result that is dropped": lambda self, x: (F.softmax(x, -1), x.half())[1],
    "a narrow bump": lambda self, x: F.silu(x) + torch.exp(-4000 * (x - 0.875) ** 2),
    "a small shift": lambda self, x: x * torch.sigmoid(x) + 1e-11,
    "objects by identity": lambda self, x: F.silu(x) if self.config is self.config else F.gelu(x),
    "a bare except": catches_everything,
}


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize("name", MISREAD)
def test_operations_keep_their_meaning_or_are_left_as_written(name):
    module, x = activation(MISREAD[name]), torch.tensor([[2.0, 0.875, 0.0], [-2.0, -0.5, -40.0]])
    want = module(x)
    patch(module)
    assert_close(module(x), want, rtol=1e-5, atol=0)


def test_a_comparison_rounds_its_number_as_pytorch_does():
    module = activation(lambda self, x: torch.where(x > 0.1, x.exp(), 0))
    x = torch.tensor([0.1, 0.2], dtype=torch.bfloat16, requires_grad=True)
    want = module(x)
    patch(module)
    assert (y := module(x)).equal(want) and our_nodes(y)


def test_a_property_with_a_side_effect_runs_once_for_each_call():
    module, numbers = activation(lambda self, x: F.silu(self.next * x)), iter(range(1, 9))
    type(module).next = property(lambda self: next(numbers))
    patch(module)
    assert_close([module(x := torch.ones(2)), module(x)], [F.silu(x), F.silu(2 * x)])


@pytest.mark.parametrize(
    ("forward", "in_float32", "in_float64"),
    [
        (lambda self, x: x / (1 + torch.exp(-x)), "silu", "silu"),
        (lambda self, x: torch.sigmoid(x * 1.702) * x, "quick_gelu", "quick_gelu"),
        (lambda self, x: x * torch.tanh(F.softplus(x)), "mish", "mish"),
        (activations.GELUActivation._gelu_python, "gelu", "gelu"),
        (activations.NewGELUActivation.forward, "gelu_tanh", "gelu_tanh"),
        (activations.FastGELUActivation.forward, "gelu_tanh", "compiled_formula"),  # its constant has ten digits
        (lambda self, x: x * torch.sigmoid(1.0000002 * x), "compiled_formula", "compiled_formula"),
        (lambda self, x: (x + 1e8 - 1e8) * torch.sigmoid(x), "compiled_formula", "compiled_formula"),
    ],
)
def test_a_built_in_takes_the_place_of_a_formula_only_if_algebra_shows_them_equal(forward, in_float32, in_float64):
    for dtype, name in ((torch.float32, in_float32), (torch.float64, in_float64)):
        module = activation(forward)
        module.unused = nn.Parameter(torch.ones(1, dtype=dtype))
        assert patch(module).runs == {"": name}


KINKS = {
    "maximum": lambda self, x: torch.maximum(x, x * x).exp(),
    "minimum": lambda self, x: x.min(-x).exp(),
    "clamp": lambda self, x: x.clamp(-1, 1).exp() + x.clip(min=0),
    "clamp between tensors": lambda self, x: x.clamp(-x.abs(), x * x).exp(),
    "a clamp that is reversed": lambda self, x: x.clamp(1, -1).exp() + x,
    "abs": lambda self, x: (x + x.abs()).exp(),
    "powers": lambda self, x: (x**2 + x**3 + x**0 + x**1).sin(),
    "rectifiers": lambda self, x: (F.relu(x) + F.leaky_relu(x) + F.hardtanh(x) + F.threshold(x, 1, 3)).sin(),
    "shrinks": lambda self, x: (F.hardshrink(x, 1) + F.softshrink(x, 1) + F.relu6(6 * x)).sin(),
    "hard sigmoids": lambda self, x: (F.hardsigmoid(3 * x) + F.hardswish(3 * x)).sin(),
}


@pytest.mark.parametrize("name", KINKS)
def test_slopes_at_kinks_and_nan_are_pytorchs(name):
    module, x = activation(KINKS[name]), torch.tensor([-1.0, 0.0, 1.0, 0.5])
    if "clamp" in name and torch.func.grad(lambda x: x.clamp(max=1))(torch.tensor(1.0)) != 1:
        x = x + 0.125  # torch 2.16 has another slope at a limit of clamp, and ours is that of the earlier versions
    nan = torch.tensor([math.nan])
    want = *results(module, x), module(nan)
    assert patch(module).replaced
    assert_close((*results(module, x), module(nan)), want, equal_nan=True)
