"""Reading CSV files: dialects, headers, quoting, options, several files, and error locations."""

import gzip
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pytest
from support.sources import open_test_source, read_all, read_columns

from fedopt.connectors.scan import ScanRequest
from fedopt.errors import InputError, OptionError

CANONICAL_CSV = "id,day,value,room\n1,2024-01-02,1234.5,Küche\n2,2024-01-13,,hall\n"
EXPECTED_COLUMNS = {
    "id": [1, 2],
    "day": [date(2024, 1, 2), date(2024, 1, 13)],
    "value": [1234.5, None],
    "room": ["Küche", "hall"],
}
DECLARED_TYPES = {"id": pa.int32(), "day": pa.date32(), "value": pa.float64(), "room": pa.string()}
CSV_VARIANTS = {
    "canonical": CANONICAL_CSV,
    "semicolons": CANONICAL_CSV.replace(",", ";"),
    "tabs": CANONICAL_CSV.replace(",", "\t"),
    "pipes": CANONICAL_CSV.replace(",", "|"),
    "spaces": CANONICAL_CSV.replace(",", ", "),
    "bom": "\ufeff" + CANONICAL_CSV,
    "crlf": CANONICAL_CSV.replace("\n", "\r\n"),
    "cr": CANONICAL_CSV.replace("\n", "\r"),
    "no final newline": CANONICAL_CSV.rstrip(),
    "header spaces": CANONICAL_CSV.replace("id,day", " id ,day "),
    "empty rows": "\n" + CANONICAL_CSV.replace("\n2", "\n\n,,,\n  \n2") + ",,,\n",
    "title": "Readings of 2024\n\n" + CANONICAL_CSV,
    "spreadsheet title": "Readings,,,\n,,,\n" + CANONICAL_CSV,
    "decimal commas": CANONICAL_CSV.replace(",", ";").replace("1234.5", "1.234,5"),
    "thousands": CANONICAL_CSV.replace("1234.5", '"1,234.5"'),
    "day first": CANONICAL_CSV.replace("2024-01-02", "02.01.2024").replace("2024-01-13", "13.01.2024"),
    "month first": CANONICAL_CSV.replace("2024-01-02", "1/2/2024").replace("2024-01-13", "1/13/2024"),
    "month names": CANONICAL_CSV.replace("2024-01-02", "2 Jan 2024").replace("2024-01-13", "13 Jan 2024"),
    "trailing delimiter": CANONICAL_CSV.replace("\n", ",\n"),
    "trailing delimiter in rows": CANONICAL_CSV.replace("\n", ",\n").replace("room,", "room"),
    "trailing delimiter in header": CANONICAL_CSV.replace("room", "room,"),
    "title of two cells": "Exported by,ann\n" + CANONICAL_CSV,
    "null literal": CANONICAL_CSV.replace(",,", ",NULL,"),
}


@pytest.mark.parametrize("declared", [{}, DECLARED_TYPES], ids=["inferred", "declared"])
@pytest.mark.parametrize("text", CSV_VARIANTS.values(), ids=CSV_VARIANTS)
def test_variant_reads_like_the_canonical_file(write_file, text, declared):
    assert read_columns(write_file(text), declared) == EXPECTED_COLUMNS
    assert read_all(open_test_source(write_file(text), declared), []).num_rows == 2


def test_declared_columns_are_matched_by_name_and_come_first(write_file):
    source = open_test_source(write_file(CANONICAL_CSV), {"Value": pa.decimal128(6, 2), "ID": pa.string()})
    assert source.schema.names == ["Value", "ID", "day", "room"]
    assert read_all(source, ["ID", "Value"]).to_pylist()[0] == {"ID": "1", "Value": Decimal("1234.50")}


def test_columns_are_matched_by_position_without_a_header(write_file):
    path = write_file(CANONICAL_CSV.partition("\n")[2])
    assert read_columns(path, DECLARED_TYPES) == EXPECTED_COLUMNS
    with pytest.raises(InputError, match=r"seems to have no header.*Declare its 4 columns"):
        open_test_source(path)
    with pytest.raises(InputError, match="it has 4 and 1 are declared"):
        open_test_source(path, {"id": pa.int32()})


def test_options_override_the_detected_dialect(write_file):
    declared = {"a": pa.string(), "b": pa.string()}
    assert read_columns(write_file("x,y\nz,-\n"), declared, header="false", null="-") == {
        "a": ["x", "z"],
        "b": ["y", None],
    }
    assert read_columns(write_file("x,y\nz,w\n"), declared, header="false", skip="1") == {
        "a": ["z"],
        "b": ["w"],
    }
    assert read_columns(write_file("2023,2024\n1,2\n"), header="true") == {"2023": [1], "2024": [2]}
    assert read_columns(write_file('a:b\n"x:y\n'), delimiter=":", quote="") == {"a": ['"x'], "b": ["y"]}
    assert read_columns(write_file(CANONICAL_CSV.encode("utf-16")), encoding="utf-16") == EXPECTED_COLUMNS


def test_quoted_line_breaks_are_preserved_across_block_boundaries(write_file):
    rows = '1,"two\nlines, ""quoted"""\n2,5" disk\n' * 20_000
    assert read_columns(write_file("n,s\n" + rows))["s"] == ['two\nlines, "quoted"', '5" disk'] * 20_000


@pytest.mark.parametrize("preceding_row_count", [1, 30_000])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        (b"0.5,x", ", column n: cannot read '0.5' as INTEGER"),
        (b"1,x,y", ": expected 2 values separated by ',', found 3"),
        (b"1", ": expected 2 values separated by ',', found 1"),
        (b'1,"x', ": a quote is never closed"),
        (b"1,\xfc", ": the text is not UTF-8. Set encoding"),
    ],
)
def test_bad_row_is_reported_with_its_physical_line_number(write_file, preceding_row_count, row, message):
    path = write_file(b"n,s\n" + b'1,"a\nb"\n\n' * preceding_row_count + row + b"\n2,z\n")
    with pytest.raises(InputError, match=f"data.csv, line {3 * preceding_row_count + 2}{message}"):
        read_columns(path, {"n": pa.int32()})


