"""Formatting durations."""

import pytest

from fedopt.plan.time_domain import DAY, SECOND, format_duration


@pytest.mark.parametrize(
    ("micros", "expected_text"),
    [
        (0, "0 s"),
        (1, "1 us"),
        (1_500_000, "1500 ms"),
        (90 * SECOND, "90 s"),
        (2 * DAY, "2 d"),
        (-60 * SECOND, "-1 min"),
    ],
)
def test_duration_is_exact_in_one_unit(micros, expected_text):
    assert format_duration(micros) == expected_text


@pytest.mark.parametrize(
    ("seconds", "expected_text"),
    [(2_665_727, "30 d 20 h 29 min"), (23, "23 s"), (1.5, "1 s 500 ms"), (172_799, "2 d"), (0, "0 s")],
)
def test_duration_in_three_units_is_rounded_up(seconds, expected_text):
    assert format_duration(int(seconds * SECOND), max_units=3) == expected_text
