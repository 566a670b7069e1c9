"""Python UDFs: types from annotations, NULL handling, vectorized calls and errors."""

from decimal import Decimal
from typing import Annotated, TypedDict

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from support.expression_queries import INPUTS, evaluate_expression

import fedopt


class SplitString(TypedDict):
    letters: list[str]
    length: int


def double_value(n: int) -> int:
    return 2 * n


def format_pair(n: int | None, s: str) -> str | None:
    return None if n == 1 else f"{n}{s}"


def split_string(s: str) -> SplitString:
    return {"letters": list(s), "length": len(s)}


def halve_array(n: pa.Int64Array) -> pa.DoubleArray:
    return pc.divide(n, 2.0)


def cast_to_decimal(n: Annotated[pa.Array, pa.int32()]) -> Annotated[pa.Array, "DECIMAL(20, 2)"]:
    return n


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("twice(n)", [2, None, 8]),
        ("twice(21)", [42] * 3),
        ("format_pair(n, s)", [None, "Noneb'", None]),
        ("split_string(s).letters", [["a"], ["b", "'"], None]),
        ("halve_array(n)", [0.5, None, 2]),
        ("cast_to_decimal(n::INT)", [Decimal(1), None, Decimal(4)]),
        ("(SELECT twice(n))", [2, None, 8]),
    ],
)
def test_udf_returns_expected_values(expression, expected):
    functions = {
        "twice": double_value,
        "format_pair": format_pair,
        "split_string": split_string,
        "halve_array": halve_array,
        "cast_to_decimal": cast_to_decimal,
    }
    assert evaluate_expression(expression, functions=functions) == expected


def test_udf_is_not_called_during_planning_or_on_filtered_rows():
    call_arguments = []

    def compute_reciprocal(n: int) -> float:
        call_arguments.append(n)
        return 1 / (n - 1)

    sql = "SELECT n FROM HOP(t, ts, '1s', '2s') WHERE n <> 1 AND compute_reciprocal(n) > 0"
    plan = fedopt.optimize(sql, INPUTS, functions=[compute_reciprocal])
    assert not call_arguments
    assert plan.execute().to_arrow_table()["n"].to_pylist() == [4, 4]
    assert call_arguments == [4]


def omit_annotations(n):
    return n


def return_fraction(n: int) -> int:
    return n / 2


def raise_key_error(n: int) -> int:
    return {}[n]


def drop_first_value(n: pa.Int64Array) -> pa.Int64Array:
    return n[1:]


def upper(s: str) -> str:
    """The name collides with a DuckDB function."""
    return s


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (omit_annotations, "Annotate the parameter n of omit_annotations"),
        (return_fraction, "return_fraction failed.*0.5"),
        (raise_key_error, "function raise_key_error failed with KeyError: 1[.]"),
        (drop_first_value, "gave 0 values for 1 rows"),
        (upper, "DuckDB has a function upper"),
    ],
)
def test_invalid_udf_raises_a_descriptive_error(function, message):
    with pytest.raises(fedopt.Error, match=message):
        evaluate_expression(f"{function.__name__}(n)", functions=[function])


def test_fraction_in_an_integer_list_is_rejected():
    def return_fraction_list(n: int) -> list[int]:
        return [n / 2]

    with pytest.raises(fedopt.ExecutionError, match="truncated"):
        evaluate_expression("return_fraction_list(n)", functions=[return_fraction_list])


def test_udf_may_return_json():
    def to_json_array(n: int) -> Annotated[str, "JSON"]:
        return f"[{n}]"

    assert evaluate_expression("to_json_array(n)->>0", functions=[to_json_array]) == ["1", None, "4"]
