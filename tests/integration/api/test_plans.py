"""The plan that `optimize()` returns: its operators, placement, costs and option validation."""

import json

import pyarrow as pa
import pytest
from support.datasets import generate_plug_readings
from support.oracle import QUERIES_DIRECTORY, assert_tables_equal, get_operator_engines, run_oracle

import fedopt
from fedopt.costs.profile import resolve_profile

W1, W2, W3, W4, W5 = (path.read_text() for path in sorted(QUERIES_DIRECTORY.glob("w?_*.sql")))
DECLARATION = """
CREATE TABLE plugs (ts TIMESTAMP, value DOUBLE, property INT, plug_id INT, household_id INT, house_id INT,
                    WATERMARK FOR ts AS ts);
"""


def test_two_hops_share_their_filter_and_slices():
    plan = fedopt.optimize(W2, {"plugs": generate_plug_readings()})
    stage_types = [name.split("_")[0] for name in get_operator_engines(plan)]
    assert [stage_types.count(name) for name in ("scan", "filter", "slice", "combine")] == [1, 1, 1, 2]


def test_scan_reads_only_referenced_columns():
    plan = fedopt.optimize(W3, {"plugs": generate_plug_readings()})
    assert plan.operators[0].steps == {"scan_1": "plugs (ts, value, property)"}


def test_aggregate_that_the_spe_does_not_support_runs_in_duckdb():
    plan = fedopt.optimize(W5, {"plugs": generate_plug_readings()}, placement="spe")
    assert [step for step, engine in get_operator_engines(plan).items() if engine == "db"] == ["aggregate_1"]
    assert "quantile_cont" in plan.operators[-1].sql


def test_placement_changes_with_the_input_rate():
    """With the default unit costs, DuckDB takes more total CPU time but parallelizes it across the cores."""
    sql = DECLARATION + W1
    statistics = {"plugs": {"rows_per_second": 1e5, "selectivity": {"property = 1": 0.5}}}
    options = {"statistics": statistics, "workers": 16}
    low_rate_plan = fedopt.optimize(sql, rates={"plugs": 1e6}, **options)
    rates = {"plugs": 1.5 * low_rate_plan.max_rate}
    high_rate_plan = fedopt.optimize(sql, rates=rates, **options)
    assert get_operator_engines(low_rate_plan)["aggregate_1"] == "spe"
    assert get_operator_engines(high_rate_plan)["aggregate_1"] == "db"
    assert low_rate_plan.cost.feasible
    assert not low_rate_plan.at(rates).cost.feasible
    assert high_rate_plan.cost.feasible


def test_load_is_one_at_max_rate():
    plan = fedopt.optimize(DECLARATION + W5, rates={"plugs": 1000})
    assert plan.at({"plugs": plan.max_rate}).cost.load == pytest.approx(1, rel=0.01)


def test_alternatives_are_sorted_by_load():
    plan = fedopt.optimize(DECLARATION + W3)
    loads = [candidate.cost.load for candidate in (plan, *plan.alternatives())]
    assert loads == sorted(loads)
    assert len(loads) > 64


def test_operator_costs_sum_to_the_plan_utilization():
    profile = resolve_profile(None)
    plan = fedopt.optimize(DECLARATION + W2, placement="db", costs=profile)
    total_cost = sum(profile.price(operator.work) for operator in plan.operators)
    assert total_cost == pytest.approx(plan.cost.utilization)


def test_pinned_stages_keep_their_engines():
    plan = fedopt.optimize(
        W4, {"plugs": generate_plug_readings()}, placement={"filter_1": "db", "slice_1": "spe"}
    )
    assert (get_operator_engines(plan)["filter_1"], get_operator_engines(plan)["slice_1"]) == ("db", "spe")


def test_unit_costs_determine_the_engine():
    plan = fedopt.optimize(DECLARATION + W1, costs={"spe.aggregate.row": 1})
    assert get_operator_engines(plan)["aggregate_1"] == "db"


def test_statistics_are_sampled_from_the_data():
    data = generate_plug_readings(row_count=50_000, seconds=6_000)
    plan = fedopt.optimize(W1, {"plugs": data}, rates={"plugs": 50_000}, placement="spe")
    assert [operator.rate for operator in plan.operators] == pytest.approx([50_000, 40_000, 800], rel=0.1)


def test_declared_statistics_override_sampled_statistics():
    statistics = {"plugs": {"selectivity": {"property=1": 0.25}}}
    plan = fedopt.optimize(
        W1, {"plugs": generate_plug_readings()}, rates={"plugs": 100}, statistics=statistics, placement="spe"
    )
    assert plan.operators[1].rate == pytest.approx(25)


def test_inputs_can_be_bound_at_execution_time():
    plan = fedopt.optimize(DECLARATION + W1)
    inputs = {"plugs": generate_plug_readings()}
    with pytest.raises(fedopt.InputError, match="plugs has no data"):
        plan.execute()
    result = plan.execute(inputs)
    assert_tables_equal(pa.table(result), run_oracle(W1, inputs))
    # A second read executes the plan again.
    assert_tables_equal(pa.table(result), run_oracle(W1, inputs))


def test_explain_names_the_bottleneck():
    plan = fedopt.optimize(DECLARATION + W5, rates={"plugs": 1e12}, placement="spe")
    document = json.loads(plan.to_json())
    assert f"({document['bottleneck']})" in str(plan)
    assert "FALLS BEHIND" in str(plan)
    expected_names = [operator.name for operator in plan.operators]
    assert [operator["name"] for operator in document["operators"]] == expected_names


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"placement": "gpu"}, "auto, spe, db or a dict"),
        ({"placement": {"filter1": "db"}}, "Did you mean filter_1"),
        ({"placement": {"scan_1": "db"}}, "scan_1 cannot run"),
        ({"rates": {"plug": 1}}, "Did you mean plugs"),
        ({"rates": {"plugs": float("nan")}}, "positive number"),
        ({"workers": 0}, "workers must be"),
        ({"batch_rows": 0.5}, "batch_rows must be"),
        ({"latency": "1s"}, "latency must be"),
        ({"join_order": "best"}, "auto or written"),
        ({"statistics": {"plugs": {"row": 1}}}, "Did you mean rows"),
        ({"statistics": {"plug": {"rows": 1}}}, "Did you mean plugs"),
        ({"statistics": {"plugs": {"distinct": {"house": 1}}}}, "Did you mean house_id"),
        ({"statistics": {"plugs": {"selectivity": {"a": 2}}}}, "up to 1"),
        ({"costs": {"db.cal": 1}}, "Did you mean db.call"),
        ({"costs": "absent.json"}, "absent.json"),
        ({"inputs": ["plugs"]}, "inputs takes a dict"),
    ],
)
def test_invalid_option_is_refused(options, message):
    with pytest.raises(fedopt.OptionError, match=message):
        fedopt.optimize(DECLARATION + W1, **options)
