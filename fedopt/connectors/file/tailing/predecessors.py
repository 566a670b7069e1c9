"""Takes headers and sample rows from predecessors: generations rotated before the first run."""

import contextlib
from collections import defaultdict

from fedopt.connectors.file.tailing.content import IncompleteFileError, StaleListingError, open_content
from fedopt.connectors.file.tailing.parser_finder import HEADER_ENCODING, ParserFinder
from fedopt.connectors.file.tailing.position import (
    FileOffset,
    FileRole,
    Fingerprint,
    OffsetStore,
    decode_offsets,
)
from fedopt.connectors.file.tailing.tracked_file import TrackedFile
from fedopt.connectors.source_batch import SourcePosition
from fedopt.errors import InputError

_MAX_EXAMINED_FILE_COUNT = 10


def _list_predecessors(offsets: list[FileOffset]) -> list[FileOffset]:
    """Return the non-empty files of `offsets` that are not read, newest first."""
    predecessors = [
        offset for offset in offsets if offset.role != FileRole.INPUT and offset.fingerprint.length
    ]
    return sorted(predecessors, key=lambda offset: -offset.signature.modified_ns)


def find_predecessor_headers(position: SourcePosition, parser_finder: ParserFinder) -> dict[str, str]:
    """Return the latest CSV header of each log, by its path. A truncated log does not repeat its header."""
    predecessors_by_log = defaultdict(list)
    for offset in _list_predecessors(decode_offsets(position)):
        predecessors_by_log[offset.base_path].append(offset)
    headers = {}
    for base_path, offsets in predecessors_by_log.items():
        for offset in dict.fromkeys([*offsets[:_MAX_EXAMINED_FILE_COUNT], offsets[-1]]):
            with (
                contextlib.suppress(InputError, PermissionError, IncompleteFileError, StaleListingError),
                open_content(offset.path, offset.signature.inode) as content,
            ):
                file_head = parser_finder.parse_head(TrackedFile(offset), content, is_last=False)
                if file_head and (file_head.header or not file_head.parser.get_header()):
                    headers[base_path] = file_head.header.decode(HEADER_ENCODING)
                    break
    return headers


def create_sampling_position(position: SourcePosition) -> SourcePosition | None:
    """Return `position` with its two newest predecessors as unread inputs, or None if it has none.

    It serves to infer the columns of a log that is empty.
    """
    offsets = decode_offsets(position)
    # An empty generation still has bytes once it is compressed, so the newest alone may have no row.
    predecessors = _list_predecessors(offsets)[:2]
    if not predecessors:
        return None
    sampled_offsets = [
        FileOffset(offset.path, offset.signature, Fingerprint(), offset.base_path, is_log=True)
        if offset in predecessors
        else offset
        for offset in offsets
    ]
    return OffsetStore(position["pattern"], sampled_offsets).get_position()
