"""Formulas of a few random steps."""

import numpy as np
import torch
from hypothesis import strategies as st

import nonlin as nl

# Each step is written for nonlin, and again for PyTorch. All keep values moderate.
STEPS = [
    (lambda a, b: a + b,) * 2,
    (lambda a, b: a * b / (1 + a * a),) * 2,
    (lambda a, b: abs(a - 0.3) - b,) * 2,
    (lambda a, b: np.where(a > b + 0.1, np.sin(a), b), lambda a, b: torch.where(a > b + 0.1, a.sin(), b)),
    (lambda a, b: np.maximum(a, np.cos(b)), lambda a, b: torch.maximum(a, b.cos())),
    (lambda a, b: np.logaddexp(a, b), torch.logaddexp),
    (lambda a, b: np.log(1.5 + np.tanh(a)) * b, lambda a, b: (1.5 + a.tanh()).log() * b),
    (lambda a, b: (1 + a * a) ** nl.sigmoid(b), lambda a, b: (1 + a * a) ** b.sigmoid()),
    (lambda a, b: nl.gelu(a) + np.arctan(b), lambda a, b: torch.nn.functional.gelu(a) + b.atan()),
    (lambda a, b: nl.swish(a, b), lambda a, b: a * (a * b).sigmoid()),
    (lambda a, b: nl.mish(a) - nl.erf(b), lambda a, b: torch.nn.functional.mish(a) - b.erf()),
    (lambda a, b: nl.softplus(a, 1 + b * b), lambda a, b: (a * (1 + b * b)).exp().log1p() / (1 + b * b)),
    (lambda a, b: nl.squareplus(a, 1 + b * b), lambda a, b: (a + (a * a + 1 + b * b).sqrt()) / 2),
    (lambda a, b: nl.celu(a, 1 + b * b), lambda a, b: torch.where(a > 0, a, (1 + b * b) * (a / (1 + b * b)).expm1())),
    (lambda a, b: nl.softcap(a, 1 + b * b), lambda a, b: (1 + b * b) * (a / (1 + b * b)).tanh()),
    (lambda a, b: nl.laplace(a, b, 1 + b * b), lambda a, b: torch.special.ndtr((a - b) / (1 + b * b))),
]


recipes = st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=4)


def build(steps, *, for_pytorch=False):
    def formula(x):
        values = [x, 0.7 - 0.4 * x]
        for step, a, b in steps:
            values.append(step[for_pytorch](values[-1 - a % len(values)], values[b % len(values)]))
        return values[-1]

    return formula
