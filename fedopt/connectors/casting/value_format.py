"""How text represents numbers, times and NULL."""

from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

NULL_MARKERS = ("", "NULL", "null", "NA", "N/A", "n/a", "#N/A", "None", "\\N")
"""The values that stand for NULL in a column that is not text."""


@dataclass(frozen=True)
class ValueFormat:
    """The format of numbers and times in text, where it differs from that of SQL literals."""

    decimal_separator: str = ""
    """If it is set, the other of point and comma may group thousands."""
    time_formats: tuple[str, ...] = ()
    """Patterns for `strptime`, of which each value must match one."""
    time_zone: str = "UTC"
    """The zone of a time without an offset that is cast to TIMESTAMPTZ, even if it is not text."""

    def with_time_zone(self, time_zone: str) -> ValueFormat:
        return self if time_zone == self.time_zone else replace(self, time_zone=time_zone)


DEFAULT_VALUE_FORMAT = ValueFormat()


def normalize_nulls(text: pa.Array) -> pa.Array:
    """Return `text` without surrounding white space, and with NULL for each of `NULL_MARKERS`."""
    text = pc.utf8_trim_whitespace(text)
    return pc.if_else(pc.is_in(text, pa.array(NULL_MARKERS)), None, text)
