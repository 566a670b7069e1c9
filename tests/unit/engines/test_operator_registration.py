"""A new physical operator needs only its spec, its implementation and a registration."""

import itertools
import re

import numpy as np
import pyarrow as pa
import pytest

import fedopt
from fedopt.engines.base import OperatorSpec
from fedopt.engines.registry import get_engine, register_operator
from fedopt.execution.operator import Operator
from fedopt.plan.nodes import Filter
from fedopt.plan.physical.fragments import EngineId

ROW_COUNT = 3_000
SQL = """
CREATE TABLE t (ts TIMESTAMP, n BIGINT, WATERMARK FOR ts AS ts);
SELECT n FROM t WHERE n % 5 = 0
"""


class EveryFifthRow(Operator, stored_keys={"_row_count": "rows"}):
    """Computes the filter of `SQL` from the position of each row, so it is wrong unless it is restored."""

    def __init__(self, stage):
        self.inputs = stage.edges
        self._columns = stage.columns
        self._row_count = 0

    def process_batch(self, port, batch):
        first_index = -self._row_count % 5
        self._row_count += batch.length
        output = batch.project(self._columns).select(np.arange(first_index, batch.length, 5))
        return [output.materialize()] if output.length else []


class EveryFifthRowSpec(OperatorSpec):
    engine = EngineId.SPE
    label = "custom"
    tag = "every_fifth_row"

    def __init__(self, values_per_row=0.01):
        self._values_per_row = values_per_row
        self.created_count = 0

    def matches(self, stage):
        return isinstance(stage.node, Filter) and not stage.node.is_table

    def estimate_work(self, stage, rates):
        return {"spe.filter.value": self._values_per_row * rates.input_row_rate}

    def estimate_state(self, fragment, sizes):
        return 8

    def describe(self, stage):
        return "every fifth row"

    def create(self, fragment, context):
        self.created_count += 1
        return EveryFifthRow(fragment.root)


@pytest.fixture(autouse=True)
def isolated_registry(monkeypatch):
    engine = get_engine(EngineId.SPE)
    monkeypatch.setattr(engine, "specs", list(engine.specs))


def plan_query(**options):
    numbers = pa.array(range(ROW_COUNT))
    table = pa.table({"ts": numbers.cast(pa.timestamp("us")), "n": numbers})
    return fedopt.optimize(SQL, {"t": table}, batch_rows=7, workers=1, **options)


def get_filter(plan):
    (operator,) = [operator for operator in plan.operators if operator.name == "filter_1"]
    return operator


def collect_numbers(batches):
    return [number for batch in batches for number in batch["n"].to_pylist()]


def run_until_first_batch(plan, checkpoint):
    result = plan.execute(checkpoint=checkpoint)
    batches = []
    for batch in result:
        batches.append(batch)
        result.stop()
    return collect_numbers(batches)


def test_a_registered_operator_is_chosen_costed_and_explained():
    default_cost = get_filter(plan_query()).cost
    register_operator(EveryFifthRowSpec())
    plan = plan_query(costs={"spe.filter.value": 1e-9})
    operator = get_filter(plan)
    expected_units = 0.01 * plan.rates["t"]
    assert operator.work["spe.filter.value"] == pytest.approx(expected_units)
    assert expected_units * 1e-9 <= operator.cost < default_cost
    assert (operator.engine, operator.state_bytes) == ("spe", 8)
    assert operator.steps == {"filter_1": "every fifth row"}
    assert re.search(r"filter_1 +custom .* every fifth row", str(plan))


def test_a_registered_operator_is_not_chosen_where_it_costs_more():
    register_operator(EveryFifthRowSpec(values_per_row=1e9))
    assert get_filter(plan_query(placement="spe")).steps == {"filter_1": "(n % 5) = 0"}


def test_a_registered_operator_runs_and_resumes_from_checkpoints(tmp_path):
    spec = EveryFifthRowSpec()
    register_operator(spec)
    plan = plan_query()
    runs = [run_until_first_batch(plan, tmp_path) for _ in range(6)]
    runs.append(collect_numbers(plan.execute(checkpoint=tmp_path)))
    assert list(itertools.chain(*runs)) == list(range(0, ROW_COUNT, 5))
    assert spec.created_count >= sum(map(bool, runs)) > 1


def test_a_checkpoint_keeps_the_operator_that_wrote_it(tmp_path):
    numbers = run_until_first_batch(plan_query(placement="spe"), tmp_path)
    spec = EveryFifthRowSpec()
    register_operator(spec)
    numbers += collect_numbers(plan_query().execute(checkpoint=tmp_path))
    assert numbers == list(range(0, ROW_COUNT, 5))
    assert spec.created_count == 0


def test_a_checkpoint_of_an_unregistered_operator_is_rejected(tmp_path):
    spec = EveryFifthRowSpec()
    register_operator(spec)
    run_until_first_batch(plan_query(), tmp_path)
    get_engine(EngineId.SPE).specs.remove(spec)
    with pytest.raises(fedopt.Error, match="filter_1 needs the operator 'every_fifth_row'"):
        plan_query().execute(checkpoint=tmp_path).run()


@pytest.mark.parametrize("tag", ["", "rank"])
def test_an_empty_or_used_tag_is_rejected(tag):
    spec = EveryFifthRowSpec()
    spec.tag = tag
    with pytest.raises(ValueError, match="is empty or already used"):
        register_operator(spec)
