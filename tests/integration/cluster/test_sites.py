"""Batch queries over tables that are distributed across sites."""

import itertools
import json
import os
import re
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.clusters import SITES, build_topology, scatter_inputs, start_in_process_cluster
from support.datasets import NAMES_TABLE, generate_events
from support.oracle import assert_tables_equal, run_oracle, to_sorted_rows
from support.updating_grammar import UpdatingQueryGenerator

import fedopt
from fedopt.cluster.deployment import SITINGS
from fedopt.cluster.topology import read_topology
from fedopt.costs.profile import load_default_profile

SEEDS = range(int(os.environ.get("FEDOPT_TEST_QUERIES", "12")))
QUERIES = [
    "SELECT a.s, count(*), avg(b.x), stddev(a.x) FROM a JOIN b USING (k)"
    " JOIN c ON b.id = c.id WHERE c.x > -4 GROUP BY ALL",
    "SELECT a.id, b.id AS other, name FROM a, b, names"
    " WHERE a.s = b.s AND a.y = b.y AND a.k = names.k AND a.id < b.id",
    "SELECT a.id, b.n, c.id AS c FROM a LEFT JOIN b ON a.k = b.k AND b.x > 3"
    " ANTI JOIN c z ON a.id = z.id + 30, c WHERE c.id = 1",
    "SELECT k, median(x), first(id), list(id) FROM a GROUP BY k",
    "SELECT count(*), min(s), sum(n) FROM a WHERE x > 100",
    "SELECT id, s FROM (FROM a UNION ALL FROM b) ORDER BY id DESC, s LIMIT 5 OFFSET 2",
    "SELECT id, rank() OVER (PARTITION BY s ORDER BY x) AS r, (SELECT max(x) FROM b) AS most FROM a",
    "SELECT a.id FROM a SEMI JOIN (SELECT s COLLATE nocase AS s FROM b WHERE s = 'A') b ON a.s = b.s",
    "WITH m AS (SELECT k, sum(n) AS n FROM a GROUP BY k)"
    " SELECT l.k, r.k AS j FROM m l JOIN m r ON l.n <= r.n",
    "SELECT 1 AS one, count(*) FROM a, b",
]
THREE_TABLE_JOIN_SQL = """
CREATE TABLE t1 (a BIGINT, c BIGINT); CREATE TABLE t2 (a BIGINT, b BIGINT);
CREATE TABLE t3 (b BIGINT, c BIGINT);
SELECT count(*) FROM t1 JOIN t2 USING (a) JOIN t3 ON t2.b = t3.b AND t1.c = t3.c
"""


@pytest.fixture(scope="module")
def client():
    with start_in_process_cluster() as client:
        yield client


def generate_tables(random):
    return {name: generate_events(random, 40) for name in "abc"} | {"names": NAMES_TABLE}


@pytest.mark.parametrize("seed", range(2 * len(QUERIES)))
def test_every_siting_matches_the_oracle(seed, client, tmp_path):
    random = np.random.default_rng(seed)
    inputs = generate_tables(random)
    sql = QUERIES[seed % len(QUERIES)]
    siting = "auto" if seed < len(QUERIES) else SITINGS[1 + seed % 4]
    # Declared row counts far above the actual ones make the planner choose shuffles.
    statistics = {
        name: {"rows": 10 ** random.uniform(2, 9)}
        for name in "abc"
        if re.search(rf"(FROM|JOIN|,) {name}\b(?!\.)", sql)
    }
    plan = fedopt.optimize(
        sql,
        sites=scatter_inputs(random, inputs, tmp_path),
        cluster=client,
        siting=siting,
        statistics=statistics,
    )
    assert_tables_equal(plan.execute().to_arrow_table(), run_oracle(sql, inputs), str(plan))


