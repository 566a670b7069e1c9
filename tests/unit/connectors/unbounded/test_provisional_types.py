"""Types inferred from the first rows of an unbounded input, and later values that contradict them."""

import queue

import pyarrow as pa
import pytest
from support.sources import open_test_source, read_all, read_numbers_until_error

from fedopt.errors import InputError

pytestmark = pytest.mark.usefixtures("short_sample_timeout")


def open_with_late_rows(first_row, late_rows, declared=None, **options):
    """Return a source whose schema was inferred from `first_row` alone."""
    input_queue = queue.Queue()
    input_queue.put(first_row)
    source = open_test_source(iter(input_queue.get, None), declared, **options)
    for item in (*late_rows, None):
        input_queue.put(item)
    return source


def test_value_that_does_not_fit_the_inferred_type_is_an_error_and_is_not_rounded():
    source = open_with_late_rows({"n": 1}, [{"n": 2}, {"n": 0.5}, {"n": 3}])
    assert read_numbers_until_error(source, "row 3, column n: cannot read 0.5 as BIGINT") == [1, 2]


@pytest.mark.parametrize("options", [{}, {"rejects": "unused.jsonl"}])
@pytest.mark.parametrize(
    ("empty_value", "value"), [(None, 9), ("", 9), (None, "2024-01-02"), ([], [9]), ({"x": None}, {"x": 9})]
)
def test_column_that_starts_without_values_is_never_silently_text(empty_value, value, options):
    first_row = {"n": 1, "v": empty_value}
    late_rows = [{"n": 2, "v": empty_value}, {"n": 3, "v": value}, {"n": 4, "v": value}]
    source = open_with_late_rows(first_row, late_rows, **options)
    message = r"row 3, column v: the first rows did not show.*Declare its type"
    assert read_numbers_until_error(source, message, ["n", "v"]) == [1, 2]
    assert read_all(open_with_late_rows(first_row, late_rows, **options), ["n"]).num_rows == 4


def test_column_that_starts_without_values_may_be_text_or_declared():
    assert read_all(open_with_late_rows({"v": None}, [{"v": "9"}]))["v"].to_pylist() == [None, "9"]
    assert read_all(open_with_late_rows({"v": None}, [{"v": 9}], {"v": pa.int8()}))["v"].to_pylist() == [
        None,
        9,
    ]


@pytest.mark.parametrize(
    ("sampled_bytes", "late_bytes", "message"),
    [
        (b"n,v\n1,\n", b"2,\n3,9\n4,10\n", "line 4, column v: .* holds BIGINT"),
        (b"n,v\n1,kW\n", b"2,8\n3,9\n4,10\n5,11\n", "line 4, column v: .* holds BIGINT"),
        (b'{"v":null}\n', b'{}\n{"V":0.5}\n{}\n', "line 3, column v: .* holds DOUBLE"),
        (b'{"v":{"x":null}}\n', b'{"v":{"x":9}}\n', "line 2, column v: .* holds STRUCT"),
        (b"n,v\n1,1\n", b"2,0.5\n", "line 3, column v: cannot read '0.5' as BIGINT"),
        (b"n,v\n1,1\n", b"2,007\n", "line 3, column v: .* leading zero"),
    ],
)
def test_value_that_contradicts_the_sample_of_a_pipe_is_an_error(
    stdin_writer, sampled_bytes, late_bytes, message
):
    stdin_writer.write(sampled_bytes)
    source = open_test_source("-")
    stdin_writer.write(late_bytes)
    stdin_writer.close()
    with pytest.raises(InputError, match=message):
        read_all(source, ["v"])


@pytest.mark.parametrize(
    ("sampled_bytes", "late_bytes"),
    [(b"n,v\n1,\n", b"2,a\n3,9\n"), (b'{"v":null}\n', b'{"v":"a"}\n{"v":"9"}\n')],
)
def test_text_may_follow_nulls_on_a_pipe(stdin_writer, sampled_bytes, late_bytes):
    stdin_writer.write(sampled_bytes)
    source = open_test_source("-")
    stdin_writer.write(late_bytes)
    stdin_writer.close()
    assert read_all(source)["v"].to_pylist() == [None, "a", "9"]
