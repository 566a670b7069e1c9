"""The dead-letter file, named by the table option `rejects`, which receives late and bad rows."""

import base64
import contextlib
import datetime as dt
import json
import os
import stat
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from fedopt.common.atomic_files import open_private, sync_directory, sync_file
from fedopt.connectors.file.listing import is_path_in_pattern
from fedopt.connectors.source_batch import RowErrors, SourceBatch
from fedopt.errors import OptionError, OutputError

_LINE_PREFIX = '{"rejected_at": '
_encode_json = json.JSONEncoder(ensure_ascii=False).encode


def validate_rejects_path(
    table: str, rejects_path: Path, patterns: Sequence[str], files: Sequence[Path]
) -> None:
    """Raise `OptionError` if `table` reads `rejects_path` among its `files`, or will through `patterns`."""
    target = rejects_path.resolve()
    is_read = target.is_file() and any(map(target.samefile, files))
    if is_read or any(
        is_path_in_pattern(pattern, target) for pattern in patterns if not Path(pattern).is_file()
    ):
        raise OptionError(
            f"Table {table} would read its own rejects, {rejects_path}. Name a file apart from its input."
        )


class DeadLetterFile:
    """A JSON Lines file of rejected rows. Only whole lines are appended, so runs and tables can share it."""

    def __init__(self, table: str, path: Path, max_bytes: int | None = None) -> None:
        """Open `path`, which never grows past `max_bytes`. A new file is private, as it holds input rows."""
        self.is_full = False
        self._table = table
        self._path = path
        self._max_bytes = max_bytes
        self._has_unsynced_rows = False
        self._is_directory_synced = False
        self._sync_lock = threading.Lock()
        with self._wrap_write_errors():
            self._missing_newline = self._check_existing_file() if path.is_file() else b""
            self._file = open(path, "ab", opener=open_private)  # noqa: SIM115

    def write(
        self,
        source_batch: SourceBatch,
        late_rows: RowErrors,
        bad_rows: RowErrors,
        query_names: Sequence[str] = (),
    ) -> None:
        """Append `late_rows` and `bad_rows` of `source_batch`, with the `query_names` that omit them.

        Lines beyond `max_bytes` are dropped, which sets `is_full`. Only `sync_rows` makes lines durable.
        """
        row_indexes = sorted([*late_rows, *bad_rows])
        now = dt.datetime.now(dt.UTC).isoformat(timespec="milliseconds")
        prefix = f'{_LINE_PREFIX}"{now}", "table": {_encode_json(self._table)}'
        if query_names:
            prefix += f', "queries": {_encode_json(list(query_names))}'
        locations = source_batch.get_locations(row_indexes)
        raw_rows = source_batch.get_raw_rows(row_indexes)
        lines = []
        for row_index, location, raw_row in zip(row_indexes, locations, raw_rows, strict=True):
            is_late = row_index in late_rows
            error = late_rows[row_index] if is_late else bad_rows[row_index]
            reason = error.problem if error.column is None else f"column {error.column}: {error.problem}"
            lines.append(
                f'{prefix}, "kind": "{"late" if is_late else "bad"}", "place": {_encode_json(location)},'
                f' "reason": {_encode_json(reason)}, {_format_raw_row(raw_row)}}}\n'
            )
        data = self._missing_newline + "".join(lines).encode(errors="backslashreplace")
        with self._wrap_write_errors():
            self._file.write(self._truncate_to_limit(data))
            self._file.flush()
        self._missing_newline = b""
        self._has_unsynced_rows = True

    def sync_rows(self) -> None:
        """Make the rows written so far durable. Any thread may call this."""
        with self._sync_lock, self._wrap_write_errors():
            if not self._has_unsynced_rows or self._file.closed:
                return
            self._has_unsynced_rows = False
            if stat.S_ISREG(os.fstat(self._file.fileno()).st_mode):
                sync_file(self._file)
                if not self._is_directory_synced:
                    sync_directory(self._path.resolve().parent)
                    self._is_directory_synced = True

    def close(self) -> None:
        """Sync the written rows to disk, and close the file even if that fails."""
        try:
            self.sync_rows()
        finally:
            with self._sync_lock, self._wrap_write_errors():
                self._file.close()

    def _check_existing_file(self) -> bytes:
        """Return a newline if the file's last line lacks one, as after a crash, or else no bytes.

        Raise `OptionError` if the file is not empty and does not start like a dead-letter line.
        """
        with self._path.open("rb") as file:
            first_bytes = file.read(len(_LINE_PREFIX))
            if not first_bytes:
                return b""
            if not _LINE_PREFIX.encode().startswith(first_bytes):
                raise OptionError(
                    f"Option rejects of table {self._table} names {self._path}, which holds something"
                    " other than rejected rows. Name another file, or remove that one."
                )
            file.seek(-1, os.SEEK_END)
            return b"" if file.read(1) == b"\n" else b"\n"

    def _truncate_to_limit(self, data: bytes) -> bytes:
        """Return the whole lines of `data` that fit in the file, and set `is_full` if some do not."""
        if self._max_bytes is None:
            return data
        free_bytes = max(self._max_bytes - os.fstat(self._file.fileno()).st_size, 0)
        if len(data) <= free_bytes:
            return data
        self.is_full = True
        return data[: data.rfind(b"\n", 0, free_bytes) + 1]

    @contextlib.contextmanager
    def _wrap_write_errors(self) -> Iterator[None]:
        """Reraise an `OSError` of the block as an `OutputError` that names the table and the path."""
        try:
            yield
        except OSError as error:
            raise OutputError(
                f"Cannot write the rejects of table {self._table} to {self._path}: {error.strerror}."
            ) from error


def _format_raw_row(raw_row: str | bytes) -> str:
    """Return the JSON members that hold `raw_row`, which is a JSON object or the input's bytes."""
    if isinstance(raw_row, str):
        return f'"row": {raw_row}'
    try:
        return f'"text": {_encode_json(raw_row.decode())}'
    except UnicodeDecodeError:  # JSON text cannot hold these bytes.
        text = _encode_json(raw_row.decode(errors="replace"))
        return f'"text": {text}, "base64": "{base64.b64encode(raw_row).decode()}"'
