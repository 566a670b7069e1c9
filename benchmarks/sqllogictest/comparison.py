"""Runs one query in DuckDB and in fedopt, and compares the results as bags of rows."""

import collections
import functools
import logging
import random
import re
import time
import traceback

import duckdb
import pyarrow as pa
from recorded import matches_recorded_rows

import fedopt

MAX_RESULT_ROWS = 5000
FLOAT_PATTERN = re.compile(r"-?\d+(?:\.\d+)?e[-+]?\d+|-?\d+\.\d+")
# DuckDB's Arrow export changes the values of these types. Quoted text is matched only to be skipped.
LOSSY_TYPE_PATTERN = re.compile(r"""("[^"]*"|'[^']*')|\b(?:BIT|UHUGEINT|TIME WITH TIME ZONE)\b""")


def open_connection():
    """Return an in-memory connection with file access and extension loading disabled."""
    connection = duckdb.connect(
        config={
            "threads": 1,
            "memory_limit": "2GB",
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "enable_external_access": False,
        }
    )
    connection.execute("SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false")
    return connection


def quote_identifier(name):
    return '"' + name.replace('"', '""') + '"'


class ArrowStream:
    """Exposes `table` only through the Arrow C stream, which disables filter pushdown into pyarrow."""

    def __init__(self, table):
        self.table = table

    def __arrow_c_stream__(self, requested_schema=None):
        return self.table.__arrow_c_stream__(requested_schema)


def build_bag(connection, table, has_diff=False):
    """Return (Counter of rows cast to VARCHAR, DuckDB column types). `has_diff` sums the last column."""
    weights = table.column(table.num_columns - 1).to_pylist() if has_diff else [1] * table.num_rows
    column_count = table.num_columns - 1 if has_diff else table.num_columns
    # Field metadata identifies VARIANT and GEOMETRY, whose equal values can have different bytes.
    schema = pa.schema(table.field(index).with_name(f"c{index}") for index in range(column_count))
    table = pa.table(table.columns[:column_count], schema=schema)
    connection.register("bag_input", ArrowStream(table))
    types = [str(column_type) for column_type in connection.sql("FROM bag_input").types]
    rows = connection.sql("SELECT COLUMNS(*)::VARCHAR FROM bag_input").fetchall()
    connection.unregister("bag_input")
    bag = collections.Counter()
    for row, weight in zip(rows, weights, strict=True):
        bag[row] += weight
    return collections.Counter({row: count for row, count in bag.items() if count}), types


def round_floats(bag, types, digit_count):
    """Round the values of FLOAT and DOUBLE columns of `bag` to `digit_count` significant digits."""

    def round_match(match):
        value = float(match[0])
        return "0" if abs(value) < 1e-13 else f"{value:.{digit_count}g}"

    is_float = ["DOUBLE" in name or "FLOAT" in name for name in types]
    rounded = collections.Counter()
    for row, count in bag.items():
        key = tuple(
            FLOAT_PATTERN.sub(round_match, value) if flag and value else value
            for value, flag in zip(row, is_float, strict=True)
        )
        rounded[key] += count
    return rounded


def are_bags_equal(expected, actual, types):
    if expected == actual:
        return True
    if any(count < 0 or len(row) != len(types) for row, count in actual.items()):
        return False
    precisions = (9, 8, 5) if any("FLOAT" in name for name in types) else (10, 9, 8)
    return any(round_floats(expected, types, n) == round_floats(actual, types, n) for n in precisions)


def format_bag(bag, row_limit=6):
    return str(sorted(bag.items(), key=str)[:row_limit])[:600]


def run_fedopt(connection, sql, inputs, expected_table, source=None, **options):
    """Run `sql` in fedopt and return a record whose `status` classifies it against `expected_table`."""
    logging.getLogger("fedopt").setLevel(logging.ERROR)
    record = {"phase": "plan"}
    start_time = time.perf_counter()
    try:
        plan = fedopt.optimize(sql, inputs, workers=1, **options)
        record["planning_seconds"] = round(time.perf_counter() - start_time, 3)
        record["phase"] = "explain"
        plan_text = " ".join(str(plan).split())
        record["reevaluates_everything"] = "re-evaluates everything" in plan_text
        record["reevaluates_by"] = "re-evaluates by" in plan_text
        record["phase"] = "execute"
        result = plan.execute()
        actual_table = pa.Table.from_batches(list(result), result.schema)
        has_diff = result.gives_changes
    except fedopt.Error as error:
        return record | {"status": "refused", "error": f"{type(error).__name__}: {error}"[:600]}
    except Exception as error:
        return record | {
            "status": "internal_error",
            "error": f"{type(error).__name__}: {error}"[:600],
            "traceback": traceback.format_exc()[-1500:],
        }
    record["total_seconds"] = round(time.perf_counter() - start_time, 3)
    expected, expected_types = build_bag(connection, expected_table)
    try:
        actual, actual_types = build_bag(connection, actual_table, has_diff)
    except Exception as error:
        return record | {"status": "wrong", "error": f"Cannot read the result: {error}"[:600]}
    actual_names = actual_table.column_names[: len(actual_types)]
    if actual_names != expected_table.column_names:
        record["name_mismatch"] = [expected_table.column_names, actual_names]
    if actual_types != expected_types:
        record["type_mismatch"] = [expected_types, actual_types]
    if are_bags_equal(expected, actual, expected_types):
        return record | {"status": "equal"}
    return record | {
        "status": "wrong",
        "matches_suite": bool(source) and matches_recorded_rows(source, actual),
        "expected": format_bag(expected - actual),
        "actual": format_bag({row: n for row, n in actual.items() if n != expected.get(row)}),
    }


