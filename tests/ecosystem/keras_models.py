"""Keras models, for test_keras.py. A process has one back end, so this is a script too."""

import sys
from pathlib import Path

import numpy as np

import nonlin as nl
from nonlin.keras import keras  # after nonlin, which then cannot have registered itself on import

X = np.random.default_rng(0).normal(size=(32, 4)).astype(np.float32)
LABELS = (X[:, 0] > 0).astype(np.int32)


class Learned(keras.layers.Layer):
    """Hands its variables to each kind of method."""

    def build(self, shape):
        self.rows = [self.add_weight((4,), keras.initializers.RandomUniform(0.5, 1, seed=i)) for i in range(7)]
        self.matrix = self.add_weight((4, 4), keras.initializers.GlorotUniform(seed=0))
        self.teacher, self.odds = (self.add_weight((4,), keras.initializers.Ones()) for _ in range(2))
        self.bound = nl.prelu.bind(slope=self.rows[0])

    def call(self, x):
        _, slope, dy, packed, tangent, classes, logits = self.rows
        y = self.bound(x) + nl.prelu(x, slope) + nl.tanh.vjp(dy, x[0]) + nl.gated_mlp(x, *[self.matrix] * 3)
        halves = nl.glu.packed(packed, layout="gate_last") + nl.glu.packed.jvp(tangent, x[0], layout="gate_last")
        labels = keras.ops.arange(4)
        loss = nl.cross_entropy(x[:4], labels, weight=classes) + nl.cross_entropy(logits, 1)
        loss += nl.kl_divergence(self.teacher, x[0]) + nl.binary_cross_entropy(self.odds, nl.sigmoid(x[0]))
        return y * (1 + keras.ops.sum(halves) * loss)


def refuses(formula):
    try:
        nl.activation(formula)
    except nl.FormulaError:
        return True
    return False


def train(model):
    model.compile(keras.optimizers.SGD(0.05), "sparse_categorical_crossentropy")
    before = model.get_weights()
    losses = model.fit(X, LABELS, epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0], losses
    assert all((old != new).any() for old, new in zip(before, model.get_weights(), strict=True))


def train_and_save(folder):
    keras.utils.set_random_seed(0)
    activations = [
        nl.gelu,
        nl.prelu.bind(slope=keras.ops.linspace(0.1, 0.4, 4)),
        nl.activation(lambda x, a=2.0: x - x.mean(axis=-1, keepdims=True) + nl.tanh(a * x)).bind(a=3),
    ]
    layers = [keras.layers.Dense(4, activation=f) for f in activations]
    hidden = keras.Input((4,))
    total, normed, _ = keras.layers.Lambda(nl.activation(lambda x: (2 * x, nl.rms_norm(x), x.argmax(-1))))(hidden)
    entropy = keras.layers.Activation(nl.entropy.bind(keepdims=True))(hidden)
    layers.append(keras.Model(hidden, total + normed * entropy))
    last = [keras.layers.Lambda(nl.get("glu", source="keras")), keras.layers.Activation(nl.softmax)]
    train(model := keras.Sequential([keras.Input((4,)), *layers, *last]))
    model.save(folder / "model.keras")
    np.save(folder / "predictions.npy", model.predict(X, verbose=0))


def load(folder):
    model = keras.saving.load_model(folder / "model.keras")
    assert model.layers[0].activation is nl.gelu
    np.testing.assert_allclose(model.predict(X, verbose=0), np.load(folder / "predictions.npy"), rtol=1e-4)


def learn_variables():
    train(keras.Sequential([keras.Input((4,), 32), Learned(), keras.layers.Dense(2, activation="softmax")]))
    held = keras.Variable(0.5)
    assert all(map(refuses, [lambda x: x * held, lambda x: held * x, lambda x: held * 2 * x]))
    assert all(map(refuses, [lambda x: nl.prelu(x, held), lambda x: nl.sigmoid(held) * x]))


if __name__ == "__main__":
    load(folder := Path(sys.argv[1]))
    train_and_save(folder)
    learn_variables()
