"""Tracks the files of a tailed pattern, and tells which of them to read next."""

import contextlib
import itertools
import logging
import os
import time
from collections import OrderedDict, defaultdict
from collections.abc import Container, Iterable
from typing import BinaryIO

from fedopt.connectors.file.tailing.content import (
    IncompleteFileError,
    StaleListingError,
    get_compression_suffix,
    open_file,
)
from fedopt.connectors.file.tailing.gaps import Gap
from fedopt.connectors.file.tailing.listing import FileListing, is_single_file, read_signature
from fedopt.connectors.file.tailing.position import (
    FileOffset,
    FileRole,
    FileSignature,
    Fingerprint,
    OffsetStore,
    decode_offsets,
    has_only_file_prefixes,
)
from fedopt.connectors.file.tailing.scan import ScanResult, scan_files
from fedopt.connectors.file.tailing.tracked_file import STALL_TIMEOUT_SECONDS, TrackedFile, get_age_seconds
from fedopt.connectors.source_batch import SourcePosition
from fedopt.errors import InputError

MAX_OPEN_FILE_COUNT = 100
_MAX_MISSING_FILE_COUNT = 1_000
_ROTATED_FILE_TIMEOUT_SECONDS = 10
"""How long a drained, rotated file stays open for a writer that has not yet reopened its log."""
_GAP_TIMEOUT_SECONDS = 1
_MIN_GAP_SCAN_COUNT = 5
"""A gap must persist for this time and number of scans, since a rotation in progress can look like one."""
_MIN_POLL_SECONDS = 0.002
_MAX_POLL_SECONDS = 0.05
_BUSY_INTERVAL_RATIO = 10
_IDLE_INTERVAL_RATIO = 250
"""The interval between polls or scans, as a multiple of the CPU time that one takes."""


def raise_if_stalled(error: IncompleteFileError) -> None:
    """Raise `InputError` if the file of `error` has not been modified for `STALL_TIMEOUT_SECONDS`."""
    signature = read_signature(error.path)
    if signature and get_age_seconds(signature) >= STALL_TIMEOUT_SECONDS:
        raise InputError(str(error)) from error


