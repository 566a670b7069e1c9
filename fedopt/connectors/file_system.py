"""The file system through which formats read bounded files, and the conventions for paths."""

import re
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import pyarrow as pa

from fedopt.errors import InputError

_CODECS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2", ".lz4": "lz4"}
_FILE_URI = re.compile(r"file:(?://(?:localhost)?)?(?=/)(?!//)", re.IGNORECASE)


class FileIdentity(NamedTuple):
    """One version of a file. It changes when the file is written or replaced."""

    path: Path
    size: int
    version: Hashable
    """An opaque value, such as the inode and the modification times."""


class FileSystem(Protocol):
    """Read access to files. Unlike `pyarrow.fs`, it can tell that a file was replaced by one as large."""

    def get_identity(self, path: Path) -> FileIdentity:
        """Return the current version of `path`. Raise `InputError` if that is not accessible."""

    def open_input_file(self, path: Path) -> pa.NativeFile:
        """Open `path` for random access, without decompressing it. Raise `OSError` on failure."""


class LocalFileSystem:
    """The file system of this machine."""

    def get_identity(self, path: Path) -> FileIdentity:
        """Return the size, inode and change times of `path`. Raise `InputError` if `stat` fails."""
        try:
            stat = path.stat()
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        return FileIdentity(path, stat.st_size, (stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns))

    def open_input_file(self, path: Path) -> pa.NativeFile:
        """Open `path` for random access, without decompressing it. Raise `OSError` on failure."""
        return pa.OSFile(str(path))


LOCAL_FILE_SYSTEM: FileSystem = LocalFileSystem()


class FileSet(NamedTuple):
    """The files of one table, in reading order."""

    label: str
    """The name of the whole set in messages, such as its glob."""
    paths: Sequence[Path]
    file_system: FileSystem = LOCAL_FILE_SYSTEM


def get_codec(path: Path) -> str | None:
    """Return Arrow's name of the compression codec that the extension of `path` implies, if any."""
    return _CODECS.get(path.suffix.lower())


def resolve_file_uri(text: str) -> str:
    """Return the path or glob that a local `file:` URI names. Any other `text` is returned unchanged."""
    match = _FILE_URI.match(text)
    if not match:
        return text
    # `?` is a wildcard here and `#` is part of a name: neither ends the path.
    uri_path = text[match.end() :].replace("?", "%3F").replace("#", "%23")
    path = str(Path.from_uri(f"file://{uri_path}"))
    return path + "/" if text.endswith("/") else path
