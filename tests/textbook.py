"""The activations as a textbook states them, in mpmath, at a precision where no cancellation matters."""

from functools import cache

import mpmath as mp
import numpy as np

HUGE = 50_000  # exp of this is far outside every float's range


def clip(x, low, high):
    return mp.mpf(low) if x < low else mp.mpf(high) if x > high else x


def exp(x):
    return mp.exp(clip(x, -HUGE, HUGE)) * ((x / HUGE) ** 5 if x > HUGE else 1)


def sigmoid(x):
    return 1 / (1 + exp(-x))


def tanh(x):
    return 2 * sigmoid(2 * x) - 1 if abs(x) > 1 else mp.tanh(x)


def softplus(x, beta=1):
    return x + mp.log1p(exp(-beta * x)) / beta if beta * x > 0 else mp.log1p(exp(beta * x)) / beta


def normal_cdf(x):
    return mp.erfc(-clip(x, -60, 41) / mp.sqrt(2)) / 2 if x > -60 else mp.mpf(0)


def elu(x, alpha=1):
    return x if x > 0 else alpha * (exp(x) - 1)


def xielu(x, alpha_p=0.8, alpha_n=0.8, beta=0.5, eps=-1e-6):
    return beta * x + (alpha_p * x**2 if x > 0 else alpha_n * (exp(min(x, mp.mpf(eps))) - 1 - x))


def squareplus(x, b=4):
    root = mp.sqrt(x**2 + b)
    return (x + root) / 2 if x > -1 else b / (2 * (root - x))


def logit(x):
    return mp.log(x / (1 - x)) if 0 < x < 1 else mp.nan


def log1mexp(x):
    return mp.nan if x <= 0 else mp.log(-mp.expm1(-x)) if x < 1 else mp.log1p(-exp(-x))


# The ends of each domain, and there the limits of the value and its derivatives.
INF = np.inf
POLES = {
    "logit": {0: (-INF, INF, -INF, INF), 1: (INF, INF, INF, INF)},
    "log1mexp": {0: (-INF, INF, -INF, INF)},
    "softplus_inverse": {0: (-INF, INF, -INF, INF)},
}

FORMULAS = {
    "celu": lambda x, alpha=1: x if x > 0 else alpha * (exp(x / alpha) - 1),
    "elu": elu,
    "erf": lambda x: mp.erf(clip(x, -29, 29)),
    "exponential": exp,
    "gelu": lambda x: x * normal_cdf(x),
    "gelu_10": lambda x: clip(x * normal_cdf(x), -10, 10),
    "gelu_tanh": lambda x: x * sigmoid(mp.sqrt(8 / mp.pi) * (x + mp.mpf("0.044715") * x**3)),
    "hard_shrink": lambda x, lambd=0.5: x * (abs(x) > lambd),
    "hard_sigmoid": lambda x, slope=1 / 6, offset=0.5: clip(slope * x + offset, 0, 1),
    "hard_swish": lambda x: x * clip(x + 3, 0, 6) / 6,
    "hard_tanh": lambda x, low=-1, high=1: clip(x, low, high),
    "identity": lambda x: x,
    "laplace": lambda x, mu=0.707107, sigma=0.282095: normal_cdf((x - mu) / sigma),
    "leaky_relu": lambda x, slope=0.01: x if x > 0 else slope * x,
    "log1mexp": log1mexp,
    "log_sigmoid": lambda x: -softplus(-x),
    "logit": logit,
    "mish": lambda x: x * tanh(softplus(x)),
    "normal_cdf": normal_cdf,
    "prelu": lambda x, slope: x if x > 0 else slope * x,
    "quick_gelu": lambda x: x * sigmoid(1.702 * x),
    "relu": lambda x: x * (x > 0),
    "relu2": lambda x: x * x * (x > 0),
    "relu6": lambda x: clip(x, 0, 6),
    "selu": lambda x, alpha=1.6732632423543772, scale=1.0507009873554805: scale * elu(x, alpha),
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "soft_shrink": lambda x, lambd=0.5: x - clip(x, -lambd, lambd),
    "softcap": lambda x, cap=30: cap * tanh(x / cap),
    "softplus": softplus,
    "softplus_inverse": lambda x: x + log1mexp(x),
    "softsign": lambda x: x / (1 + abs(x)),
    "sparse_plus": lambda x: x if x > 1 else (x + 1) ** 2 / 4 * (x > -1),
    "sparse_sigmoid": lambda x: clip((x + 1) / 2, 0, 1),
    "sqrt_softplus": lambda x: mp.sqrt(softplus(x)),
    "squareplus": squareplus,
    "step": lambda x: mp.mpf(x > 0),
    "swish": lambda x, beta=1: x * sigmoid(beta * x),
    "tanh": tanh,
    "tanh_shrink": lambda x: x - tanh(x),
    "threshold": lambda x, limit=1, value=0: x if x > limit else mp.mpf(value),
    "xielu": xielu,
}

