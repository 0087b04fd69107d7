"""Import this before `keras.saving.load_model`, so that Keras knows nonlin's activations."""

import keras  # noqa: F401

from nonlin.api.keras_config import register_with_keras

register_with_keras()
