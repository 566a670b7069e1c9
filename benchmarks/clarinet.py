"""Simulates batches of TPC-DS joins on ten sites, and compares the site placement strategies.

Each batch draws its queries, table locations and link bandwidths at random. The metric is the predicted mean
completion time of a batch's queries. No query is executed.
"""

import argparse
import itertools
import re
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import duckdb
import numpy as np
from harness import format_ratio, print_header, print_row

import fedopt

QUERIES_PER_BATCH = 12
SITES = [f"site{number}" for number in range(10)]
BASELINE_STRATEGIES = ("blind", "bytes", "placement", "central")
FACT_TABLES = ("store_sales", "store_returns", "catalog_sales", "catalog_returns", "web_sales", "inventory")
STORE_SALES = "store_sales JOIN date_dim ON ss_sold_date_sk = d_date_sk"
CATALOG_SALES = "catalog_sales JOIN date_dim ON cs_sold_date_sk = d_date_sk"
WEB_SALES = "web_sales JOIN date_dim ON ws_sold_date_sk = d_date_sk"
INVENTORY = "inventory JOIN date_dim ON inv_date_sk = d_date_sk"
ITEM_SALES = f"{STORE_SALES} JOIN item ON ss_item_sk = i_item_sk"
JOIN_STORE = "JOIN store ON ss_store_sk = s_store_sk"
JOIN_ADDRESS = (
    "JOIN customer ON {} = c_customer_sk JOIN customer_address ON c_current_addr_sk = ca_address_sk"
)
JOIN_DEMOGRAPHICS = "JOIN customer_demographics ON {} = cd_demo_sk"
JOIN_HOUSEHOLD = "JOIN household_demographics ON ss_hdemo_sk = hd_demo_sk"
JOIN_RETURNS = "JOIN store_returns ON ss_item_sk = sr_item_sk AND ss_ticket_number = sr_ticket_number"
JOIN_REPURCHASES = "JOIN catalog_sales ON sr_customer_sk = cs_bill_customer_sk AND sr_item_sk = cs_item_sk"
STUDENT_FILTER = (
    "cd_gender = 'M' AND cd_marital_status = 'S' AND cd_education_status = 'College' AND d_year = 2000"
)


class JoinQuery(NamedTuple):
    """The clauses of a query that returns the 100 groups with the largest sum."""

    group_keys: str
    summand: str
    from_clause: str
    where_clause: str


class TableSummary(NamedTuple):
    """The CREATE TABLE statement, row count and `statistics` entry of one table."""

    declaration: str
    row_count: int
    statistics: dict[str, dict[str, float]]


