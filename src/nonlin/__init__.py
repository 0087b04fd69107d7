"""Neural-network activation functions, written once and compiled: fast, and accurate in the tails.

>>> import nonlin as nl
>>> nl.softmax([100, 1000, -500, 200])
array([0., 1., 0., 0.])
"""

from nonlin.graph.float_mode import default_float_mode as _default_float_mode

with _default_float_mode():  # the catalogue computes its constants as it loads
    from nonlin import webgpu as webgpu
    from nonlin.api.base import Activation
    from nonlin.api.gated import GatedActivation, gated
    from nonlin.api.keras_config import register_with_keras as _register_with_keras
    from nonlin.api.rows import RowActivation
    from nonlin.catalogue import torch_functions as _torch_functions  # noqa: F401 (gives them their meaning)
    from nonlin.catalogue.along_axis import (
        entmax,
        hardmax,
        log_softmax,
        logsumexp,
        softmax,
        sparsemax,
        truncated_softmax,
    )
    from nonlin.catalogue.estimators import stop_gradient, straight_through
    from nonlin.catalogue.exponential import celu, elu, exponential, selu, xielu
    from nonlin.catalogue.gates import clamped_swiglu, gated_mlp, geglu, geglu_tanh, glu, quick_geglu, reglu, swiglu
    from nonlin.catalogue.information import entropy, js_divergence, kl_divergence
    from nonlin.catalogue.inverses import log1mexp, logit, softplus_inverse
    from nonlin.catalogue.losses import binary_cross_entropy, cross_entropy
    from nonlin.catalogue.norms import layer_norm, rms_norm
    from nonlin.catalogue.rectifiers import (
        hard_shrink,
        hard_sigmoid,
        hard_swish,
        hard_tanh,
        identity,
        leaky_relu,
        prelu,
        relu,
        relu2,
        relu6,
        soft_shrink,
        sparse_plus,
        sparse_sigmoid,
        step,
        threshold,
    )
    from nonlin.catalogue.registry import activation
    from nonlin.catalogue.sampling import sample
    from nonlin.catalogue.saturating import erf, laplace, normal_cdf, sigmoid, softcap, softsign, tanh, tanh_shrink
    from nonlin.catalogue.smooth import (
        gelu,
        gelu_10,
        gelu_tanh,
        log_sigmoid,
        mish,
        quick_gelu,
        silu,
        softplus,
        sqrt_softplus,
        squareplus,
        swish,
    )
    from nonlin.catalogue.spellings import get, names
    from nonlin.exporting import Quantization, export, int8_table
    from nonlin.graph.node import FormulaError
    from nonlin.primitives import stored as _stored  # noqa: F401 (old files name these primitives)
    from nonlin.runtime.cpu.threads import get_num_threads, set_num_threads
    from nonlin.scalars.scipy import low_level_callable

_register_with_keras()

__version__ = "0.3.0"
__all__ = [
    "Activation",
    "FormulaError",
    "GatedActivation",
    "Quantization",
    "RowActivation",
    "activation",
    "binary_cross_entropy",
    "celu",
    "clamped_swiglu",
    "cross_entropy",
    "elu",
    "entmax",
    "entropy",
    "erf",
    "exponential",
    "export",
    "gated",
    "gated_mlp",
    "geglu",
    "geglu_tanh",
    "gelu",
    "gelu_10",
    "gelu_tanh",
    "get",
    "get_num_threads",
    "glu",
    "hard_shrink",
    "hard_sigmoid",
    "hard_swish",
    "hard_tanh",
    "hardmax",
    "identity",
    "int8_table",
    "js_divergence",
    "kl_divergence",
    "laplace",
    "layer_norm",
    "leaky_relu",
    "log1mexp",
    "log_sigmoid",
    "log_softmax",
    "logit",
    "logsumexp",
    "low_level_callable",
    "mish",
    "names",
    "normal_cdf",
    "prelu",
    "quick_geglu",
    "quick_gelu",
    "reglu",
    "relu",
    "relu2",
    "relu6",
    "rms_norm",
    "sample",
    "selu",
    "set_num_threads",
    "sigmoid",
    "silu",
    "soft_shrink",
    "softcap",
    "softmax",
    "softplus",
    "softplus_inverse",
    "softsign",
    "sparse_plus",
    "sparse_sigmoid",
    "sparsemax",
    "sqrt_softplus",
    "squareplus",
    "step",
    "stop_gradient",
    "straight_through",
    "swiglu",
    "swish",
    "tanh",
    "tanh_shrink",
    "threshold",
    "truncated_softmax",
    "xielu",
]
