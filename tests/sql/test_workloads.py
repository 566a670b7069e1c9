"""The workloads W1 to W5 match the oracle under every operator placement."""

import pyarrow as pa
import pytest
from support.datasets import generate_plug_readings
from support.oracle import QUERIES_DIRECTORY, assert_tables_equal, run_oracle

import fedopt

WORKLOAD_PATHS = sorted(QUERIES_DIRECTORY.glob("w?_*.sql"))
SETTINGS = [(1, 1), (1, 2), (7, 2), (65_536, 1), (7, 1), (65_536, 2)]
"""Pairs of `batch_rows` and `workers`."""
MAX_EXHAUSTIVE_PLACEMENTS = 16
"""Up to this many placements each run under all `SETTINGS`. More are assigned one setting, round-robin."""


def get_placement(plan):
    return tuple((operator.engine, *operator.steps) for operator in plan.operators)


@pytest.mark.parametrize("path", WORKLOAD_PATHS, ids=lambda path: path.stem)
def test_every_placement_matches_oracle(path):
    sql = path.read_text()
    inputs = {"plugs": generate_plug_readings(row_count=30)}
    expected = run_oracle(sql, inputs)
    assert expected.num_rows > 10
    plans_by_setting = []
    for batch_rows, workers in SETTINGS:
        best_plan = fedopt.optimize(sql, inputs, batch_rows=batch_rows, workers=workers)
        plans_by_setting.append(sorted([best_plan, *best_plan.alternatives()], key=get_placement))
    placement_count = len(plans_by_setting[0])
    assert len(set(map(get_placement, plans_by_setting[0]))) == placement_count >= 4
    for placement_index, plans in enumerate(zip(*plans_by_setting, strict=True)):
        if placement_count > MAX_EXHAUSTIVE_PLACEMENTS:
            plans = [plans[placement_index % len(SETTINGS)]]
        for plan in plans:
            assert_tables_equal(pa.table(plan.execute()), expected, plan)


def test_all_five_workloads_are_found():
    assert len(WORKLOAD_PATHS) == 5
