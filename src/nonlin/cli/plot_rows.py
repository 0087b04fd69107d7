"""The panels of `plot` for functions along an axis. Each shows what the function does to one row of logits."""

from typing import Any

import numpy as np

from nonlin.api.base import Activation
from nonlin.api.sampling import Sampler
from nonlin.bench.arguments import plain_arguments, required_inputs
from nonlin.cli.curves import Interval

LOGITS = np.array([-1, 0, 0.5, 1, 1.5, 1.8, 2])
_TICKS = [f"{logit:g}" for logit in LOGITS]
_SPAN = (-4.0, 8.0)
_POINTS = 400


def _other_inputs(f: Activation) -> str:
    """Describe the inputs that `plain_arguments` makes up, each on a new line of an axis's label."""
    values = {x.name: "0" if x.role == "index" else "all 1" for x in required_inputs(f)[1:]}
    return "".join(f"\n{name} = {value}" for name, value in values.items())


def _draw_bars(axes: Any, f: Activation) -> None:
    """Draw a bar for each entry of the result, with its value, so that an exact 0 stands out."""
    y = f(LOGITS, *plain_arguments(f, LOGITS))
    bars = axes.bar(_TICKS, np.where(np.isfinite(y), y, 0))
    axes.bar_label(bars, ["0" if value == 0 else f"{value:.2f}" for value in y], fontsize=8, padding=1)
    axes.margins(y=0.12)
    axes.set(xlabel=f"the row {f.inputs[0]}{_other_inputs(f)}", ylabel="result")


def _draw_curve(axes: Any, f: Activation, span: Interval, order: int) -> None:
    """Draw the row's one result, and its slope, as the first entry moves and the others stay."""
    first = np.linspace(*span, _POINTS)
    rows = np.tile(LOGITS, (_POINTS, 1))
    rows[:, 0] = first
    others = plain_arguments(f, rows)
    y = f(rows, *others)
    axes.plot(first, y.reshape(-1), linewidth=2)
    if order:
        axes.plot(first, f.vjp(np.ones_like(y), rows, *others, wrt=f.inputs[0])[:, 0], linestyle="--", linewidth=1.5)
    axes.set(xlim=span, xlabel=f"{f.inputs[0]}[0], beside\n{', '.join(_TICKS[1:])}{_other_inputs(f)}")
    axes.grid(linewidth=0.5, alpha=0.5)


def _draw_choices(axes: Any, f: Activation) -> None:
    """Draw the numbers in [0, 1) that choose each entry. The width of each bar is that entry's probability."""
    uniform = np.arange(_POINTS) / _POINTS
    drawn = f(np.tile(LOGITS, (_POINTS, 1)), uniform=uniform)
    shares = np.bincount(drawn[drawn >= 0], minlength=len(LOGITS)) / _POINTS
    axes.barh(_TICKS, shares, left=np.cumsum(shares) - shares)
    axes.set(xlim=(0, 1), xlabel="uniform", ylabel="the logit that is drawn")
    axes.grid(axis="x", linewidth=0.5, alpha=0.5)


def draw_row(axes: Any, f: Activation, span: Interval | None, order: int) -> None:
    if isinstance(f, Sampler):
        _draw_choices(axes, f)
    elif f.definition.program.reduces:
        _draw_curve(axes, f, span or _SPAN, order)
    else:
        _draw_bars(axes, f)
    axes.spines[["top", "right"]].set_visible(False)


def draw_jacobian(axes: Any, f: Activation) -> None:
    matrix = f.jacobian(LOGITS, *plain_arguments(f, LOGITS))
    matrix = np.atleast_2d(matrix[0] if isinstance(matrix, tuple) else matrix)
    reach = np.abs(matrix).max() or 1
    image = axes.imshow(matrix, cmap="RdBu_r", vmin=-reach, vmax=reach, aspect="auto")
    axes.figure.colorbar(image, ax=axes, label="∂y[i] / ∂x[j]" if len(matrix) > 1 else "∂y / ∂x[j]")
    if not matrix.any():
        axes.text(0.5, 0.5, "0 everywhere", transform=axes.transAxes, horizontalalignment="center")
    axes.set_xticks(range(len(LOGITS)), _TICKS)
    axes.set_yticks(range(len(matrix)) if len(matrix) > 1 else [])
    axes.set(xlabel="x[j]", ylabel="i" if len(matrix) > 1 else "")