@pytest.mark.parametrize("seed", sorted({*SEEDS, 29, 173}))
def test_generated_query_matches_the_oracle(seed, client, tmp_path):
    random = np.random.default_rng(seed)
    sql = UpdatingQueryGenerator(random).generate_query()
    inputs = {"events": generate_events(random, 40), "names": NAMES_TABLE}
    options = {"statistics": {"events": {"rows": 1e8}}, "siting": str(random.choice(["auto", "blind"]))}
    plan = fedopt.optimize(sql, sites=scatter_inputs(random, inputs, tmp_path), cluster=client, **options)
    assert_tables_equal(plan.execute().to_arrow_table(), run_oracle(sql, inputs), f"{sql}\n{plan}")


def test_sort_order_is_preserved_in_the_transfer_to_the_home_site(client, tmp_path):
    random = np.random.default_rng(1)
    inputs = generate_tables(random)
    sql = "SELECT id + 1 AS n FROM a ORDER BY x, id"
    for home in SITES:
        plan = fedopt.optimize(
            sql, sites=scatter_inputs(random, inputs, tmp_path) | {"home": home}, cluster=client
        )
        assert plan.execute().to_arrow_table() == run_oracle(sql, inputs)


def test_query_combines_caller_tables_udfs_and_a_sink(client, tmp_path):
    def double_value(value: int) -> int:
        return 2 * value

    random = np.random.default_rng(2)
    inputs = generate_tables(random)
    sql = "SELECT name, sum({}) AS n FROM a JOIN names USING (k) GROUP BY ALL"
    sites = scatter_inputs(random, {"a": inputs["a"]}, tmp_path)
    plan = fedopt.optimize(
        sql.format("double_value(id)"),
        {"names": NAMES_TABLE},
        sites=sites,
        cluster=client,
        functions=[double_value],
    )
    stats = plan.execute(sink=tmp_path / "out.parquet", checkpoint=tmp_path / "state").run()
    expected = to_sorted_rows(run_oracle(sql.format("2 * id"), inputs))
    assert to_sorted_rows(pq.read_table(tmp_path / "out.parquet")) == expected
    assert stats.input_rows == 45


def test_only_partial_aggregates_of_filtered_rows_are_transferred(client, tmp_path):
    for site in SITES:
        pq.write_table(pa.table({"k": np.arange(50_000) % 10, "x": np.ones(50_000)}), tmp_path / f"{site}.pq")
    sites = build_topology({"t": {site: str(tmp_path / f"{site}.pq") for site in SITES}}, home="lima")
    analysis = fedopt.optimize(
        "SELECT k, avg(x) FROM t WHERE k < 5 GROUP BY k", sites=sites, cluster=client
    ).analyze()
    transfer_bytes = [entry.measured.amount for entry in analysis.operators if entry.target]
    assert len(transfer_bytes) == 2
    assert max(transfer_bytes) < 200


def test_workload_follows_its_transfer_schedule(client, tmp_path):
    random = np.random.default_rng(3)
    inputs = generate_tables(random)
    queries = {"join": QUERIES[0], "pairs": QUERIES[1], "filter": "SELECT id FROM a WHERE x > 0"}
    sites = scatter_inputs(random, inputs, tmp_path) | {"home": "lima"}
    workload = fedopt.optimize_workload(queries, sites=sites, cluster=client, arrivals={"pairs": 0.3})
    for name, rows in workload.execute().items():
        assert_tables_equal(rows, run_oracle(queries[name], inputs))
    entries = workload.analyze().operators
    assert min(entry.measured.start for entry in entries if entry.query == "pairs") >= 0.3
    transfers = sorted(
        (entry for entry in entries if entry.target),
        key=lambda entry: (entry.location, entry.predicted.start),
    )
    same_link_pairs = [
        (first.measured, second.measured)
        for first, second in itertools.pairwise(transfers)
        if first.location == second.location
    ]
    assert same_link_pairs
    assert all(first.start + first.seconds <= second.start for first, second in same_link_pairs)


