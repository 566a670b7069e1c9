"""Rows on which an expression fails, in queries whose inputs are distributed across sites."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.clusters import build_topology, start_in_process_cluster
from support.datasets import make_timestamps

import fedopt

EVENTS = pa.table({"ts": make_timestamps([1, 2, 3]), "k": [1, 1, 2], "status": ["500", "-", "200"]})
RATES = pa.table({"k": [1, 2], "rate": ["2", "n/a"]})
QUERY_TEMPLATE = (
    "SELECT sum(status::INT * rate::INT)::INT AS total FROM {events} JOIN rates USING (k) {grouping}"
)
QUERIES = {
    "batch": QUERY_TEMPLATE.format(events="t", grouping=""),
    "continuous": QUERY_TEMPLATE.format(
        events="TUMBLE(t, ts, INTERVAL 1 MINUTE)", grouping="GROUP BY window_end"
    ),
}


@pytest.fixture(scope="module")
def client():
    with start_in_process_cluster() as client:
        yield client


def run_query(sql, client, directory, *, rates_at_caller=False):
    pq.write_table(EVENTS, directory / "t.parquet")
    pq.write_table(RATES, directory / "rates.parquet")
    tables = {"t": {"paris": str(directory / "t.parquet")}}
    if not rates_at_caller:
        tables["rates"] = {"lima": str(directory / "rates.parquet")}
    plan = fedopt.optimize(
        sql, {"rates": RATES} if rates_at_caller else None, sites=build_topology(tables), cluster=client
    )
    return plan.execute().to_arrow_table().to_pylist()


@pytest.mark.parametrize("rates_at_caller", [False, True])
@pytest.mark.parametrize("name", QUERIES)
def test_bad_rows_are_rejected_where_they_are_read(name, rates_at_caller, client, tmp_path):
    sql = "".join(f"CREATE TABLE {table} WITH (rejects = '{tmp_path / table}');" for table in ("t", "rates"))
    actual = run_query(sql + QUERIES[name], client, tmp_path, rates_at_caller=rates_at_caller)
    assert actual == [{"total": 1000}]
    assert json.loads((tmp_path / "t").read_text())["row"]["status"] == "-"
    assert json.loads((tmp_path / "rates").read_text())["row"]["rate"] == "n/a"


@pytest.mark.parametrize(
    "query",
    [
        "SELECT sum(status::INT) FROM t",
        "SELECT sum(status::INT) FROM TUMBLE(t, ts, INTERVAL 1 MINUTE) GROUP BY window_end",
    ],
)
def test_error_names_the_row(query, client, tmp_path):
    with pytest.raises(fedopt.InputError, match=r"t\.parquet, row 2: cannot compute CAST\(status AS INT\)"):
        run_query(query, client, tmp_path)
