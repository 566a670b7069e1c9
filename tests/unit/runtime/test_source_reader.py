"""The rows and watermarks that a `SourceReader` emits around bad rows and NULL event times."""

import datetime as dt
import io
import json
import sys
from dataclasses import replace

import pytest
from support.live_runs import EPOCH

import fedopt
from fedopt.execution.batch import Batch
from fedopt.plan.time_domain import MAX_WATERMARK, MIN_WATERMARK, SECOND
from fedopt.runtime.scheduler.task import SourceOutput, TaskFailure
from fedopt.runtime.sources.source_manager import SourceManager

DECLARATION = "CREATE TABLE t (ts TIMESTAMP, v INT, WATERMARK FOR ts AS ts);"
SUMS_TEMPLATE = "SELECT window_start, sum(v) FROM TUMBLE({}, ts, INTERVAL 1 MINUTE) GROUP BY window_start"
SUMS_SQL = DECLARATION + SUMS_TEMPLATE.format("t")
FILTERED_SUMS_SQL = DECLARATION + "CREATE VIEW u AS FROM t WHERE v > 0;" + SUMS_TEMPLATE.format("u")
COMPUTED_TIME_VIEW = "CREATE VIEW u AS SELECT ts::TIMESTAMP AS ts, v FROM t WHERE v > 0;"
COMPUTED_TIME_SUMS_SQL = COMPUTED_TIME_VIEW + SUMS_TEMPLATE.format("u")


def build_row(time, value=1):
    """Return a row whose `ts` is `time`. An integer is converted from seconds to the text of a timestamp."""
    if isinstance(time, int):
        time = str(EPOCH + dt.timedelta(seconds=time))
    return {"ts": time, "v": value}


class SourceReaderHarness:
    """Steps the reader of the only scan of `sql` without a scheduler, and records what it emits."""

    def __init__(self, sql, data, batch_rows=100, **event_time_overrides):
        """`event_time_overrides` replace fields of the scan's `EventTime`."""
        dataflow = fedopt.optimize(sql, {"t": data}, batch_rows=batch_rows).execute().dataflow
        (scan,) = dataflow.job_graph.scans
        ((self._time_column, event_time),) = scan.event_times.items()
        scan = replace(scan, event_times={self._time_column: replace(event_time, **event_time_overrides)})
        source_manager = SourceManager(has_checkpoints=False)
        source_manager.add_scans({"scan": scan}, dataflow, {})
        self._reader, assigner = source_manager.scans["scan"]
        assigner.add_query("query", scan)
        self.stats = assigner.stats
        self.event_seconds = []
        self.watermarks = []

    def run(self):
        """Read the source to its end, or raise the query's error. Return this harness."""
        for step in self._reader.generate_steps():
            if isinstance(step, TaskFailure):
                raise step.errors["query"]
            if isinstance(step, SourceOutput):
                for _, message in step.messages:
                    self._record_message(message)
        return self

    def _record_message(self, message):
        if isinstance(message, Batch):
            for microseconds in message.get_array(self._time_column).cast("int64").to_pylist():
                self.event_seconds.append(None if microseconds is None else microseconds // SECOND)
        else:
            self.watermarks.append(message)


@pytest.mark.parametrize("batch_rows", [1, 10, 65_536])
@pytest.mark.parametrize("is_stdin", [False, True])
@pytest.mark.parametrize(
    "bad_row", [build_row(None), build_row(7000, "x"), build_row("2999-01-01"), "no row"]
)
def test_rows_before_a_bad_row_are_emitted_with_their_watermark(bad_row, is_stdin, batch_rows, monkeypatch):
    rows = [build_row(60 * minute) for minute in range(100)]
    rows += [bad_row, build_row(9000), build_row(None)]
    json_lines = "".join(json.dumps(row) + "\n" for row in rows)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(json_lines.encode())))
    harness = SourceReaderHarness(SUMS_SQL, "-" if is_stdin else iter(rows), batch_rows)
    with pytest.raises(fedopt.InputError, match=r"(row|line) 101|must be dicts"):
        harness.run()
    assert harness.event_seconds == list(range(0, 6000, 60))
    assert harness.watermarks[-1] == 99 * 60 * SECOND
    assert harness.stats.rows == 100


@pytest.mark.parametrize("batch_rows", [1, 100])
@pytest.mark.parametrize("to_input", [list, iter])
def test_filtered_row_with_null_event_time_is_emitted_and_advances_no_watermark(to_input, batch_rows):
    rows = [build_row(None, 0), build_row(70), build_row(None, 0), build_row(80), build_row(130)]
    harness = SourceReaderHarness(FILTERED_SUMS_SQL, to_input(rows), batch_rows).run()
    assert harness.event_seconds == [None, 70, None, 80, 130]
    assert harness.stats.late_rows == 0
    for watermark in harness.watermarks:
        assert MIN_WATERMARK <= watermark <= 130 * SECOND or watermark >= MAX_WATERMARK - 1


def test_invalid_event_time_of_a_filtered_row_becomes_null():
    rows = [
        build_row("soon", 0),
        build_row(70),
        build_row("infinity", 0),
        build_row("later", None),
        build_row(80),
    ]
    harness = SourceReaderHarness(COMPUTED_TIME_SUMS_SQL, rows).run()
    assert harness.event_seconds == [None, 70, None, None, 80]


@pytest.mark.parametrize("to_input", [list, iter])
def test_only_an_optional_event_time_may_be_null(to_input):
    rows = [build_row(70), build_row(None), build_row(80)]
    harness = SourceReaderHarness(FILTERED_SUMS_SQL, to_input(rows), is_optional=True).run()
    assert harness.event_seconds == [70, None, 80]
    with pytest.raises(fedopt.InputError, match="row 2: the event time ts is NULL"):
        SourceReaderHarness(FILTERED_SUMS_SQL, to_input(rows)).run()


@pytest.mark.parametrize("overrides", [{}, {"guard": None}])
def test_optional_event_time_that_fails_to_compute_is_an_error(overrides):
    rows = [build_row(None), build_row("soon"), build_row(1)]
    with pytest.raises(fedopt.InputError, match=r"row 2: .* cannot be computed: .*soon"):
        SourceReaderHarness(COMPUTED_TIME_SUMS_SQL, rows, is_optional=True, **overrides).run()


def test_watermark_is_rounded_down_by_any_time_granularity():
    class HourGranularity:
        def floor_to_end(self, times):
            return times - times % (3600 * SECOND)

    rows = [build_row(4000), build_row(3700), build_row(3500)]
    harness = SourceReaderHarness(FILTERED_SUMS_SQL, iter(rows), windows=frozenset([HourGranularity()])).run()
    assert harness.event_seconds == [4000, 3700]
    assert harness.watermarks[-2] == 3600 * SECOND
