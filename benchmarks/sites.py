"""Measures distributed plans on three sites with bandwidth-limited links. Requires root and iproute2.

`joins` compares the predicted and measured times of TPC-H joins, and other site placement strategies.
`edge` replays a stream from every site, with and without aggregation before the transfer.
"""

import argparse
import itertools
import json
import logging
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
from harness import check_results, format_ratio, generate_smart_plugs, print_header, print_row
from namespaces import CLIENT_NAMESPACE, SCHEDULER_ADDRESS, build_namespace_command, start_cluster

import fedopt

STREAM_SECONDS = 1_800
STREAM_ROWS_PER_SECOND = 2_400_000
LINK_MBPS = {("paris", "tokyo"): 80, ("paris", "lima"): 100, ("tokyo", "lima"): 40}
TABLES_BY_SITE = {
    "paris": ("orders", "customer"),
    "tokyo": ("lineitem",),
    "lima": ("part", "partsupp", "supplier", "nation", "region"),
}
REVENUE = "l_extendedprice * (1 - l_discount)"
SALES = "lineitem JOIN orders ON l_orderkey = o_orderkey JOIN customer ON o_custkey = c_custkey"
JOIN_SUPPLIER = (
    "JOIN supplier ON l_suppkey = s_suppkey JOIN nation seller ON s_nationkey = seller.n_nationkey"
)
JOIN_BUYER = "JOIN nation buyer ON c_nationkey = buyer.n_nationkey"
TPCH_QUERIES = {
    "Q3": f"""SELECT l_orderkey, o_orderdate::TIMESTAMP AS day, sum({REVENUE}) AS revenue FROM {SALES}
        WHERE c_mktsegment = 'BUILDING' AND o_orderdate < DATE '1995-03-15' AND l_shipdate > DATE '1995-03-15'
        GROUP BY l_orderkey, o_orderdate ORDER BY revenue DESC, day LIMIT 10""",
    "Q5": f"""SELECT n_name, sum({REVENUE}) AS revenue FROM {SALES} {JOIN_SUPPLIER}
        JOIN region ON n_regionkey = r_regionkey
        WHERE c_nationkey = s_nationkey AND r_name = 'ASIA' AND year(o_orderdate) = 1994 GROUP BY ALL""",
    "Q7": f"""SELECT seller.n_name AS seller, buyer.n_name AS buyer, year(l_shipdate) AS y,
        sum({REVENUE}) AS revenue
        FROM {SALES} {JOIN_SUPPLIER} {JOIN_BUYER} WHERE seller.n_name IN ('FRANCE', 'GERMANY')
        AND buyer.n_name IN ('FRANCE', 'GERMANY') AND seller.n_name <> buyer.n_name
        AND year(l_shipdate) BETWEEN 1995 AND 1996 GROUP BY ALL""",
    "Q8": f"""SELECT year(o_orderdate) AS y,
        sum(if(seller.n_name = 'BRAZIL', {REVENUE}, 0)) / sum({REVENUE}) AS share
        FROM {SALES} {JOIN_SUPPLIER} {JOIN_BUYER} JOIN region ON buyer.n_regionkey = r_regionkey
        JOIN part ON l_partkey = p_partkey WHERE r_name = 'AMERICA' AND p_type = 'ECONOMY ANODIZED STEEL'
        AND year(o_orderdate) BETWEEN 1995 AND 1996 GROUP BY ALL""",
    "Q9": f"""SELECT n_name, year(o_orderdate) AS y, sum({REVENUE} - ps_supplycost * l_quantity) AS profit
        FROM lineitem JOIN orders ON l_orderkey = o_orderkey {JOIN_SUPPLIER}
        JOIN part ON l_partkey = p_partkey
        JOIN partsupp ON ps_partkey = l_partkey AND ps_suppkey = l_suppkey WHERE p_name LIKE '%green%'
        GROUP BY ALL""",
    "Q10": f"""SELECT c_custkey, c_name, c_acctbal, n_name, c_address, c_phone, c_comment,
        sum({REVENUE}) AS revenue FROM {SALES} {JOIN_BUYER} WHERE l_returnflag = 'R'
        AND o_orderdate >= DATE '1993-10-01' AND o_orderdate < DATE '1994-01-01'
        GROUP BY ALL ORDER BY revenue DESC LIMIT 20""",
    "Q12": """SELECT l_shipmode, sum((o_orderpriority < '3')::INT) AS urgent, count(*) AS lines
        FROM lineitem JOIN orders ON l_orderkey = o_orderkey WHERE l_shipmode IN ('MAIL', 'SHIP')
        AND l_shipdate < l_commitdate AND l_commitdate < l_receiptdate AND year(l_receiptdate) = 1994
        GROUP BY ALL""",
    "Q14": f"""SELECT 100 * sum(if(p_type LIKE 'PROMO%', {REVENUE}, 0)) / sum({REVENUE}) AS promoted
        FROM lineitem JOIN part ON l_partkey = p_partkey
        WHERE l_shipdate >= DATE '1995-09-01' AND l_shipdate < DATE '1995-10-01'""",
}
STREAMING_QUERY = """SELECT window_end, house_id, avg(value) AS watts
    FROM TUMBLE(plugs, ts, INTERVAL 1 MINUTE) WHERE property = 1 GROUP BY ALL"""


