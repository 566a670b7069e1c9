"""Values of every type round-trip through every output format and file layout."""

import itertools
import random

import pyarrow as pa
import pytest

import fedopt
from fedopt.common.duckdb_connection import run_query

pytestmark = pytest.mark.usefixtures("working_directory")
EDGE_CASE_STRINGS = [
    "", " ", " a ", "NULL", "null", "NA", "\\N", "NaN", "1", "007", "1,5", "true", "2024-01-02",
    '"', '""', 'a"b', "\\", '\\"', 'a\\",b', "'", "#",
    "a;b", "a|b", "a\tb", "a\nb", "a\r\nb", "\r", "\n\n", "\ufeff", "\u2028", "a\0b",
    "[1, 2]", "{'a': 1}", '{"a": 1}', "a=b", "a/b", "..", "%41", "é", "🦆",
]  # fmt: skip
STRING_LITERALS = [f"decode(from_hex('{text.encode().hex()}'))" for text in EDGE_CASE_STRINGS]
VALUES = {
    "BOOLEAN": ["true", "false"],
    "TINYINT": ["-128", "127"],
    "SMALLINT": ["-32768", "32767"],
    "INTEGER": ["-2147483648", "2147483647", "0"],
    "BIGINT": [str(-(2**63)), str(2**63 - 1)],
    "HUGEINT": [f"'{-(10**38) + 1}'", f"'{10**38 - 1}'", "0"],
    "UTINYINT": ["0", "255"],
    "USMALLINT": ["0", "65535"],
    "UINTEGER": ["0", "4294967295"],
    "UBIGINT": ["0", str(2**64 - 1)],
    "UHUGEINT": ["0", f"'{2**128 - 1}'"],
    "BIGNUM": ["0", f"'{-(10**300) - 1}'"],
    "FLOAT": ["'nan'", "'-inf'", "'-0.0'", "0.1", "3.4028235e38", "1e-45"],
    "DOUBLE": ["'nan'", "'inf'", "'-0.0'", "0.1", "1.234", "1.7976931348623157e308", "5e-324"],
    "DECIMAL(4,3)": ["-9.999", "1.234", "0"],
    "DECIMAL(38,10)": [f"'{'9' * 28}.{'9' * 10}'", "-0.0000000001"],
    "DATE": ["'0001-01-01'", "'9999-12-31'", "'0044-03-15 (BC)'", "'12345-01-02'", "'infinity'"],
    "TIME": ["'00:00:00'", "'23:59:59.999999'"],
    "TIME_NS": ["'00:00:00'", "'23:59:59.999999999'"],
    "TIMETZ": ["'00:00:00+15:59'", "'12:00:00.5-02'"],
    "TIMESTAMP": ["'0001-01-01'", "'9999-12-31 23:59:59.999999'", "'-infinity'"],
    "TIMESTAMP_S": ["'1969-12-31 23:59:59'", "'9999-12-31 23:59:59'"],
    "TIMESTAMP_MS": ["'1969-12-31 23:59:59.999'", "'9999-12-31'"],
    "TIMESTAMP_NS": ["'1677-09-22 00:00:00.000000001'", "'2262-04-11 23:47:16.854775806'"],
    "TIMESTAMPTZ": ["'2024-01-02 03:00:00.000001+02'", "'0001-01-02 00:00:00+00'", "'infinity'"],
    "TIMESTAMPTZ_NS": ["'2024-01-02 03:00:00.123456789+02'"],
    "INTERVAL": ["'0 seconds'", "'14 months -3 days 1 microsecond'", "'-100000 hours'"],
    "UUID": ["'00000000-0000-0000-0000-000000000000'", "'ffffffff-ffff-ffff-ffff-ffffffffffff'"],
    "VARCHAR": STRING_LITERALS,
    "BLOB": ["''", r"'\x00\xFF\x5Cx41'", "'NULL'", r"'a,\x22\x0A'"],
    "BIT": ["'0'", "'00101010111'"],
    "ENUM('z', 'a b', 'NULL', '')": ["'z'", "'a b'", "'NULL'", "''"],
    "JSON": ["""'{"a":[1,null,"b"]}'""", """'"text"'""", "'1.5'"],
    "GEOMETRY": ["'POINT (1.5 -2)'", "'LINESTRING (0 0, 1 1)'", "'POLYGON EMPTY'"],
    "VARIANT": ["'1'", "'a\"b'", "1", "true", "{'a': [1, 2], 'b': 'c'}"],
    "UNION(n INTEGER, s VARCHAR)": ["union_value(n := 1)", "union_value(s := '1')", "union_value(s := '')"],
}
NESTED_TYPES = {
    "{}[]": "[{0}, {1}, NULL]",
    "{}[2]": "[{0}, {1}]",
    'STRUCT(a {0}, "b c" {0}[])': "{{'a': {0}, 'b c': []}}",
    "MAP(VARCHAR, {})": "MAP {{'k': {0}, 'a, b=': {1}}}",
}
ROW_COUNT = 8
FORMATS = ["csv", "jsonl", "parquet"]
PATHS = ["out.{}", "out.{}.gz", "parts/"]


