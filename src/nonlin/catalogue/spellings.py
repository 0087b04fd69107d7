"""Other libraries' names and defaults."""

from typing import Any

from nonlin.api.base import Activation
from nonlin.api.binding import suggestion
from nonlin.catalogue.registry import BUILT_INS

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
    "entmax": ("entmax15", "entmax_bisect"),
    "rms_norm": ("rms_normalization",),
    "layer_norm": ("layer_normalization",),
    "cross_entropy": (
        "cross_entropy_loss",
        "categorical_crossentropy",
        "sparse_categorical_crossentropy",
        "softmax_cross_entropy_loss",
    ),
}

# Where a library means something else by one of our names: the function, and its defaults there.
DIFFERENCES: dict[str, dict[str, tuple[str, dict[str, Any]]]] = {
    "torch": {"prelu": ("prelu", {"slope": 0.25})},
    "hf": {"prelu": ("prelu", {"slope": 0.25})},
    "keras": {
        "leaky_relu": ("leaky_relu", {"slope": 0.2}),
        "prelu": ("prelu", {"slope": 0.0}),
        "layer_norm": ("layer_norm", {"eps": 1e-3}),
        "logsumexp": ("logsumexp", {"axis": None}),
    },
    "jax": {"gelu": ("gelu_tanh", {}), "logsumexp": ("logsumexp", {"axis": None})},
    "onnx": {
        "hard_sigmoid": ("hard_sigmoid", {"slope": 0.2}),
        "rms_norm": ("rms_norm", {"eps": 1e-5}),
        "cross_entropy": ("cross_entropy", {"axis": 1}),
        "logsumexp": ("logsumexp", {"axis": None, "keepdims": True}),
    },
    "scipy": {name: (name, {"axis": None}) for name in ("softmax", "log_softmax", "logsumexp")},
}

KERAS_LAYER_SLOPE = 0.3  # of keras.layers.LeakyReLU; the function leaky_relu has 0.2


def _plain(name: str) -> str:
    return name.strip().lower().replace("_", "").replace("-", "").replace(" ", "")


def names() -> list[str]:
    """The name of every built-in activation, in alphabetical order."""
    return sorted(BUILT_INS)


def get(name: str | Activation, source: str | None = None) -> Activation:
    """The activation with this name here, or in PyTorch, Keras, JAX, ONNX, Hugging Face or SciPy, in any letter case.

    `source` ("torch", "keras", "jax", "onnx", "hf" or "scipy") selects that library's defaults, where they disagree.

    >>> import nonlin as nl
    >>> nl.get("gelu_new") is nl.gelu_tanh
    True
    >>> nl.get("leaky_relu", source="keras")
    <activation leaky_relu(x, slope=0.2, *, out=None, dtype=None)>
    >>> nl.get("LeakyReLU", source="keras")  # the layer
    <activation leaky_relu(x, slope=0.3, *, out=None, dtype=None)>
    """
    if source is not None and str(source).lower() not in DIFFERENCES:
        raise ValueError(f"source must be one of {', '.join(map(repr, DIFFERENCES))}, not {source!r}")
    if isinstance(name, Activation):
        return name
    if not isinstance(name, str):
        raise TypeError(f"get takes a name, not {type(name).__name__}: wrap a formula in nl.activation")
    spellings = {spelling: own for own in BUILT_INS for spelling in (own, *ALIASES.get(own, ()))}
    own = {_plain(spelling): own for spelling, own in spellings.items()}.get(_plain(name))
    if own is None:
        raise UnknownNameError(f"no activation is named {name!r}.{suggestion(name.lower(), spellings)} See nl.names().")
    library = source.lower() if source else None
    if library == "keras" and name.strip().lower() == "leakyrelu":
        return BUILT_INS[own].bind(slope=KERAS_LAYER_SLOPE)
    differences = DIFFERENCES[library] if library else {}
    if own not in differences or (differences[own][0] != own and _plain(name) != _plain(own)):
        return BUILT_INS[own]
    meant, defaults = differences[own]
    return BUILT_INS[meant].bind(**defaults) if defaults else BUILT_INS[meant]


class UnknownNameError(ValueError, KeyError):
    """Also a KeyError, so that `get` can stand in for a dictionary of activations."""

    __str__ = ValueError.__str__
