"""Sample inputs for measuring an activation's error."""

from typing import Any

import numpy as np

from nonlin.accuracy.bounds import FORMATS
from nonlin.frontends.numpy import operands
from nonlin.frontends.numpy.operands import NDArray


def numpy_dtype(dtype: Any) -> np.dtype[Any]:
    return operands.numpy_dtype(dtype) if isinstance(dtype, str) else np.dtype(dtype)


def samples(dtype: Any, count: int = 100_000, seed: int = 0) -> NDArray:
    """Return inputs on which to measure an error.

    For a 16-bit type these are all its values. Otherwise there are about `count`: the extreme values, random bit
    patterns, and values in the range where activations bend.
    """
    dtype = numpy_dtype(dtype)
    if dtype.itemsize == 2:
        return np.frombuffer(np.arange(2**16, dtype=np.uint16), dtype)
    format, random, share = FORMATS[dtype.name], np.random.default_rng(seed), max(count // 6, 1)
    underflow = 1.06 * -np.log(format.smallest)
    extremes = np.array([0, np.inf, np.nan, format.largest, format.smallest, format.smallest_normal])
    spans = [random.uniform(-span, span, share) for span in (1, 4, 15, 40, underflow)]
    anywhere = np.frombuffer(random.bytes(share * dtype.itemsize), dtype)
    return np.concatenate([np.concatenate([extremes, -extremes, *spans]).astype(dtype), anywhere])