def plan_three_table_join(**options):
    """Plan the example of Viswanathan et al. (OSDI 2016), with no CPU costs.

    Each table has 200 GB, and the join of t2 and t3 has the smallest result.
    """
    sizes = {f"t{number}": {site: {"bytes": "200GB"}} for number, site in enumerate(SITES, 1)}
    row_count = 200e9 / 16
    join_gigabytes_by_key = {"a": 12, "b": 10, "c": 16}
    statistics = {}
    for name, keys in (("t1", "ac"), ("t2", "ab"), ("t3", "bc")):
        distinct_counts = {key: row_count**2 / (join_gigabytes_by_key[key] * 1e9 / 16) for key in keys}
        statistics[name] = {"distinct": distinct_counts}
    return fedopt.optimize(
        THREE_TABLE_JOIN_SQL,
        sites=build_topology(sizes, (80e3, 100e3, 40e3)),
        statistics=statistics,
        costs=dict.fromkeys(load_default_profile().seconds, 0.0),
        **options,
    )


def test_declared_sizes_are_enough_to_plan_but_not_to_run():
    seconds = {
        siting: plan_three_table_join(siting=siting).cost.seconds for siting in ("auto", "blind", "central")
    }
    assert seconds["auto"] < 0.7 * min(seconds["blind"], seconds["central"])
    with pytest.raises(fedopt.InputError, match="t1 is declared by its size alone"):
        plan_three_table_join().execute()


def test_explain_shows_sites_links_and_a_timeline():
    plan = plan_three_table_join()
    links = json.loads(plan.to_json())["links"]
    assert sum(link["bytes"] for link in links) > 100e9
    assert all(f"{link['origin']} → {link['target']}" in str(plan) for link in links)
    assert 'aria-label="The timeline"' in plan.to_html()


def test_html_escapes_site_names():
    sites = {"sites": {"<b>": {"tables": {"t": {"rows": 5}}}}}
    assert "<b>" not in fedopt.optimize("CREATE TABLE t (n INT); SELECT sum(n) FROM t", sites=sites).to_html()


TWO_SITES_TOML = "[sites.a]\n[sites.b]\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "Cannot read the sites file sites.toml"),
        ("[sites.a", "sites.toml is not TOML"),
        ("", "It needs from 1 to 100 sections"),
        ("[site.a]", "unknown key site. Did you mean sites?"),
        ("[sites.a]\ntable = {}", "Site a has an unknown key table"),
        (TWO_SITES_TOML, "No link or chain of links joins a and b"),
        (TWO_SITES_TOML + "[links]\nmbps = 1", "in double brackets"),
        (TWO_SITES_TOML + '[[links]]\nbetween = ["a", "c"]\nmbps = 1', "Link 1 names the unknown site c"),
        (TWO_SITES_TOML + '[[links]]\nbetween = ["a"]\nmbps = 1', "Link 1 needs two sites"),
        (
            TWO_SITES_TOML + '[[links]]\nbetween = ["a", "b"]\nmbps = "fast"',
            "mbps of link 1 must be a positive number",
        ),
        ('home = "b"\n[sites.a]', "home names the unknown site b"),
        ('[sites.a]\ntables = { t = "gone.csv" }', "t at a: There is no file"),
        ("[sites.a]\ntables = { t = { rows = 5 } }", "CREATE TABLE must list its columns"),
        ('[sites.a]\ntables = { t = { bytes = "much" } }', "bytes of t at a must be a positive number"),
        ('[sites.a]\ntables = { u = "u.csv" }', "There is no table t"),
    ],
)
def test_invalid_sites_file_is_refused(text, message, working_directory):
    if text is not None:
        (working_directory / "sites.toml").write_text(text)
    with pytest.raises(fedopt.Error, match=re.escape(message)):
        fedopt.optimize("SELECT count(*) FROM t", sites="sites.toml")


def test_errors_name_the_missing_site_missing_table_or_failure(client, tmp_path):
    def create_plan(site, sql="SELECT count(*) FROM t"):
        return fedopt.optimize(
            sql, sites={"sites": {site: {"tables": {"t": str(tmp_path / "t.csv")}}}}, cluster=client
        )

    with pytest.raises(fedopt.OptionError, match=r"no worker for the site oslo.*--resources oslo=1"):
        create_plan("oslo")
    with pytest.raises(fedopt.InputError, match="t at lima: There is no file"):
        create_plan("lima")
    (tmp_path / "t.csv").write_text("s\nx\n")
    with pytest.raises(fedopt.ExecutionError, match="Could not convert string 'x'"):
        create_plan("lima", "SELECT sum(s::INT) FROM t").execute().run()
    plan = create_plan("lima")
    (tmp_path / "t.csv").unlink()
    with pytest.raises(fedopt.InputError, match="t at lima: There is no file"):
        plan.execute().run()


