"""Functions of one array along its last axis, of every kind that there is."""

import numpy as np

import nonlin as nl


@nl.activation
def softmax_with_sink(x, sink=0.5):
    top = np.maximum(x.max(axis=-1, keepdims=True), sink)
    e = np.exp(x - top)
    return e / (np.sum(e, axis=-1, keepdims=True) + np.exp(sink - top))


@nl.activation
def spread(x):
    return x.var(axis=-1) + x.min(axis=-1) / x.shape[-1]


ROW_FUNCTIONS = {
    "sparsemax": nl.sparsemax,
    "entmax": nl.entmax.bind(alpha=1.3),
    "hardmax": nl.hardmax,
    "truncated_softmax": nl.truncated_softmax.bind(top_k=3, top_p=0.9),
    "rms_norm": nl.rms_norm.bind(weight=1.5),
    "layer_norm": nl.layer_norm.bind(bias=0.5),
    "softmax_with_sink": softmax_with_sink,
    "spread": spread,
}
