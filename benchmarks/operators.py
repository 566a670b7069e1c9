"""Measures the throughput of each streaming operator on 4 M rows, against DuckDB given all rows at once.

Each case runs with 1,000 integer keys and then with 1 M string keys. Arguments select cases by name.
"""

from harness import compare_with_duckdb, print_header, print_row, select_cases
from operator_cases import CASES, generate_streams

ROW_COUNT = 4_000_000


def main() -> None:
    integer_inputs = generate_streams(ROW_COUNT)
    string_inputs = generate_streams(ROW_COUNT, key_count=1_000_000, has_string_keys=True)
    integer_headers = ("DuckDB, M rows/s", "Chosen plan", "All in DuckDB")
    print_header("Operator", *integer_headers, "1 M string keys: DuckDB", "Chosen plan")
    for name, case in select_cases(CASES).items():
        integer_cells = compare_with_duckdb(case, integer_inputs, ROW_COUNT, placements=("auto", "db"))
        string_cells = compare_with_duckdb(case, string_inputs, ROW_COUNT, placements=("auto",))
        print_row(name, *integer_cells, *string_cells)


if __name__ == "__main__":
    main()