@pytest.mark.parametrize(
    ("second_partition", "sql", "expected"),
    [
        ("N,m\n2.5,3\n", "SELECT sum(n), sum(m) FROM t", [(3.5, 5)]),
        ("n,m\n", "SELECT sum(n), sum(m) FROM t", [(1, 2)]),
        ("n,m\n4,\n", "SELECT sum(n), sum(m) FROM t", [(5, 2)]),
        ("n,w\n4,x\n", "FROM t ORDER BY n", [(1, 2, None), (4, None, "x")]),
        ("n,m\n4,5\n6,7\n", "FROM t LIMIT 2", [(1, 2), (4, 5)]),
        ("n,m\n4,5\n6,7\n", "FROM t LIMIT 1 OFFSET 1", [(4, 5)]),
    ],
)
def test_partitions_are_read_as_the_files_of_one_table(second_partition, sql, expected, client, tmp_path):
    for site, text in (("paris", "n,m\n1,2\n"), ("lima", second_partition)):
        (tmp_path / f"{site}.csv").write_text(text)
    sites = build_topology(
        {"t": {site: str(tmp_path / f"{site}.csv") for site in ("paris", "lima")}}, home="lima"
    )
    rows = fedopt.optimize(sql, sites=sites, cluster=client).execute().to_arrow_table().to_pylist()
    assert [tuple(row.values()) for row in rows] == expected


@pytest.mark.parametrize("relation", ["t", "TUMBLE(t, ts, INTERVAL 1 HOUR)"])
def test_error_names_a_udf_that_cannot_be_pickled(relation, client):
    lock = threading.Lock()

    def acquire_lock(value: int) -> int:
        with lock:
            return value

    inputs = {"t": generate_events(np.random.default_rng(0), 3)}
    plan = fedopt.optimize(
        f"SELECT sum(acquire_lock(id)) FROM {relation}", inputs, cluster=client, functions=[acquire_lock]
    )
    with pytest.raises(fedopt.OptionError, match="The function acquire_lock cannot be sent"):
        plan.execute().run()


@pytest.mark.parametrize("relation", ["t", "TUMBLE(t, ts, INTERVAL 1 HOUR)"])
def test_rejected_rows_of_a_caller_table_are_counted(relation, client, working_directory):
    sql = f"""CREATE TABLE u (id BIGINT) WITH (rejects = 'bad.jsonl');
        SELECT count(*) FROM {relation} JOIN u USING (id)"""
    inputs = {"t": generate_events(np.random.default_rng(0), 3), "u": [{"id": "1"}, {"id": "x"}]}
    assert fedopt.optimize(sql, inputs, cluster=client).execute().run().rejected_rows == 1


def test_topology_error_shows_no_password():
    with pytest.raises(fedopt.OptionError, match="single brackets") as caught:
        fedopt.optimize("FROM t", sites={"sites": {"a": {"tables": [{"t": {"password": "hunter2"}}]}}})
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("links", ["", '[[links]]\nbetween = ["tokyo", "paris"]  # leased\n'])
def test_link_calibration_preserves_the_rest_of_the_sites_file(links, client, working_directory):
    path = working_directory / "sites.toml"
    original_text = f"# A comment\n[sites.paris]\n[sites.tokyo]\n{links}"
    path.write_text(original_text)
    measured_mbps = fedopt.calibrate_sites("sites.toml", client, seconds=0.02)
    bandwidths = read_topology("sites.toml").network.bandwidths
    stored_mbps = {link: bytes_per_second / 125_000 for link, bytes_per_second in bandwidths.items()}
    assert stored_mbps == pytest.approx(measured_mbps)
    assert path.read_text().startswith(original_text)