class DistributedRun(NamedTuple):
    planning_seconds: float
    predicted_seconds: float
    measured_seconds: float


def calibrate_links(directory: Path) -> Path:
    """Write a sites file in `directory`, calibrate its links, and return its path."""
    lines = ['home = "paris"']
    for site, table_names in TABLES_BY_SITE.items():
        lines.append(f"[sites.{site}.tables]")
        lines += [f'{name} = "{name}.parquet"' for name in table_names]
        lines.append(f'plugs = "plugs-{site}.parquet"')
    sites_path = directory / "sites.toml"
    sites_path.write_text("\n".join(lines) + "\n")
    measured_mbps = fedopt.calibrate_sites(sites_path, SCHEDULER_ADDRESS)
    print_header("Link", "Limit, Mbit/s", "Measured, each way")
    for (left, right), mbps in LINK_MBPS.items():
        print_row(
            f"{left} – {right}", mbps, f"{measured_mbps[left, right]:g}, {measured_mbps[right, left]:g}"
        )
    return sites_path


def report_joins(directory: Path, sites_path: Path, strategies: list[str]) -> None:
    """Run each TPC-H query once under each of `strategies` and under `auto`, and check it against DuckDB."""
    connection = duckdb.connect()
    for name in itertools.chain.from_iterable(TABLES_BY_SITE.values()):
        connection.read_parquet(str(directory / f"{name}.parquet")).create_view(name)
    plan_query = partial(fedopt.optimize, sites=sites_path, cluster=SCHEDULER_ADDRESS)
    plan_query(TPCH_QUERIES["Q14"]).execute().run()  # The warm-up makes the workers import fedopt.

    def run_query(sql: str, strategy: str, expected: pa.Table) -> DistributedRun:
        start_time = time.perf_counter()
        plan = plan_query(sql, siting=strategy)
        planned_time = time.perf_counter()
        check_results(plan.execute().to_arrow_table(), expected)
        return DistributedRun(
            planned_time - start_time, plan.cost.seconds, time.perf_counter() - planned_time
        )

    slowdowns = {strategy: [] for strategy in strategies}
    print_header("Query", "Planning, s", "Predicted, s", "Measured, s", "Predicted / measured", *strategies)
    for name, sql in TPCH_QUERIES.items():
        expected = connection.sql(sql).to_arrow_table()
        baseline_runs = {strategy: run_query(sql, strategy, expected) for strategy in strategies}
        run = run_query(sql, "auto", expected)
        cells = [f"{value:.2f}" for value in (*run, run.predicted_seconds / run.measured_seconds)]
        for strategy, baseline_run in baseline_runs.items():
            slowdown = baseline_run.measured_seconds / run.measured_seconds
            slowdowns[strategy].append(slowdown)
            cells.append(format_ratio(slowdown))
        print_row(name, *cells)
    means = [format_ratio(statistics.geometric_mean(values)) for values in slowdowns.values()]
    print_row("Geometric mean", "", "", "", "", *means)


def report_edge_aggregation(sites_path: Path) -> None:
    print_header("Plan", "Predicted load", "Peak link utilization", "Rate achieved", "Seconds")
    rates = {"plugs": STREAM_ROWS_PER_SECOND}
    for label, strategy in (("Raw rows transferred", "central"), ("Chosen", "auto")):
        plan = fedopt.optimize(
            STREAMING_QUERY, sites=sites_path, cluster=SCHEDULER_ADDRESS, rates=rates, siting=strategy
        )
        max_utilization = max(link["utilization"] for link in json.loads(plan.to_json())["links"])
        stats = plan.execute(paced=True).run()
        achieved_rate = sum(input_stats.rate for input_stats in stats.inputs.values())
        print_row(
            label,
            f"{plan.cost.load:.2f}",
            f"{max_utilization:.3g}",
            f"{achieved_rate / STREAM_ROWS_PER_SECOND:.0%}",
            f"{stats.seconds:.1f}",
        )


def run_in_cluster(directory: Path) -> int:
    """Start the cluster, run this script again in the client's namespace, and return its exit code."""
    readings = generate_smart_plugs(STREAM_SECONDS)
    for site in TABLES_BY_SITE:
        pq.write_table(readings, directory / f"plugs-{site}.parquet")
    with start_cluster(LINK_MBPS, directory):
        time.sleep(5)  # The workers need this time to register with the scheduler.
        command = build_namespace_command(CLIENT_NAMESPACE, sys.executable, *sys.argv, "--in-namespace")
        return subprocess.run(command).returncode


def main() -> None:
    experiments = ["joins", "edge"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="output of `tpcgen-cli tpch parquet -s 1`")
    parser.add_argument("--parts", dest="experiments", nargs="+", choices=experiments, default=experiments)
    parser.add_argument("--sitings", nargs="*", default=["blind", "bytes"], help="strategies to compare with")
    parser.add_argument("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.in_namespace:
        sys.exit(run_in_cluster(arguments.directory))
    logging.disable(logging.WARNING)
    sites_path = calibrate_links(arguments.directory)
    if "joins" in arguments.experiments:
        report_joins(arguments.directory, sites_path, arguments.sitings)
    if "edge" in arguments.experiments:
        report_edge_aggregation(sites_path)


if __name__ == "__main__":
    main()
