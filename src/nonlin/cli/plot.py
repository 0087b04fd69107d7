"""`plot`: a panel for each activation."""

import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from nonlin.api.base import Activation
from nonlin.cli.lookup import along_first_input, label

_PANEL = (3.1, 2.4)  # inches
_MOST_COLUMNS = 4
_LOGITS = np.array([-1, 0.5, 2, 0, 1.5, -2, 1])
_LINES = (("f", "-"), ("f′", "--"), ("f″", ":"))
_REACHES = (4, 8, 12, 25, 50, 100)


def _broken_at_jumps(y: Any) -> Any:
    """So that a jump is not drawn as a steep slope."""
    with np.errstate(all="ignore"):
        steps = np.abs(np.diff(y, prepend=y[0]))
        is_jump = (steps > 20 * np.maximum(np.roll(steps, 1), np.roll(steps, -1))) & (steps > 1e-9)
    return np.where(is_jump, np.nan, y)


def _where_it_bends(f: Activation) -> tuple[float, float]:
    """The narrowest range that holds most of the change of slope; the narrowest of all if the slope never settles."""
    x = np.linspace(-2 * _REACHES[-1], 2 * _REACHES[-1], 20_000)
    with np.errstate(all="ignore"):
        change = np.abs(np.diff(along_first_input(f, x, 1), prepend=np.nan))
        fitting = [reach for reach in _REACHES if np.nansum(change[abs(x) > reach]) <= 0.15 * np.nansum(change)]
    return -min(fitting or _REACHES), min(fitting or _REACHES)


def _curves(axes: Any, f: Activation, span: tuple[float, float], order: int) -> None:
    x, others = np.linspace(*span, 1000), f.inputs[1:]
    for k, (name, style) in enumerate(_LINES[: min(order, 1 if others else 2) + 1]):
        axes.plot(x, _broken_at_jumps(along_first_input(f, x, k)), style, label=name, linewidth=1.5 if k else 2)
    axes.set(xlim=span, xlabel=f.inputs[0] + "".join(f", {name} = 1" for name in others))
    axes.grid(linewidth=0.5, alpha=0.5)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="best")


def _jacobian(axes: Any, f: Activation) -> None:
    matrix = np.atleast_2d(f.jacobian(_LOGITS))
    reach = np.abs(matrix).max()
    image = axes.imshow(matrix, cmap="RdBu_r", vmin=-reach, vmax=reach, aspect="auto")
    axes.figure.colorbar(image, ax=axes, label="∂y[i] / ∂x[j]" if len(matrix) > 1 else "∂y / ∂x[j]")
    axes.set_xticks(range(len(_LOGITS)), [f"{logit:g}" for logit in _LOGITS])
    axes.set_yticks(range(len(matrix)) if len(matrix) > 1 else [])
    axes.set(xlabel="x[j]", ylabel="i" if len(matrix) > 1 else "")


def draw(functions: Sequence[Activation], span: tuple[float, float] | None = None, order: int = 1) -> Figure:
    """Curves with their derivatives up to `order`; for a function along an axis, its Jacobian at a sample row."""
    if span and not (span[0] < span[1] and math.isfinite(span[1] - span[0])):
        raise ValueError(f"the range must run from a lower to a higher finite number, not {span[0]} to {span[1]}")
    rows = math.ceil(len(functions) / _MOST_COLUMNS)
    columns = math.ceil(len(functions) / rows)
    zoom = 1.6 if len(functions) == 1 else 1
    figure = Figure((zoom * _PANEL[0] * columns, zoom * _PANEL[1] * rows), dpi=100, layout="constrained")
    for position, f in enumerate(functions, 1):
        axes = figure.add_subplot(rows, columns, position)
        axes.set_title(label(f), parse_math=False)
        if f.definition.program.spans_rows:
            _jacobian(axes, f)
        else:
            _curves(axes, f, span or _where_it_bends(f), order)
    return figure


def render(figure: Figure, suffix: str) -> bytes:
    formats = figure.canvas.get_supported_filetypes()
    if (format := suffix.lstrip(".").lower()) not in formats:
        raise ValueError(f"the name of the picture must end in .png, .svg or .pdf, not {suffix!r}")
    buffer = io.BytesIO()
    figure.savefig(buffer, format=format)
    return buffer.getvalue()
