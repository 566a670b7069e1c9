"""Compares a listing with the tracked files, and computes their new offsets."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, field

from fedopt.connectors.file.tailing.content import (
    StaleListingError,
    compute_full_fingerprint,
    get_compression_suffix,
    open_content,
)
from fedopt.connectors.file.tailing.discovery import FileDiscovery, read_prefix_fingerprint
from fedopt.connectors.file.tailing.gaps import Gap, GapDetector
from fedopt.connectors.file.tailing.listing import FileEntry, FileListing, read_signature
from fedopt.connectors.file.tailing.matching import FileMatcher
from fedopt.connectors.file.tailing.position import FileOffset, FileRole
from fedopt.connectors.file.tailing.tracked_file import STALL_TIMEOUT_SECONDS, TrackedFile, get_age_seconds


@dataclass
class ScanResult:
    """The changes that one scan would make to the tracked files."""

    listing: FileListing
    matches: dict[TrackedFile, FileEntry]
    changed_offsets: dict[TrackedFile, FileOffset] = field(default_factory=dict)
    """The new offset of each file that is changed or new."""
    replaced_files: set[TrackedFile] = field(default_factory=set)
    """The files whose descriptor no longer refers to their content."""
    dropped_files: list[TrackedFile] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)

    def has_changes(self) -> bool:
        """Return whether the scan changed a file's offset or dropped a file."""
        return bool(self.changed_offsets or self.dropped_files)


def scan_files(
    files: Collection[TrackedFile],
    listing: FileListing,
    *,
    is_resuming: bool,
    is_first_scan: bool,
    is_relocated: bool,
    reads_whole_files: bool,
) -> ScanResult:
    """Return the changes that `listing` shows in the tracked `files`, without modifying them.

    `is_resuming` marks a monitor's first scan, `is_first_scan` a position without a record of rotated
    generations, and `is_relocated` a changed pattern. `reads_whole_files` means that files are read once
    complete, not by line. Raise `StaleListingError` if a rotation interfered.
    """
    matcher = FileMatcher(files, listing, is_relocated=is_relocated)
    result = ScanResult(listing, matcher.matches)
    for file, entry in matcher.matches.items():
        is_unchanged = entry.path == file.offset.path and entry.signature == file.offset.signature
        if not is_unchanged or file.offset.is_missing or is_resuming:
            _move_file(result, file, entry, matcher)
    for file in matcher.confirmed_duplicates:
        offset = result.changed_offsets.get(file, file.offset)
        result.changed_offsets[file] = offset._replace(role=FileRole.PREDECESSOR)
    lost_files = [file for file in files if file not in matcher.matches and not file.offset.is_missing]
    for file in lost_files:
        _remove_file(result, file)
    discovery = FileDiscovery(
        listing, matcher, is_first_scan=is_first_scan, reads_whole_files=reads_whole_files
    )
    for offset in discovery.new_offsets.values():
        result.changed_offsets[TrackedFile(offset)] = offset
    if not result.has_changes():
        return result

    _mark_logs(result, files)
    offsets = (*result.changed_offsets.values(), *(file.offset for file in lost_files))
    if not listing.is_current({offset.base_path for offset in offsets}):
        raise StaleListingError
    if any(_is_being_copied(offset.base_path) for offset in result.changed_offsets.values() if offset.is_log):
        raise StaleListingError
    if reads_whole_files:
        lost_files = _exclude_abandoned_files(lost_files, listing)
    detector = GapDetector(listing, matcher, discovery.new_offsets, is_resuming=is_resuming)
    result.gaps = list(detector.find_gaps(lost_files))
    return result


def _is_being_copied(base_path: str) -> bool:
    """Return whether logrotate's `renamecopy` is still holding a generation under a temporary name."""
    signature = read_signature(f"{base_path}.tmp")
    return signature is not None and get_age_seconds(signature) < STALL_TIMEOUT_SECONDS


