"""Classifies each file that matches no tracked file as new input, a predecessor or a duplicate."""

from collections import defaultdict
from pathlib import Path

from fedopt.connectors.file.tailing.content import (
    IncompleteFileError,
    StaleListingError,
    compute_full_fingerprint,
    compute_prefix_fingerprint,
    get_compression_suffix,
    is_prefix,
    open_content,
)
from fedopt.connectors.file.tailing.listing import FileEntry, FileListing
from fedopt.connectors.file.tailing.matching import FileMatcher, matches_fingerprint
from fedopt.connectors.file.tailing.position import FileOffset, FileRole, Fingerprint
from fedopt.connectors.file.tailing.tracked_file import TrackedFile, get_age_seconds
from fedopt.connectors.formats.registry import get_format_for_path

_TRUNCATE_TIMEOUT_SECONDS = 5
"""How long an unread log may stay identical to its new copy before both count as generations."""


def read_prefix_fingerprint(entry: FileEntry, *, is_raw: bool) -> Fingerprint:
    """Return the fingerprint of the first bytes of `entry`, decompressed unless `is_raw`.

    It is empty if the file cannot be decompressed yet.
    """
    try:
        with open_content(entry.path, entry.signature.inode, is_raw=is_raw) as content:
            return compute_prefix_fingerprint(content)
    except IncompleteFileError:
        return Fingerprint()


class FileDiscovery:
    """Computes `new_offsets` for the entries that `matcher` has not matched to a tracked file."""

    def __init__(
        self, listing: FileListing, matcher: FileMatcher, *, is_first_scan: bool, reads_whole_files: bool
    ) -> None:
        """If `is_first_scan`, the position has no record of the generations that predate it."""
        self._listing = listing
        self._unmatched_entries = matcher.unmatched_entries.values()
        self._is_first_scan = is_first_scan
        self._reads_whole_files = reads_whole_files
        self._matches_by_log: dict[str, dict[TrackedFile, FileEntry]] = defaultdict(dict)
        self.new_offsets: dict[str, FileOffset] = {}
        """By path."""
        if not matcher.unmatched_entries:
            return
        for file, entry in matcher.matches.items():
            self._matches_by_log[entry.name.base_path][file] = entry
        # An active log comes first, so that a truncation while its copy is examined can be detected.
        for entry in sorted(matcher.unmatched_entries.values(), key=FileEntry.get_sort_key, reverse=True):
            if offset := self._create_offset(entry):
                self.new_offsets[entry.path] = offset

    def _create_offset(self, entry: FileEntry) -> FileOffset | None:
        """Return the initial offset and role of the new `entry`, or None if it is not to be tracked yet.

        A duplicate or a predecessor starts as drained, so that it is never read.
        """
        is_compressed = bool(get_compression_suffix(entry.path))
        offset = FileOffset(entry.path, entry.signature, Fingerprint(), entry.name.base_path)
        if entry.name.rotation_suffix:
            is_predecessor = self._is_predecessor(entry)
            if not entry.signature.size and not is_predecessor:  # It may be a copy that has just started.
                return None
            can_compare = not is_compressed or not (is_predecessor or self._reads_whole_files)
            if can_compare and self._is_duplicate(entry, is_predecessor=is_predecessor):
                return self._skip_file(offset._replace(role=FileRole.DUPLICATE))
            if is_predecessor:
                return self._skip_file(offset._replace(role=FileRole.PREDECESSOR, is_raw=is_compressed))
        elif not entry.is_matched:
            return None
        elif (
            self._reads_whole_files and not entry.signature.size and not get_format_for_path(Path(entry.path))
        ):
            return None  # It is a marker such as `DONE`.
        is_raw = is_compressed and self._reads_whole_files
        return offset._replace(fingerprint=read_prefix_fingerprint(entry, is_raw=is_raw), is_raw=is_raw)

    def _skip_file(self, offset: FileOffset) -> FileOffset:
        """Return `offset` marked as drained, so that its file is not read, with a whole-file fingerprint.

        The fingerprint is empty if reading the file is not permitted.
        """
        try:
            with open_content(offset.path, offset.signature.inode, is_raw=offset.is_raw) as content:
                fingerprint = compute_full_fingerprint(content)
        except PermissionError:  # Its signature identifies it.
            fingerprint = Fingerprint()
        return offset._replace(fingerprint=fingerprint, line_count=None, is_drained=True)

    def _find_continuing_log(self, base_path: str) -> TrackedFile | None:
        """Return the tracked file that is still at `base_path` with the same inode.

        Return None if there is none, or if its fingerprint is empty.
        """
        for file, entry in self._matches_by_log[base_path].items():
            is_same_inode = entry.signature.inode == file.offset.signature.inode
            if entry.path == base_path and is_same_inode and file.offset.fingerprint.length:
                return file
        return None

    def _is_predecessor(self, entry: FileEntry) -> bool:
        """Return whether `entry`, which has a rotated name, must not be read.

        That holds if it predates the first run outside the pattern, or is unrelated to its apparent log.
        """
        base_path = entry.name.base_path
        if not self._is_first_scan:
            # `data-20260101.csv` and `data.csv.1` are unrelated to a `data.csv` that has not been rotated.
            file = self._find_continuing_log(base_path)
            if entry.is_matched or not file:
                return False
            return entry.name.is_infix or not self._may_have_been_rotated(file)
        matched_entries = self._matches_by_log[base_path].values()
        if any(other.get_sort_key() < entry.get_sort_key() for other in matched_entries):
            return False
        if not entry.is_matched:
            return True
        # The runs that stored only file prefixes did not list `app.jsonl.1` beside `app.jsonl`.
        was_unlisted = (
            self._listing.is_directory and not entry.name.is_infix and get_format_for_path(Path(base_path))
        )
        return bool(matched_entries and was_unlisted)

    def _may_have_been_rotated(self, file: TrackedFile) -> bool:
        """Return whether `file` may have been copied, truncated and refilled with the same first lines."""
        base_path = file.offset.path
        other_files = self._matches_by_log[base_path].keys() - {file}
        if any(other.offset.role == FileRole.INPUT for other in other_files):
            return True
        return any(
            matches_fingerprint(file, entry)
            for entry in self._unmatched_entries
            if entry.name.base_path == base_path
        )

    def _is_duplicate(self, entry: FileEntry, *, is_predecessor: bool) -> bool:
        """Return whether `entry` is a copy of the active log, as between the steps of `copytruncate`.

        `is_predecessor` means that `entry` would be skipped anyway, so it is compared only if recently
        modified. Raise `StaleListingError` if the active log was truncated meanwhile, or if only a later scan
        can tell a copy from an identical generation.
        """
        active_entry = self._listing.entries.get(entry.name.base_path)
        if not active_entry:
            return False
        continuing_file = self._find_continuing_log(active_entry.path)
        is_recent = get_age_seconds(entry.signature) < _TRUNCATE_TIMEOUT_SECONDS
        if not is_recent and (is_predecessor or not continuing_file):
            return False
        active_offset = continuing_file.offset if continuing_file else self.new_offsets.get(active_entry.path)
        with (
            open_content(entry.path, entry.signature.inode) as content,
            open_content(active_entry.path, active_entry.signature.inode) as active_content,
        ):
            is_copy = bool(content.read(1)) and is_prefix(content, active_content)
            if active_offset and not active_offset.fingerprint.matches_stream(active_content):
                raise StaleListingError
        if is_copy and not continuing_file and not is_predecessor:
            raise StaleListingError  # Only a truncation can tell a copy from an identical generation.
        return is_copy