# Each query is modelled on the TPC-DS query with its number.
QUERIES = {
    3: JoinQuery("d_year, i_brand", "ss_ext_sales_price", ITEM_SALES, "i_manufact_id = 128 AND d_moy = 11"),
    7: JoinQuery(
        "i_item_id",
        "ss_list_price",
        f"{ITEM_SALES} {JOIN_DEMOGRAPHICS.format('ss_cdemo_sk')}",
        STUDENT_FILTER,
    ),
    15: JoinQuery(
        "ca_zip",
        "cs_sales_price",
        f"{CATALOG_SALES} {JOIN_ADDRESS.format('cs_bill_customer_sk')}",
        "d_qoy = 2 AND d_year = 2001",
    ),
    17: JoinQuery(
        "i_item_id, s_state",
        "ss_quantity + cs_quantity",
        f"{ITEM_SALES} {JOIN_STORE} {JOIN_RETURNS} {JOIN_REPURCHASES}",
        "d_quarter_name = '2001Q1'",
    ),
    19: JoinQuery(
        "i_brand",
        "ss_ext_sales_price",
        f"{ITEM_SALES} {JOIN_STORE} {JOIN_ADDRESS.format('ss_customer_sk')}",
        "i_manager_id = 8 AND d_year = 1998",
    ),
    22: JoinQuery(
        "i_product_name",
        "inv_quantity_on_hand",
        f"{INVENTORY} JOIN item ON inv_item_sk = i_item_sk",
        "d_year = 2000",
    ),
    24: JoinQuery(
        "c_last_name, s_store_name",
        "ss_net_paid",
        f"{ITEM_SALES} {JOIN_STORE} {JOIN_RETURNS} {JOIN_ADDRESS.format('ss_customer_sk')}",
        "s_market_id = 8",
    ),
    26: JoinQuery(
        "i_item_id",
        "cs_list_price",
        f"{CATALOG_SALES} JOIN item ON cs_item_sk = i_item_sk {JOIN_DEMOGRAPHICS.format('cs_bill_cdemo_sk')}",
        STUDENT_FILTER,
    ),
    40: JoinQuery(
        "cs_warehouse_sk, i_item_id",
        "cs_sales_price - cr_refunded_cash",
        f"{CATALOG_SALES} JOIN item ON cs_item_sk = i_item_sk"
        " JOIN catalog_returns ON cs_order_number = cr_order_number AND cs_item_sk = cr_item_sk",
        "d_year = 2000",
    ),
    43: JoinQuery(
        "s_store_name, d_day_name", "ss_sales_price", f"{STORE_SALES} {JOIN_STORE}", "d_year = 2000"
    ),
    45: JoinQuery(
        "ca_zip, ca_city",
        "ws_sales_price",
        f"{WEB_SALES} {JOIN_ADDRESS.format('ws_bill_customer_sk')}",
        "d_qoy = 2 AND d_year = 2001",
    ),
    46: JoinQuery(
        "c_last_name, ca_city",
        "ss_net_profit",
        f"{STORE_SALES} {JOIN_STORE} {JOIN_HOUSEHOLD} {JOIN_ADDRESS.format('ss_customer_sk')}",
        "hd_dep_count = 4 AND d_dow = 6",
    ),
    50: JoinQuery(
        "s_store_name",
        "sr_returned_date_sk - ss_sold_date_sk",
        f"{STORE_SALES} {JOIN_STORE} {JOIN_RETURNS}",
        "d_year = 2001",
    ),
    72: JoinQuery(
        "cs_item_sk, d_week_seq",
        "inv_quantity_on_hand",
        f"{CATALOG_SALES} JOIN inventory ON cs_item_sk = inv_item_sk AND inv_date_sk = d_date_sk"
        f" {JOIN_DEMOGRAPHICS.format('cs_bill_cdemo_sk')}",
        "cd_marital_status = 'D' AND d_year = 1999",
    ),
    93: JoinQuery(
        "ss_customer_sk",
        "ss_quantity - sr_return_quantity",
        f"store_sales {JOIN_RETURNS}",
        "sr_reason_sk = 28",
    ),
    98: JoinQuery(
        "i_item_id, i_class",
        "ss_ext_sales_price",
        ITEM_SALES,
        "i_category = 'Books' AND d_year = 1999 AND d_moy = 2",
    ),
}


def summarize_table(path: Path, identifiers: set[str], conditions: set[str]) -> TableSummary:
    """Compute exact statistics of the Parquet file `path`, for its columns among `identifiers`."""
    relation = duckdb.read_parquet(str(path))
    column_types = dict(zip(relation.columns, relation.types, strict=True))
    columns = [name for name in column_types if name in identifiers]
    table_conditions = [condition for condition in conditions if condition.split()[0] in columns]
    aggregates = ["count(*)"]
    aggregates += [f"count(DISTINCT {name})" for name in columns]
    aggregates += [f"count_if({condition}) / count(*)" for condition in table_conditions]
    row_count, *values = relation.aggregate(", ".join(aggregates)).fetchall()[0]
    table_statistics = {
        "distinct": dict(zip(columns, values[: len(columns)], strict=True)),
        "selectivity": dict(zip(table_conditions, values[len(columns) :], strict=True)),
    }
    definitions = ", ".join(f"{name} {column_types[name]}" for name in columns)
    return TableSummary(f"CREATE TABLE {path.stem} ({definitions});", row_count, table_statistics)


