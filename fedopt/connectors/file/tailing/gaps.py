"""Detects lines that were written to a tailed file and can no longer be read."""

import itertools
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from fedopt.connectors.file.tailing.content import open_content
from fedopt.connectors.file.tailing.listing import FileEntry, FileListing
from fedopt.connectors.file.tailing.matching import FileMatcher
from fedopt.connectors.file.tailing.position import FileOffset, FileRole
from fedopt.connectors.file.tailing.tracked_file import TrackedFile

_COMPARED_BYTES = 16 << 10
_MIN_YEAR = 1_000
"""A suffix such as `.2026` is not an index."""
_RESTORE_ADVICE = (
    "Restore the missing file to that directory and restart. To continue without those lines, give the table"
    " the option allow_gaps = true."
)


class Gap(NamedTuple):
    """A loss of lines, and the remedy for the error message."""

    description: str
    advice: str = _RESTORE_ADVICE


class GapDetector:
    """Finds the gaps that one scan reveals. `new_offsets` are those of the newly discovered files."""

    def __init__(
        self,
        listing: FileListing,
        matcher: FileMatcher,
        new_offsets: Mapping[str, FileOffset],
        *,
        is_resuming: bool,
    ) -> None:
        self._listing = listing
        self._matcher = matcher
        self._is_resuming = is_resuming
        self._new_entries_by_log: dict[str, list[FileEntry]] = defaultdict(list)
        for offset in new_offsets.values():
            if offset.role == FileRole.INPUT:
                self._new_entries_by_log[offset.base_path].append(listing.entries[offset.path])

    def find_gaps(self, lost_files: Collection[TrackedFile]) -> Iterator[Gap]:
        """Yield each possible loss of lines: a file replaced by an edit or lost unread, or a missing log.

        `lost_files` were present at the previous scan, and match no entry now.
        """
        for file in lost_files:
            replacement = self._matcher.unmatched_entries.get(file.offset.path)
            if replacement and _is_edited_version(replacement, file):
                yield Gap(
                    f"{file.offset.path} was replaced by an edited version, whose lines were partly read",
                    "To read it again from its start, give the table the option allow_gaps = true.",
                )
        yield from map(Gap, self._find_missing_lines(lost_files))

    def _find_missing_lines(self, lost_files: Collection[TrackedFile]) -> Iterator[str]:
        """Yield a description of each loss: unread bytes of `lost_files`, or a missing log generation."""
        lost_files_by_log = {}
        for file in lost_files:
            if problem := self._describe_gap(file):
                yield problem
            elif file.offset.role != FileRole.DUPLICATE and (file.offset.is_log or file.is_started):
                lost_files_by_log[self._listing.get_tracked_name(file.offset).base_path] = file
        matches_by_log: dict[str, dict[TrackedFile, FileEntry]] = defaultdict(dict)
        for file, entry in self._matcher.matches.items():
            if entry.name.base_path in lost_files_by_log or entry.name.base_path in self._new_entries_by_log:
                matches_by_log[entry.name.base_path][file] = entry
        for base_path, file in lost_files_by_log.items():
            if problem := self._check_continuity(base_path, file, matches_by_log[base_path]):
                yield problem
        for base_path, matches in matches_by_log.items():
            if any(file.offset.is_log or file.offset.path == base_path for file in matches):
                yield from self._find_missing_indexes(base_path, matches.values())
                problem = self._check_newest_index(base_path, matches) if self._is_resuming else None
                if problem:
                    yield problem

    def _describe_gap(self, file: TrackedFile) -> str | None:
        """Return a description of the gap if the lost `file` may have had unread lines, or else None.

        A file that is compressed, is no input, or can still be read through its descriptor has no gap.
        """
        offset = file.offset
        if offset.role != FileRole.INPUT or file.compression_suffix or file.get_intact_descriptor():
            return None
        name = self._listing.get_tracked_name(offset)
        replacement = self._matcher.unmatched_entries.get(offset.path)
        is_rewritten = replacement is not None and replacement.signature.inode == offset.signature.inode
        is_replaced = not name.rotation_suffix and bool(self._new_entries_by_log.get(name.base_path))
        if self._is_resuming and (is_rewritten or is_replaced):
            return (
                f"{offset.path} has changed since the checkpoint, and no rotated copy in its directory starts"
                f" with the {offset.byte_count:,} bytes that were read, so any lines after them are missing"
            )
        has_unread_bytes = not offset.is_drained and offset.signature.size > 0
        if is_rewritten and (file.descriptor or not has_unread_bytes):
            return (
                f"{offset.path} was truncated or rewritten, and no rotated copy in its directory starts with"
                f" the {offset.byte_count:,} bytes that were read, so any lines after them are missing"
            )
        if has_unread_bytes:
            return f"{offset.path} was deleted, replaced or moved away before it was read to its end"
        return None

    def _check_continuity(
        self, base_path: str, lost_file: TrackedFile, matches: Mapping[TrackedFile, FileEntry]
    ) -> str | None:
        """Return a gap description if generations after `lost_file` may have been deleted, or else None.

        `matches` are the surviving tracked files of the log `base_path`. Rotation deletes the oldest
        generation first, so if a tracked one remains, so do all later ones.
        """
        if not lost_file.offset.is_log and lost_file.offset.path != base_path:
            return None
        for file, entry in matches.items():
            if file.descriptor or file.has_distinctive_fingerprint:
                return None
            if not self._is_resuming and file.offset.fingerprint.length:
                return None
            if entry.name.rotation_suffix and entry.signature == file.offset.signature:
                return None
        entries = [*self._new_entries_by_log.get(base_path, ()), *matches.values()]
        rotated_entries = [entry for entry in entries if entry.name.rotation_suffix]
        if not rotated_entries:
            return None
        oldest_entry = min(rotated_entries, key=FileEntry.get_sort_key)
        return (
            f"{base_path} was rotated until the generations that had been read were deleted, so lines before"
            f" those of {oldest_entry.path} may be missing"
        )

    def _find_missing_indexes(self, base_path: str, matched_entries: Collection[FileEntry]) -> Iterator[str]:
        """Yield a gap description for each new generation `base_path.N` without a `base_path.N+1`.

        The oldest of the new generations and the tracked `matched_entries` is exempt.
        """
        new_entries = self._new_entries_by_log.get(base_path, [])
        if not any(entry.name.rotation_suffix for entry in new_entries):
            return
        present_indexes = self._list_indexed_entries(base_path)
        entries = sorted([*matched_entries, *new_entries], key=FileEntry.get_sort_key)
        for older_entry, entry in itertools.pairwise(entries):
            index = entry.name.get_rotation_index()
            if entry in new_entries and index is not None and index + 1 not in present_indexes:
                yield f"The generation of {base_path} between {older_entry.path} and {entry.path} is missing"

    def _check_newest_index(self, base_path: str, matches: Mapping[TrackedFile, FileEntry]) -> str | None:
        """Return a gap description if the newest rotated generation of `base_path` is gone, or else None.

        That is when the lowest rotation index exceeds 1, although the active log has been rotated. `matches`
        maps the log's surviving tracked files to their current entries.
        """
        entries_by_index = self._list_indexed_entries(base_path)
        index = min(entries_by_index, default=0)
        if not 1 < index < _MIN_YEAR:
            return None
        if entries_by_index[index] not in (*matches.values(), *self._new_entries_by_log.get(base_path, ())):
            return None  # An empty generation may predate the checkpoint without being part of it.
        for file, entry in matches.items():
            previous_index = self._listing.get_tracked_name(file.offset).get_rotation_index()
            if previous_index is not None and (previous_index >= index or entry == entries_by_index[index]):
                return None  # The log's indexes start above 1, or the active log has not been rotated yet.
            if entry.path == base_path and file.offset.fingerprint.length:
                return None
        return f"The generation of {base_path} after {entries_by_index[index].path} is missing"

    def _list_indexed_entries(self, base_path: str) -> dict[int, FileEntry]:
        """Return the listed generations of the log `base_path` by rotation index: 2 for `app.log.2`."""
        entries = {}
        for entry in self._listing.entries.values():
            index = entry.name.get_rotation_index() if entry.name.base_path == base_path else None
            if index is not None:
                entries[index] = entry
        return entries


def _is_edited_version(entry: FileEntry, file: TrackedFile) -> bool:
    """Return whether `entry` has overwritten `file` and has most of its first lines, as after `sed -i`."""
    descriptor = file.get_intact_descriptor()
    if not descriptor or os.fstat(descriptor.fileno()).st_nlink or file.offset.is_raw:
        return False
    descriptor.seek(0)
    consumed_lines = descriptor.read(min(file.offset.byte_count, _COMPARED_BYTES)).splitlines()
    lines = set(consumed_lines[file.offset.header.count("\n") :]) - {b""}
    with open_content(entry.path, entry.signature.inode) as content:
        shared_lines = lines.intersection(content.read(2 * _COMPARED_BYTES).splitlines())
    return len(lines) > 1 and 2 * len(shared_lines) >= len(lines)
