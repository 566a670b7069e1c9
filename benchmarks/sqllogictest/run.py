"""Compares fedopt with DuckDB on the queries of DuckDB's sqllogictest suite.

    python benchmarks/sqllogictest/run.py DUCKDB/test/sql --cache cases.pickle --output all.jsonl
    python benchmarks/sqllogictest/run.py DUCKDB/test/sql --cache cases.pickle --rerun all.jsonl

Each table that a query reads is passed to fedopt as a live input of 1 to 3 rows per batch.
One JSON record per query is written to --output. The counts are printed last.
A `wrong` result differs from DuckDB's. It is marked `matches_suite` if it is what the test file records.
"""

import argparse
import collections
import contextlib
import json
import pickle
import re
from pathlib import Path

from cases import sample_cases
from comparison import compile_kernels, compute_expected, run_case
from worker import Worker

SUBDIRECTORIES = [
    *("aggregate", "join", "subquery", "window", "setops", "cte", "order", "limit", "topn", "filter"),
    *("projection", "pivot", "types", "function", "cast", "collate"),
]
PLACEMENTS = ("auto", "spe")
MISMATCHES = ("name_mismatch", "type_mismatch")


def load_cases(suite_directory, cache_path):
    if cache_path and cache_path.exists():
        return pickle.loads(cache_path.read_bytes())
    cases = sample_cases([suite_directory / name for name in SUBDIRECTORIES])
    if cache_path and cases:
        cache_path.write_bytes(pickle.dumps(cases))
    return cases


def has_failed(run):
    """Return whether `run` differs from DuckDB. A refused ORDER BY is judged by its retry with a LIMIT."""
    run = run.get("retry", run)
    return run["status"] != "equal" or any(mismatch in run for mismatch in MISMATCHES)


def read_failures(path):
    """Return (source, sql) of the cases that failed in the output file `path`."""
    records = map(json.loads, path.read_text().splitlines())
    return {
        (record["source"], record["sql"])
        for record in records
        if any(has_failed(record[placement]) for placement in PLACEMENTS)
    }


def select_cases(cases, arguments):
    """Return (index, case) for the cases that the command-line `arguments` select."""
    selected = [(index, case) for index, case in enumerate(cases) if arguments.match.search(case["source"])]
    if arguments.rerun:
        failures = read_failures(arguments.rerun)
        selected = [(index, case) for index, case in selected if (case["source"], case["sql"]) in failures]
    return selected[: arguments.limit]


def run_cases(cases, timeout_seconds):
    """Yield a record for each of the (index, case) pairs for which DuckDB gives a result."""
    worker = Worker(compile_kernels)
    try:
        for index, case in cases:
            expected = worker.call_function(compute_expected, (case,), timeout_seconds)
            if expected["status"] != "ok":
                continue
            record = {"index": index, "source": case["source"], "sql": case["sql"]}
            for placement in PLACEMENTS:
                run_arguments = (case, expected["table"], placement)
                record[placement] = worker.call_function(run_case, run_arguments, timeout_seconds)
            yield record
    finally:
        worker.stop_process()


def format_counts(labels):
    return " ".join(f"{label}={count}" for label, count in collections.Counter(labels).most_common())


def print_counts(records):
    for placement in PLACEMENTS:
        runs = [record[placement] for record in records]
        final_runs = [run.get("retry", run) for run in runs]
        retry_statuses = [run["retry"]["status"] for run in runs if "retry" in run]
        flags = ("matches_suite", *MISMATCHES, "reevaluates_everything", "reevaluates_by")
        print(f"{placement}: queries={len(runs)}", format_counts(run["status"] for run in runs))
        print(f"{placement}: retried_with_limit", format_counts(retry_statuses))
        print(f"{placement}:", format_counts(flag for run in final_runs for flag in flags if run.get(flag)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suite_directory", type=Path, help="test/sql in a checkout of duckdb/duckdb")
    parser.add_argument("--cache", type=Path, help="pickle file of collected cases; created if missing")
    parser.add_argument("--output", type=Path, help="JSON Lines file for the records")
    parser.add_argument("--rerun", type=Path, help="run only the cases that failed in this earlier output")
    parser.add_argument("--match", type=re.compile, default="", help="regular expression for FILE:LINE")
    parser.add_argument("--limit", type=int, help="maximum number of queries")
    parser.add_argument("--timeout", type=float, default=60, help="timeout per query, in seconds")
    arguments = parser.parse_args()
    all_cases = load_cases(arguments.suite_directory, arguments.cache)
    if not all_cases:
        parser.error(f"{arguments.suite_directory} has no sqllogictest queries.")
    cases = select_cases(all_cases, arguments)
    records = []
    with arguments.output.open("w", buffering=1) if arguments.output else contextlib.nullcontext() as output:
        for record in run_cases(cases, arguments.timeout):
            records.append(record)
            if output:
                output.write(json.dumps(record) + "\n")
    print(f"candidates={len(cases)} skipped_without_reference={len(cases) - len(records)}")
    print_counts(records)


if __name__ == "__main__":
    main()
