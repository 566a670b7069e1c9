"""Renders a line chart as SVG that needs no style sheet and no script."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string.templatelib import Template

from fedopt.explain.formatting import format_quantity, truncate_text
from fedopt.explain.markup import Markup, join_markup, render_markup

SERIES_COLORS = ("#1f6feb", "#d97706", "#0f9d76", "#c2409a", "#7c5cd6", "#6b7280")

_WIDTH = 760
_LEFT = 64
_RIGHT = 736
_TOP = 28
_BOTTOM = 284
_LEGEND_TOP = 330
_LEGEND_LINE_HEIGHT = 20
_MAX_TICK_COUNT = 8


@dataclass(frozen=True)
class Axis:
    """The title and the inclusive value range of one axis of a chart."""

    title: str
    min_value: float
    max_value: float
    is_logarithmic: bool = False
    step: float | None = None
    """The distance between the ticks of a linear axis. By default 1, 2 or 5 times a power of ten."""

    def normalize(self, value: float) -> float:
        """Return the position of `value` on the axis's scale: 0 at `min_value` and 1 at `max_value`.

        The result is not clamped.
        """
        start = self._transform(self.min_value)
        return (self._transform(value) - start) / (self._transform(self.max_value) - start or 1)

    @property
    def ticks(self) -> list[float]:
        """The tick values within the range: powers of ten if logarithmic, or else multiples of the step."""
        if self.is_logarithmic:
            exponents = range(
                math.ceil(math.log10(self.min_value)), math.floor(math.log10(self.max_value)) + 1
            )
            return [10.0**exponent for exponent in exponents]
        step = self.step or self._choose_step()
        multiples = range(math.ceil(self.min_value / step), math.floor(self.max_value / step) + 1)
        return [step * multiple for multiple in multiples]

    def _transform(self, value: float) -> float:
        """Return `log(max(value, 1e-30))` if the axis is logarithmic, or else `value`."""
        return math.log(max(value, 1e-30)) if self.is_logarithmic else value

    def _choose_step(self) -> float:
        """Return the least tick distance of 1, 2 or 5 times a power of ten that fits `_MAX_TICK_COUNT`."""
        extent = self.max_value - self.min_value
        power = 10.0 ** math.floor(math.log10(extent / _MAX_TICK_COUNT))
        for factor in (1, 2, 5):
            if extent / (power * factor) <= _MAX_TICK_COUNT:
                return power * factor
        return power * 10


def render_line_chart(
    x_axis: Axis,
    y_axis: Axis,
    series: Mapping[str, Sequence[tuple[float, float]]],
    *,
    level: tuple[float, str] | None = None,
    x_markers: Sequence[tuple[float, str]] = (),
) -> Markup:
    """Return an SVG chart with a line through the `(x, y)` points of each of `series`, and a legend.

    The first series is drawn in bold. `level` is a horizontal reference line, and `x_markers` are vertical
    ones, each as a value and a label.
    """
    elements = _render_axes(x_axis, y_axis)
    if level:
        value, label = level
        y = _scale_y(y_axis, value)
        elements += [
            _render_line(_LEFT, y, _RIGHT, y, "#dc2626"),
            _render_label(_LEFT + 6, y, label, "start", -5),
        ]
    for index, (value, label) in enumerate(x_markers):
        x = _scale_x(x_axis, value)
        y = _BOTTOM - 8 - 15 * (index % 6)  # Staggered, so that neighboring labels do not overlap.
        elements.append(_render_line(x, _TOP, x, _BOTTOM, "#374151"))
        if x_axis.normalize(value) > 0.6:
            elements.append(_render_label(x - 5, y, label, "end"))
        else:
            elements.append(_render_label(x + 5, y, label, "start"))
    polylines = []
    for index, (name, points) in reversed(list(enumerate(series.items()))):
        color = SERIES_COLORS[index % len(SERIES_COLORS)]
        stroke = render_markup(t'fill="none" stroke="{color}" stroke-width="{1.8 if index else 3}"')
        coordinates = " ".join(f"{_scale_x(x_axis, x)},{_scale_y(y_axis, y)}" for x, y in points)
        polylines.append(t'<polyline points="{coordinates}" {stroke}><title>{name}</title></polyline>')
        legend_y = _LEGEND_TOP + index * _LEGEND_LINE_HEIGHT + 6
        elements.append(t'<path d="M{_LEFT} {legend_y}h26" {stroke}/>')
        elements.append(_render_label(_LEFT + 34, legend_y, truncate_text(name, 100), "start", 4))

    plot_width = _RIGHT - _LEFT
    plot_height = _BOTTOM - _TOP
    height = _LEGEND_TOP + len(series) * _LEGEND_LINE_HEIGHT
    # The nested <svg> clips the series to the plot area.
    return render_markup(
        t'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}" role="img"'
        t' aria-label="{y_axis.title} against {x_axis.title}" font-family="sans-serif" font-size="12"'
        t' fill="#374151"><rect width="100%" height="100%" fill="#fff"/>{join_markup(elements)}'
        t'<svg x="{_LEFT}" y="{_TOP}" width="{plot_width}" height="{plot_height}"'
        t' viewBox="{_LEFT} {_TOP} {plot_width} {plot_height}">{join_markup(polylines)}</svg></svg>'
    )


def _render_axes(x_axis: Axis, y_axis: Axis) -> list[Template]:
    """Return the SVG elements for the grid lines, tick labels and titles of `x_axis` and `y_axis`."""
    elements = []
    for tick in x_axis.ticks:
        x = _scale_x(x_axis, tick)
        elements += [_render_line(x, _TOP, x, _BOTTOM), _render_label(x, _BOTTOM + 16, format_quantity(tick))]
    for tick in y_axis.ticks:
        y = _scale_y(y_axis, tick)
        elements.append(_render_line(_LEFT, y, _RIGHT, y))
        elements.append(_render_label(_LEFT - 6, y, format_quantity(tick), "end", 4))
    elements.append(_render_label((_LEFT + _RIGHT) / 2, _BOTTOM + 36, x_axis.title))
    elements.append(_render_label(8, 14, y_axis.title, "start"))
    return elements


def _scale_x(axis: Axis, value: float) -> float:
    """Return the SVG x coordinate of `value` on `axis`, in pixels."""
    return round(_LEFT + axis.normalize(value) * (_RIGHT - _LEFT), 1)


def _scale_y(axis: Axis, value: float) -> float:
    """Return the SVG y coordinate of `value` on `axis`, in pixels from the top."""
    return round(_BOTTOM - axis.normalize(value) * (_BOTTOM - _TOP), 1)


def _render_line(x1: float, y1: float, x2: float, y2: float, color: str | None = None) -> Template:
    """Return a dashed reference line in `color`, or without a color a solid grid line."""
    dashes = "5 4" if color else "none"
    return t'<path d="M{x1} {y1}L{x2} {y2}" stroke="{color or "#e5e7eb"}" stroke-dasharray="{dashes}"/>'


def _render_label(x: float, y: float, text: str, anchor: str = "middle", y_offset: int = 0) -> Template:
    """Return an SVG `<text>` at `(x, y + y_offset)`. `anchor` is its `text-anchor`."""
    return t'<text x="{x:g}" y="{y:g}" dy="{y_offset}" text-anchor="{anchor}">{text}</text>'
