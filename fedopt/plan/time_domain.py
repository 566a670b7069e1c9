"""The unit, range and sentinels of event time, which is counted in microseconds since the Unix epoch."""

SECOND = 1_000_000
HOUR = 3_600 * SECOND
DAY = 24 * HOUR
MAX_CLOCK_CHANGE = 2 * HOUR
"""The most by which a time zone's clocks move for daylight saving time."""

MAX_EVENT_TIME = 2**60
"""The greatest magnitude of an event time, some 36,000 years, so that window arithmetic cannot overflow."""
MIN_WATERMARK = -(2**62)
"""The watermark that promises nothing."""
MAX_WATERMARK = 2**62
"""The watermark at the end of the input, which promises that every row has been delivered."""
NULL_TIMESTAMP = 2 * MAX_EVENT_TIME
"""Represents NULL where a time is optional. Like NULL, it sorts last and is near no other time."""

_UNIT_MICROS = {"d": DAY, "h": HOUR, "min": 60 * SECOND, "s": SECOND, "ms": 1_000, "us": 1}


def format_duration(micros: int, *, max_units: int | None = None) -> str:
    """Format `micros` exactly, in the largest unit that divides it: `90 s`.

    With `max_units`, use at most that many adjacent units instead: `1 min 30 s`. The result is then rounded
    up, so that it can be recommended as a delay that is long enough.
    """
    if micros == 0:
        return "0 s"
    if max_units is None:
        unit_micros = max(length for length in _UNIT_MICROS.values() if micros % length == 0)
        units = {name: length for name, length in _UNIT_MICROS.items() if length == unit_micros}
        remaining = micros
    else:
        fitting_lengths = [length for length in _UNIT_MICROS.values() if length <= abs(micros)]
        units = _UNIT_MICROS
        remaining = micros + -micros % min(fitting_lengths[:max_units])
    terms = []
    for name, length in units.items():
        count, remaining = divmod(remaining, length)
        if count:
            terms.append(f"{count} {name}")
    return " ".join(terms)
