"""Runs the SQL cases in `cases/*.txt`. A case is a `#` title, followed by sections that start with `--`.

-- input NAME [live]    CSV on one line, with spaces between rows and `|` between batches. A number in `ts` is
                        Unix time in seconds. `live` makes the input unbounded.
-- query                The SQL script.
-- plan                 The operators in topological order. Those that the SPE cannot run are in uppercase.
-- result               The expected rows in the input's format, without a header and in any order.
                        A changelog is materialized before the comparison.
-- error                A substring of the expected error message, in place of `plan` and `result`.
"""

import datetime as dt
import re
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import csv
from support.datasets import make_timestamps

import fedopt

UNIX_EPOCH = dt.datetime(1970, 1, 1)


def read_cases():
    """Yield each case as a pytest parameter that maps section headers to their text."""
    for path in sorted(Path(__file__).parent.glob("cases/*.txt")):
        for title, body in re.findall(r"^# (.*)\n((?:(?!# ).*\n)*)", path.read_text(), re.MULTILINE):
            sections = {}
            for section in re.split(r"^-- ", body, flags=re.MULTILINE)[1:]:
                header, _, text = section.partition("\n")
                sections[header] = text.strip()
            yield pytest.param(sections, id=f"{path.stem}: {title}")


def parse_table(text):
    csv_text = "\n".join(text.replace("|", " ").split())
    convert_options = csv.ConvertOptions(strings_can_be_null=True)
    table = csv.read_csv(pa.py_buffer(csv_text.encode()), convert_options=convert_options)
    if "ts" not in table.column_names or pa.types.is_timestamp(table["ts"].type):
        return table
    timestamps = make_timestamps(table["ts"].fill_null(0).to_numpy())
    timestamps = pa.array(timestamps.to_numpy(), mask=table["ts"].is_null().to_numpy())
    return table.set_column(table.column_names.index("ts"), "ts", timestamps)


def parse_batches(text):
    table = parse_table(text)
    row_counts = [len(batch_text.split()) for batch_text in text.split("|")]
    row_counts[0] -= 1  # The header is not a row.
    batches = []
    offset = 0
    for row_count in row_counts:
        batches.append(table.slice(offset, row_count).to_batches()[0])
        offset += row_count
    return batches


def format_value(value):
    """Return `value` as a `result` section writes it."""
    match value:
        case None:
            return ""
        case dt.datetime(tzinfo=None):
            return f"{(value - UNIX_EPOCH).total_seconds():g}"
        case dt.datetime():
            return value.isoformat(timespec="minutes")
        case float():
            return f"{value:g}"
        case _:
            return str(value).replace(" ", "")


def format_operators(plan):
    """Return the operators of `plan` as a `plan` section writes them."""
    names = []
    for operator in plan.operators:
        for step in operator.steps:
            name = step.rpartition("_")[0]
            names.append(name.upper() if operator.engine == "db" else name)
    return " ".join(names)


def count_formatted_rows(table):
    """Return the multiplicity of each row of `table`, with the weights in `_diff` summed."""
    weights = [1] * table.num_rows
    if table.column_names[-1] == "_diff":
        weights = table["_diff"].to_pylist()
        table = table.drop_columns("_diff")
    row_counts = Counter()
    for weight, *values in zip(weights, *(column.to_pylist() for column in table.columns), strict=True):
        row_counts[",".join(map(format_value, values))] += weight
    return row_counts


def plan_case(case, **options):
    inputs = {}
    for header, text in case.items():
        if header.startswith("input"):
            _, name, *flags = header.split()
            inputs[name] = iter(parse_batches(text)) if "live" in flags else parse_table(text)
    return fedopt.optimize(case["query"], inputs, **options)


@pytest.mark.parametrize("case", list(read_cases()))
def test_sql_case(case):
    if "error" in case:
        with pytest.raises(fedopt.Error, match=re.escape(case["error"])):
            plan_case(case).execute().run()
        return
    assert format_operators(plan_case(case, placement="spe")) == case["plan"]
    expected = Counter(case["result"].split())
    for placement, batch_rows in (("spe", 1), ("db", 1), ("spe", 100), ("db", 100)):
        table = plan_case(case, placement=placement, batch_rows=batch_rows).execute().to_arrow_table()
        assert count_formatted_rows(table) == expected, (placement, batch_rows)
