"""Formats numbers and tables for all renderers."""

from collections.abc import Sequence

_SI_PREFIXES = (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3))


def format_quantity(number: float) -> str:
    """Return `number` with three significant digits and an SI prefix, such as "1.25 M"."""
    for prefix, factor in _SI_PREFIXES:
        if number >= 0.9995 * factor:  # From here on, it would be rounded to 1e+03 of the next prefix.
            return f"{number / factor:.3g} {prefix}"
    return f"{number:.3g}"


def truncate_text(text: str, max_length: int) -> str:
    """Return `text` shortened to `max_length` characters, which include a final ellipsis."""
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"


def format_table(rows: Sequence[Sequence[str]], alignments: str) -> str:
    """Return `rows` as lines of text, with columns padded to equal width and two spaces apart.

    `alignments` has "<" or ">" for each column except the last, which is not padded.
    """
    widths = [max(len(row[index]) for row in rows) for index in range(len(alignments))]
    lines = []
    for *cells, last_cell in rows:
        padded_cells = [
            f"{cell:{alignment}{width}}"
            for cell, alignment, width in zip(cells, alignments, widths, strict=True)
        ]
        lines.append("  ".join([*padded_cells, last_cell]).rstrip())
    return "\n".join(lines)
