"""Renders a Gantt chart as SVG, with one row for each site or link."""

from collections.abc import Sequence
from typing import NamedTuple

from fedopt.explain.chart import SERIES_COLORS, Axis
from fedopt.explain.formatting import truncate_text
from fedopt.explain.markup import Markup, join_markup, render_markup

_LEFT = 190
_RIGHT = 1_080
_ROW_HEIGHT = 22
_FOOTER_HEIGHT = 46
_CHARACTER_WIDTH = 6.5


class TimelineBar(NamedTuple):
    """One step or transfer in a Gantt chart. `start` is in seconds."""

    resource: str
    """The site or link, which selects the row."""
    start: float
    seconds: float
    category: str
    """Selects the color."""
    label: str


def render_timeline(bars: Sequence[TimelineBar]) -> Markup:
    """Return an SVG Gantt chart of `bars`, which must not be empty.

    It has a row for each resource, in order of first appearance, and a color for each category.
    """
    resources = dict.fromkeys(bar.resource for bar in bars)
    row_tops = {resource: index * _ROW_HEIGHT for index, resource in enumerate(resources)}
    categories = sorted({bar.category for bar in bars})
    colors = {
        category: SERIES_COLORS[index % len(SERIES_COLORS)] for index, category in enumerate(categories)
    }
    axis = Axis("seconds", 0, max(bar.start + bar.seconds for bar in bars))
    bottom = len(row_tops) * _ROW_HEIGHT

    def scale_time(seconds: float) -> float:
        """Return the SVG x coordinate of the time `seconds`, in pixels."""
        return round(_LEFT + axis.normalize(seconds) * (_RIGHT - _LEFT), 1)

    elements = [
        t'<path d="M{scale_time(tick)} 0V{bottom}" stroke="#e5e7eb"/>'
        t'<text x="{scale_time(tick)}" y="{bottom + 14}" text-anchor="middle">{tick:g} s</text>'
        for tick in axis.ticks
    ]
    elements += [
        t'<text x="{_LEFT - 8}" y="{y + 15}" text-anchor="end">{truncate_text(resource, 28)}</text>'
        for resource, y in row_tops.items()
    ]
    for bar in bars:
        x = scale_time(bar.start)
        y = row_tops[bar.resource]
        width = max(scale_time(bar.seconds) - _LEFT - 1, 1)
        visible_label = bar.label if len(bar.label) * _CHARACTER_WIDTH < width - 8 else ""
        elements.append(
            t'<rect x="{x}" y="{y + 2}" width="{width:.1f}" height="{_ROW_HEIGHT - 4}" rx="2"'
            t' fill="{colors[bar.category]}"><title>{bar.label}, {bar.seconds:.3g} s</title></rect>'
            t'<text x="{x + 5}" y="{y + 15}" fill="#fff">{visible_label}</text>'
        )
    legend_column_width = (_RIGHT - _LEFT) / max(len(colors), 8)
    for index, (category, color) in enumerate(colors.items()):
        x = _LEFT + index * legend_column_width
        elements.append(
            t'<text x="{x}" y="{bottom + 36}" fill="{color}">■ {truncate_text(category, 10)}</text>'
        )
    return render_markup(
        t'<svg viewBox="0 0 {_RIGHT + 30} {bottom + _FOOTER_HEIGHT}" width="{_RIGHT + 30}" role="img"'
        t' aria-label="The timeline" font-size="12" fill="#374151">{join_markup(elements)}</svg>'
    )
