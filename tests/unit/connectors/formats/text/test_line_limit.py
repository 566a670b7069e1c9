"""The maximum line length, which bounds the memory that an unterminated record can take."""

import io
import sys

import pyarrow as pa
import pytest
from support.sources import open_test_source, read_columns

from fedopt.connectors.formats.text.block_splitter import MAX_LINE_BYTES
from fedopt.connectors.scan import ScanRequest
from fedopt.errors import InputError

LIMIT_MESSAGE = "the line is longer than the limit of 16 MB"


class InfiniteStdin(io.RawIOBase):
    """Returns `prefix` from the first read, if there is one, and `filler` from every other read."""

    def __init__(self, prefix, filler):
        self._next_chunk = prefix or filler
        self._filler = filler
        self.buffer = self

    def read(self, _size):
        chunk = self._next_chunk
        self._next_chunk = self._filler
        return chunk


@pytest.mark.parametrize(
    ("name", "first_line", "line_template"),
    [("t.csv", "n,s\n", "1,{}\n"), ("t.jsonl", "{}\n", '{{"s":"{}"}}\n')],
)
def test_line_may_reach_the_limit_but_not_exceed_it(write_file, name, first_line, line_template):
    max_value_length = MAX_LINE_BYTES - len(line_template.format(""))
    assert (
        len(
            read_columns(write_file(first_line + line_template.format("x" * max_value_length), name))["s"][-1]
        )
        == max_value_length
    )
    with pytest.raises(InputError, match=f"{name}, line 2: {LIMIT_MESSAGE}"):
        read_columns(write_file(first_line + line_template.format("x" * (max_value_length + 1)), name))


@pytest.mark.parametrize("declared", [{}, {"n": pa.int32()}])
@pytest.mark.parametrize(
    ("prefix", "filler", "message"),
    [
        (b"", b"x", f"line 1: {LIMIT_MESSAGE}"),
        (b"n,s\n", b"x", f"line 2: {LIMIT_MESSAGE}"),
        (b'{"n": 1}\n', b"x", f"line 2: {LIMIT_MESSAGE}"),
        (b'n,s\n1,a\n2,"b\n', b"3,some text\n", "line 3: a quote is never closed"),
    ],
)
def test_unterminated_record_on_a_pipe_is_an_error(monkeypatch, declared, prefix, filler, message):
    monkeypatch.setattr(sys, "stdin", InfiniteStdin(prefix, filler * (65_536 // len(filler))))
    with pytest.raises(InputError, match=f"standard input, {message}"):
        read_columns("-", declared)


def test_unclosed_quote_does_not_consume_rows_up_to_the_next_quote(write_file):
    with pytest.raises(InputError, match="line 2: a quote is never closed"):
        read_columns(write_file('n,s\n1,"cut\n2,"b"\n3,"c"\n'))


def test_only_the_line_of_an_unclosed_quote_is_rejected(write_file, monkeypatch):
    monkeypatch.setattr("fedopt.connectors.formats.text.block_splitter.MAX_LINE_BYTES", 1000)
    source = open_test_source(write_file('n,s\n1,"cut\n' + "2,b\n" * 1000), rejects="unused.jsonl")
    [source_batch] = source.scan(ScanRequest(["n"], 2000))
    assert (list(source_batch.errors), source_batch.drop_bad_rows()["n"].to_pylist()) == ([0], [2] * 1000)
