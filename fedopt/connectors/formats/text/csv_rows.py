"""Classifies the rows of a CSV file by their cells: data, units, totals or NULLs."""

import contextlib
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal

import pyarrow as pa

from fedopt.connectors.casting.name_matching import find_name_indices
from fedopt.connectors.casting.schemas import is_instant, is_number
from fedopt.connectors.casting.value_format import NULL_MARKERS

type CsvRow = list[str]

_MAX_UNIT_ROWS = 4
_NUMBER_OR_TIME = re.compile(r"\s*[+-]?\d[\d\s.,:/TZ+-]*")
_BOOLEAN_OR_FLOAT = re.compile(r"(?i)\s*(true|false|[+-]?(nan|inf|[\d.]+e[+-]?\d+))\s*")
_BRACKETED_UNIT = re.compile(r"\s*(\[.+\]|\(.+\))\s*")
_TOTAL_WORDS = (
    "totals?|totale|totaal|totalt|totaux|sum|summe|suma|summa|soma|somme|gesamt(summe|ergebnis)?|insgesamt"
    "|razem|celkem|toplam|yhteensä|итого|всего|合计|合計|总计|總計|総計|합계"
)
_TOTAL_LABEL = re.compile(
    rf"(?i)\W*((grand|overall|sub)[ -]?)?({_TOTAL_WORDS})"
    r"( (g[eé]n[eé]ral|geral|sum|result|amount|all))?( *\(.*\))?\W*"
)
_TOTAL_WORD = re.compile(rf"(?i)\b({_TOTAL_WORDS})\b")


def has_number_or_time(*rows: CsvRow) -> bool:
    """Return whether any cell is a number or a time."""
    return any(_NUMBER_OR_TIME.fullmatch(cell) for cells in rows for cell in cells)


def get_total_label(cells: CsvRow) -> str | None:
    """Return the first non-blank cell in lower case if it is a label such as `Total`, else None.

    A later cell must contain a digit.
    """
    label, *values = [cell for cell in map(str.strip, cells) if cell] or [""]
    if _TOTAL_LABEL.fullmatch(label) and any(re.search(r"\d", value) for value in values):
        return label.lower()
    return None


def is_column_sum(cells: CsvRow, earlier_rows: Iterable[CsvRow]) -> bool:
    """Return whether `cells` has a label such as `Total sales`, and the sum of a column of `earlier_rows`.

    Such a label alone is no evidence, since it may be a name.
    """
    if not _TOTAL_WORD.search(next(filter(str.strip, cells), "")):
        return False
    rows = [row for row in earlier_rows if len(row) == len(cells)]
    for grouping_separator, decimal_separator in (",.", ".,"):
        digits = str.maketrans({grouping_separator: None, decimal_separator: ".", " ": None})
        for index, cell in enumerate(cells):
            with contextlib.suppress(ArithmeticError):
                total = Decimal(cell.translate(digits))
                values = [Decimal(row[index].translate(digits)) for row in rows if row[index].strip()]
                if total and len(values) > 1 and sum(values) == total:
                    return True
    return False


def is_quoted_empty_null(data_type: pa.DataType) -> bool:
    """Return whether a quoted empty value of `data_type` is NULL.

    That holds for numbers, dates, timestamps and Booleans.
    """
    return is_number(data_type) or is_instant(data_type) or bool(pa.types.is_boolean(data_type))


def find_scalar_columns(names: Sequence[str], rows: Sequence[CsvRow], declared: pa.Schema) -> list[int]:
    """Return the indexes of the columns that are declared scalar, or whose values in `rows` all are."""
    declared_types = dict(zip(find_name_indices(names, declared.names), declared.types, strict=True))

    def is_scalar(index: int) -> bool:
        if index in declared_types:
            return is_quoted_empty_null(declared_types[index])
        values = [row[index] for row in rows if index < len(row) and row[index].strip() not in NULL_MARKERS]
        return bool(values) and all(
            _NUMBER_OR_TIME.fullmatch(value) or _BOOLEAN_OR_FLOAT.fullmatch(value) for value in values
        )

    return list(filter(is_scalar, range(len(names))))


def count_unit_rows(names: Sequence[str], rows: Sequence[CsvRow], declared: pa.Schema) -> int:
    """Return how many leading `rows`, which follow the header `names`, are further header rows such as units.

    Each needs non-numeric text in a column that is scalar in `declared` or in the later rows. Return 0 unless
    several columns are scalar or a unit is in brackets.
    """
    is_data = [has_number_or_time(row) for row in rows[: _MAX_UNIT_ROWS + 1]]
    row_count = is_data.index(True) if any(is_data) else 0
    if not row_count or any(len(row) != len(rows[row_count]) for row in rows[:row_count]):
        return 0
    indexes = find_scalar_columns(names, rows[row_count:], declared)
    unit_cells: list[str] = []
    for row in rows[:row_count]:
        cells = [cell for index, cell in enumerate(row) if index in indexes and _is_non_numeric(cell)]
        if not cells:
            return 0
        unit_cells += cells
    # If only one column has numbers, text in it may be an invalid cell in a row of data.
    is_certain = len(indexes) > 1 or any(map(_BRACKETED_UNIT.fullmatch, unit_cells))
    return row_count if is_certain else 0


def _is_non_numeric(cell: str) -> bool:
    """Return whether `cell` is not a NULL marker, Boolean, NaN, infinity or number with an exponent.

    Plain numbers are not recognized, so the caller must have excluded them.
    """
    is_infinity = cell.strip().lstrip("+-").lower() == "infinity"
    return cell.strip() not in NULL_MARKERS and not is_infinity and not _BOOLEAN_OR_FLOAT.fullmatch(cell)
