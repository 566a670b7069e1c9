"""Calibrating a machine or a query, and planning with the resulting cost profile."""

import itertools
import json
import time

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from support.datasets import make_timestamps

import fedopt
from fedopt.calibrator.machine import iter_plans
from fedopt.costs.profile import describe_machine, resolve_profile

COUNT_SQL = "CREATE TABLE t (ts TIMESTAMP); SELECT count(*) FROM TUMBLE(t, ts, '1s') GROUP BY window_end"
EVENTS = pa.table({"ts": make_timestamps(np.arange(20_000) / 100), "v": np.arange(20_000)})


def test_calibration_queries_exercise_every_cost_feature(tmp_path):
    unused_features = set(resolve_profile(None).seconds)
    for plan in itertools.islice(iter_plans(tmp_path, 0), 280):
        for operator in plan.operators:
            unused_features -= {feature for feature, units in operator.work.items() if units}
    assert not unused_features


def test_saved_profile_becomes_the_default():
    default_profile = resolve_profile(None)
    progress_fractions = []
    profile = fedopt.calibrate(seconds=0.5, progress=progress_fractions.append)
    assert progress_fractions == sorted(progress_fractions)
    assert progress_fractions[-1] == 1
    assert 0 < profile.error["median"] <= profile.error["ninth_decile"]
    assert resolve_profile(profile.save()) == profile
    assert fedopt.optimize(COUNT_SQL).cost == fedopt.optimize(COUNT_SQL, costs=profile).cost
    assert fedopt.optimize(COUNT_SQL).cost != fedopt.optimize(COUNT_SQL, costs=default_profile).cost


@pytest.mark.parametrize("is_unbounded", [False, True])
def test_query_calibration_measures_the_cost_and_selectivity_of_a_udf(is_unbounded, tmp_path):
    def is_rare(value: int) -> bool:
        end_cpu_time = time.thread_time() + 2e-5
        while time.thread_time() < end_cpu_time:
            pass
        return value % 50 == 0

    sql = "CREATE TABLE t (WATERMARK FOR ts AS ts); SELECT v FROM t WHERE is_rare(v)"
    inputs = {"t": iter(EVENTS.to_batches()) if is_unbounded else EVENTS}
    # The input ends long before `seconds` elapse, so the selectivity does not depend on the machine's load.
    path = fedopt.calibrate(sql, inputs, functions=[is_rare], seconds=30).save(tmp_path / "costs.json")
    options = {"functions": [is_rare], "rates": {"t": 100_000}, "workers": 1}
    default_plan = fedopt.optimize(sql, inputs, **options)
    calibrated_plan = fedopt.optimize(sql, inputs, costs=path, **options)
    assert calibrated_plan.operators[-1].rate == pytest.approx(2_000, rel=0.05)
    assert default_plan.cost.feasible
    assert not calibrated_plan.cost.feasible
    assert calibrated_plan.execute().run().output_rows == 400


def test_corrections_apply_only_to_the_calibrated_subplan():
    sql = "CREATE TABLE t (WATERMARK FOR ts AS ts); SELECT v FROM t WHERE v % 2 = {}"
    calibrated_profile = fedopt.calibrate(sql.format(0), {"t": EVENTS}, seconds=0.1)
    corrections = {fingerprint: {"rows": 0.1} for fingerprint in calibrated_profile.corrections}
    profile = fedopt.Profile(calibrated_profile.seconds, corrections=corrections)
    for remainder, expected_rate in ((0, 5e4), (1, 5e5)):
        plan = fedopt.optimize(sql.format(remainder), {"t": EVENTS}, costs=profile)
        assert plan.operators[-1].rate == pytest.approx(expected_rate, rel=0.05)


def test_calibrate_and_analyze_write_neither_results_nor_rejects(tmp_path):
    (tmp_path / "t.csv").write_text("ts,v\n2026-01-01 00:00:00,1\n2026-01-01 00:00:01,oops\n")
    sql = f"""CREATE TABLE t (v INT) WITH (path = '{tmp_path}/t.csv', rejects = '{tmp_path}/rejects.jsonl');
        INSERT INTO sums SELECT sum(v) FROM TUMBLE(t, ts, '1s') GROUP BY window_end"""
    with duckdb.connect() as connection:
        fedopt.calibrate(sql, database=connection, seconds=0.1)
        assert fedopt.optimize(sql, database=connection).analyze().stats.output_rows == 1
        assert connection.sql("SHOW TABLES").fetchall() == []
    assert not (tmp_path / "rejects.jsonl").exists()


@pytest.mark.parametrize(
    ("differences", "expected_warning"),
    [({}, ""), ({"duckdb": "0.1"}, "duckdb 0.1"), ({"processor": "Z80"}, "Z80")],
)
def test_profile_from_another_machine_logs_a_warning(differences, expected_warning, caplog):
    fedopt.Profile({}, describe_machine() | differences).save()
    fedopt.optimize(COUNT_SQL)
    assert expected_warning in caplog.text
    assert bool(caplog.text) == bool(expected_warning)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not JSON"),
        ("[]", "not a cost profile"),
        (json.dumps({"version": 2}), "newer fedopt"),
        (json.dumps({"version": 1, "measured_on": {}, "seconds": {"db.call": -1}}), "db.call must be"),
        (json.dumps({"version": 1, "measured_on": {}, "seconds": {}, "corrections": {"a": 1}}), "not a cost"),
    ],
)
def test_invalid_profile_is_refused(text, message, tmp_path):
    path = tmp_path / "costs.json"
    path.write_text(text)
    with pytest.raises(fedopt.OptionError, match=message):
        fedopt.optimize(COUNT_SQL, costs=path)


def test_saving_does_not_overwrite_a_file_that_is_not_a_profile(tmp_path):
    path = tmp_path / "query.sql"
    path.write_text("SELECT 1")
    with pytest.raises(fedopt.OutputError, match="is no cost profile"):
        fedopt.Profile({}).save(path)
    assert path.read_text() == "SELECT 1"


def test_query_calibration_reads_past_the_first_block_of_a_text_file(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("ts,text\n" + f"2026-01-01,{'x' * 500}\n" * 6_000)
    offsets = set()

    def record_offset(offset: int) -> int:
        offsets.add(offset)
        return offset

    sql = "SELECT window_end, max(record_offset(_offset)) FROM TUMBLE(t, ts, '1s') GROUP BY ALL"
    fedopt.calibrate(sql, {"t": path}, functions=[record_offset], seconds=60)
    assert len(offsets) == 6_000
