"""Detecting whether a query selects all columns of a table."""

import pytest

from fedopt.sql.tokens import TokenStream
from fedopt.sql.usage import find_column_usage


@pytest.mark.parametrize(
    ("sql", "has_star"),
    [
        ("SELECT t.* FROM t", True),
        ("SELECT DISTINCT ON (a) * FROM t", True),
        ("SELECT max(COLUMNS('a.*')) FROM t", True),
        ("WITH u AS (FROM t) SELECT 1 FROM u", True),
        ("SELECT a FROM t UNION ALL FROM u", True),
        ("FROM t SELECT a * b, count(*), extract(year FROM ts)", False),
    ],
)
def test_star_is_detected(sql, has_star):
    assert find_column_usage(TokenStream(sql)).has_star == has_star
