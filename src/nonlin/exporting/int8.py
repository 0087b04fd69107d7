"""An activation as a table of 256 bytes, for chips with no floating-point unit."""

import math
import numbers
from dataclasses import dataclass

import numpy as np

from nonlin.api.base import Activation
from nonlin.catalogue.spellings import get
from nonlin.frontends.numpy.operands import NDArray
from nonlin.graph.float_mode import default_float_mode


@dataclass(frozen=True, kw_only=True)
class Quantization:
    """How int8 codes stand for real numbers, on the way in and out: real = scale * (code - zero_point)."""

    input_scale: float
    output_scale: float
    input_zero_point: int = 0
    output_zero_point: int = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name.endswith("scale"):
                if not (isinstance(value, numbers.Real) and 0 < float(value) < math.inf):
                    raise ValueError(f"{name} must be a positive, finite number, not {value!r}")
            elif not (isinstance(value, numbers.Integral) and -128 <= int(value) <= 127):
                raise ValueError(f"{name} must be an integer from -128 to 127, not {value!r}")


@default_float_mode()
def int8_table(function: str | Activation, quantization: Quantization) -> NDArray:
    """Return the output code for each input code from -128 to 127: computed in float64, rounded and saturated.

    >>> import nonlin as nl
    >>> nl.int8_table("relu", nl.Quantization(input_scale=0.1, output_scale=0.05))[126:132]
    array([0, 0, 0, 2, 4, 6], dtype=int8)
    """
    activation = get(function)
    program = activation.definition.program
    if not isinstance(quantization, Quantization):
        raise TypeError(f"quantization must be an nl.Quantization, not {type(quantization).__name__}")
    if len(activation.inputs) != 1 or program.spans_rows or program.returns.is_tuple:
        raise ValueError(
            f"a table needs an elementwise activation of one input and one result, which {activation.__name__} is not"
        )
    if arrays := [name for name, value in activation.bound.items() if np.size(value) != 1]:
        raise ValueError(f"a table needs one number for {arrays[0]} of {activation.__name__}, not an array")
    with np.errstate(over="ignore"):
        x = float(quantization.input_scale) * (np.arange(-128, 128) - int(quantization.input_zero_point))
        steps = np.rint(activation(x).ravel() / float(quantization.output_scale))
    if np.isnan(steps).any():
        raise ValueError(f"{activation.__name__} is NaN at {x[np.isnan(steps)][0]:g}, which no int8 stands for")
    codes: NDArray = np.clip(steps + int(quantization.output_zero_point), -128, 127).astype(np.int8)
    return codes
