"""JSON arrays and pretty-printed objects."""

import json

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.sources import open_test_source, read_all, read_columns

import fedopt
from fedopt.connectors.formats.text import json_documents
from fedopt.connectors.formats.text.json_documents import DocumentSplitter

RECORDS = [{"id": 1, "text": 'a\\"]},{\\', "tags": [{"n": 1}]}, {"id": 2, "text": "é\n", "tags": []}]
DOCUMENTS = {
    "minified": json.dumps(RECORDS, separators=(",", ":")),
    "indented": json.dumps(RECORDS, indent=2),
    "windows": "\ufeff" + json.dumps(RECORDS, indent="\t").replace("\n", "\r\n"),
    "array_per_line": "".join(json.dumps([record]) + "\n" for record in RECORDS),
    "concatenated": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "unindented": "".join(json.dumps(record, indent=0) for record in RECORDS),
}


@pytest.mark.parametrize("name", ["t.json", "t"])
@pytest.mark.parametrize("layout", DOCUMENTS)
def test_document_is_read_as_its_records(write_file, layout, name):
    assert read_all(open_test_source(write_file(DOCUMENTS[layout].encode(), name))).to_pylist() == RECORDS


def test_empty_array_has_its_declared_columns(write_file):
    assert read_columns(write_file("[]\n", "t.json"), {"id": pa.int64()}) == {"id": []}


def test_array_on_one_line_may_exceed_the_record_limit(write_file, monkeypatch):
    monkeypatch.setattr(json_documents, "MAX_LINE_BYTES", 1000)
    path = write_file(json.dumps([{"id": index} for index in range(60_000)]), "t.json")
    result = fedopt.optimize("SELECT count(*), sum(id) FROM t", {"t": path}).execute()
    assert [column[0].as_py() for column in pa.table(result).columns] == [60_000, sum(range(60_000))]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[\n{"id": 1},\n\n  {"id":\n 0.5}]', r"line 4 \(record 2\), column id: cannot read '0.5'"),
        ('[{"id": 1}, 5, {"id": 2}]', r"line 1 \(record 2\): this is not an object"),
        ('[{"id": 1},\n{"id" 2}]', r"line 2 \(record 2\): the JSON is malformed"),
        ('[{"id": 1},\n{"id": 2}', "line 2: the input ends before the JSON array is closed"),
        ('[{"id": 1},\n{"id": "2}]', "line 2: the JSON record is incomplete"),
        ('[{"id": 1}]\n]', "line 2: the JSON has a bracket that belongs to no array"),
    ],
)
def test_error_names_the_location(write_file, text, message):
    with pytest.raises(fedopt.InputError, match=message):
        read_columns(write_file(text, "t.json"), {"id": pa.int64()})


def test_tailing_an_array_is_rejected(write_file):
    with pytest.raises(fedopt.InputError, match=r"is a JSON array .* without follow"):
        open_test_source(None, path=str(write_file(DOCUMENTS["indented"], "t.json")), follow="true")


JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.text('"\\{}[],\n é'),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.text('"\\}a'), values, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(JSON_VALUES, max_size=4), st.sampled_from([None, 1]), st.integers(1, 30))
def test_records_do_not_depend_on_chunk_boundaries(values, indent, chunk_size):
    data = json.dumps(values, indent=indent, ensure_ascii=False).encode()
    chunks = [*(data[start : start + chunk_size] for start in range(0, len(data), chunk_size)), b""]
    splitter = DocumentSplitter("t")
    text = b"".join(block.data for chunk in chunks for block in splitter.split(chunk, is_last=not chunk))
    assert [json.loads(line) for line in text.splitlines()] == values


def test_error_for_a_non_object_element_states_the_record_requirement(write_file):
    with pytest.raises(fedopt.InputError, match=r"record 2\): this is not an object\. Each record must be"):
        read_columns(write_file('[{"a": 1}, null]', "t.json"))
