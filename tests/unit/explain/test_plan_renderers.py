"""The renderers read only a `PlanDescription`, so these tests build one without a planner."""

import json
from dataclasses import replace

import pytest

from fedopt.costs.cost import Cost
from fedopt.explain.formatting import format_quantity
from fedopt.explain.html import render_html
from fedopt.explain.json_document import render_json
from fedopt.explain.model import PlacedOperator, PlanDescription
from fedopt.explain.text import render_text

SQL = "SELECT a < b FROM t"


def create_operator(name, *inputs, cost=0.1):
    return PlacedOperator(
        name, "spe", cost, 1, 1_000, 0, inputs, {name: name.upper()}, None, {}, spec_label="SPE"
    )


JOIN = replace(
    create_operator("join", "filter", "scan", cost=0.2),
    engine="db",
    spec_label="DuckDB",
    steps={"project": "PROJECT", "join": "JOIN"},
    sql=SQL,
)
DESCRIPTION = PlanDescription(
    operators=(create_operator("scan"), create_operator("filter", "scan"), JOIN),
    cost=Cost(0.2, 0.4, 2),
    profile_name="laptop.json",
    rates={"t": 1_000},
    is_rate_limited=True,
    max_rate=5_000,
    run_seconds=None,
    links=(),
    avoids_jit_startup=False,
    stats=None,
    measured_cost=None,
)


def test_tree_shows_fused_stages_and_a_shared_input_once():
    tree = render_text(DESCRIPTION, [], include_sql=False).partition("\n\n")[0]
    assert tree.splitlines() == [
        "operator   engine  rows/s    cost  state",
        "join       DuckDB     1 k  0.2000      -  ██████████  JOIN",
        "+ project                                             PROJECT",
        "├ filter   SPE        1 k  0.1000      -  █████       FILTER",
        "│ └ scan   SPE        1 k  0.1000      -  █████       SCAN",
        "└ scan                                                (shared, see above)",
    ]


def test_text_has_sql_only_on_request():
    assert SQL not in render_text(DESCRIPTION, [], include_sql=False)
    assert render_text(DESCRIPTION, [], include_sql=True).endswith(f"join runs in DuckDB as:\n  {SQL}")


def test_json_and_html_always_have_sql():
    assert json.loads(render_json(DESCRIPTION, []))["operators"][-1]["sql"] == SQL
    assert "SELECT a &lt; b FROM t" in render_html(DESCRIPTION, [], [], None)


def test_json_operator_has_the_documented_keys():
    assert list(json.loads(render_json(DESCRIPTION, []))["operators"][0]) == [
        *("name", "engine", "cost", "width", "rate", "state_bytes", "inputs", "steps", "sql", "work"),
        *("predicted", "measured", "routing", "routes", "site"),
    ]


def test_each_format_names_the_cost_profile():
    assert "Cost profile: laptop.json." in render_text(DESCRIPTION, [], include_sql=False)
    assert "Cost profile: laptop.json." in render_html(DESCRIPTION, [], [], None)
    assert json.loads(render_json(DESCRIPTION, []))["cost_profile"] == "laptop.json"


@pytest.mark.parametrize(
    ("number", "expected"), [(0.5, "0.5"), (999.4, "999"), (999.6, "1 k"), (1.25e6, "1.25 M")]
)
def test_quantity_has_three_significant_digits_and_an_si_prefix(number, expected):
    assert format_quantity(number) == expected
