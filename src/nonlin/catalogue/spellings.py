"""Other libraries' names and defaults."""

from typing import Any

from nonlin.api.base import Activation
from nonlin.api.binding import suggestion
from nonlin.api.halved import HalvedActivation
from nonlin.catalogue.registry import BUILT_INS
from nonlin.catalogue.saturating import erf, normal_cdf

# Letter case, underscores and hyphens never matter, so "LeakyReLU" and "hardswish" need no entry.
ALIASES: dict[str, tuple[str, ...]] = {
    "identity": ("linear",),
    "step": ("heaviside", "binary_step"),
    "sigmoid": ("logistic", "expit"),
    "log_sigmoid": ("log_expit",),
    "exponential": ("exp",),
    "relu2": ("squared_relu", "relu_squared"),
    "threshold": ("thresholded_relu",),
    "gelu": ("gelu_python", "gelu_erf"),
    "gelu_tanh": ("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"),
    "hard_swish": ("hard_silu",),
    "hard_shrink": ("shrink",),
    "logsumexp": ("reduce_log_sum_exp",),
    "entmax": ("entmax15",),
    "rms_norm": ("rms_normalization",),
    "layer_norm": ("layer_normalization",),
    "cross_entropy": ("cross_entropy_loss", "softmax_cross_entropy_loss"),
    "binary_cross_entropy": ("binary_cross_entropy_with_logits", "bce_with_logits_loss"),
    "normal_cdf": ("ndtr",),
}

_ALL_AXES = {"axis": None}

# Where a library's defaults differ from ours.
DEFAULTS: dict[str, dict[str, dict[str, Any]]] = {
    "torch": {"prelu": {"slope": 0.25}, "rms_norm": {"eps": None}, "cross_entropy": {"axis": 1}},
    "hf": {"prelu": {"slope": 0.25}},
    "keras": {
        "leaky_relu": {"slope": 0.2},
        "prelu": {"slope": 0.0},
        "layer_norm": {"eps": 1e-3},
        "logsumexp": _ALL_AXES,
    },
    "jax": {"logsumexp": _ALL_AXES, "layer_norm": {"eps": 1e-6}},  # the norms are Flax's
    "onnx": {
        "hard_sigmoid": {"slope": 0.2},
        "rms_norm": {"eps": 1e-5},
        "cross_entropy": {"axis": 1},
        "logsumexp": {"axis": None, "keepdims": True},
    },
    "scipy": dict.fromkeys(("softmax", "log_softmax", "logsumexp"), _ALL_AXES),
}

# Keras's layers and functions have different defaults. Only the underscores tell their names apart.
KERAS_VARIANTS: dict[str, dict[str, Any]] = {
    "leakyrelu": {"slope": 0.3},
    "rms_normalization": {"eps": 1e-7},
    "layer_normalization": {"eps": 1e-7},
}
KERAS_LOSSES = ("categoricalcrossentropy", "sparsecategoricalcrossentropy")

# These libraries give one of our names to a function of probabilities, where ours takes logits.
ON_PROBABILITIES = {
    "torch": ("binarycrossentropy",),
    "keras": ("binarycrossentropy", "kldivergence"),
    "scipy": ("entropy",),
}


def _normalised(name: str) -> str:
    """The name without its letter case and separators."""
    return name.strip().lower().replace("_", "").replace("-", "").replace(" ", "")


def names() -> list[str]:
    """Return the name of every built-in activation, in alphabetical order."""
    return sorted(BUILT_INS)


def get(name: str | Activation, source: str | None = None) -> Activation:
    """Find an activation by its name here, or in PyTorch, Keras, JAX, ONNX, Hugging Face or SciPy, in any case.

    `source` ("torch", "keras", "jax", "onnx", "hf" or "scipy") selects that library's defaults, where they disagree.

    >>> import nonlin as nl
    >>> nl.get("gelu_new") is nl.gelu_tanh
    True
    >>> nl.get("leaky_relu", source="keras")
    <activation leaky_relu(x, slope=0.2, *, out=None, dtype=None)>
    >>> nl.get("LeakyReLU", source="keras")  # the layer
    <activation leaky_relu(x, slope=0.3, *, out=None, dtype=None)>
    """
    if source is not None and str(source).lower() not in DEFAULTS:
        raise ValueError(f"source must be one of {', '.join(map(repr, DEFAULTS))}, not {source!r}")
    if isinstance(name, Activation):
        return name
    if not isinstance(name, str):
        raise TypeError(f"get takes a name, not {type(name).__name__}: wrap a formula in nl.activation")
    known = {**BUILT_INS, "erf": erf, "normal_cdf": normal_cdf}
    spellings = {spelling: own for own in known for spelling in (own, *ALIASES.get(own, ()))}
    by_normalised_name = {_normalised(spelling): own for spelling, own in spellings.items()}
    own = by_normalised_name.get(_normalised(name))
    if _normalised(name) in KERAS_LOSSES:
        raise UnknownNameError(
            f"Keras's {name} takes (labels, probabilities), and no function here does. With from_logits=True it is "
            'nl.cross_entropy(logits, labels, reduction="none")'
        )
    if own is None:
        raise UnknownNameError(f"no activation is named {name!r}.{suggestion(name.lower(), spellings)} See nl.names().")
    library = source.lower() if source else ""
    if _normalised(name) in ON_PROBABILITIES.get(library, ()):
        raise UnknownNameError(
            f"in {library}, {name} takes probabilities, but nl.{own} takes logits: call that directly"
        )
    if (library, _normalised(name)) == ("jax", "gelu"):
        return known["gelu_tanh"]
    if own == "glu" and library in ("torch", "jax", "keras"):
        return HalvedActivation(known[own].definition)
    variant = KERAS_VARIANTS.get(name.strip().lower()) if library == "keras" else None
    defaults = variant or DEFAULTS.get(library, {}).get(own)
    return known[own].bind(**defaults) if defaults else known[own]


class UnknownNameError(ValueError, KeyError):
    """Also a KeyError, so that `get` can stand in for a dictionary of activations."""

    __str__ = ValueError.__str__
