"""`plot`: a panel for each activation, or one for each order of derivative. Legends stand outside the panels."""

import io
import math
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

from nonlin.api.base import Activation
from nonlin.api.sampling import Sampler
from nonlin.bench.arguments import required_inputs
from nonlin.cli.curves import Curve, Interval, common_heights, common_span
from nonlin.cli.lookup import float_results, label
from nonlin.cli.plot_rows import draw_jacobian, draw_row

_PANEL = (3.1, 2.4)  # inches
_LEGEND_ROW = 0.25
_MOST_COLUMNS = 4
_SET_BY_THE_PICTURE = ("reduction", "uniform")
_ORDERS = ("f", "f′", "f″")
_DASHES = ("-", "--", ":", "-.")


def _orders(f: Activation, highest: int) -> range:
    return range(min(highest, 1 if len(required_inputs(f)) > 1 else 2) + 1)


def _x_label(f: Activation) -> str:
    return f.inputs[0] + "".join(f", with {name} = 1" for name in f.inputs[1:])


def _draw_curves(axes: Any, span: Interval, styled: Sequence[tuple[Curve, dict[str, Any]]]) -> None:
    heights = common_heights(curve for curve, _ in styled)
    axes.set(xlim=span, ylim=heights)
    for curve, style in styled:
        axes.plot(*curve.with_gaps(*heights), **style)
    if not any(curve.heights for curve, _ in styled):
        axes.text(0.5, 0.5, "no finite value", transform=axes.transAxes, horizontalalignment="center")
    axes.grid(linewidth=0.5, alpha=0.5)
    axes.spines[["top", "right"]].set_visible(False)


def _panels(count: int, zoom: float) -> tuple[Figure, list[Any]]:
    rows = math.ceil(count / _MOST_COLUMNS)
    columns = math.ceil(count / rows)
    figure = Figure((zoom * _PANEL[0] * columns, zoom * _PANEL[1] * rows), dpi=100, layout="constrained")
    return figure, [figure.add_subplot(rows, columns, position + 1) for position in range(count)]


def _add_legend(figure: Figure, lines: Sequence[Any], names: Sequence[str]) -> None:
    """Put the legend below the panels, in as many columns as fit."""
    columns = max(int(figure.get_figwidth() / (0.9 + 0.085 * max(map(len, names)))), 1)
    figure.set_figheight(figure.get_figheight() + _LEGEND_ROW * math.ceil(len(names) / columns))
    for text in figure.legend(lines, names, loc="outside lower center", ncols=columns, frameon=False).get_texts():
        text.set_parse_math(False)


def _separate_panels(functions: Sequence[Activation], span: Interval | None, order: int, *, jacobian: bool) -> Figure:
    figure, panels = _panels(len(functions), 1.6 if len(functions) == 1 else 1)
    for axes, f in zip(panels, functions, strict=True):
        axes.set_title(label(f, without=_SET_BY_THE_PICTURE), parse_math=False)
        if jacobian:
            draw_jacobian(axes, f)
        elif f.definition.program.spans_rows:
            draw_row(axes, f, span, order)
        else:
            own = span or common_span([f])
            styles = {k: {"linestyle": _DASHES[k], "linewidth": 1.5 if k else 2} for k in _orders(f, order)}
            _draw_curves(axes, own, [(Curve.of(f, own, k), style) for k, style in styles.items()])
            axes.set_xlabel(_x_label(f))
    if lines := max((list(axes.lines) for axes in panels), key=len):
        _add_legend(figure, lines, _ORDERS[: len(lines)])
    return figure


def _overlaid(functions: Sequence[Activation], span: Interval | None, order: int) -> Figure:
    if along_rows := [f.__name__ for f in functions if f.definition.program.spans_rows]:
        raise ValueError(f"{along_rows[0]} works along an axis, so it has no curve to overlay")
    span = span or common_span(functions)
    figure, panels = _panels(max(len(_orders(f, order)) for f in functions), 1.6)
    # Dashes tell curves apart where they coincide, and when the ten colours run out.
    styles = [{"color": f"C{index}", "linestyle": _DASHES[index % len(_DASHES)]} for index in range(len(functions))]
    for k, axes in enumerate(panels):
        drawn = [(f, style) for f, style in zip(functions, styles, strict=True) if k in _orders(f, order)]
        _draw_curves(axes, span, [(Curve.of(f, span, k), style) for f, style in drawn])
        axes.set(title=_ORDERS[k], xlabel="; ".join(dict.fromkeys(_x_label(f) for f, _ in drawn)))
    _add_legend(figure, list(panels[0].lines), list(map(label, functions)))
    return figure


def draw(
    functions: Sequence[Activation],
    span: Interval | None = None,
    order: int = 1,
    *,
    overlay: bool = False,
    jacobian: bool = False,
) -> Figure:
    """Draw curves and their derivatives up to `order`. A function along an axis is shown on one row of logits."""
    if span and not (span[0] < span[1] and math.isfinite(span[1] - span[0])):
        raise ValueError(f"the range must run from a lower to a higher finite number, not {span[0]} to {span[1]}")
    if overlay and jacobian:
        raise ValueError("Jacobians cannot be overlaid: choose --overlay or --jacobian")
    drawn: list[Activation] = []
    for f in functions:
        drawn += [f] if isinstance(f, Sampler) and not jacobian else float_results(f, "slope to draw")
    return _overlaid(drawn, span, order) if overlay else _separate_panels(drawn, span, order, jacobian=jacobian)


def render(figure: Figure, suffix: str) -> bytes:
    formats = figure.canvas.get_supported_filetypes()
    if (format := suffix.lstrip(".").lower()) not in formats:
        raise ValueError(f"the name of the picture must end in .png, .svg or .pdf, not {suffix!r}")
    buffer = io.BytesIO()
    figure.savefig(buffer, format=format)
    return buffer.getvalue()
