"""Reads the content of a file that may be compressed, and may not be completely written yet."""

import bz2
import contextlib
import gzip
import io
import lzma
import os
import time
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from pathlib import Path
from typing import Any, BinaryIO, cast

import pyarrow as pa

from fedopt.connectors.file.tailing.position import Fingerprint

_PREFIX_BYTES = 16 << 10
_PERMISSION_TIMEOUT_SECONDS = 2


class IncompleteFileError(Exception):
    """A compressed file is truncated or corrupt. Its writer may not have finished."""

    def __init__(self, path: str, cause: Exception) -> None:
        super().__init__(f"Cannot decompress {path}: {cause}. Repair the file, or move it away.")
        self.path = path


class StaleListingError(Exception):
    """A file was renamed, replaced or truncated after its directory was listed."""


def _decompress_lz4(file: BinaryIO) -> BinaryIO:
    """Decompress the rest of `file` at once into an in-memory stream."""
    return io.BytesIO(pa.input_stream(pa.py_buffer(file.read()), "lz4").read())


_DECOMPRESSORS: dict[str, Callable[[BinaryIO], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
    ".lz4": _decompress_lz4,
}


def get_compression_suffix(path: str) -> str:
    """Return the extension of `path` if it names a codec, or else the empty string."""
    suffix = path[path.rfind(".") :]
    return suffix if suffix.lower() in _DECOMPRESSORS else ""


def open_file(path: str, inode: int) -> BinaryIO:
    """Open `path` unbuffered, since a buffer would hide a truncation.

    Raise `StaleListingError` if it is gone, no longer has `inode`, or is unreadable just after its creation.
    """
    try:
        file = open(path, "rb", buffering=0)  # noqa: PTH123, SIM115
    except FileNotFoundError:
        raise StaleListingError from None
    except PermissionError:
        # logrotate creates a file for its own user, and then sets the owner and mode.
        with contextlib.suppress(FileNotFoundError):
            if abs(time.time() - Path(path).stat().st_ctime) >= _PERMISSION_TIMEOUT_SECONDS:
                raise
        raise StaleListingError from None
    if os.fstat(file.fileno()).st_ino != inode:
        file.close()
        raise StaleListingError
    return file


def decompress_file(file: BinaryIO, compression_suffix: str) -> BinaryIO:
    """Return a seekable stream of the content of `file`. Use it within `translate_codec_errors`."""
    file.seek(0)
    if not compression_suffix:
        return file
    if not os.fstat(file.fileno()).st_size:  # `gzip` would take it for a complete, empty stream.
        raise EOFError("the file is empty")
    return cast(BinaryIO, _DECOMPRESSORS[compression_suffix.lower()](file))


@contextlib.contextmanager
def translate_codec_errors(path: str) -> Iterator[None]:
    """Raise `IncompleteFileError` for `path` in place of any decompression error."""
    try:
        yield
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        if isinstance(error, OSError) and error.errno:  # It comes from the operating system.
            raise
        raise IncompleteFileError(path, error) from error


@contextlib.contextmanager
def open_content(path: str, inode: int, *, is_raw: bool = False) -> Iterator[BinaryIO]:
    """Yield the content of `path`, decompressed unless `is_raw`.

    Raise `StaleListingError` if `path` no longer has `inode`, and `IncompleteFileError` for a codec error.
    """
    with open_file(path, inode) as file, translate_codec_errors(path):
        yield decompress_file(file, "" if is_raw else get_compression_suffix(path))


def compute_prefix_fingerprint(content: BinaryIO) -> Fingerprint:
    """Return the fingerprint of at most the first `_PREFIX_BYTES` of `content`. This moves its position."""
    content.seek(0)
    prefix = content.read(_PREFIX_BYTES)
    return Fingerprint.from_stream(io.BytesIO(prefix), len(prefix))


def compute_full_fingerprint(content: BinaryIO) -> Fingerprint:
    """Return the total length of `content` with a sampled digest of it. This rewinds `content`."""
    length = content.seek(0, os.SEEK_END)
    content.seek(0)
    return Fingerprint.from_stream(content, length)


def has_byte_at(content: BinaryIO, offset: int) -> bool:
    """Return whether `content` is longer than `offset` bytes. This moves its position."""
    content.seek(offset)
    return bool(content.read(1))


def is_prefix(content: BinaryIO, other_content: BinaryIO) -> bool:
    """Return whether `other_content` starts with all of `content`, judging by sampled digests."""
    # This rejects most files without decompressing them to the end.
    if not compute_prefix_fingerprint(content).matches_stream(other_content):
        return False
    return compute_full_fingerprint(content).matches_stream(other_content)
