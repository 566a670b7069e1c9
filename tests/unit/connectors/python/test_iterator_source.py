"""Unbounded Python iterables: non-blocking reads, backpressure, errors, and the producer thread."""

import gc
import itertools
import queue
import sqlite3
import threading
import weakref
from contextlib import closing

import pyarrow as pa
import pytest
from support.sources import open_test_source, read_all, read_columns, read_numbers_until_error

from fedopt.errors import InputError

pytestmark = pytest.mark.usefixtures("short_sample_timeout")


def test_reading_never_blocks_and_an_arrival_invokes_the_callback():
    input_queue = queue.Queue()
    has_arrived = threading.Event()
    source = open_test_source(iter(input_queue.get, None), {"n": pa.int32()})
    source.set_arrival_callback(has_arrived.set)
    assert source.is_unbounded
    assert not source.is_repeatable
    assert source.sample(["n"]).table.num_rows == 0
    batches = source.read_batches(["n"], 10)
    assert (next(batches).num_rows, has_arrived.is_set()) == (0, False)
    input_queue.put({"N": 1})
    assert has_arrived.wait(10)
    has_arrived.clear()
    assert next(batches).to_pylist() == [{"n": 1}]
    input_queue.put(None)
    assert has_arrived.wait(10)
    assert list(batches) == []


def test_sampling_loses_no_row_and_a_second_run_is_rejected():
    rows = ({"n": n} for n in range(100_000))
    assert open_test_source(rows).sample(["n"]).table["n"][0].as_py() == 0
    assert read_all(open_test_source(rows), batch_rows=999)["n"].to_pylist() == list(range(100_000))
    with pytest.raises(InputError, match="an earlier run consumed it"):
        open_test_source(rows)


def test_restartable_iterable_can_be_read_again():
    class RestartableBatches:
        def __iter__(self):
            yield pa.record_batch({"n": [1, 2]})
            yield {"n": 3}

    iterable = RestartableBatches()
    assert read_columns(iterable) == read_columns(iterable) == {"n": [1, 2, 3]}
    assert read_all(open_test_source(iterable), []).num_rows == 3


def test_infinite_producer_is_backpressured_and_closed_with_the_scan():
    counter = itertools.count()
    is_closed = threading.Event()

    def generate_batches():
        try:
            for _ in counter:
                yield pa.record_batch([pa.nulls(10_000, pa.int8())], ["n"])
        finally:
            is_closed.set()

    batches = open_test_source(generate_batches()).read_batches(["n"], 100)
    next(batches)
    batches.close()
    assert is_closed.wait(10)
    assert next(counter) < 20


def test_reused_dict_gives_distinct_rows():
    row = {}
    assert read_columns(row.update(n=n) or row for n in range(3)) == {"n": [0, 1, 2]}


def test_exception_is_raised_after_the_preceding_rows():
    def generate_rows():
        yield from ({"n": 1}, {"n": 2})
        raise KeyError("sensor")

    source = open_test_source(generate_rows())
    assert read_numbers_until_error(source, "the iterable t raised KeyError: 'sensor'") == [1, 2]


def test_reused_nested_values_give_distinct_rows():
    def generate_rows():
        row = {"v": [0], "s": {"l": [0]}}
        for n in range(3):
            row["v"][0] = row["s"]["l"][0] = n
            yield row

    assert read_columns(generate_rows()) == {"v": [[0], [1], [2]], "s": [{"l": [n]} for n in range(3)]}


@pytest.mark.parametrize("wrap_rows", [iter, lambda rows: map(dict, rows)], ids=["generator", "map"])
def test_source_that_never_runs_leaks_no_thread_and_loses_no_row(wrap_rows):
    def open_and_discard_source(rows):
        earlier_threads = set(threading.enumerate())
        source = open_test_source(rows)
        [thread] = set(threading.enumerate()) - earlier_threads
        del source
        gc.collect()
        thread.join(10)
        assert not thread.is_alive()

    retained_rows = wrap_rows({"n": n} for n in range(100_000))
    open_and_discard_source(retained_rows)
    assert read_columns(retained_rows) == {"n": list(range(100_000))}

    infinite_rows = ({"n": n} for n in itertools.count())
    reference = weakref.ref(infinite_rows)
    open_and_discard_source(wrap_rows(infinite_rows))
    del infinite_rows
    open_test_source(iter([{"n": 1}]))
    assert reference() is None


def test_restartable_iterable_yields_no_stale_rows():
    class ReplaceableRows:
        rows = ({"n": 1},)

        def __iter__(self):
            return iter(self.rows)

    rows = ReplaceableRows()
    open_test_source(rows)
    rows.rows = ({"n": 2}, {"n": 3})
    source = open_test_source(rows)
    assert read_all(source).to_pydict() == read_all(source).to_pydict() == {"n": [2, 3]}


def test_error_for_a_thread_bound_cursor_suggests_check_same_thread():
    def generate_rows(connection):
        yield from ({"n": n} for (n,) in connection.execute("SELECT 1"))

    with (
        closing(sqlite3.connect(":memory:")) as connection,
        pytest.raises(InputError, match=r"on a thread of its own.*check_same_thread=False"),
    ):
        open_test_source(generate_rows(connection))
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as connection:
        assert read_columns(generate_rows(connection)) == {"n": [1]}


def test_empty_sample_is_logged_with_the_declared_columns(caplog):
    input_queue = queue.Queue()
    open_test_source(iter(input_queue.get, None), {"n": pa.int32()})
    input_queue.put(None)
    assert "No row of the iterable t has arrived yet, so it has only its declared columns: n" in caplog.text