def serialize_table(table):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


@functools.cache
def get_connection():
    return open_connection()


def load_tables(case):
    return {
        name: pa.ipc.open_stream(data).read_all().combine_chunks() for name, data in case["tables"].items()
    }


def run_duckdb(sql, tables):
    """Run `sql` over `tables` in a transaction that is rolled back."""
    with get_connection().cursor() as cursor:
        cursor.execute("BEGIN")
        for name, table in tables.items():
            cursor.register("import_source", ArrowStream(table))
            cursor.execute(f"CREATE TABLE {quote_identifier(name)} AS FROM import_source")
        return export_result(cursor.sql(sql))


def export_result(relation):
    """Return the rows of `relation`, with the types in LOSSY_TYPE_PATTERN as text, as fedopt gives them."""
    types = [str(column_type) for column_type in relation.types]
    text_types = [LOSSY_TYPE_PATTERN.sub(lambda match: match[1] or "VARCHAR", name) for name in types]
    if text_types == types:
        return relation.to_arrow_table()
    values = [
        f"#{number}" if text_type == name else f"CAST(#{number} AS {text_type})"
        for number, (name, text_type) in enumerate(zip(types, text_types, strict=True), 1)
    ]
    return relation.project(", ".join(values)).to_arrow_table().rename_columns(relation.columns)


def compute_expected(case):
    try:
        table = run_duckdb(case["sql"], load_tables(case))
        build_bag(get_connection(), table.slice(0, MAX_RESULT_ROWS))
    except Exception as error:
        if "invalidated" in str(error):
            get_connection.cache_clear()
        return {"status": "duckdb_error"}
    if table.num_rows > MAX_RESULT_ROWS:
        return {"status": "result_too_large"}
    return {"status": "ok", "table": serialize_table(table)}


def is_order_dependent(case, expected_table):
    """Return whether DuckDB's own result changes when the input rows are permuted."""
    expected, types = build_bag(get_connection(), expected_table)
    for seed in range(4):
        tables = load_tables(case)
        for name, table in tables.items():
            indices = list(range(table.num_rows))[::-1]
            if seed:
                random.Random(seed).shuffle(indices)
            if indices:
                tables[name] = pa.concat_tables([table.slice(index, 1) for index in indices])
        actual, _ = build_bag(get_connection(), run_duckdb(case["sql"], tables))
        if not are_bags_equal(expected, actual, types):
            return True
    return False


def split_table(table, generator):
    """Return record batches of 1 to 3 rows, or one empty batch if `table` has no rows."""
    if not table.num_rows:
        return [pa.record_batch([pa.nulls(0, field.type) for field in table.schema], schema=table.schema)]
    batches = []
    offset = 0
    while offset < table.num_rows:
        row_count = generator.randint(1, 3)
        batches += table.slice(offset, row_count).to_batches()
        offset += row_count
    return batches


def run_case(case, expected_data, placement):
    """Run one case. A refused ORDER BY is run again with a LIMIT, and that record is stored as `retry`."""
    expected_table = pa.ipc.open_stream(expected_data).read_all()
    record = run_query(case, case["sql"], expected_table, placement)
    if "cannot all be sorted" in record.get("error", ""):
        record["status"] = "refused_order_by"
        record["retry"] = run_query(case, case["sql"] + "\nLIMIT 10000", expected_table, placement)
    return record


def run_query(case, sql, expected_table, placement):
    generator = random.Random(case["sql"])
    inputs = {name: iter(split_table(table, generator)) for name, table in load_tables(case).items()}
    record = run_fedopt(
        get_connection(), sql, inputs, expected_table, case["source"], placement=placement, batch_rows=3
    )
    if record["status"] == "wrong" and "error" not in record and is_order_dependent(case, expected_table):
        record["status"] = "order_dependent"
    return record


def compile_kernels():
    """Run a join, an aggregate and a top-N so that JIT compilation does not count against timeouts."""
    table = pa.table({"k": [1, 2], "s": ["a", "b"], "v": [1.5, 2.5]})
    sql = """
        SELECT a.s, min(b.v), sum(b.v), count(DISTINCT b.k) FROM t a JOIN t b USING (k)
        GROUP BY 1 ORDER BY 2 LIMIT 1
    """
    return run_fedopt(open_connection(), sql, {"t": iter(table.to_batches())}, table, placement="spe")
