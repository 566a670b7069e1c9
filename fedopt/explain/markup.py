"""Renders template strings as HTML or SVG. An interpolated value is escaped, unless it is `Markup`."""

import html
from collections.abc import Iterable
from string.templatelib import Interpolation, Template

from fedopt.common.terminal import escape_control_characters


class Markup(str):
    """Text that is already valid HTML or SVG."""

    __slots__ = ()


def render_markup(template: Template) -> Markup:
    """Return `template` with each interpolated value formatted and, unless it is `Markup`, escaped."""
    return Markup("".join(item if isinstance(item, str) else _escape_value(item) for item in template))


def join_markup(templates: Iterable[Template]) -> Markup:
    """Render `templates`, one on each line."""
    return Markup("\n".join(map(render_markup, templates)))


def _escape_value(interpolation: Interpolation[object]) -> str:
    """Return the value of `interpolation` formatted and HTML-escaped, or unchanged if it is `Markup`."""
    if isinstance(interpolation.value, Markup):
        return interpolation.value
    return html.escape(escape_control_characters(format(interpolation.value, interpolation.format_spec)))
