"""Invalid SQL raises a `SqlError` that gives its location and, where possible, a remedy."""

import numpy as np
import pytest
from support.datasets import NAMES_TABLE, generate_events

import fedopt

INPUTS = {"events": generate_events(np.random.default_rng(11), 80), "names": NAMES_TABLE}
TUMBLE = "TUMBLE(events, ts, INTERVAL 10 SECONDS)"


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("SELECT 'é', k\nFORM events", r"Line 2, column 6: .* Did you mean FROM for FORM\?"),
        ("SELEC k FROM events", "Line 1, column .*Did you mean SELECT"),
        ("SELECT k,\n  nam FROM names", r"Line 2, column 3: There is no column nam\. Did you mean name\?"),
        ("SELECT k FROM event", r"column 15: There is no table event\. Did you mean events\?"),
        ("SELECT sqr(x) FROM events", r"(?s)column 8: .*sqr does not exist.*sqrt"),
        ("SELECT s + 1 FROM events", r"column 8: .*\+\(VARCHAR"),
        ("SELECT k FROM events, names", "column 8: Column k is ambiguous"),
        (f"SELECT k, sum(x) FROM {TUMBLE} GROUP BY window_end", "column 8: Column k must be in GROUP BY"),
        (f"SELECT k FROM {TUMBLE} WHERE sum(x) > 0", "Use HAVING"),
        ("SELECT (k FROM events", r"column 8: This \( is never closed"),
        ("SELECT 'k FROM events", "column 8: A quote or comment is never closed"),
        ("FROM TUMBLE(events, k, INTERVAL 1 DAY)", r"column 21: .*to_timestamp\(k\)"),
        ("FROM TUMBLE(events, ts, INTERVAL 1 MONTH)", "column 25: .*date_trunc"),
        ("FROM TUMBLE(events, ts, 60)", "must be a constant interval"),
        ("FROM TUMBLE(events, ts, INTERVAL 0 DAYS)", "must be positive"),
        ("FROM HOP(events, ts, INTERVAL 1 DAY)", r"HOP\(input, time_column, slide, size"),
        ("FROM HOP(events, ts, INTERVAL 1 MICROSECOND, INTERVAL 1 DAY)", "the limit is 1,000,000"),
        ("FROM CUMULATE(events, ts, '2 days', '3 days')", "a multiple of the step"),
        ("FROM TUMBL(events, ts, INTERVAL 1 DAY)", "Did you mean TUMBLE"),
        ("CREATE TABLE t (a INTEGR); FROM t", "column 19: .*INTEGR"),
        ("CREATE TABLE t (a TIMESTAMP, WATERMARK FOR a AS now()); FROM t", "Write this as WATERMARK FOR a"),
        ("CREATE TABLE t (a INT) WITH (path = '${NO_SUCH_NAME}'); FROM t", "NO_SUCH_NAME is not set"),
        ("DROP TABLE events", "one SELECT or INSERT INTO"),
        ("SELECT 1; SELECT 2", "column 11: A script has one query"),
        ("-- nothing", "no query"),
        ("SELECT " + "(" * 100 + "1" + ")" * 100, "limit of 64"),
    ],
)
def test_invalid_sql_reports_location_and_remedy(sql, message):
    with pytest.raises(fedopt.SqlError, match=message):
        fedopt.optimize(sql, INPUTS)
