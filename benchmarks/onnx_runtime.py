"""Models exported to ONNX with nonlin's functions and with PyTorch's own, timed in ONNX Runtime on one thread.

python benchmarks/onnx_runtime.py
"""

import warnings
from functools import partial

import numpy as np
import onnxruntime
import torch
import torch.nn.functional as F

import nonlin as nl
from nonlin.bench.timing import race

SHAPE = (256, 1024)
CASES = {
    "a formula: gelu(x + 1) * sigmoid(x)": (
        nl.activation(lambda x: nl.gelu(x + 1) * nl.sigmoid(x)),
        lambda x: F.gelu(x + 1) * x.sigmoid(),
    ),
    "a formula: x * tanh(exp(x))": (nl.activation(lambda x: x * np.tanh(np.exp(x))), lambda x: x * x.exp().tanh()),
    "a formula: x * tanh(softplus(x)) + elu(x)": (
        nl.activation(lambda x: x * np.tanh(nl.softplus(x)) + nl.elu(x)),
        lambda x: x * F.softplus(x).tanh() + F.elu(x),
    ),
    "gelu": (nl.gelu, F.gelu),
    "softmax": (nl.softmax, partial(torch.softmax, dim=-1)),
    "log_softmax": (nl.log_softmax, partial(torch.log_softmax, dim=-1)),
}


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def exported(function, x):
    model = torch.onnx.export(Model(function).eval(), (x,), verbose=False).model_proto
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return partial(session.run, None, {"x": x.numpy()})


def main():
    warnings.simplefilter("ignore")
    x = 2 * torch.randn(SHAPE)
    print(f"ONNX Runtime {onnxruntime.__version__}, {SHAPE} float32 values\n")
    print("| function | µs | PyTorch's export, over ours |\n|---|--:|--:|")
    for name, (ours, theirs) in CASES.items():
        times = race({"nonlin": exported(ours, x), "torch": exported(theirs, x)}, rounds=9)
        print(f"| {name} | {times['nonlin'] * 1e6:.0f} | {times['torch'] / times['nonlin']:.2f} |", flush=True)


if __name__ == "__main__":
    main()
