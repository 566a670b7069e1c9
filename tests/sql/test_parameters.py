"""Named and positional query parameters."""

import datetime as dt
from decimal import Decimal

import pytest
from support.expression_queries import INPUTS, evaluate_expression
from support.oracle import run_query

import fedopt


@pytest.mark.parametrize(
    "value",
    [
        "'; DROP TABLE t; --",
        "a\\'b\n$x ?",
        "",
        -3,
        2**70,
        0.1,
        float("inf"),
        True,
        None,
        b"\x00'",
        Decimal("1.50"),
        dt.date(2024, 2, 29),
        dt.datetime(2024, 1, 1, 0, 0, 0, 5),
        ["a, b", "'", "NULL", None],
    ],
    ids=repr,
)
def test_parameter_value_round_trips_unchanged(value):
    assert evaluate_expression("$x", params={"x": value}) == [value] * 3


def test_positional_parameters_bind_in_expressions_windows_and_limits():
    assert evaluate_expression("n -? + ?", params=[-1, 10]) == [12, None, 15]
    sql = "SELECT count(*) AS n FROM HOP(t, ts, INTERVAL $1 SECONDS, $2) GROUP BY window_end LIMIT $1"
    assert run_query(sql, INPUTS, params=[10, dt.timedelta(seconds=20)])["n"].to_pylist() == [2, 3, 1]


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (None, "threshold has no value"),
        ({"treshold": 1}, "Did you mean treshold"),
        ({"threshold": 1, "x": 2}, "no parameter x"),
    ],
)
def test_missing_or_unknown_parameter_is_rejected(params, message):
    with pytest.raises(fedopt.Error, match=message):
        evaluate_expression("$threshold", params=params)


def test_integer_parameter_may_exceed_128_bits():
    assert run_query("SELECT $n AS n", params={"n": 10**50}).to_pylist() == [{"n": str(10**50)}]
