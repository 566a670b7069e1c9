"""Operators with several parallel instances (`parts=`): their results, their costs and their placement."""

import os
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from support.datasets import make_timestamps
from support.generated_cases import check_updating_query, check_windowed_query
from support.multi_query_runs import check_generated_query_set
from support.oracle import assert_tables_equal, run_oracle, run_query
from support.plan_switching import check_forced_switches

import fedopt
from fedopt.optimizer.plan_search import PlanSearch

SEEDS = range(int(os.environ.get("FEDOPT_TEST_QUERIES", "24")))
SUMS_SQL = "SELECT window_end, k, sum(x) AS x FROM TUMBLE(t, ts, INTERVAL 100 SECONDS) GROUP BY ALL"
LARGE_INPUT_OPTIONS = {"statistics": {"t": {"rows": 1e9, "rows_per_second": 1e6}}, "placement": "spe"}


@pytest.fixture
def forced_parallelism(monkeypatch):
    """Plan every query with `parts=3`."""
    find_initial_plan = PlanSearch.find_initial_plan

    def find_parallel_plan(search, *arguments, **keywords):
        search = replace(search, options=replace(search.options, parts=3))
        return find_initial_plan(search, *arguments, **keywords)

    monkeypatch.setattr(PlanSearch, "find_initial_plan", find_parallel_plan)


@pytest.mark.usefixtures("forced_parallelism")
class TestParallelGeneratedQueries:
    @pytest.mark.parametrize("seed", SEEDS)
    def test_windowed_query_matches_oracle(self, seed, names_database):
        check_windowed_query(seed, names_database)

    @pytest.mark.parametrize("seed", SEEDS[::2])
    def test_updating_query_matches_oracle(self, seed, names_database, monkeypatch):
        check_updating_query(seed, names_database, monkeypatch)

    @pytest.mark.parametrize("seed", SEEDS[::8])
    def test_query_set_matches_oracle(self, seed, names_database):
        check_generated_query_set(seed, names_database)

    @pytest.mark.parametrize("seed", SEEDS[::4])
    def test_plan_switches_and_restarts_preserve_results(self, seed, names_database, monkeypatch, tmp_path):
        check_forced_switches(seed, names_database, monkeypatch, tmp_path)


def build_inputs(keys):
    """Return the stream `t` with one row for each of `keys`, at 100 rows per second."""
    timestamps = make_timestamps(np.arange(len(keys)) / 100)
    return {"t": pa.table({"ts": timestamps, "k": keys, "x": np.ones(len(keys))})}


def list_operators(plan, name_prefix):
    return [operator for operator in plan.operators if operator.name.startswith(name_prefix)]


def test_parallelism_lowers_the_bottleneck_and_is_chosen_only_if_useful():
    inputs = build_inputs(np.random.default_rng(0).integers(5_000, size=50_000).astype(str))
    options = LARGE_INPUT_OPTIONS | {"workers": 8}
    serial_plan = fedopt.optimize(SUMS_SQL, inputs, parts=1, **options)
    parallel_plan = fedopt.optimize(SUMS_SQL, inputs, parts="auto", **options)
    assert parallel_plan.cost.bottleneck < serial_plan.cost.bottleneck / 2
    assert parallel_plan.cost.utilization > serial_plan.cost.utilization
    assert_tables_equal(parallel_plan.execute().to_arrow_table(), run_oracle(SUMS_SQL, inputs))
    for overrides in ({"workers": 1}, {"rates": {"t": 1_000}}):
        assert not list_operators(fedopt.optimize(SUMS_SQL, inputs, **options | overrides), "exchange")


def test_hot_key_is_distributed_round_robin():
    random = np.random.default_rng(0)
    is_hot = random.random(200_000) < 0.9
    inputs = build_inputs(np.where(is_hot, 0, random.integers(5_000, size=200_000)).astype(str))
    plan = fedopt.optimize(SUMS_SQL, inputs, workers=4, **LARGE_INPUT_OPTIONS)
    first_exchange = list_operators(plan, "exchange")[0]
    assert "in turn" in first_exchange.steps[first_exchange.name]
    costs = [operator.cost for operator in list_operators(plan, "slice")]
    assert len(costs) > 1
    assert max(costs) == pytest.approx(min(costs))
    assert_tables_equal(plan.execute().to_arrow_table(), run_oracle(SUMS_SQL, inputs))


@pytest.mark.parametrize("placement", ["spe", "db"])
@pytest.mark.parametrize("key_count", [7, 60_000])
def test_parallel_instances_emit_windows_in_order(key_count, placement):
    inputs = build_inputs(np.arange(120_000) % key_count)
    actual = run_query(SUMS_SQL.replace("100 SECONDS", "400 SECONDS"), inputs, parts=2, placement=placement)
    assert len(actual) == 3 * min(key_count, 40_000)
    window_ends = actual["window_end"].cast(pa.int64()).to_numpy()
    assert (np.diff(window_ends) >= 0).all()


def test_placement_pins_apply_to_individual_instances():
    placement = {"aggregate_2": "db", "aggregate_1": "spe"}
    plan = fedopt.optimize(SUMS_SQL, build_inputs(np.arange(100) % 7), parts=2, placement=placement)
    assert [operator.engine for operator in list_operators(plan, "aggregate")] == ["spe", "db"]


@pytest.mark.parametrize("parts", [0, 65, "two", 1.5])
def test_invalid_parallelism_is_rejected(parts):
    with pytest.raises(fedopt.OptionError, match="parts takes auto or a number from 1 to 64"):
        fedopt.optimize("SELECT 1", parts=parts)
