"""A cost profile that release 0.1.0 wrote still loads, and its corrections still apply.

That release calibrated its machine, and then `CALIBRATED_SQL` over `EVENTS` with a slow `is_rare`.
The fixture is never regenerated.
"""

import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from support.datasets import make_timestamps
from support.oracle import REPOSITORY_ROOT

import fedopt
from fedopt.costs.profile import resolve_profile

PROFILE_PATH = REPOSITORY_ROOT / "tests" / "compatibility" / "profiles" / "format-1.json"
CALIBRATED_SQL = """CREATE TABLE t (WATERMARK FOR ts AS ts);
    SELECT window_end, k, sum(v) AS total FROM TUMBLE(t, ts, INTERVAL 10 SECONDS)
    WHERE is_rare(v) GROUP BY ALL"""
INDICES = np.arange(200_000)
EVENTS = pa.table({"ts": make_timestamps(INDICES / 100), "k": INDICES % 7, "v": INDICES})
INPUT_RATE = 100_000
FILTER_FINGERPRINT = "be00ecbf06b71854"
AGGREGATE_FINGERPRINT = "86cebd522d4e01b5"


def is_rare(v: int) -> bool:
    return v % 50 == 0


def plan_operators(costs, placement, sql=CALIBRATED_SQL):
    """Return the operators of `sql` under the profile `costs`, by name."""
    options = {"functions": [is_rare], "rates": {"t": INPUT_RATE}, "workers": 1}
    plan = fedopt.optimize(sql, {"t": EVENTS}, costs=costs, placement=placement, **options)
    return {operator.name: operator for operator in plan.operators}


def test_profile_loads_with_every_stored_value():
    stored = json.loads(PROFILE_PATH.read_text())
    profile = resolve_profile(PROFILE_PATH)
    assert stored["seconds"].items() <= profile.seconds.items()
    assert profile.measured_on == stored["measured_on"]
    assert profile.error == stored["error"]
    assert profile.overlap == stored["overlap"]
    assert profile.corrections == stored["corrections"]


def test_profile_gives_the_measured_selectivity_of_the_udf():
    assert plan_operators(PROFILE_PATH, "spe")["filter_1"].rate == pytest.approx(INPUT_RATE / 50)


@pytest.mark.parametrize(
    ("fingerprint", "operator_name"),
    [(FILTER_FINGERPRINT, "filter_1"), (AGGREGATE_FINGERPRINT, "aggregate_1")],
)
def test_row_correction_scales_the_output_rate(fingerprint, operator_name):
    profile = resolve_profile(PROFILE_PATH)
    factor = profile.corrections[fingerprint]["rows"]
    uncorrected = plan_operators(replace(profile, corrections={}), "spe")
    corrected = plan_operators(replace(profile, corrections={fingerprint: {"rows": factor}}), "spe")
    assert factor != 1
    assert corrected[operator_name].rate == pytest.approx(factor * uncorrected[operator_name].rate)


@pytest.mark.parametrize("fingerprint", [FILTER_FINGERPRINT, AGGREGATE_FINGERPRINT])
def test_work_correction_raises_the_cost_in_duckdb(fingerprint):
    """In DuckDB, the filter is fused into the operator of the aggregate."""
    profile = resolve_profile(PROFILE_PATH)
    factor = profile.corrections[fingerprint]["db"]
    uncorrected = plan_operators(replace(profile, corrections={}), "db")
    corrected = plan_operators(replace(profile, corrections={fingerprint: {"db": factor}}), "db")
    assert 1 < corrected["aggregate_1"].cost / uncorrected["aggregate_1"].cost <= factor


def test_corrections_do_not_apply_to_another_query():
    sql = CALIBRATED_SQL.replace("is_rare(v)", "is_rare(k)")
    uncorrected_profile = replace(resolve_profile(PROFILE_PATH), corrections={})
    assert plan_operators(PROFILE_PATH, "spe", sql) == plan_operators(uncorrected_profile, "spe", sql)
