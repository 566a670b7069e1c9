"""The position of a tailed input: one offset for each file, and their stored format."""

import base64
import itertools
import json
import os
import zlib
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from fedopt.connectors.file.file_offsets import MIN_DIGEST_BLOCK_BYTES, FilePrefix, compute_digest
from fedopt.connectors.file_system import get_codec
from fedopt.connectors.source_batch import SourcePosition

_SEGMENT_OFFSET_COUNT = 200
_RECENT_OFFSET_COUNT = 20


class FileSignature(NamedTuple):
    """The attributes that a write changes and a rename preserves."""

    inode: int
    size: int
    modified_ns: int

    @classmethod
    def from_stat(cls, stat: os.stat_result) -> FileSignature:
        return cls(stat.st_ino, stat.st_size, stat.st_mtime_ns)


class Fingerprint(NamedTuple):
    """A sampled digest of the first `length` bytes of a file."""

    length: int = 0
    block_bytes: int = MIN_DIGEST_BLOCK_BYTES
    digest: str = ""

    @classmethod
    def from_stream(cls, stream: BinaryIO, length: int) -> Fingerprint:
        """Return the fingerprint, a sampled digest, of the first `length` bytes of `stream`."""
        return cls(length, MIN_DIGEST_BLOCK_BYTES, compute_digest(stream, length, MIN_DIGEST_BLOCK_BYTES))

    def matches_stream(self, stream: BinaryIO) -> bool:
        """Return whether `stream` starts with the fingerprinted bytes. True if `length` is 0."""
        return not self.length or compute_digest(stream, self.length, self.block_bytes) == self.digest


class FileRole:
    """Why a file is tracked. The values are a stored format, which has strings but no enumerations."""

    INPUT = "input"
    PREDECESSOR = "predecessor"
    """It was rotated before the first run and is outside the pattern, so it is not read."""
    DUPLICATE = "duplicate"
    """It is a copy of a log that has not been truncated, so it is not read."""


class FileOffset(NamedTuple):
    """How far one file has been read. The field order is a stored format."""

    path: str
    signature: FileSignature
    fingerprint: Fingerprint
    base_path: str
    """The path of the active log that this file was rotated from, or else its own."""
    byte_count: int = 0
    """The bytes consumed, after decompression."""
    line_count: int | None = 0
    """The lines in `byte_count`, or None if the file was not read by line."""
    row_count: int | None = None
    """The rows consumed of an unfinished file that is not read by line."""
    role: str = FileRole.INPUT
    is_drained: bool = False
    """Whether the file had no unread bytes when it had `signature`."""
    is_missing: bool = False
    """Whether the file was deleted or moved away. It is recognized if it returns unmodified."""
    is_raw: bool = False
    """Whether `fingerprint` covers the stored bytes of a compressed file rather than its content."""
    is_log: bool = False
    """Whether `base_path` is known to be rotated."""
    is_copy: bool = False
    """Whether `copytruncate` made the file, so that it may end in mid-line."""
    ends_in_mid_line: bool = False
    header: str = ""
    """The CSV header that applies, decoded as Latin-1. The next generation may not repeat it."""

    def to_file_prefix(self) -> FilePrefix:
        """Return the fingerprinted bytes as a `FilePrefix`, the form that a bounded source resumes from."""
        inode, _, modified_ns = self.signature
        return FilePrefix(self.path, inode, modified_ns, *self.fingerprint, self.line_count, self.row_count)


def has_only_file_prefixes(position: SourcePosition) -> bool:
    """Return whether `position` is that of a bounded run, or of checkpoint version 1 or 2."""
    return "offsets" not in position


def decode_offsets(position: SourcePosition) -> list[FileOffset]:
    """Return the offsets in `position`, which may be of any stored version."""
    if has_only_file_prefixes(position):
        prefixes = [*position.get("earlier", ()), *position["files"]]
        missing_offsets = map(_migrate_file_prefix, position.get("missing", ()))
        return [
            *map(_migrate_file_prefix, prefixes),
            *(offset._replace(is_missing=True) for offset in missing_offsets),
        ]
    segments = (json.loads(zlib.decompress(base64.b64decode(text))) for text in position["segments"])
    return list(map(_decode_offset, itertools.chain(*segments, position["offsets"])))


