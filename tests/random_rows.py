"""Formulas of a few random steps along a row."""

import numpy as np
import torch

import nonlin as nl

ROW = {"axis": -1, "keepdims": True}


def _sparsemax(z):
    ordered = z.sort(-1, descending=True).values
    ranks = torch.arange(1, z.shape[-1] + 1)
    return (z - ((ordered.cumsum(-1) - 1) / ranks).amax(-1, keepdim=True)).clamp(min=0)


# Each step is written for nonlin, and again for PyTorch. `a` varies along the row, and `b` may not.
STEPS = [
    (lambda a, b: a + b,) * 2,
    (lambda a, b: a * b / (1 + b * b),) * 2,
    (lambda a, b: a - a.mean(**ROW) * b,) * 2,
    (lambda a, b: a / (1 + (a * a + b * b).sum(**ROW)) ** 0.5,) * 2,
    (lambda a, b: a * np.var(a + b, **ROW), lambda a, b: a * (a + b).var(-1, keepdim=True, correction=0)),
    (lambda a, b: a - np.max(a * b, **ROW), lambda a, b: a - (a * b).amax(-1, True)),
    (lambda a, b: a * np.tanh(a.min(**ROW) + b), lambda a, b: a * (a.amin(-1, True) + b).tanh()),
    (lambda a, b: nl.softmax(a, bias=b) * 3, lambda a, b: (a + b).softmax(-1) * 3),
    (lambda a, b: nl.log_softmax(a * b) / 4, lambda a, b: (a * b).log_softmax(-1) / 4),
    (lambda a, b: nl.logsumexp(a)[..., None] * b - a, lambda a, b: a.logsumexp(-1, True) * b - a),
    (lambda a, b: nl.sparsemax(a) + a * b, lambda a, b: _sparsemax(a) + a * b),
    (lambda a, b: nl.rms_norm(a, b), lambda a, b: torch.rms_norm(a, a.shape[-1:], eps=1e-6) * b),
    (lambda a, b: nl.layer_norm(a, 2, b), lambda a, b: 2 * torch.layer_norm(a, a.shape[-1:]) + b),
    (
        lambda a, b: (e := np.exp(a - (top := np.maximum(a.max(**ROW), 0.5)))) / (e.sum(**ROW) + np.exp(0.5 - top)) + b,
        lambda a, b: a.exp() / (a.exp().sum(-1, True) + np.exp(0.5)) + b,
    ),
    (
        lambda a, b: np.where(a > b, np.sum(np.sin(a), **ROW) / a.shape[-1], a),
        lambda a, b: torch.where(a > b, a.sin().mean(-1, True), a),
    ),
]
ENDINGS = [
    (lambda a, b: a,) * 2,
    (lambda a, b: (a * b).mean(-1),) * 2,
    (lambda a, b: np.max(a * b, **ROW), lambda a, b: (a * b).amax(-1, True)),
]


def build(steps, ending, which):
    def formula(x, weight=0.5, shift=0.25):
        values = [weight, shift, x]
        for step, other in steps:
            values.append(step[which](values[-1], values[other % (len(values) - 1)]))
        return ending[which](values[-1] * weight + shift * x, x)

    return formula


def draw(count, seed):
    """Pairs of an activation and its reference. Between them they use every step."""
    random = np.random.default_rng(seed)
    for index, chosen in enumerate(np.array_split(random.permutation(len(STEPS)), count)):
        recipe = [(STEPS[step], random.integers(9)) for step in chosen], ENDINGS[index % len(ENDINGS)]
        yield nl.activation(build(*recipe, 0), name=f"row{index}"), build(*recipe, 1)
