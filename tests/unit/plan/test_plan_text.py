"""The text form of the nodes that no rewrite rule's golden test shows."""

import pytest
from support.logical_plans import bind_plan

from fedopt.plan.plan_text import format_plan


@pytest.mark.parametrize(
    ("sql", "expected_line"),
    [
        ('SELECT k AS "the key", k FROM events', 'Output: "the key" := k, k'),
        ("SELECT k FROM changes", "DecodeChangelog: weight=_diff"),
        (
            "SELECT unnest([k,\n v]) FROM events",
            'PassthroughQuery: SELECT unnest([k, v]) FROM _input10 AS "events"',
        ),
        (
            "SET TimeZone = 'Europe/Berlin';"
            " FROM TUMBLE((SELECT ts::TIMESTAMPTZ AS t FROM events), t, '1 day')",
            "ZonedWindow: tumble 1 d in Europe/Berlin on t",
        ),
    ],
)
def test_plan_text_has_line(sql, expected_line):
    lines = format_plan(bind_plan(sql, is_unbounded=True)).splitlines()
    assert expected_line in map(str.strip, lines)
