"""The rule driver's order, checks and tracing."""

import logging
from dataclasses import replace

import pytest
from support.logical_plans import bind_plan

from fedopt.optimizer.multi_query.merge_queries import build_multi_query_plan
from fedopt.optimizer.rules.driver import InvalidPlanError, Rule, apply_rules, normalize_plan
from fedopt.optimizer.rules.push_down_filter import push_down_filters
from fedopt.plan.expressions import Column
from fedopt.plan.nodes import Aggregate, Filter, Join, Limit, Scan, Union
from fedopt.plan.plan_text import format_plan
from fedopt.plan.types import VARCHAR

PUSH_DOWN_FILTERS = Rule.from_root_rewrite("push_down_filters", push_down_filters)


def make_limit_rule(count):
    return Rule.from_root_rewrite(f"limit_{count}", lambda root: Limit((root,), count, 0))


def make_field_dropping_rule(field_name):
    def drop_field(node):
        if not isinstance(node, Scan):
            return node
        return replace(
            node, fields={column: name for column, name in node.fields.items() if name != field_name}
        )

    return Rule.from_node_rewrite("drop_field", drop_field)


def test_rules_run_in_order():
    plan = apply_rules(bind_plan("SELECT k FROM events"), [make_limit_rule(5), make_limit_rule(3)])
    assert (plan.root.count, plan.root.input.count) == (3, 5)


def test_observer_sees_only_the_rules_that_changed_the_plan():
    applications = []
    plan = bind_plan("SELECT k FROM events")
    identity_rule = Rule("identity", lambda plan: plan)
    copying_rule = Rule.from_node_rewrite("copy", replace)
    result = apply_rules(plan, [identity_rule, make_limit_rule(5), copying_rule], applications.append)
    (application,) = applications
    assert application.rule_name == "limit_5"
    assert application.before is plan
    assert format_plan(application.after) == format_plan(result)


def test_normalization_is_traced_rule_by_rule():
    applications = []
    plan = bind_plan("SELECT avg(v) FROM HOP(events, ts, '1m', '5m') WHERE k > 0 GROUP BY window_end")
    normalize_plan(plan, is_unbounded=False, force_changelog=False, observer=applications.append)
    rule_names = [application.rule_name for application in applications]
    assert rule_names == ["push_down_filters", "prune_columns", "slice_aggregate"]


def test_changes_are_logged_at_debug_level_without_an_observer(caplog):
    with caplog.at_level(logging.DEBUG, "fedopt"):
        apply_rules(bind_plan("SELECT k FROM events"), [make_limit_rule(5)])
    (message,) = caplog.messages
    assert "limit_5" in message
    assert "Limit: count=5" in message


@pytest.mark.parametrize(
    ("sql", "field_name", "expected_message"),
    [
        ("SELECT k FROM events WHERE v > 0", "v", "Filter references the column v, which its input lacks"),
        ("SELECT k FROM events", "k", "the root does not produce the result column k"),
        (
            "SELECT count(*) FROM TUMBLE((SELECT ts + INTERVAL 1 HOUR AS t FROM events), t, '1m')"
            " GROUP BY window_end",
            "ts",
            "Scan references the column ts",
        ),
    ],
)
def test_dropping_a_referenced_field_names_the_rule(sql, field_name, expected_message):
    rules = [make_limit_rule(5), make_field_dropping_rule(field_name), make_limit_rule(3)]
    with pytest.raises(
        InvalidPlanError, match=f"rule drop_field produced an invalid plan: {expected_message}"
    ):
        apply_rules(bind_plan(sql), rules)


@pytest.mark.parametrize(
    ("sql", "node_type"),
    [
        ("SELECT v, w FROM events JOIN others ON k = id", Join),
        ("SELECT v FROM events UNION ALL SELECT w FROM others", Union),
    ],
)
def test_column_must_resolve_in_the_input_where_it_is_expected(sql, node_type):
    def swap_inputs(node):
        return node.with_inputs(*reversed(node.inputs)) if isinstance(node, node_type) else node

    with pytest.raises(InvalidPlanError, match=f"rule swap .* {node_type.__name__} references the column"):
        apply_rules(bind_plan(sql), [PUSH_DOWN_FILTERS, Rule.from_node_rewrite("swap", swap_inputs)])


def test_filter_below_the_aggregate_that_it_references_is_rejected():
    def push_below_aggregate(node):
        if isinstance(node, Filter) and isinstance(node.input, Aggregate):
            return node.input.with_inputs(node.with_inputs(node.input.input))
        return node

    plan = bind_plan("SELECT k, sum(v) AS total FROM events GROUP BY k HAVING total > 0")
    with pytest.raises(InvalidPlanError, match="Filter references the column total"):
        apply_rules(plan, [Rule.from_node_rewrite("push", push_below_aggregate)])


@pytest.mark.parametrize(
    ("change_outputs", "expected_schema"),
    [
        (lambda outputs: outputs[:1], "k BIGINT"),
        (lambda outputs: outputs[::-1], "v BIGINT, k BIGINT"),
        (lambda outputs: (outputs[0], ("v", Column("v", VARCHAR))), "k BIGINT, v VARCHAR"),
    ],
)
def test_changing_the_result_schema_is_rejected(change_outputs, expected_schema):
    rule = Rule("change", lambda plan: replace(plan, outputs=change_outputs(plan.outputs)))
    with pytest.raises(InvalidPlanError, match=rf"from \(k BIGINT, v BIGINT\) to \({expected_schema}\)"):
        apply_rules(bind_plan("SELECT k, v FROM events"), [rule])


def test_each_query_of_a_multi_query_plan_keeps_its_result():
    queries = {"first": bind_plan("SELECT k FROM events"), "second": bind_plan("SELECT w FROM others")}
    plan = build_multi_query_plan(
        {name: (query.root, query.required_columns, query.context) for name, query in queries.items()}
    )
    swap_rule = Rule.from_root_rewrite("swap", lambda root: root.with_inputs(*reversed(root.inputs)))
    with pytest.raises(InvalidPlanError, match="references the column k"):
        apply_rules(plan, [swap_rule])