class FileMonitor:
    """Polls for new bytes and tracks rotation.

    A poll checks the open descriptors and the directories' times. Only a scan visits every file.
    """

    def __init__(
        self, pattern: str, position: SourcePosition, *, reads_whole_files: bool, allows_gaps: bool
    ) -> None:
        """Track the files of `position`, without listing any yet. With `allows_gaps`, a gap only warns."""
        self.is_single = is_single_file(pattern)
        self.unread_byte_count = 0
        self.newest_file: TrackedFile | None = None
        self.last_rank = 0
        self._pattern = pattern
        self._reads_whole_files = reads_whole_files
        self._allows_gaps = allows_gaps
        self._is_first_scan = has_only_file_prefixes(position)
        self._is_relocated = position.get("pattern") != pattern
        self._store = OffsetStore(pattern)
        self._files: dict[TrackedFile, None] = {}
        self._open_files: dict[TrackedFile, None] = {}
        self._pending_files: OrderedDict[TrackedFile, int] = OrderedDict()
        """In reading order, each with its unread bytes."""
        self._listing: FileListing | None = None
        self._is_scan_required = True
        self._gap: Gap | None = None
        self._gap_deadline = 0.0
        self._gap_scan_count = 0
        self._last_scan_time = 0.0
        self._last_poll_time = 0.0
        self._scan_cpu_seconds = 0.0
        self._poll_cpu_seconds = 0.0
        self._idle_seconds = _MIN_POLL_SECONDS
        for offset in decode_offsets(position):
            # A deleted file that was not drained was readable only through the previous run's descriptor.
            file = TrackedFile(offset._replace(is_missing=offset.is_missing and offset.is_drained))
            self._files[file] = None
            self._store_offset(file)

    def get_position(self) -> SourcePosition:
        """Return the checkpoint position of all files. It is the same object until an offset changes."""
        return self._store.get_position()

    def get_next_file(self, excluded_files: Container[TrackedFile] = ()) -> TrackedFile | None:
        """Return the first file with unread bytes that is not in `excluded_files`, or None."""
        for file in self._pending_files:
            if file not in excluded_files:
                return file
        return None

    def update_offset(self, file: TrackedFile, offset: FileOffset) -> None:
        """Set and store the `offset` of `file`, and update the pending files and `unread_byte_count`.

        A compressed file is closed once it is no longer pending.
        """
        file.set_offset(offset)
        self._store_offset(file)
        self.unread_byte_count -= self._pending_files.get(file, 0)
        if file.is_pending:
            self._pending_files[file] = max(file.signature.size - offset.byte_count, 0)
            self.unread_byte_count += self._pending_files[file]
            return
        self._pending_files.pop(file, None)
        if file.descriptor and file.compression_suffix:
            self._close_file(file)

    def _store_offset(self, file: TrackedFile) -> None:
        """Put the offset of `file` in the position. An unstarted input is stored only if it is a log."""
        offset = file.offset
        if file.is_started or offset.role != FileRole.INPUT:
            self._store.put_offset(file, offset)
        elif offset.is_log:  # Unread bytes are not part of the identity, so that a bad line can be corrected.
            self._store.put_offset(file, offset._replace(fingerprint=Fingerprint()))

    def open_descriptor(self, file: TrackedFile) -> BinaryIO:
        """Return the descriptor of `file`, opening it if necessary, which may close another file's.

        Raise `StaleListingError` if the file at its path has been replaced since the scan.
        """
        if file.descriptor:
            return file.descriptor
        self._evict_descriptor()
        descriptor = open_file(file.offset.path, file.offset.signature.inode)
        file.attach_descriptor(descriptor)
        self._open_files[file] = None
        # Reads do not verify the fingerprint of a compressed file, and its inode may have been reused.
        signature = FileSignature.from_stat(os.fstat(descriptor.fileno()))
        if file.compression_suffix and signature != file.signature:
            self._close_file(file)
            raise StaleListingError
        return descriptor

    def _evict_descriptor(self) -> bool:
        """Close one descriptor if `MAX_OPEN_FILE_COUNT` is reached, and return whether a slot is free.

        Logs and recently modified files are closed last, and a pending file only above the limit.
        """
        if len(self._open_files) < MAX_OPEN_FILE_COUNT:
            return True
        # Only its descriptor keeps an unread file readable after a deletion.
        files = [file for file in self._open_files if file not in self._pending_files]
        if not files and len(self._open_files) > MAX_OPEN_FILE_COUNT:
            files = [file for file in self._open_files if not file.is_detached]
        if files:
            self._close_file(min(files, key=lambda file: (file.offset.is_log, file.signature.modified_ns)))
        return len(self._open_files) < MAX_OPEN_FILE_COUNT

    def _close_file(self, file: TrackedFile) -> None:
        file.close_descriptor()
        self._open_files.pop(file, None)

    def close_descriptors(self) -> None:
        for file in list(self._open_files):
            self._close_file(file)

    def request_scan(self) -> None:
        """Make the next poll list all files."""
        self._is_scan_required = True

    def has_directory_changed(self) -> bool:
        """Return whether a directory's modification time differs from the last scan. True before any."""
        return not self._listing or self._listing.has_directory_changed()

    def wait_for_changes(self) -> None:
        """Sleep until the next poll, with a backoff while nothing changes."""
        limit = max(_MAX_POLL_SECONDS, _IDLE_INTERVAL_RATIO * self._poll_cpu_seconds)
        self._idle_seconds = min(1.2 * self._idle_seconds, limit)
        time.sleep(self._idle_seconds)

    def poll_files(self) -> None:
        """Check the open descriptors and the directories for changes, and run `scan_files` if it is due.

        Return at once if the previous poll was too recent. Both intervals scale with the CPU time taken.
        """
        min_interval = max(_MIN_POLL_SECONDS, _BUSY_INTERVAL_RATIO * self._poll_cpu_seconds)
        if time.monotonic() - self._last_poll_time < min_interval:
            return
        start_time = time.thread_time()
        # A writer finishes a generation before it starts the next, so the older one is checked later.
        open_files = sorted(self._open_files, key=lambda file: -file.rank)
        stats = {file: os.fstat(file.descriptor.fileno()) for file in open_files if file.descriptor}
        if self.has_directory_changed():
            self.request_scan()
        for file, stat in stats.items():
            self._check_descriptor(file, stat)
        self._poll_cpu_seconds = time.thread_time() - start_time
        ratio = _BUSY_INTERVAL_RATIO if self._is_scan_required else _IDLE_INTERVAL_RATIO
        if time.monotonic() - self._last_scan_time >= ratio * self._scan_cpu_seconds:
            self.scan_files()
        self._last_poll_time = time.monotonic()

    def _check_descriptor(self, file: TrackedFile, stat: os.stat_result) -> None:
        """Act on the `stat` of an open file: accept its growth, request a scan, or close it if obsolete."""
        signature = FileSignature.from_stat(stat)
        if signature == file.signature:
            is_obsolete = file.is_detached or file.is_rotated
            is_expired = time.monotonic() - file.last_change_time > _ROTATED_FILE_TIMEOUT_SECONDS
            if is_obsolete and is_expired and not file.is_pending:
                self._close_file(file)
        elif file.is_detached or file.is_rotated:
            self.accept_signature(file, signature)
        elif (
            self._is_scan_required
            or signature.size < file.signature.size
            or not file.offset.fingerprint.length
        ):
            self.request_scan()  # The bytes may be those of the generation after a `copytruncate`.
        else:
            self.accept_signature(file, signature)

    def accept_signature(self, file: TrackedFile, signature: FileSignature) -> None:
        """Record that the open `file` was modified to `signature`, so that its new bytes are read.

        If it was not pending yet, it is queued ahead of the unstarted files. The poll backoff is reset.
        """
        offset = file.offset if file.is_detached else file.offset._replace(signature=signature)
        file.record_change(signature)
        self._idle_seconds = _MIN_POLL_SECONDS
        was_pending = file in self._pending_files
        self.update_offset(file, offset._replace(is_drained=False))
        if not was_pending:
            # Started files precede the backlog of unstarted ones, which stays in order.
            started_files = itertools.takewhile(_has_priority, self._pending_files)
            for other_file in sorted({file, *started_files}, key=lambda other: -other.rank):
                self._pending_files.move_to_end(other_file, last=False)

    def raise_if_gap(self, *, is_idle: bool) -> None:
        """Raise `InputError` if a scan has confirmed a gap.

        Unless `is_idle`, defer the error while a deleted file that is still open has unread bytes.
        """
        if not self._gap:
            return
        unread_descriptors = (file.descriptor for file in self._open_files if file.is_pending)
        if is_idle or all(os.fstat(file.fileno()).st_nlink for file in unread_descriptors if file):
            raise InputError(f"{self._gap.description}. {self._gap.advice}")

    def compute_scan(self) -> ScanResult | None:
        """List the files and return their changes, without applying them.

        Return None during a rotation. Raise `InputError` if a compressed file has stayed incomplete for
        `STALL_TIMEOUT_SECONDS`.
        """
        start_time = time.thread_time()
        listing = FileListing(self._pattern, [file.offset for file in self._files], is_single=self.is_single)
        self._scan_cpu_seconds = time.thread_time() - start_time
        try:
            return scan_files(
                self._files,
                listing,
                is_resuming=self._listing is None,
                is_first_scan=self._is_first_scan,
                is_relocated=self._is_relocated,
                reads_whole_files=self._reads_whole_files,
            )
        except IncompleteFileError as error:
            raise_if_stalled(error)
        except StaleListingError:
            pass
        return None

    def scan_files(self) -> bool:
        """List all files and apply the changes. Return False if a later poll must repeat the scan.

        Changes that include a gap are not applied. Once the gap persists, it is stored for `raise_if_gap` or,
        if gaps are allowed, it is logged and the changes are applied.
        """
        result = self.compute_scan()
        self._last_scan_time = time.monotonic()
        self._is_scan_required = True
        if not result:
            return False
        if result.gaps:
            if not self._gap_scan_count:
                self._gap_deadline = self._last_scan_time + _GAP_TIMEOUT_SECONDS
            self._gap_scan_count += 1
            if self._last_scan_time < self._gap_deadline or self._gap_scan_count < _MIN_GAP_SCAN_COUNT:
                return False
            if not self._allows_gaps:
                self._gap = result.gaps[0]
                return False
            for gap in result.gaps:
                logging.getLogger("fedopt").warning(
                    f"{gap.description}. The run continues because allow_gaps is set."
                )
        self._gap = None
        self._gap_scan_count = 0
        self._listing = result.listing
        self._is_scan_required = result.listing.is_racy()
        self._is_first_scan = False
        self._is_relocated = False
        if result.has_changes():
            self._idle_seconds = _MIN_POLL_SECONDS
            self._apply_scan(result)
        return True

    def _apply_scan(self, result: ScanResult) -> None:
        """Apply `result`: store the changed offsets, drop files, reorder the rest and open descriptors.

        Only the latest `_MAX_MISSING_FILE_COUNT` closed, missing files stay tracked.
        """
        for file, offset in result.changed_offsets.items():
            if file in result.replaced_files:
                self._close_file(file)
            file.record_scan(offset)
            self._files[file] = None
            self._store_offset(file)
        missing_files = [file for file in self._files if file.offset.is_missing and not file.descriptor]
        missing_files.sort(key=lambda file: file.last_change_time)
        for file in {*result.dropped_files, *missing_files[:-_MAX_MISSING_FILE_COUNT]}:
            self._close_file(file)
            del self._files[file]
            self._store.remove_offset(file)
        self._order_files(result.listing)
        if not self._reads_whole_files:
            self._open_recent_files(filter(_requires_descriptor, result.changed_offsets))
        # The listing does not show what was appended to a file before it was compressed or deleted.
        for file in list(self._open_files):
            if file.descriptor and (file.is_detached or file.is_rotated):
                self._check_descriptor(file, os.fstat(file.descriptor.fileno()))

    def _order_files(self, listing: FileListing) -> None:
        """Rank and link the input files in reading order, and rebuild the queue of pending files.

        This also updates `last_rank`, `newest_file` and `unread_byte_count`.
        """
        files_by_log: dict[str, list[TrackedFile]] = defaultdict(list)
        for entry in listing.entries.values():
            files_by_log.setdefault(entry.name.base_path, [])
        for file in self._files:
            file.unlink_generations()
            if file.offset.role == FileRole.INPUT:
                files_by_log[file.offset.base_path].append(file)
        ordered_files = []
        for files in files_by_log.values():
            if len(files) > 1:
                _sort_generations(files, listing)
                TrackedFile.link_generations(files)
            ordered_files += files
        for rank, file in enumerate(ordered_files):
            file.set_rank(rank)
        present_files = [file for file in ordered_files if file.signature.size and not file.offset.is_missing]
        self.last_rank = present_files[-1].rank if present_files else 0
        self.newest_file = max(
            present_files, key=lambda file: (file.signature.modified_ns, file.rank), default=None
        )
        pending_files = [file for file in ordered_files if file.is_pending]
        pending_files.sort(key=lambda file: not _has_priority(file))
        self._pending_files = OrderedDict(
            (file, max(file.signature.size - file.offset.byte_count, 0)) for file in pending_files
        )
        self.unread_byte_count = sum(self._pending_files.values())

    def _open_recent_files(self, files: Iterable[TrackedFile]) -> None:
        """Open `files` up to `MAX_OPEN_FILE_COUNT`, logs first and then the most recently modified."""
        files = sorted(files, key=lambda file: (not file.offset.is_log, -file.signature.modified_ns))
        for file in files[:MAX_OPEN_FILE_COUNT]:
            if not file.descriptor and not self._evict_descriptor():
                return
            with contextlib.suppress(StaleListingError):
                self.open_descriptor(file)


