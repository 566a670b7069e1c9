"""Renders a plan's operators as SVG boxes, with the result at the top and the sources at the bottom."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from string.templatelib import Template
from typing import NamedTuple

from fedopt.explain.formatting import format_quantity, truncate_text
from fedopt.explain.markup import Markup, join_markup, render_markup
from fedopt.explain.model import PlacedOperator

_BOX_WIDTH = 330
_COLUMN_WIDTH = _BOX_WIDTH + 24
_LAYER_GAP = 34
_HEADER_HEIGHT = 24
_LINE_HEIGHT = 16
_FOOTER_HEIGHT = 16
_MAX_LINE_LENGTH = 47


class _Point(NamedTuple):
    x: float
    y: float


def render_diagram(operators: Sequence[PlacedOperator]) -> Markup:
    """Return an SVG of a box for each of `operators` and an arrow for each input edge.

    `operators` must be in topological order, inputs first.
    """
    corners = _place_boxes(operators)
    max_utilization = max(operator.utilization for operator in operators) or 1
    edges = []
    boxes = []
    for operator in operators:
        corner = corners[operator.name]
        for position, name in enumerate(operator.inputs, 1):
            start = _Point(corners[name].x + _BOX_WIDTH / 2, corners[name].y)
            end_x = corner.x + _BOX_WIDTH * position / (len(operator.inputs) + 1)
            edges.append(_render_edge(start, _Point(end_x, corner.y + _get_box_height(operator))))
        if operator.rate and operator is not operators[-1]:
            rate = f"{format_quantity(operator.rate)} rows/s"
            boxes.append(
                t'<text class="faint" x="{corner.x + _BOX_WIDTH / 2 + 8}" y="{corner.y - 5}">{rate}</text>'
            )
        boxes.append(_render_box(operator, corner, operator.utilization / max_utilization))
    # One pixel on each side leaves room for the outlines.
    width = max(corner.x for corner in corners.values()) + _BOX_WIDTH + 2
    height = max(corners[operator.name].y + _get_box_height(operator) for operator in operators) + 2
    return render_markup(
        t'<svg class="diagram" width="{width}" viewBox="-1 -1 {width} {height}" role="img"'
        t' aria-label="The plan"><g class="edges">{join_markup(edges)}</g>{join_markup(boxes)}</svg>'
    )


def _get_box_height(operator: PlacedOperator) -> int:
    """Return the height in pixels of the box of `operator`, which has one line for each stage."""
    return _HEADER_HEIGHT + _LINE_HEIGHT * len(operator.steps) + _FOOTER_HEIGHT


def _place_boxes(operators: Sequence[PlacedOperator]) -> dict[str, _Point]:
    """Return the top left corner of each box, by operator name.

    Each operator is one layer below its lowest consumer, and as nearly under its consumers as fits.
    """
    depths: dict[str, int] = defaultdict(int)
    layers: dict[int, list[PlacedOperator]] = defaultdict(list)
    for operator in reversed(operators):
        layers[depths[operator.name]].append(operator)
        for name in operator.inputs:
            depths[name] = max(depths[name], depths[operator.name] + 1)

    corners: dict[str, _Point] = {}
    preferred_xs: dict[str, list[float]] = defaultdict(list)  # One for each consumer.
    preferred_xs[operators[-1].name].append(0)
    y = 0.0
    for depth, layer in sorted(layers.items()):
        # An edge that crosses this layer occupies a column in it, so that no box hides the edge.
        names = [operator.name for operator in layer]
        names += [name for name in preferred_xs if depths[name] > depth]
        xs = _separate_columns({name: fmean(preferred_xs[name]) for name in names})
        for operator in layer:
            corners[operator.name] = _Point(xs[operator.name], y)
            for index, name in enumerate(operator.inputs):
                column_offset = index - (len(operator.inputs) - 1) / 2
                preferred_xs[name].append(xs[operator.name] + column_offset * _COLUMN_WIDTH)
        y += max(map(_get_box_height, layer)) + _LAYER_GAP
    min_x = min(corner.x for corner in corners.values())
    return {name: _Point(corner.x - min_x, corner.y) for name, corner in corners.items()}


def _separate_columns(preferred_xs: Mapping[str, float]) -> dict[str, float]:
    """Return an x coordinate near `preferred_xs` for each box of one layer, by operator name.

    The coordinates are at least `_COLUMN_WIDTH` apart, and keep their order and their mean.
    """
    xs = {}
    previous_x = -math.inf
    for name in sorted(preferred_xs, key=lambda name: preferred_xs[name]):
        previous_x = max(preferred_xs[name], previous_x + _COLUMN_WIDTH)
        xs[name] = previous_x
    shift = fmean(xs.values()) - fmean(preferred_xs.values())
    return {name: x - shift for name, x in xs.items()}


def _render_edge(start: _Point, end: _Point) -> Template:
    """Return an arrow from the top of an input's box at `start` to the bottom of its consumer's at `end`."""
    return (
        t'<path d="M{start.x} {start.y}C{start.x} {start.y - _LAYER_GAP} {end.x} {end.y + _LAYER_GAP}'
        t' {end.x} {end.y + 6}"/><path class="tip" d="M{end.x} {end.y}l4 7h-8z"/>'
    )


def _render_box(operator: PlacedOperator, corner: _Point, bar_fraction: float) -> Template:
    """Return the SVG box of `operator`, with its name, engine and stages and its top left at `corner`.

    `bar_fraction`, from 0 to 1, is the length of its utilization bar.
    """
    is_fused = len(operator.steps) > 1
    labels = [
        f"{name}: {label}" if is_fused else label for name, label in reversed(list(operator.steps.items()))
    ]
    lines = []
    for number, label in enumerate(labels, 1):
        y = _HEADER_HEIGHT + _LINE_HEIGHT * number - 4
        lines.append(t'<text x="10" y="{y}">{truncate_text(label, _MAX_LINE_LENGTH)}</text>')
    height = _get_box_height(operator)
    engine = operator.engine_label
    if operator.sql and operator.inputs:
        engine += " through MIG"
    bar_width = bar_fraction * (_BOX_WIDTH - 20)
    return (
        t'<g class="{operator.engine}" transform="translate({corner.x} {corner.y})">'
        t"<title>{'\n'.join(labels)}</title>"
        t'<rect class="box" width="{_BOX_WIDTH}" height="{height}" rx="7"/>'
        t'<text class="name" x="10" y="18">{operator.name}</text>'
        t'<text class="faint" x="{_BOX_WIDTH - 10}" y="18" text-anchor="end">{engine}</text>'
        t"{join_markup(lines)}"
        t'<rect class="bar" x="10" y="{height - 11}" width="{bar_width:.1f}" height="5"/></g>'
    )