def _decode_offset(fields: Sequence[Any]) -> FileOffset:
    """Rebuild a `FileOffset` from `fields`, its JSON array in a checkpoint."""
    offset = FileOffset(*fields)
    return offset._replace(
        signature=FileSignature(*offset.signature),
        fingerprint=Fingerprint(*offset.fingerprint),
    )


def _migrate_file_prefix(fields: Sequence[Any]) -> FileOffset:
    """Convert the stored `fields` of a `FilePrefix` to the offset of a file that was read that far."""
    prefix = FilePrefix(*fields)
    return FileOffset(
        prefix.path,
        FileSignature(prefix.inode, prefix.length, prefix.modified_ns),
        Fingerprint(prefix.length, prefix.block_bytes, prefix.digest),
        base_path=prefix.path,
        byte_count=prefix.length,
        line_count=prefix.line_count,
        row_count=prefix.row_count,
        is_drained=prefix.row_count is None,
        is_raw=get_codec(Path(prefix.path)) is not None,
    )


class OffsetStore:
    """Builds positions at a cost that does not depend on the number of finished files.

    Offsets that have not changed recently are sealed into compressed segments, which positions share.
    """

    def __init__(self, pattern: str, offsets: Iterable[FileOffset] = ()) -> None:
        self._pattern = pattern
        self._recent_offsets: dict[Hashable, FileOffset] = {}
        self._segment_ids = itertools.count()
        self._segment_id_by_key: dict[Hashable, int] = {}
        self._segments: dict[int, dict[Hashable, FileOffset]] = {}
        self._encoded_segments: dict[int, str] = {}
        self._stale_segment_ids: set[int] = set()
        self._position: SourcePosition | None = None
        for index, offset in enumerate(offsets):
            self.put_offset(index, offset)

    def put_offset(self, key: Hashable, offset: FileOffset) -> None:
        """Set the offset of `key`, and seal the oldest recent offsets into a segment once enough exist."""
        if key in self._segment_id_by_key and self._segments[self._segment_id_by_key[key]][key] == offset:
            return
        self.remove_offset(key)
        self._recent_offsets[key] = offset
        self._position = None
        if len(self._recent_offsets) >= _SEGMENT_OFFSET_COUNT + _RECENT_OFFSET_COUNT:
            segment_id = next(self._segment_ids)
            keys = list(itertools.islice(self._recent_offsets, _SEGMENT_OFFSET_COUNT))
            self._segments[segment_id] = {key: self._recent_offsets.pop(key) for key in keys}
            self._segment_id_by_key.update(dict.fromkeys(keys, segment_id))
            self._stale_segment_ids.add(segment_id)

    def remove_offset(self, key: Hashable) -> None:
        """Remove the offset of `key` from the position, if there is one."""
        if key in self._segment_id_by_key:
            segment_id = self._segment_id_by_key.pop(key)
            del self._segments[segment_id][key]
            self._stale_segment_ids.add(segment_id)
            self._position = None
        elif self._recent_offsets.pop(key, None):
            self._position = None

    def get_position(self) -> SourcePosition:
        """Return the position of all offsets. It is the same object until one of them changes."""
        if self._position is None:
            while self._stale_segment_ids:
                self._encode_segment(self._stale_segment_ids.pop())
            self._position = {
                "kind": "follow",
                "pattern": self._pattern,
                "segments": list(self._encoded_segments.values()),
                "offsets": list(self._recent_offsets.values()),
            }
        return self._position

    def _encode_segment(self, segment_id: int) -> None:
        """Store the segment `segment_id` as Base64 of compressed JSON, or delete it if it is empty."""
        if offsets := list(self._segments[segment_id].values()):
            compressed = zlib.compress(json.dumps(offsets).encode())
            self._encoded_segments[segment_id] = base64.b64encode(compressed).decode()
        else:
            del self._segments[segment_id]
            self._encoded_segments.pop(segment_id, None)
