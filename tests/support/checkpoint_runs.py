"""Inputs and outputs of runs that checkpoint to the directory `state` in the working directory."""

from pathlib import Path

import duckdb

from support.live_runs import TUMBLING_SUMS_SQL, declare_table, format_results, to_json_lines

CHECKPOINT_PATH = Path("state/fedopt-checkpoint.zip")
KEEP_OPEN_OPTIONS = {"checkpoint": "state", "keep_open": True}
"""Options for `execute` that leave the open windows in the checkpoint at the end of the input."""
DECLARED_SUMS_SQL = declare_table() + TUMBLING_SUMS_SQL


def build_tailing_query(path, query=TUMBLING_SUMS_SQL):
    """Return a script that runs `query` over the table `t`, which tails the file or directory `path`."""
    return declare_table(path=path, follow=True) + query


def append_rows(path, rows_text):
    """Append `rows_text`, in the notation of `support.live_runs`, to `path` as JSON Lines. Return `path`.

    The file and its directory are created if necessary.
    """
    Path(path).parent.mkdir(exist_ok=True)
    with Path(path).open("a") as file:
        file.write(to_json_lines(rows_text))
    return path


def read_results(path):
    """Return the results in the file or glob `path`, in the notation of `support.live_runs`."""
    with duckdb.connect() as connection:
        return format_results(connection.sql(f"FROM '{path}'").to_arrow_table().to_pylist())