def summarize_tables(directory: Path) -> dict[str, TableSummary]:
    """Return a summary of each table in `directory` that QUERIES read."""
    identifiers, conditions = set(), set()
    for query in QUERIES.values():
        identifiers.update(re.findall(r"\w+", " ".join(query)))
        conditions.update(query.where_clause.split(" AND "))
    paths = [path for path in directory.glob("*.parquet") if path.stem in identifiers]
    return {path.stem: summarize_table(path, identifiers, conditions) for path in paths}


def build_script(query: JoinQuery, tables: dict[str, TableSummary]) -> str:
    """Return the SQL of `query`, preceded by the declarations of its tables."""
    table_names = re.findall(r"(?:^|JOIN )(\w+)", query.from_clause)
    declarations = "".join(tables[name].declaration for name in table_names)
    return (
        f"{declarations}SELECT {query.group_keys}, sum({query.summand}) AS total FROM {query.from_clause}"
        f" WHERE {query.where_clause} GROUP BY ALL ORDER BY total DESC LIMIT 100"
    )


def draw_topology(rng: np.random.Generator, tables: dict[str, TableSummary]) -> dict[str, object]:
    """Return a random `sites` argument. A fact table is partitioned over five sites, any other is at one."""
    sites = {site: {"tables": {}} for site in SITES}
    for name in sorted(tables):
        fractions = rng.dirichlet(np.ones(5 if name in FACT_TABLES else 1))
        for site, fraction in zip(rng.permutation(SITES), fractions, strict=False):
            sites[site]["tables"][name] = {"rows": max(tables[name].row_count * fraction, 1)}
    links = [
        {"between": pair, "mbps": (5 * 12 ** rng.random(2)).tolist(), "ms": rng.uniform(20, 200)}
        for pair in itertools.combinations(SITES, 2)
    ]
    return {"sites": sites, "links": links}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="output of `tpcgen-cli tpcds parquet -s 10`")
    parser.add_argument("--batches", dest="batch_count", type=int, default=30)
    arguments = parser.parse_args()
    tables = summarize_tables(arguments.directory)
    table_statistics = {name: table.statistics for name, table in tables.items()}
    completion_seconds = {strategy: [] for strategy in ("auto", *BASELINE_STRATEGIES)}
    planning_seconds = []
    for seed in range(arguments.batch_count):
        rng = np.random.default_rng(seed)
        topology = draw_topology(rng, tables)
        query_numbers = rng.choice(list(QUERIES), QUERIES_PER_BATCH)
        scripts = [build_script(QUERIES[number], tables) for number in query_numbers]
        for strategy, durations in completion_seconds.items():
            start_time = time.perf_counter()
            workload = fedopt.optimize_workload(
                scripts, sites=topology, statistics=table_statistics, siting=strategy, workers=8
            )
            durations.append(workload.mean_seconds)
            if strategy == "auto":
                planning_seconds.append(time.perf_counter() - start_time)

    print_header("Strategy", "Mean completion, s", "Relative to auto", "Minimum", "Maximum")
    auto_durations = completion_seconds["auto"]
    for strategy, durations in completion_seconds.items():
        batch_ratios = np.divide(durations, auto_durations)
        ratios = (np.mean(durations) / np.mean(auto_durations), batch_ratios.min(), batch_ratios.max())
        print_row(strategy, f"{statistics.fmean(durations):.1f}", *map(format_ratio, ratios))
    print(
        f"\nPlanning a batch took {statistics.median(planning_seconds):.1f} s at the median,"
        f" and {max(planning_seconds):.1f} s at most."
    )


if __name__ == "__main__":
    main()
