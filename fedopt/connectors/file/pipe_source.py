"""Reads a text format from standard input or a named pipe."""

import codecs
import contextlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from fedopt.connectors.formats.text.blocks import MAX_LINE_BYTES, count_lines
from fedopt.connectors.formats.text.format import TextFormat
from fedopt.connectors.formats.text.json_documents import is_inconclusive_json_start, is_json_document
from fedopt.connectors.formats.text.parser import ScannedBlock
from fedopt.connectors.formats.text.scanner import HEAD_BYTES, TextScanner
from fedopt.connectors.formats.text.stream_decoder import TextStreamDecoder, has_valid_rows
from fedopt.connectors.options import ConnectorOptions
from fedopt.connectors.python.single_use import SingleUseInput
from fedopt.connectors.source_batch import SourceBatch, SourceProgress
from fedopt.connectors.unbounded.prefetch_queue import PrefetchQueue
from fedopt.connectors.unbounded.source import Decode, SchemaInferringSource

_PIPE_BUFFER_BYTES = 2 << 20
_END_DELAY_SECONDS = 0.05
"""Ctrl-C also ends the writing program, and the signal must arrive before the end of the pipe is reported."""
_named_pipes: dict[Path, Path] = {}
"""One object for each named pipe, since `SingleUseInput` identifies an input by object identity."""


class PipeSource(SchemaInferringSource[bytes]):
    """Reads the named pipe `path`, or standard input if that is None. Its items are chunks of bytes."""

    def __init__(
        self, path: Path | None, text_format: TextFormat, declared: pa.Schema, options: ConnectorOptions
    ) -> None:
        """Start prefetching and infer the schema. With no `declared` column, block until a row arrives."""
        label = "standard input" if path is None else str(path)
        super().__init__(label, options.source_options)
        pipe = sys.stdin if path is None else _named_pipes.setdefault(path.absolute(), path)
        chunks = _read_chunks(path)  # The queue owns it, since closing a named pipe would lose its content.
        self._input = SingleUseInput(
            label, pipe, lambda: PrefetchQueue(label, lambda _: chunks, _PIPE_BUFFER_BYTES)
        )
        self._input.peek().attach(self, None)
        self._is_named = path is not None
        self._min_head_line_count = text_format.min_head_line_count
        self._skipped_line_count = options.get_integer("skip") or 0
        self._create_scanner = text_format.create_scanner_factory(declared, options)
        sample = self._peek_sample(
            is_required=not declared, declared=declared, extra_capacity=2 * MAX_LINE_BYTES
        )
        blocks = _scan_chunks(self._create_scanner(label), sample)
        self._stream_decoder = TextStreamDecoder(label, blocks, declared, options)
        self._sampled_row_count = self._stream_decoder.sample_row_count
        self._apply_inferred_schema(self._stream_decoder.inferred, declared)

    def _get_sample_queue(self) -> PrefetchQueue[bytes]:
        return self._input.peek()

    def _claim_queue(self, schema: pa.Schema) -> PrefetchQueue[bytes]:
        """Take the pipe's only queue for a run. Raise `InputError` if an earlier run has taken it."""
        return self._input.claim(is_restartable=self._is_named)

    def _is_sample_sufficient(self, items: list[bytes]) -> bool:
        """Return whether the chunks `items` hold enough whole lines to infer the schema from.

        A JSON document or a lenient source requires a valid row. An overlong first line also ends the wait.
        """
        head = b"".join(items)
        text = head.removeprefix(codecs.BOM_UTF8)
        if not is_json_document(text) and not is_inconclusive_json_start(text):
            if b"\n" not in head and b"\r" not in head:
                return len(head) > MAX_LINE_BYTES
            text = head.split(b"\n", self._skipped_line_count)[-1].lstrip()
            if count_lines(text) < (1 if text.startswith(b"{") else self._min_head_line_count):
                return False
            if not self.options.is_lenient:
                return True
        return has_valid_rows(_scan_chunks(self._create_scanner(self.label), items), self.options)

    def _create_decoder(self, schema: pa.Schema) -> Decode[bytes]:
        scanner = self._create_scanner(self.label, parser=self._stream_decoder.sample_parser)

        def decode_chunks(chunks: list[bytes]) -> Iterator[SourceBatch]:
            for parser, block in _scan_chunks(scanner, chunks):
                yield self._add_field_errors(*self._stream_decoder.decode_block(parser, block, schema))

        return decode_chunks

    def _estimate_work(self, items: list[bytes], row_count: int, schema: pa.Schema) -> dict[str, float]:
        return self._stream_decoder.estimate_work(schema) if row_count else {}

    def _get_progress(self, items: list[bytes], previous: SourceProgress) -> SourceProgress:
        """Return the progress, with the backlog converted from queued bytes to estimated rows."""
        progress = super()._get_progress(items, previous)
        return progress._replace(
            backlog_row_count=progress.backlog_row_count / self._stream_decoder.row_bytes
        )


def _scan_chunks(scanner: TextScanner, chunks: list[bytes]) -> Iterator[ScannedBlock]:
    """Feed `chunks` to `scanner` and return its blocks. An empty chunk marks the end of the input."""
    return scanner.scan(b"".join(chunks), is_last=b"" in chunks)


def _read_chunks(path: Path | None) -> Iterator[tuple[bytes, int]]:
    """Yield each chunk of the pipe `path` with its byte count on arrival, and an empty chunk at the end.

    A `path` of None is standard input.
    """
    # A buffered reader would hold a lock while it waits, which prevents a clean exit of the interpreter.
    with contextlib.ExitStack() as resources:
        if path is None:
            stream = getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)
        else:
            stream = resources.enter_context(path.open("rb", buffering=0))
        while data := stream.read(HEAD_BYTES):
            yield data, len(data)
    time.sleep(_END_DELAY_SECONDS)
    yield b"", 0
