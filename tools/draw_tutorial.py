"""Draw the pictures of docs/tutorial.md."""

import runpy
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import nonlin as nl
from nonlin.cli.plot import draw
from nonlin.cli.plot_rows import draw_jacobian, draw_row

ROOT = Path(__file__).parents[1]


@nl.activation
def snake(x, a=1.0):
    return x + np.sin(a * x) ** 2 / a


def two_panels():
    figure = Figure((8, 3.2), layout="constrained")
    panels = figure.subplots(1, 2)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def bends() -> Figure:
    """Fit the last layer of a network of eight units to a sine, with and without an activation."""
    figure, panels = two_panels()
    x = np.linspace(-3, 3, 400)
    hidden = x[:, None] - np.linspace(-3, 2.4, 8)
    for axes, f, title in zip(panels, (nl.identity, nl.relu), ("with no activation", "with relu"), strict=True):
        features = np.column_stack([f(hidden), np.ones_like(x)])
        weights = np.linalg.lstsq(features, np.sin(1.5 * x))[0]
        axes.plot(x, np.sin(1.5 * x), color="0.6", linestyle="--", label="the target")
        axes.plot(x, features @ weights, linewidth=2, label="a fitted network of two layers")
        axes.set(title=title, xlabel="x")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure


def softmax() -> Figure:
    figure, (bars, matrix) = two_panels()
    draw_row(bars, nl.softmax, None, 0)
    draw_jacobian(matrix, nl.softmax)
    bars.set_title("softmax of one row")
    matrix.set_title("its Jacobian")
    return figure


def tails() -> Figure:
    figure, panels = two_panels()
    x = np.linspace(0, 25, 1000, dtype=np.float32)
    s = 1 / (1 + np.exp(-x))
    cases = [
        ("the slope of sigmoid", x, nl.sigmoid.derivative(x), s * (1 - s)),
        ("softplus", -x, nl.softplus(-x), np.log(1 + np.exp(-x))),
    ]
    for axes, (title, inputs, ours, textbook) in zip(panels, cases, strict=True):
        axes.semilogy(inputs, ours, linewidth=3, label="nonlin, in float32")
        axes.semilogy(inputs, textbook, label="the textbook formula, in float32")
        axes.set(title=title, xlabel="x", ylim=(1e-12, 1))
        axes.annotate(
            "exactly 0\nfrom here on",
            (inputs[textbook == 0][0], 1e-11),
            (inputs[400], 1e-11),
            horizontalalignment="center",
            verticalalignment="center",
            arrowprops={"arrowstyle": "->"},
        )
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure


def training() -> Figure:
    figure, (digits, curve) = two_panels()
    images = load_digits().images[:20]
    padded = np.pad(images, ((0, 0), (1, 1), (1, 1)))
    digits.imshow(np.block([list(row) for row in padded.reshape(4, 5, 10, 10)]), cmap="gray_r")
    digits.set_axis_off()
    digits.set_title("twenty of the images")
    history, accuracy = runpy.run_path(str(ROOT / "examples/digits_classifier.py"))["train"]()
    curve.semilogy(range(1, len(history) + 1), history, linewidth=2)
    curve.set(title=f"{accuracy:.1%} right on held-out images", xlabel="epoch", ylabel="training loss")
    return figure


if __name__ == "__main__":
    figures = {
        "bends": bends(),
        "classics": draw([nl.sigmoid, nl.tanh, nl.relu, nl.softplus, nl.gelu, nl.silu], (-5, 5)),
        "softmax": softmax(),
        "tails": tails(),
        "training": training(),
        "snake": draw([snake, snake.bind(a=2.0)], (-4, 4)),
    }
    for name, figure in figures.items():
        figure.savefig(ROOT / "docs" / "images" / f"tutorial-{name}.png", dpi=100, metadata={"Software": None})
