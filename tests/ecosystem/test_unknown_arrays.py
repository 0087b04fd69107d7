import array

import dask.array as da
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import nonlin as nl


class Foreign:
    """An array type that would agree to be copied."""

    shape = (2,)

    def __init__(self, **attributes):
        vars(self).update(attributes, copies=0)

    def __array__(self, dtype=None, copy=None):
        self.copies += 1
        return np.array([-1, 1], np.float32)


@pytest.mark.parametrize(
    "attributes", [{"__dlpack_device__": lambda: (2, 0)}, {"__cuda_array_interface__": {}}, {"device": "gpu:0"}]
)
@pytest.mark.parametrize("beside", [np.array, jnp.array, da.array, pd.Series, np.ma.array])
def test_an_array_on_a_device_is_never_copied(attributes, beside):
    x, known = Foreign(**attributes), beside([1.0, 2.0])
    for call in (
        lambda: nl.gelu(x),
        lambda: nl.swiglu(known, x),
        lambda: nl.softmax(known, bias=x),
        lambda: nl.gelu.vjp(x, known),
        lambda: nl.glu.packed(x, layout="gate_last"),
    ):
        with pytest.raises(TypeError, match="will not copy"):
            call()
    assert x.copies == 0


@pytest.mark.parametrize("x", [Foreign(device="cpu"), array.array("f", [-1, 1]), pd.Index([-1, 1], dtype="float32")])
def test_an_array_in_host_memory_becomes_a_numpy_array(x):
    np.testing.assert_array_equal(nl.relu(x), np.array([0, 1], np.float32), strict=True)