def _requires_descriptor(file: TrackedFile) -> bool:
    """Return whether `file` has unread bytes or may receive more."""
    offset = file.offset
    if file.is_pending:
        return True
    if offset.role != FileRole.INPUT or offset.is_missing or get_compression_suffix(offset.path):
        return False
    return not file.is_rotated or get_age_seconds(file.signature) < _ROTATED_FILE_TIMEOUT_SECONDS


def _has_priority(file: TrackedFile) -> bool:
    """Return whether any bytes of `file`, or of another generation of its log, have been consumed."""
    return file.is_in_started_log or file.is_started


def _sort_generations(files: list[TrackedFile], listing: FileListing) -> None:
    """Sort the generations of one log in place, oldest first."""

    def get_sort_key(file: TrackedFile) -> tuple[int, int, str]:
        offset = file.offset
        if offset.is_missing:
            return -1, file.signature.modified_ns, ""
        if offset.path != offset.base_path and not listing.parse_name(offset.path).rotation_suffix:
            return 2, file.signature.modified_ns, ""
        return listing.parse_name(offset.path).get_sort_key(file.signature.modified_ns)

    if any(file.offset.is_log or get_compression_suffix(file.offset.path) for file in files):
        files.sort(key=get_sort_key)
    else:  # `part.csv.1` and `part.csv.2` without `part.csv` may be numbered in either direction.
        files.sort(key=lambda file: (file.signature.modified_ns, len(file.offset.path), file.offset.path))
