"""Measures the throughput of application queries on 5 M rows a stream, against DuckDB given all rows at once.

Arguments select cases by name.
"""

import fresh_cases
import user_cases
from harness import PLACEMENT_HEADERS, compare_with_duckdb, print_header, print_row, select_cases
from user_data import generate_inputs

ROW_COUNT = 5_000_000


def main() -> None:
    inputs = generate_inputs(ROW_COUNT)
    print_header("Query", "DuckDB, M rows/s", *PLACEMENT_HEADERS)
    for name, case in select_cases(user_cases.CASES | fresh_cases.CASES).items():
        print_row(name.replace("_", " ").capitalize(), *compare_with_duckdb(case, inputs, ROW_COUNT))


if __name__ == "__main__":
    main()
