"""An INTERVAL that Arrow cannot hold is an error at any depth, and never wraps around."""

import duckdb
import pytest

import fedopt
from fedopt.plan.types import MAX_INTERVAL_HOURS

EXPRESSIONS = [
    "[to_hours(hours), NULL]",
    "[[to_hours(-hours)], NULL]",
    "{'a': 1, 'b': {'it''s': to_hours(hours)}}",
    "(1, to_hours(hours))",
    "[{'element': [to_hours(hours)]}]",
    "MAP {'a': to_hours(hours)}",
    "MAP {to_hours(hours): 1}",
    "array_value(to_hours(hours))",
    "{'a': array_value(to_hours(hours)), 'b': '01'::BIT}",
    "union_value(duration := to_hours(hours))",
]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_nested_interval_out_of_range_is_an_error(expression):
    with pytest.raises(fedopt.Error, match="An INTERVAL cannot have more than"):
        fedopt.optimize(f"SELECT {expression} FROM t", {"t": [{"hours": 3_000_000}]}).execute().run()


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_nested_interval_in_range_keeps_its_value(expression):
    relation = duckdb.sql(f"SELECT {expression} AS value FROM (SELECT {MAX_INTERVAL_HOURS} AS hours)")
    [(expected,)] = relation.project("value::VARCHAR").fetchall()
    result = fedopt.optimize("SELECT value::VARCHAR AS text FROM t", {"t": relation}).execute()
    assert result.to_arrow_table().to_pylist() == [{"text": expected}]
