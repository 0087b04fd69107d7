"""Train a small SwiGLU network on scikit-learn's 8×8 digits, in NumPy, with nonlin's `vjp` for the backward pass."""

import numpy as np
from sklearn.datasets import load_digits

import nonlin as nl

HIDDEN, EPOCHS, BATCH, LEARNING_RATE = 64, 30, 32, 0.1


def train() -> float:
    """Gives the accuracy on the images that were held out."""
    random, (images, labels) = np.random.default_rng(0), load_digits(return_X_y=True)
    images = (images / 8 - 1).astype(np.float32)
    held_out, training = np.split(random.permutation(len(labels)), [360])
    w_in = random.normal(0, 64**-0.5, (64, 2 * HIDDEN)).astype(np.float32)
    w_out = random.normal(0, HIDDEN**-0.5, (HIDDEN, 10)).astype(np.float32)
    for epoch in range(1, EPOCHS + 1):
        losses = []
        for batch in np.array_split(random.permutation(training), len(training) // BATCH):
            x, targets = images[batch], labels[batch]
            packed = x @ w_in
            hidden = nl.swiglu.packed(packed, layout="gate_first")
            logits = hidden @ w_out
            losses.append(nl.cross_entropy(logits, targets))

            dlogits = nl.cross_entropy.vjp(1.0, logits, targets)
            dpacked = nl.swiglu.packed.vjp(dlogits @ w_out.T, packed, layout="gate_first")
            w_out -= LEARNING_RATE * hidden.T @ dlogits
            w_in -= LEARNING_RATE * x.T @ dpacked
        if epoch % 5 == 0:
            print(f"epoch {epoch:2}: loss {np.mean(losses):.4f}")
    logits = nl.swiglu.packed(images[held_out] @ w_in, layout="gate_first") @ w_out
    return float((logits.argmax(-1) == labels[held_out]).mean())


if __name__ == "__main__":
    print(f"accuracy on 360 held-out images: {train():.1%}")
