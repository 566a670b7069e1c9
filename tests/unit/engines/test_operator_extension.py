"""What a registered operator gets without further edits: unit costs of its own, and a stable placement."""

from typing import ClassVar

import pyarrow as pa
import pytest

import fedopt
from fedopt.costs import profile
from fedopt.engines.registry import get_engine, register_operator
from fedopt.engines.spe.specs.calc import FilterSpec
from fedopt.optimizer.options import PlannerOptions
from fedopt.optimizer.plan_search import PlanSearch
from fedopt.plan.physical.fragments import EngineId

SQL = """
CREATE TABLE t (ts TIMESTAMP, n BIGINT, WATERMARK FOR ts AS ts);
SELECT n + 1 FROM t WHERE n % 5 = 0
"""
FEATURE = "spe.bitmap_filter.call"


class BitmapFilterSpec(FilterSpec):
    """A filter that costs the same at any rate, so it is the cheaper one only at high rates."""

    tag = "bitmap_filter"
    unit_costs: ClassVar = {FEATURE: 0.01}

    def estimate_work(self, stage, rates):
        return {FEATURE: 1}


@pytest.fixture(autouse=True)
def isolated_registry(monkeypatch):
    engine = get_engine(EngineId.SPE)
    monkeypatch.setattr(engine, "specs", list(engine.specs))
    monkeypatch.setattr(profile, "_registered_unit_costs", dict(profile._registered_unit_costs))


def plan_query(rate=1e8, **options):
    numbers = pa.array(range(100))
    table = pa.table({"ts": numbers.cast(pa.timestamp("us")), "n": numbers})
    return fedopt.optimize(SQL, {"t": table}, rates={"t": rate}, placement="spe", parts=1, **options)


def get_filter_cost(plan):
    (cost,) = [operator.cost for operator in plan.operators if FEATURE in operator.work]
    return cost


def list_operator_tags(costed_plan, placement):
    return [fragment.operator_tag for fragment in costed_plan.build_fragments(placement)]


def test_new_cost_feature_has_the_unit_cost_of_its_spec():
    register_operator(BitmapFilterSpec())
    assert get_filter_cost(plan_query()) == pytest.approx(0.01, rel=0.1)


def test_new_cost_feature_can_be_overridden():
    register_operator(BitmapFilterSpec())
    assert get_filter_cost(plan_query(costs={FEATURE: 0.03})) == pytest.approx(0.03, rel=0.1)


def test_profile_from_before_the_operator_gets_its_unit_cost(tmp_path):
    path = profile.load_default_profile().save(tmp_path / "costs.json")
    register_operator(BitmapFilterSpec())
    assert get_filter_cost(plan_query(costs=path)) == pytest.approx(0.01, rel=0.1)


def test_calibrated_unit_cost_takes_precedence_over_the_spec():
    spec = BitmapFilterSpec()
    spec.unit_costs = {FEATURE: 0.01, "db.call": 99}
    expected = profile.load_default_profile().seconds["db.call"]
    register_operator(spec)
    assert profile.load_default_profile().seconds["db.call"] == expected


def test_cost_feature_without_a_unit_cost_is_named():
    spec = BitmapFilterSpec()
    spec.unit_costs = {}
    register_operator(spec)
    with pytest.raises(ValueError, match=f"{FEATURE} has no unit cost.*unit_costs"):
        plan_query()


def test_two_default_specs_for_one_stage_are_refused():
    get_engine(EngineId.SPE).specs.append(FilterSpec())
    with pytest.raises(ValueError, match=r"FilterSpec and FilterSpec both match filter_1.*tag"):
        plan_query()


@pytest.mark.parametrize(("first_rate", "second_rate"), [(1e8, 10), (10, 1e8)])
def test_running_fragment_keeps_its_operator_at_another_rate(first_rate, second_rate):
    register_operator(BitmapFilterSpec())
    first = plan_query(first_rate)._costed_plan
    search = PlanSearch(
        PlannerOptions(profile=first.profile, profile_name="", batch_config=first.config, placement="spe")
    )

    def plan_at_rate(rate, running=()):
        candidates = [first.logical_plan]
        return search.rank_plans(
            candidates, first.estimator, {"t": rate}, is_rate_limited=True, running=running
        )[0]

    running_plan = plan_at_rate(first_rate)
    running = list(running_plan.costed_plan.build_fragments(running_plan.placement))
    expected = list_operator_tags(*running_plan)
    assert list_operator_tags(*plan_at_rate(second_rate)) != expected
    assert list_operator_tags(*plan_at_rate(second_rate, running)) == expected
