"""Train a small SwiGLU network on scikit-learn's 8×8 digits, in NumPy. docs/tutorial.md explains it step by step."""

import numpy as np
from sklearn.datasets import load_digits

import nonlin as nl

HIDDEN, EPOCHS, BATCH, LEARNING_RATE = 64, 30, 32, 0.1


def train(activation=nl.swiglu) -> tuple[list[float], float]:
    """Return the mean loss of each epoch, and the accuracy on the images that were held out."""
    random = np.random.default_rng(0)
    images, labels = load_digits(return_X_y=True)
    images = (images / 8 - 1).astype(np.float32)
    held_out, training = np.split(random.permutation(len(labels)), [360])
    w_gate, w_up = random.normal(0, 64**-0.5, (2, 64, HIDDEN)).astype(np.float32)
    w_out = random.normal(0, HIDDEN**-0.5, (HIDDEN, 10)).astype(np.float32)

    history = []
    for _ in range(EPOCHS):
        losses = []
        for batch in np.array_split(random.permutation(training), len(training) // BATCH):
            x, targets = images[batch], labels[batch]

            gate, up = x @ w_gate, x @ w_up
            hidden = activation(gate, up)
            logits = hidden @ w_out
            losses.append(nl.cross_entropy(logits, targets))

            dlogits = nl.cross_entropy.vjp(1.0, logits, targets)
            dgate, dup = activation.vjp(dlogits @ w_out.T, gate, up)
            w_out -= LEARNING_RATE * hidden.T @ dlogits
            w_gate -= LEARNING_RATE * x.T @ dgate
            w_up -= LEARNING_RATE * x.T @ dup
        history.append(float(np.mean(losses)))

    x = images[held_out]
    logits = activation(x @ w_gate, x @ w_up) @ w_out
    return history, float((logits.argmax(-1) == labels[held_out]).mean())


if __name__ == "__main__":
    history, accuracy = train()
    for epoch in range(5, EPOCHS + 1, 5):
        print(f"epoch {epoch:2}: loss {history[epoch - 1]:.4f}")
    print(f"accuracy on 360 held-out images: {accuracy:.1%}")
