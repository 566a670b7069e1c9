"""Reading JSON Lines files: layout variants, inferred and declared types, and error locations."""

from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from support.sources import open_test_source, read_all, read_columns

from fedopt.errors import InputError

CANONICAL_JSONL = (
    '{"n": 1, "at": "2024-01-02T03:00:00.5+02:00", "zip": "501", "tags": ["a"], "pos": {"x": 1}}\n'
    '{"n": -2, "at": null, "zip": "", "tags": [], "pos": {"x": 0.5, "ok": true}}\n'
)
EXPECTED_COLUMNS = {
    "n": [1, -2],
    "at": [datetime(2024, 1, 2, 1, 0, 0, 500_000, UTC), None],
    "zip": ["501", ""],
    "tags": [["a"], []],
    "pos": [{"x": 1.0, "ok": None}, {"x": 0.5, "ok": True}],
}


@pytest.mark.parametrize(
    "text",
    [
        CANONICAL_JSONL,
        "\ufeff" + CANONICAL_JSONL.rstrip(),
        CANONICAL_JSONL.replace("\n", "\r\n"),
        CANONICAL_JSONL.replace("\n", "\r"),
        "\n " + CANONICAL_JSONL.replace("\n", "\n\n"),
        CANONICAL_JSONL.replace('"at": null, ', "").replace('"n": -2', '"N": -2'),
    ],
)
def test_variant_reads_like_the_canonical_file(write_file, text):
    source = open_test_source(write_file(text, "data.jsonl"))
    assert read_all(source).to_pydict() == EXPECTED_COLUMNS
    assert source.schema.field("n").type == pa.int64()
    assert read_all(source, []).num_rows == 2


def test_compression_and_format_are_detected_from_the_name_or_the_content(write_file):
    compressed = pa.compress(CANONICAL_JSONL.encode(), "zstd", asbytes=True)
    assert read_columns(write_file(compressed, "data.ndjson.zst")) == EXPECTED_COLUMNS
    assert read_columns(write_file(CANONICAL_JSONL, "events.log")) == EXPECTED_COLUMNS


def test_inference_covers_fields_and_fractions_at_the_end_of_the_file(write_file):
    text = '{"v": 1, "padding": "................"}\n' * 70_000 + '{"v": 0.5, "it\'s \\"late\\"": true}\n'
    columns = read_columns(write_file(text, "data.jsonl"))
    assert (sum(columns["v"]), columns['it\'s "late"'][-2:]) == (70_000.5, [None, True])


def test_declared_types_apply_at_any_depth_and_in_any_case(write_file):
    path = write_file(
        '{"price": 19.99, "big": 123456789012345678901, "bid": {"At": "2024-01-02 03:00"}, "m": {"k": 1}}',
        "a.json",
    )
    declared = {
        "Price": pa.decimal128(5, 2),
        "bid": pa.struct({"at": pa.timestamp("us")}),
        "m": pa.map_(pa.string(), pa.int32()),
    }
    assert read_columns(path, declared) == {
        "Price": [Decimal("19.99")],
        "bid": [{"at": datetime(2024, 1, 2, 3)}],
        "m": [[("k", 1)]],
        "big": [Decimal(123456789012345678901)],
    }


@pytest.mark.parametrize("preceding_row_count", [1, 30_000])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"n": 0.5}', ", column n: cannot read '0.5' as BIGINT"),
        (b'{"l": [0.5]}', r", column l: cannot read '\[0.5\]'"),
        (b'{"l": 5}', ", column l: cannot read '5'"),
        (b'{"n": ', ": the JSON is malformed"),
        (b'{"n": 1}{"n": 2}', ": the JSON is malformed"),
        (b"[1]", ": this is not an object"),
        (b'{"n": "\xfc"}', ": the text is not UTF-8"),
    ],
)
def test_bad_line_is_reported_with_its_line_number(write_file, preceding_row_count, line, message):
    path = write_file(b'{"n": 1, "l": []}\n\n' * preceding_row_count + line + b'\n{"n": 3}\n', "data.jsonl")
    with pytest.raises(InputError, match=f"data.jsonl, line {2 * preceding_row_count + 1}{message}"):
        read_columns(path, {"n": pa.int64(), "l": pa.list_(pa.int64())})


def test_declared_field_that_no_line_has_is_an_error(write_file):
    with pytest.raises(InputError, match=r"no column tag\. Did you mean tags"):
        open_test_source(write_file(CANONICAL_JSONL, "data.jsonl"), {"tag": pa.string()})
