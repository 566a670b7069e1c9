"""The checkpoint position of a bounded source: a row count, and fingerprints that reveal a changed input."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from fedopt.connectors.file.file_offsets import MIN_DIGEST_BLOCK_BYTES, FilePrefix
from fedopt.connectors.file.tailing.position import FileRole, decode_offsets
from fedopt.connectors.input_errors import wrap_input_errors
from fedopt.connectors.scan import ScanRequest
from fedopt.connectors.source import BoundedSource
from fedopt.connectors.source_batch import SourceBatch, SourcePosition
from fedopt.errors import InputError

_TOTAL_BLOCK_BYTES = 4 << 20
"""The fingerprint block size, summed over all files. With it, up to 64 MB are compared in full."""
_ROW_NUMBERING = 2
"""Numbering 1, of checkpoint formats 1 and 2, counts a repeated CSV header and skips a row of NULLs."""


def is_bounded_position(position: SourcePosition) -> bool:
    """Return whether a `BoundedCursor` wrote `position`."""
    return position.get("kind") == "rows"


def create_changed_input_error(label: str, problem: str = "has changed since the checkpoint") -> InputError:
    """Return the error that the input `label` cannot be resumed. `problem` completes "`label` …"."""
    return InputError(
        f"{label} {problem}. Restore the earlier input, or start over with a new checkpoint directory."
    )


class BoundedCursor:
    """Counts the rows read from a bounded source, and skips that many when a run resumes."""

    def __init__(
        self,
        source: BoundedSource,
        columns: Sequence[str],
        saved_position: SourcePosition | None,
        *,
        allows_source_switch: bool,
    ) -> None:
        """Resume `source` at `saved_position`, or raise `InputError` if that belongs to other rows.

        With `allows_source_switch`, other rows are accepted as the continuation of the stream, and only
        the files that were already read are omitted.
        """
        self.row_count = 0
        self.is_resumed = False
        """Whether the source has the rows that `saved_position` was taken from."""
        self._source = source
        self._row_numbering = _ROW_NUMBERING
        self._finished_files: list[FilePrefix] = []
        """The files that earlier sources of the stream have read to their end."""
        self._first_row_digest = ""
        self._last_row_digest = ""
        self._last_batch: SourceBatch | None = None
        """The latest batch, until `position` has computed `_last_row_digest` from it."""
        block_bytes = max(_TOTAL_BLOCK_BYTES // max(len(source.files), 1), MIN_DIGEST_BLOCK_BYTES)
        with wrap_input_errors(source.label):
            self._paths = list(source.files)
            self._files = [FilePrefix.from_whole_file(path, block_bytes) for path in self._paths]
            if source.is_repeatable and not source.files:
                for source_batch in source.scan(ScanRequest(columns, limit=1)):
                    self._first_row_digest = _compute_row_digest(source_batch, 0)
            if saved_position and is_bounded_position(saved_position):
                self._resume(saved_position, allows_source_switch)
            elif saved_position and saved_position["kind"] == "follow" and allows_source_switch:
                self._exclude_finished_files(self._convert_tailing_offsets(saved_position))
        if saved_position and not self.is_resumed and not allows_source_switch:
            raise create_changed_input_error(source.label)

    @property
    def splits(self) -> Sequence[Any] | None:
        """The splits that `row_count` refers to, or None for all those of the source."""
        return self._paths if self._source.files else None

    @property
    def position(self) -> SourcePosition:
        """The position to store: `row_count`, and the file and row digests that identify the input."""
        if self._last_batch and not self._files:
            self._last_row_digest = _compute_row_digest(self._last_batch, self._last_batch.num_rows - 1)
            self._last_batch = None
        return {
            "kind": "rows",
            "rows": self.row_count,
            "row_numbering": self._row_numbering,
            "files": self._files,
            "earlier": self._finished_files,
            "first": self._first_row_digest,
            "last": self._last_row_digest,
        }

    def migrate_row_count(self, ordered_splits: Sequence[Any]) -> None:
        """Convert `row_count` to the current row numbering, only if an older checkpoint format stored it.

        `ordered_splits` are the splits that `row_count` counts rows of, in reading order.
        """
        if self._row_numbering < _ROW_NUMBERING:
            with wrap_input_errors(self._source.label):
                self.row_count = self._source.migrate_row_count(self.row_count, ordered_splits)
            self._row_numbering = _ROW_NUMBERING

    def skip_consumed_rows(self, batches: Iterable[SourceBatch]) -> Iterator[SourceBatch]:
        """Yield the rows of `batches` after the first `row_count`, and advance `row_count` past them.

        A batch that is skipped entirely is yielded empty, so that the run can be stopped meanwhile. Raise
        `InputError` if `batches` has fewer rows, or if the last skipped row has changed.
        """
        rows_to_skip = self.row_count
        for source_batch in batches:
            if skipped_count := min(rows_to_skip, source_batch.num_rows):
                rows_to_skip -= skipped_count
                if not rows_to_skip:
                    self._verify_last_row(source_batch, skipped_count - 1)
                source_batch = source_batch.slice(skipped_count, source_batch.num_rows - skipped_count)
            if source_batch.num_rows:
                self.row_count += source_batch.num_rows
                self._last_batch = source_batch
            yield source_batch
        if rows_to_skip:
            raise create_changed_input_error(
                self._source.label, "has fewer rows than the checkpoint has read"
            )

    def _verify_last_row(self, source_batch: SourceBatch, row_index: int) -> None:
        """Raise `InputError` if the row at `row_index` differs from the checkpoint's last row digest."""
        if self._last_row_digest and self._last_row_digest != _compute_row_digest(source_batch, row_index):
            raise create_changed_input_error(self._source.label)

    def _resume(self, position: SourcePosition, allows_source_switch: bool) -> None:
        """Restore `row_count` from `position` and set `is_resumed`, if the source has the same rows.

        Otherwise, if `allows_source_switch`, remove the files of `position` from the splits. The files that
        earlier sources finished are removed in either case.
        """
        self._exclude_finished_files([FilePrefix(*fields) for fields in position["earlier"]])
        saved_files = [FilePrefix(*fields) for fields in position["files"]]
        has_same_rows = (
            len(self._paths) == len(saved_files)
            and all(map(_is_entire_file, saved_files, self._paths, strict=True))
            and self._first_row_digest == position["first"]
        )
        if has_same_rows and (self._source.is_repeatable or not allows_source_switch):
            self.is_resumed = True
            self.row_count = position["rows"]
            self._last_row_digest = position["last"]
            self._row_numbering = position.get("row_numbering", 1)
        elif allows_source_switch:
            self._exclude_finished_files(saved_files)

    def _convert_tailing_offsets(self, position: SourcePosition) -> list[FilePrefix]:
        """Return the file prefixes that a tailing source had read at `position`."""
        # The offset of a compressed log counts decompressed bytes, so its fingerprint is taken from the file.
        files_by_signature = {(file.inode, file.length, file.modified_ns): file for file in self._files}
        files = []
        for offset in decode_offsets(position):
            if offset.is_drained and offset.role == FileRole.INPUT and offset.signature in files_by_signature:
                files.append(files_by_signature[offset.signature])
            elif offset.byte_count and not offset.is_missing:
                files.append(offset.to_file_prefix())
        return files

    def _exclude_finished_files(self, finished_files: list[FilePrefix]) -> None:
        """Move `finished_files` from the splits to `_finished_files`, matching by name and content.

        Raise `InputError` if a split has the name and inode of one, but has changed or was read in part.
        """
        self._finished_files = self._finished_files + finished_files
        finished_by_name = defaultdict[str, list[FilePrefix]](list)
        for finished_file in finished_files:
            finished_by_name[finished_file.name].append(finished_file)
        remaining_files = {}
        for path, file in zip(self._paths, self._files, strict=True):
            candidates = finished_by_name[file.name]
            if any(_is_entire_file(candidate, path) for candidate in candidates):
                continue
            if any(candidate.inode == file.inode for candidate in candidates):
                raise create_changed_input_error(
                    str(path), "has changed since the checkpoint, or was read only in part"
                )
            remaining_files[path] = file
        self._paths = list(remaining_files)
        self._files = list(remaining_files.values())


def _is_entire_file(prefix: FilePrefix, path: Path) -> bool:
    """Return whether `prefix` was read to its end, and is exactly the contents of `path`."""
    return (
        prefix.row_count is None and path.stat().st_size == prefix.length and prefix.is_prefix_of_file(path)
    )


def _compute_row_digest(source_batch: SourceBatch, row_index: int) -> str:
    """Return a hash of the raw row at `row_index`, by which a resumed run detects a changed input."""
    return hashlib.sha256(repr(source_batch.get_raw_rows([row_index])[0]).encode()).hexdigest()[:16]
