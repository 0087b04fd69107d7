import json
import os
import subprocess
import sys
from fractions import Fraction

import jax.numpy as jnp
import keras
import numpy as np
import pandas as pd
import pytest
import torch
from ecosystem import keras_models
from ecosystem.row_functions import ROW_FUNCTIONS

import nonlin as nl

X = keras_models.X


def reloaded(f):
    return keras.activations.deserialize(json.loads(json.dumps(keras.activations.serialize(f))))


def test_a_model_trains_and_moves_between_back_ends(tmp_path):
    keras_models.train_and_save(tmp_path)
    command = [sys.executable, keras_models.__file__, tmp_path]
    subprocess.run(command, env={**os.environ, "KERAS_BACKEND": "torch"}, check=True)
    keras_models.load(tmp_path)


def test_variables_are_learned_and_never_frozen():
    keras_models.learn_variables()


def test_a_built_in_loads_as_itself():
    assert all(reloaded(f) is f for f in map(nl.get, [*nl.names(), "erf"]))


@pytest.mark.parametrize(
    "f",
    [
        nl.hard_tanh.bind(high=np.inf, low=np.float32(-0.1), dtype=np.float16),
        nl.softmax.bind(axis=(0, 1), where=X[0] > 0, bias=[np.float32(1), -np.inf, 2, 3]),
        nl.prelu.bind(slope=pd.Index(X[0])),
        nl.gated(nl.celu.bind(alpha=2)),
        nl.activation(lambda x, *, a=Fraction(1, 4): np.maximum(x, -np.inf) * a, name='gelu "\n'),
        nl.activation(lambda x: nl.sparsemax(nl.layer_norm(x)), name="gelu"),
        ROW_FUNCTIONS["spread"].bind(axis=0),
    ],
    ids=repr,
)
def test_bound_and_user_made_ones_load_with_the_same_bits(f):
    inputs, loaded = [X] * len(f.inputs), reloaded(f)
    assert type(loaded) is type(f)
    np.testing.assert_array_equal(loaded(*inputs), f(*inputs), strict=True)


@pytest.mark.parametrize("hold", [jnp.asarray, keras.Variable, lambda x: torch.tensor(x, requires_grad=True)])
def test_a_bound_array_of_any_library_is_saved_by_value(hold):
    np.testing.assert_array_equal(reloaded(nl.prelu.bind(slope=hold(X[0])))(X), nl.prelu(X, X[0]))


def test_a_damaged_formula_is_refused():
    config = nl.activation(lambda x: x + 1).get_config()
    config["formula"]["graph"][0][0][1][0] = "x y"
    with pytest.raises(ValueError, match="damaged"):
        nl.Activation.from_config(config)
    with pytest.raises(ValueError, match="no activation named"):
        nl.Activation.from_config({"name": "export", "bound": {}})


def test_a_symbolic_tensor_is_refused_with_advice():
    with pytest.raises(TypeError, match=r"KerasTensor.*layers\.Activation"):
        nl.gelu(keras.Input((4,)))