# Parameters away from their defaults, none of them a round binary number.
OTHER_PARAMETERS = [
    ("celu", {"alpha": 0.3}),
    ("celu", {"alpha": -2.3}),
    ("elu", {"alpha": 1.7}),
    ("hard_shrink", {"lambd": 1.3}),
    ("hard_sigmoid", {"slope": 0.2, "offset": 0.4}),
    ("hard_tanh", {"low": -0.3, "high": 2.7}),
    ("laplace", {"mu": -0.3, "sigma": 1.7}),
    ("leaky_relu", {"slope": 0.2}),
    ("prelu", {"slope": -1.3}),
    ("selu", {"alpha": 0.9, "scale": 1.3}),
    ("soft_shrink", {"lambd": 0.3}),
    ("softcap", {"cap": 0.7}),
    ("softplus", {"beta": 3.3}),
    ("softplus", {"beta": -0.3}),
    ("squareplus", {"b": 1.37}),
    ("swish", {"beta": 0.3}),
    ("swish", {"beta": -2.3}),
    ("threshold", {"limit": -0.3, "value": 2.1}),
    ("xielu", {"alpha_p": 0.3, "alpha_n": 1.1, "beta": 0.7, "eps": -1e-3}),
]


@cache
def _derivatives(name, x, gain, parameters):
    """gain·f and its first three derivatives, by differences. An infinity stands for a number beyond every float."""
    if np.isnan(x):
        return (np.nan,) * 4
    if x in POLES.get(name, ()):
        return POLES[name][x]
    with mp.workprec(400 if 1e-3 < abs(x) < 3 else 1700 if 1e-20 < abs(x) < 1e20 and abs(gain) < 1e30 else 3600):
        centre = mp.ldexp(np.sign(x), 2200) if np.isinf(x) else mp.mpf(x)
        h = mp.ldexp(abs(centre) or 1, -70)
        a, b, c, d, e = (gain * FORMULAS[name](centre + k * h, **dict(parameters)) for k in range(-2, 3))
        return tuple(map(float, (c, (d - b) / (2 * h), (b - 2 * c + d) / h**2, (e - a - 2 * (d - b)) / (2 * h**3))))


def derivatives(name, x, gain=1.0, **parameters):
    """An array whose row k is the k-th derivative at each of `x`, times `gain`."""
    with np.errstate(invalid="ignore"):
        pairs = np.stack(np.broadcast_arrays(x, gain), -1).astype(float).tolist()
        return np.array([_derivatives(name, *pair, tuple(parameters.items())) for pair in pairs]).T


def softmax_and_log(x):
    """For one row of finite or −inf entries."""
    with mp.workprec(1200):
        entries = [mp.mpf(float(value)) for value in x]
        log_total = max(entries) + mp.log(mp.fsum(mp.exp(value - max(entries)) for value in entries))
        logs = [value - log_total for value in entries]
        return np.array([float(mp.exp(log)) for log in logs]), np.array(logs, float), float(log_total)
