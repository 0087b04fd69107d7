"""The script that wrote this folder, with nonlin 0.2.0 (07dd171), torch 2.13 and Keras on JAX. Do not run it again."""

import io
import pickle
import zipfile
from pathlib import Path

import keras
import numpy as np
import torch
import transformers

import nonlin as nl
import nonlin.torch

FOLDER = Path(__file__).parent
torch.manual_seed(0)
x, labels = torch.randn(6, 8), torch.tensor([3, 0, -100, 7, 1, 1])
results = {"x": x, "labels": labels}


def record(name, function, *more):
    leaf = x.clone().requires_grad_()
    y = function(leaf, *more)
    results[name] = y.detach(), torch.autograd.grad(y.square().sum(), leaf)[0]


def row_formula(x, p=1.5):
    z = (x - x.mean(axis=-1, keepdims=True)) / (x.std(axis=-1, keepdims=True) + 0.1)
    searches = nl.sparsemax(z) + nl.entmax(x, alpha=1.3) + nl.truncated_softmax(x, top_k=5, top_p=0.9)
    return abs(nl.rms_norm(x)) ** p + 2**z + nl.layer_norm(x) ** 3 + searches + nl.hardmax(x)


activations = {
    "row formula": nl.activation(row_formula).bind(p=2.5),
    "reduction": nl.activation(lambda x: nl.logsumexp(x) - torch.amax(x, -1) * x.var(dim=-1)),
    "entmax": nl.entmax.bind(alpha=1.25, axis=0),
    "halved": nl.get("glu", source="torch"),
    "loss": nl.cross_entropy.bind(label_smoothing=0.1),
}
(FOLDER / "activations.pickle").write_bytes(pickle.dumps(activations))
for name, f in activations.items():
    record(name, f, *([labels] if name == "loss" else []))

modules = torch.nn.Sequential(
    nonlin.torch.RMSNorm(8),
    nonlin.torch.GatedMLP(8, 12, nl.gated(nl.mish), recompute=True),
    nonlin.torch.LayerNorm(8),
    nonlin.torch.Activation(nl.swish, beta=torch.nn.Parameter(torch.rand(8))),
    nonlin.torch.Softplus(2.0, 5.0),
    nonlin.torch.Activation(activations["row formula"]),
)
record("modules", modules)
torch.save(modules, FOLDER / "modules.pt")
traced = io.BytesIO(torch.jit.trace(modules[2:], x).save_to_buffer())
with zipfile.ZipFile(traced) as whole, zipfile.ZipFile(FOLDER / "traced.pt", "w") as kept:
    for name in whole.namelist():
        if not name.endswith("debug_pkl"):  # these hold the paths of source files
            kept.writestr(name, whole.read(name))
record("traced", modules[2:])


class Loss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(8, 40)

    def forward(self, x, labels):
        fused = nonlin.torch.linear_cross_entropy(x, self.head.weight, labels, linear_bias=self.head.bias, z_loss=0.01)
        return fused + nl.cross_entropy(activations["row formula"](x), labels, label_smoothing=0.1, softcap=5.0)


record("exported", loss := Loss(), labels)
exported = torch.export.export(loss, (x, labels))
for node in exported.graph.nodes:
    node.meta = {key: value for key, value in node.meta.items() if key not in ("stack_trace", "from_node")}
torch.export.save(exported, FOLDER / "loss.pt2")

sizes = {"vocab_size": 50, "hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, initializer_range=0.3)).train()
nonlin.torch.patch(model, fuse_loss=True, recompute=True)
record("patched", lambda x, labels: model(inputs_embeds=x[None], labels=labels[None]).loss, labels)
torch.save(model, FOLDER / "patched.pt")
torch.save(results, FOLDER / "results.pt")

keras.utils.set_random_seed(0)
used = [nl.gelu, nl.elu.bind(alpha=2.0), activations["row formula"], nl.activation(lambda x: nl.silu(x) ** 2)]
layers = [keras.layers.Dense(4, activation=f) for f in used]
model = keras.Sequential([keras.Input((8,)), *layers, keras.layers.Lambda(activations["halved"])])
model.save(FOLDER / "model.keras")
np.save(FOLDER / "predictions.npy", model.predict(x.numpy(), verbose=0))