def test_one_long_last_row_does_not_turn_the_others_into_titles(write_file):
    with pytest.raises(InputError, match="line 4: expected 2 values"):
        read_columns(write_file("a,b\n1,2\n3,4\nx,y,z\n"))


def test_rows_are_located_by_line(write_file):
    [source_batch] = open_test_source(write_file('n,s\n1,"a\nb"\n\n2,c\n')).scan(ScanRequest([], 10))
    assert source_batch.get_location(1).endswith("data.csv, line 5")


def test_directory_is_read_in_the_order_of_its_file_names(write_file, tmp_path):
    write_file("n,s\n1,a\n", "in/part-2.csv")
    write_file(gzip.compress(b"S;N\nb;2.5\n"), "in/part-10.csv.gz")
    write_file("", "in/part-11.csv")
    write_file("", "in/_SUCCESS")
    write_file("Notes", "in/README.md")
    expected = {"n": [1, 2.5], "s": ["a", "b"]}
    assert read_columns(tmp_path / "in") == read_columns(str(tmp_path / "in" / "part-*")) == expected


def test_error_in_a_later_file_names_that_file(write_file):
    paths = [write_file("n,s\n1,a\n", "a.csv"), write_file("n,s\n2,b\nx,c\n", "b.csv")]
    with pytest.raises(InputError, match=r"b\.csv, line 3, column n"):
        read_columns(paths, {"n": pa.int8()})


def test_sample_of_a_large_file_estimates_its_row_count(write_file):
    sample = open_test_source(write_file("k,v\n" + "some key,12345\n" * 200_000)).sample(["v"])
    assert sample.total_rows == pytest.approx(200_000, rel=0.05)


def test_file_without_rows_is_an_empty_input(write_file):
    assert read_columns(write_file("a,b\n")) == {"a": [], "b": []}
    assert read_columns(write_file(""), {"a": pa.int32()}) == {"a": []}


def test_error_for_an_unusable_file_states_the_cause(write_file, tmp_path):
    path = write_file(CANONICAL_CSV)
    for value, declared, message in [
        (tmp_path / "date.csv", {}, "There is no file .* Did you mean data.csv?"),
        (str(tmp_path / "*.tsv"), {}, "No file matches"),
        (path, {"valu": pa.float64()}, r"no column valu in its header \(line 1\). Did you mean value?"),
        (
            write_file(gzip.compress(CANONICAL_CSV.encode())[:-12], "cut.csv.gz"),
            {},
            "Cannot read .*cut.csv.gz",
        ),
        ([path, write_file("{}", "data.jsonl")], {}, "mixes formats"),
    ]:
        with pytest.raises(InputError, match=message):
            read_columns(value, declared)


@pytest.mark.parametrize(
    ("option", "value"),
    [("delimiter", "ab"), ("header", "maybe"), ("encoding", "hex"), ("format", "xml"), ("date_format", "%Q")],
)
def test_invalid_option_is_rejected(write_file, option, value):
    with pytest.raises(OptionError, match=f"Option {option} of table t must be"):
        open_test_source(None, path=str(write_file(CANONICAL_CSV)), **{option: value})


@pytest.mark.parametrize("title", ["", "People\n"])
@pytest.mark.parametrize("row_end", [",\n", ",,\n"])
def test_header_above_rows_with_trailing_delimiters_is_not_a_title(write_file, title, row_end):
    path = write_file(f"{title}name,city\nann,oslo{row_end}bob,rome{row_end}cy,bern{row_end}")
    assert read_columns(path) == {"name": ["ann", "bob", "cy"], "city": ["oslo", "rome", "bern"]}


def test_trailing_delimiters_are_ignored_without_a_header(write_file):
    path = write_file("1,2,\n3,4,\n")
    assert read_columns(path, {"a": pa.int8(), "b": pa.int8()}) == {"a": [1, 3], "b": [2, 4]}


@pytest.mark.parametrize(("first_row", "line_number"), [("ann,oslo,", 3), ("ann,oslo,x", 2)])
def test_value_beyond_the_header_is_not_dropped(write_file, first_row, line_number):
    with pytest.raises(InputError, match=f"line {line_number}: expected 2 values separated by ',', found 3"):
        read_columns(write_file(f"name,city\n{first_row}\nbob,rome,x\n"))


@pytest.mark.parametrize("options", [{}, {"escape": "\\"}])
@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (r"C:\temp\new", r"C:\temp\new"),
        (r"\\host\share", r"\\host\share"),
        ("C:\\", "C:\\"),
        (r'"a\\b, c"', r"a\b, c"),
    ],
)
def test_backslash_escapes_only_inside_quotes(write_file, cell, expected, options):
    path = write_file("n,s,p\n" + rf'1,"say \"hi\"",{cell}' + f"\n2,{cell},x\n")
    assert read_columns(path, **options) == {"n": [1, 2], "s": ['say "hi"', expected], "p": [expected, "x"]}


def test_explicit_escape_applies_to_quotes_delimiters_and_line_breaks(write_file):
    path = write_file('n,s\n1,"\\"C:\\temp\\""\n')
    assert read_columns(path, escape="\\")["s"] == ['"C:\\temp"']
    path = write_file("n,s\n1,a\\,b\\\nc\n")
    assert read_columns(path, escape="\\", quote="", delimiter=",")["s"] == ["a,b\nc"]
