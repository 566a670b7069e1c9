"""The example scripts in `queries/` run unmodified and match the oracle."""

import re

import pytest
from pyarrow import csv
from support.datasets import generate_plug_readings
from support.oracle import QUERIES_DIRECTORY, REPOSITORY_ROOT, assert_tables_equal, run_oracle

import fedopt


@pytest.mark.parametrize("path", sorted(QUERIES_DIRECTORY.glob("*.sql")), ids=lambda path: path.stem)
def test_example_runs_unmodified(path, monkeypatch):
    monkeypatch.chdir(REPOSITORY_ROOT)
    plan = fedopt.optimize(path.read_text())
    first_batch = next(iter(plan.execute()))
    assert first_batch.num_rows


@pytest.mark.parametrize("placement", ["spe", "db"])
@pytest.mark.parametrize(
    "name", ["debs_load_prediction", "debs_outliers", "silence_alert", "ohlc_bars", "trades_to_quotes"]
)
def test_example_matches_oracle(name, placement):
    sql = (QUERIES_DIRECTORY / f"{name}.sql").read_text()
    inputs = {path.stem: csv.read_csv(path) for path in QUERIES_DIRECTORY.glob("data/*.csv")}
    inputs["plugs"] = generate_plug_readings(row_count=400, seconds=3 * 86_400)
    plan = fedopt.optimize(sql, inputs, placement=placement, batch_rows=16)
    assert "until the end" not in str(plan)
    expected = run_oracle(re.sub(r"CREATE TABLE .*", "", sql), inputs)
    assert_tables_equal(plan.execute().to_arrow_table(), expected)