def _move_file(result: ScanResult, file: TrackedFile, entry: FileEntry, matcher: FileMatcher) -> None:
    """Add to `result` the offset of `file` under the path and signature of its matching `entry`.

    `matcher` supplies the new fingerprint of a partial copy. A modified input is no longer drained.
    """
    previous = file.offset
    is_unrelated_name = entry.path not in result.listing.entries
    offset = previous._replace(
        path=entry.path,
        signature=entry.signature,
        base_path=previous.base_path if is_unrelated_name else entry.name.base_path,
        fingerprint=matcher.new_fingerprints.get(file, previous.fingerprint),
        is_missing=False,
    )
    is_other_inode = file.descriptor is not None and entry.signature.inode != file.signature.inode
    # An intact descriptor stays the source of a copied file: a writer may still append to the deleted one.
    keeps_descriptor = is_other_inode and entry.path != entry.name.base_path and file.get_intact_descriptor()
    is_modified = not keeps_descriptor and entry.signature != file.signature
    if is_modified and offset.role == FileRole.INPUT:
        offset = offset._replace(is_drained=False)
        if is_other_inode:
            result.replaced_files.add(file)
    elif is_modified and entry.signature.inode == previous.signature.inode:
        with open_content(entry.path, entry.signature.inode, is_raw=offset.is_raw) as content:
            offset = offset._replace(fingerprint=compute_full_fingerprint(content))
    # The fingerprint of a compressed file does not advance with its offset, so it must be distinctive now.
    is_newly_compressed = get_compression_suffix(entry.path) and entry.signature != previous.signature
    if (
        offset.role == FileRole.INPUT
        and not offset.is_drained
        and (is_newly_compressed or not file.is_started)
    ):
        fingerprint = read_prefix_fingerprint(entry, is_raw=offset.is_raw)
        offset = offset._replace(fingerprint=max(fingerprint, offset.fingerprint))
    result.changed_offsets[file] = offset


def _remove_file(result: ScanResult, file: TrackedFile) -> None:
    """Add to `result` that `file` has no entry. It stays tracked if it is readable or was fully read."""
    is_readable = bool(file.compression_suffix or file.get_intact_descriptor())
    if is_readable:
        result.changed_offsets[file] = file.offset._replace(is_missing=True)
    elif file.offset.role == FileRole.INPUT and file.is_started and file.offset.is_drained:
        result.changed_offsets[file] = file.offset._replace(is_missing=True)
        result.replaced_files.add(file)
    else:
        result.dropped_files.append(file)


def _mark_logs(result: ScanResult, files: Collection[TrackedFile]) -> None:
    """Set `is_log` in `result.changed_offsets` for each generation of a log whose rotation is evident.

    Also set `is_copy` for a new rotated generation whose active log has kept its inode.
    """
    entries = result.listing.entries
    rotated_paths = {entry.name.base_path for entry in entries.values() if entry.name.rotation_suffix}
    active_paths = entries.keys() | {file.offset.path for file in files}
    log_paths = (rotated_paths & active_paths) | {
        file.offset.base_path for file in files if file.offset.is_log
    }
    if not log_paths:
        return
    truncated_paths = set()
    for file in files:
        offset = file.offset
        entry = entries.get(offset.base_path)
        is_active = entry and offset.path == entry.path and not offset.is_missing
        if entry and is_active and offset.signature.inode == entry.signature.inode:
            truncated_paths.add(offset.base_path)
    known_files = set(files)
    for file in known_files.union(result.changed_offsets).difference(result.dropped_files):
        offset = result.changed_offsets.get(file, file.offset)
        if offset.base_path not in log_paths:
            continue
        was_rotated = file in known_files and file.offset.path != file.offset.base_path
        is_new_copy = offset.base_path in truncated_paths and offset.path != offset.base_path
        if is_new_copy and not was_rotated:
            result.changed_offsets[file] = offset._replace(is_log=True, is_copy=True)
        elif not offset.is_log:
            result.changed_offsets[file] = offset._replace(is_log=True)


def _exclude_abandoned_files(lost_files: list[TrackedFile], listing: FileListing) -> list[TrackedFile]:
    """Return the started `lost_files`, and warn about each unstarted input that was deleted.

    A writer may rewrite or delete a file that is read whole before it is complete, which is no gap.
    """
    for file in lost_files:
        if (
            not file.is_started
            and file.offset.role == FileRole.INPUT
            and file.offset.path not in listing.entries
        ):
            logging.getLogger("fedopt").warning(f"{file.offset.path} was deleted before it was read.")
    return [file for file in lost_files if file.is_started]
