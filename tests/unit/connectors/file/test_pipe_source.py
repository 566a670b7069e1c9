"""Reading standard input and named pipes as unbounded sources."""

import os
import subprocess
import sys
import threading

import pyarrow as pa
import pytest
from support.sources import iter_source_batches, open_test_source, read_columns, read_numbers_until_error

pytestmark = pytest.mark.usefixtures("short_sample_timeout")


def read_next_rows(batches):
    """Return the rows of the next batch that is not empty."""
    return next(filter(len, batches)).to_pylist()


@pytest.mark.parametrize(
    ("first_lines", "partial_record", "remainder"),
    [(b"n;s\n1;a\n", b'2;"b\n', b'c"\n'), (b'{"n":1,"s":"a"}\n', b'{"n":2,', b'"s":"b\\nc"}\n')],
)
def test_row_is_emitted_once_it_is_complete(stdin_writer, first_lines, partial_record, remainder):
    stdin_writer.write(first_lines + partial_record)
    assert open_test_source("-").sample(["n"]).table.to_pydict() == {"n": [1]}
    batches = iter_source_batches(open_test_source("-"), ["n", "s"])
    assert read_next_rows(batches) == [{"n": 1, "s": "a"}]
    stdin_writer.write(remainder)
    assert read_next_rows(batches) == [{"n": 2, "s": "b\nc"}]
    stdin_writer.close()
    assert sum(batch.num_rows for batch in batches) == 0


@pytest.mark.parametrize(
    "text", [b"1\n2\n\nx\n4\n", b"n\n1\n2\n3,4\n", b'{"n":1}\n{"n":2}\n\n{"n":\n{"n":4}\n']
)
def test_bad_line_is_reported_after_the_preceding_rows(stdin_writer, text):
    source = open_test_source("-", {"n": pa.int32()})
    stdin_writer.write(text)
    stdin_writer.close()
    assert read_numbers_until_error(source, "standard input, line 4") == [1, 2]


def test_named_pipe_is_unbounded(tmp_path):
    path = tmp_path / "feed"
    os.mkfifo(path)
    threading.Thread(target=path.write_text, args=("n,s\n1,a\n2,b",), daemon=True).start()
    assert open_test_source(path).is_unbounded
    assert read_columns(path) == {"n": [1, 2], "s": ["a", "b"]}


def test_process_can_exit_while_standard_input_is_open():
    program = (
        "import pyarrow as pa, fedopt.connectors as c; c.open_source('t', '-', pa.schema({'n': 'int8'}), {})"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE) as process:
        assert process.wait(30) == 0
