"""Caches the columns that one pass over text files has parsed, since parsing is most of a pass's cost."""

import contextlib
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Hashable, Mapping, Sequence
from io import BufferedRandom
from typing import NamedTuple

import pyarrow as pa

MAX_CACHE_BYTES = 1 << 30
_MAX_FREE_SPACE_FRACTION = 0.25


class _CachedColumn(NamedTuple):
    type: pa.DataType
    offset: int
    size: int


class ParsedColumnCache:
    """A thread-safe store of columns by block, in an unnamed temporary file.

    Columns that exceed its capacity, or that cannot be written, are dropped and must be parsed again.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, dict[str, _CachedColumn]] = {}
        self._file: BufferedRandom | None = None
        self._free_bytes = MAX_CACHE_BYTES
        self._lock = threading.Lock()

    @property
    def has_capacity(self) -> bool:
        """Whether the byte budget is not exhausted. It is False after a failed `put` or after `close`."""
        return self._free_bytes > 0

    def put(self, block_key: Hashable, columns: Mapping[str, pa.Array]) -> None:
        """Add `columns` to those cached for the block `block_key`.

        If they exceed the remaining capacity or the write fails, they are dropped, and so is every later
        `put`.
        """
        buffers = {name: pa.record_batch([values], [""]).serialize() for name, values in columns.items()}
        with self._lock:
            if not self.has_capacity:
                return
            try:
                file = self._file or self._open_file()
                self._free_bytes -= sum(buffer.size for buffer in buffers.values())
                if not self.has_capacity:
                    return
                entries = dict(self._entries.get(block_key, {}))
                for name, buffer in buffers.items():
                    offset = file.seek(0, os.SEEK_END)
                    entries[name] = _CachedColumn(columns[name].type, offset, file.write(buffer))
                file.flush()
                self._entries[block_key] = entries
            except OSError:
                self._free_bytes = 0

    def get_types(self, block_key: Hashable) -> dict[str, pa.DataType]:
        """Return the type of each cached column of the block `block_key`."""
        return {name: entry.type for name, entry in self._entries.get(block_key, {}).items()}

    def get(self, block_key: Hashable, names: Sequence[str]) -> list[pa.Array] | None:
        """Return the columns `names` of the block `block_key`, or None unless all are cached."""
        with self._lock:
            entries = self._entries.get(block_key, {})
            if not self._file or not entries.keys() >= set(names):
                return None
            buffers = []
            for name in names:
                buffers.append(pa.allocate_buffer(entries[name].size))
                self._file.seek(entries[name].offset)
                self._file.readinto(buffers[-1])
        return [
            pa.ipc.read_record_batch(buffer, pa.schema([("", entries[name].type)])).column(0)
            for name, buffer in zip(names, buffers, strict=True)
        ]

    def close(self) -> None:
        """Delete all columns. A later `put`, from a thread that is still parsing, has no effect."""
        with self._lock:
            if self._file:
                self._finalizer()
            self._entries = {}
            self._file = None
            self._free_bytes = 0

    def _open_file(self) -> BufferedRandom:
        """Create the temporary file, and cap `_free_bytes` at `_MAX_FREE_SPACE_FRACTION` of free space."""
        free_disk_bytes = shutil.disk_usage(tempfile.gettempdir()).free
        self._free_bytes = min(self._free_bytes, int(free_disk_bytes * _MAX_FREE_SPACE_FRACTION))
        self._file = tempfile.TemporaryFile(prefix="fedopt-")  # noqa: SIM115
        self._finalizer = weakref.finalize(self, _discard_file, self._file)
        return self._file


def _discard_file(file: BufferedRandom) -> None:
    """Close the temporary `file`, which deletes it, ignoring any `OSError`."""
    with contextlib.suppress(OSError):  # On a full disk, the last flush fails too.
        file.close()
