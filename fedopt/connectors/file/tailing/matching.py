"""Finds each tracked file in a new listing, after any renames, copies and compressions.

An inode number identifies a file only while a descriptor is open, because file systems reuse them.
Otherwise the content decides. If several generations start with the consumed bytes, any one-to-one
assignment leaves the same lines unread, so the longest fingerprint chooses first.
"""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import BinaryIO

from fedopt.connectors.file.tailing.content import (
    IncompleteFileError,
    compute_prefix_fingerprint,
    get_compression_suffix,
    has_byte_at,
    is_prefix,
    open_content,
)
from fedopt.connectors.file.tailing.listing import FileEntry, FileListing
from fedopt.connectors.file.tailing.position import FileRole, Fingerprint
from fedopt.connectors.file.tailing.tracked_file import TrackedFile, get_age_seconds

_MAX_COPY_TO_TRUNCATE_SECONDS = 60


def matches_fingerprint(file: TrackedFile, entry: FileEntry) -> bool:
    """Return whether `entry` starts with the fingerprinted bytes of `file`. True if there are none."""
    if not file.offset.fingerprint.length:
        return True
    with open_content(entry.path, entry.signature.inode, is_raw=file.offset.is_raw) as content:
        return file.offset.fingerprint.matches_stream(content)


class FileMatcher:
    """Matches tracked files to entries. It modifies neither, so that its result can be discarded."""

    def __init__(self, files: Collection[TrackedFile], listing: FileListing, *, is_relocated: bool) -> None:
        """If `is_relocated`, the pattern has changed, and files are found by name in any directory."""
        self.matches: dict[TrackedFile, FileEntry] = {}
        self.unmatched_entries = dict(listing.entries)
        self.new_fingerprints: dict[TrackedFile, Fingerprint] = {}
        """The new fingerprints of the files that matched a copy which lacks the end of their fingerprint."""
        self.confirmed_duplicates: list[TrackedFile] = []
        """The copies whose log was never truncated, such as backups."""
        self._listing = listing
        self._is_relocated = is_relocated
        self._entries_by_inode: dict[int, FileEntry] = {}
        self._candidates_by_log: dict[str, list[FileEntry]] = defaultdict(list)

        for file in files:
            entry = listing.entries.get(file.offset.path)
            if entry and entry.signature == file.offset.signature and entry.path in self.unmatched_entries:
                self._add_match(file, entry)
        remaining_files = self._match_by_inode([file for file in files if file not in self.matches])
        self._review_duplicates()
        self._match_by_content(remaining_files)

    def _add_match(self, file: TrackedFile, entry: FileEntry) -> None:
        """Match `file` to `entry`, and remove `entry` from the candidates for other files."""
        self.matches[file] = entry
        self.unmatched_entries.pop(entry.path, None)
        self._entries_by_inode.pop(entry.signature.inode, None)

    def _match_by_inode(self, files: list[TrackedFile]) -> list[TrackedFile]:
        """Match those `files` whose inode is certain to identify them, and return the others.

        That requires an unchanged signature, or an open descriptor of a file that was not truncated.
        """
        entries = list(self.unmatched_entries.values())
        self._entries_by_inode = {entry.signature.inode: entry for entry in entries}
        present_inodes = (file.offset.signature.inode for file in files if not file.offset.is_missing)
        if not self._entries_by_inode.keys() >= set(present_inodes):
            for entry in self._listing.list_unrelated_entries():
                self._entries_by_inode.setdefault(entry.signature.inode, entry)
        for file in files:
            candidate = self._entries_by_inode.get(file.offset.signature.inode)
            if not candidate:
                continue
            is_open = file.descriptor is not None and file.signature.inode == candidate.signature.inode
            if candidate.signature == file.offset.signature or (
                is_open and (file.compression_suffix or file.get_intact_descriptor())
            ):
                self._add_match(file, candidate)
        return [file for file in files if file not in self.matches]

    def _review_duplicates(self) -> None:
        """Unmatch each duplicate whose active log is gone or truncated, so that its lines are read.

        Add to `confirmed_duplicates` the others that are older than `_MAX_COPY_TO_TRUNCATE_SECONDS`.
        """
        for file, entry in list(self.matches.items()):
            if file.offset.role != FileRole.DUPLICATE:
                continue
            active_entry = self._listing.entries.get(entry.name.base_path)
            if not active_entry or not matches_fingerprint(file, active_entry):
                del self.matches[file]
                self.unmatched_entries[entry.path] = entry
            elif get_age_seconds(entry.signature) > _MAX_COPY_TO_TRUNCATE_SECONDS:
                self.confirmed_duplicates.append(file)

    def _get_log_key(self, base_path: str) -> str:
        """Return the key that groups a log's generations: `base_path`, or its file name if relocated."""
        return os.path.basename(base_path) if self._is_relocated else base_path  # noqa: PTH119

    def _match_by_content(self, files: Iterable[TrackedFile]) -> None:
        """Match `files` by fingerprint, longest first, to the entry with the same inode or to a copy."""
        files = [
            file
            for file in files
            if file.offset.role != FileRole.DUPLICATE and (not file.offset.is_missing or file.descriptor)
        ]
        if not files:
            return
        for entry in sorted(self.unmatched_entries.values(), key=FileEntry.get_sort_key):
            self._candidates_by_log[self._get_log_key(entry.name.base_path)].append(entry)
        files.sort(key=lambda file: -max(file.offset.byte_count, file.offset.fingerprint.length))
        for file in files:
            if match := self._find_same_inode(file) or self._find_copy(file):
                self._add_match(file, match)

    def _find_same_inode(self, file: TrackedFile) -> FileEntry | None:
        """Return the entry with the inode and fingerprint of `file`, or None if there is none.

        This finds a file that has grown while no descriptor was open.
        """
        offset = file.offset
        entry = self._entries_by_inode.get(offset.signature.inode)
        if not entry or offset.is_missing:
            return None
        name = self._listing.get_tracked_name(offset)
        is_same_log = entry.name.base_path == name.base_path and name.can_become(entry.name)
        has_grown = file.is_started and entry.signature.size > offset.signature.size
        if offset.role != FileRole.INPUT and not (entry.path == offset.path and offset.fingerprint.length):
            return None
        if get_compression_suffix(entry.path) != get_compression_suffix(offset.path):
            return None
        try:
            return entry if (is_same_log or has_grown) and matches_fingerprint(file, entry) else None
        except IncompleteFileError:
            return None

    def _find_copy(self, file: TrackedFile) -> FileEntry | None:
        """Return the unmatched generation that is a copy of `file`, possibly compressed, or None.

        A copy that may be only a prefix also gets an entry in `new_fingerprints`.
        """
        name = self._listing.get_tracked_name(file.offset)
        candidates = [
            entry
            for entry in self._candidates_by_log.get(self._get_log_key(name.base_path), ())
            if entry.path in self.unmatched_entries and name.can_become(entry.name)
        ]
        if descriptor := file.get_intact_descriptor():
            return self._find_copy_of_descriptor(file, descriptor, candidates)
        for entry in candidates:
            if not matches_fingerprint(file, entry):
                continue
            if file.offset.role == FileRole.INPUT or not self._is_longer(file, entry):
                return entry
        if file.offset.role == FileRole.INPUT and not file.offset.is_raw:
            for entry in reversed(candidates):
                if self._is_early_copy(file, entry):
                    return entry
        return None

    def _is_longer(self, file: TrackedFile, entry: FileEntry) -> bool:
        """Return whether the content of `entry` extends beyond the fingerprinted bytes of `file`."""
        with open_content(entry.path, entry.signature.inode, is_raw=file.offset.is_raw) as content:
            return has_byte_at(content, file.offset.fingerprint.length)

    def _find_copy_of_descriptor(
        self, file: TrackedFile, descriptor: BinaryIO, candidates: list[FileEntry]
    ) -> FileEntry | None:
        """Return the entry of `candidates` that is a copy of the open `descriptor` of `file`, or None.

        A rotated copy may be only a prefix, since it lacks any lines that a writer appended to the renamed
        file, so its fingerprint is stored in `new_fingerprints`.
        """
        fingerprints = {}
        for entry in candidates:
            with open_content(entry.path, entry.signature.inode) as content:
                if entry.path != entry.name.base_path:
                    fingerprint = compute_prefix_fingerprint(content)
                    if fingerprint.matches_stream(descriptor):
                        fingerprints[entry] = fingerprint
                # A longer version may replace a file, as with rsync. One that follows a deletion is new.
                elif not fingerprints and file.is_started and not file.offset.is_missing:
                    return entry if is_prefix(descriptor, content) else None
        if not fingerprints:
            return None
        best_entry = max(fingerprints, key=lambda entry: fingerprints[entry].length)
        self.new_fingerprints[file] = fingerprints[best_entry]
        return best_entry

    def _is_early_copy(self, file: TrackedFile, entry: FileEntry) -> bool:
        """Return whether `entry` was copied from `file` before the last bytes that were seen in `file`.

        This is judged by name, time and length. If so, store the copy's fingerprint in `new_fingerprints`.
        """
        delay_seconds = (file.signature.modified_ns - entry.signature.modified_ns) / 1e9
        if not entry.name.rotation_suffix or not 0 <= delay_seconds <= _MAX_COPY_TO_TRUNCATE_SECONDS:
            return False
        with open_content(entry.path, entry.signature.inode) as content:
            if has_byte_at(content, file.offset.fingerprint.length - 1):
                return False
            self.new_fingerprints[file] = compute_prefix_fingerprint(content)
        return True
