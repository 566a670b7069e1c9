"""A field that first occurs after a restart is never dropped silently by a `*` on a shared input."""

import json
from pathlib import Path

import pytest
from support.multi_query_runs import run_runtime_in_background, wait_for_source_offset

import fedopt

pytestmark = pytest.mark.usefixtures("working_directory")
DECLARATION = "CREATE TABLE t WITH (path = 'in.jsonl', follow = 'true');"
QUERIES = {"star": "FROM t", "named": "SELECT a FROM t", "later": "SELECT a, b, c FROM t"}


def run_queries(names, record):
    """Append `record` to the input, and run the queries `names` until it is read. Return their errors."""
    with Path("in.jsonl").open("a") as file:
        print(json.dumps(record), file=file)
    row_count = Path("in.jsonl").read_text().count("\n")
    runtime = fedopt.Runtime(checkpoint="state", latency=0.02)
    queries = [runtime.add(DECLARATION + QUERIES[name], sink=f"{name}.jsonl", name=name) for name in names]
    with run_runtime_in_background(runtime):
        wait_for_source_offset(runtime, row_count)
    return {query.name: str(query.error) if query.error else None for query in queries}


@pytest.mark.parametrize("value", [2, 2.0], ids=["same type", "wider type"])
def test_new_field_stops_only_the_resumed_star(value):
    run_queries(["star", "named"], {"a": 1, "b": 1})
    errors = run_queries(["star", "named"], {"a": 2, "b": value, "c": 3})
    assert "line 2: the field c was not in the first rows" in errors["star"]
    assert errors["named"] is None
    assert Path("named.jsonl").read_text() == '{"a":1}\n{"a":2}\n'


def test_new_query_may_read_the_new_field():
    run_queries(["star", "named"], {"a": 1, "b": 1})
    errors = run_queries(["star", "named", "later"], {"a": 2, "b": 2, "c": 3})
    assert [name for name, error in errors.items() if error] == ["star"]


def test_new_star_does_not_affect_a_resumed_query():
    run_queries(["named"], {"a": 1, "b": 1})
    assert run_queries(["named", "star"], {"a": 2, "b": 2, "c": 3}) == {"named": None, "star": None}