def draw_value(generator, type_name):
    return f"CAST({generator.choice([*VALUES[type_name], 'NULL'])} AS {type_name})"


def build_scalar_column(type_name):
    """Return the type and SQL for each listed value."""
    return type_name, [f"CAST({value} AS {type_name})" for value in (*VALUES[type_name], "NULL")]


def draw_nested_column(generator, type_name):
    type_template, value_template = generator.choice(list(NESTED_TYPES.items()))
    nested_type = type_template.format(type_name)
    values = [
        value_template.format(draw_value(generator, type_name), draw_value(generator, type_name))
        for _ in range(ROW_COUNT)
    ]
    return nested_type, [f"CAST({value} AS {nested_type})" for value in (*values, "NULL")]


def check_round_trip(columns, file_format, path, partition_by=()):
    """Write `columns`, pairs of a type and SQL values, and assert that they read back as in DuckDB."""
    names = [f"c{index}" for index in range(len(columns))]
    row_count = max(len(values) for _, values in columns)
    # A short column is padded with its last value, which is NULL, so the last row has only NULLs.
    rows = []
    for row_index in range(row_count):
        rows.append(", ".join(values[min(row_index, len(values) - 1)] for _, values in columns))
    source = f"(VALUES ({'), ('.join(rows)})) AS source({', '.join(names)})"
    options = f"path = '{path.format(file_format)}', format = '{file_format}'"
    partitioning = f"PARTITIONED BY ({', '.join(partition_by)})" if partition_by else ""
    fedopt.optimize(
        f"CREATE TABLE o {partitioning} WITH ({options}); INSERT INTO o FROM {source}"
    ).execute().run()

    declarations = ", ".join(
        f"{name} {type_name}" for name, (type_name, _) in zip(names, columns, strict=True)
    )
    declaration = "" if file_format == "parquet" else f"({declarations})"
    # JSON shows a union's tag and a variant's quotes, and the cast shows all the rest.
    description = ", ".join(
        f"concat_ws('|', typeof({name}), {name}::VARCHAR, to_json({name}))" for name in names
    )
    sql = f"CREATE TABLE t {declaration} WITH ({options}); SELECT {description} FROM t"
    actual = pa.table(fedopt.optimize(sql).execute()).rename_columns(names)
    expected = run_query(f"SELECT {description} FROM {source}").rename_columns(names)
    if partition_by:
        sort_keys = [(name, "ascending") for name in names]
        actual, expected = actual.sort_by(sort_keys), expected.sort_by(sort_keys)
    assert actual.to_pydict() == expected.to_pydict()


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("file_format", FORMATS)
def test_table_of_all_types_round_trips(file_format, path):
    check_round_trip(list(map(build_scalar_column, VALUES)), file_format, path)


@pytest.mark.parametrize("type_name", VALUES)
def test_single_csv_column_round_trips(type_name):
    check_round_trip([build_scalar_column(type_name)], "csv", "out.{}")


@pytest.mark.parametrize("seed", range(8))
def test_csv_with_only_text_columns_round_trips(seed):
    generator = random.Random(seed)
    columns = [
        ("VARCHAR", [*(draw_value(generator, "VARCHAR") for _ in range(ROW_COUNT)), "NULL"])
        for _ in range(generator.randint(2, 3))
    ]
    check_round_trip(columns, "csv", "out.{}")


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("file_format", FORMATS)
def test_nested_columns_round_trip(file_format, seed):
    generator = random.Random(f"{file_format} {seed}")
    columns = [draw_nested_column(generator, type_name) for type_name in VALUES]
    check_round_trip(columns, file_format, generator.choice(PATHS))


@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize(
    "type_names", list(itertools.batched(VALUES, 6, strict=False)), ids=lambda names: names[0]
)
def test_partition_columns_round_trip(type_names, file_format):
    columns = list(map(build_scalar_column, ["INTEGER", *type_names]))
    check_round_trip(columns, file_format, "parts/", [f"c{index}" for index in range(1, len(columns))])


def test_parquet_preserves_the_types_inside_a_variant():
    values = ["DATE '2024-01-02'", "1.50", "'\\xFF'::BLOB", "NULL"]
    check_round_trip([("VARIANT", [f"CAST({value} AS VARIANT)" for value in values])], "parquet", "out.{}")
