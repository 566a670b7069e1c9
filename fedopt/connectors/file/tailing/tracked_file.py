"""One generation of a tailed file: its stored offset, and its state in this run."""

import itertools
import time
from collections.abc import Sequence
from typing import BinaryIO

from fedopt.connectors.file.tailing.content import get_compression_suffix
from fedopt.connectors.file.tailing.position import FileOffset, FileRole, FileSignature

SETTLE_SECONDS = 0.5
"""A file must be unmodified for this long before it can count as complete."""
STALL_TIMEOUT_SECONDS = 60
"""A file that cannot be opened is an error once it has been unmodified for this long."""


def get_age_seconds(signature: FileSignature) -> float:
    """Return the time since the last write. Clock skew counts as age, so that no wait is endless."""
    return abs(time.time() - signature.modified_ns / 1e9)


class TrackedFile:
    """A file that a monitor knows, linked to the adjacent generations of its log."""

    def __init__(self, offset: FileOffset) -> None:
        self.offset = offset
        self.signature = offset.signature
        """The signature of the file that is read. It differs from `offset.signature` if `is_detached`."""
        self.descriptor: BinaryIO | None = None
        self.compression_suffix = ""
        """The compression suffix of the file that `descriptor` refers to."""
        self.predecessor: TrackedFile | None = None
        self.successor: TrackedFile | None = None
        self.is_in_started_log = False
        self.rank = 0
        """The index in the order of names, with the generations of each log oldest first."""
        self.last_change_time = time.monotonic()
        self._stalled_signature: FileSignature | None = None
        """The signature at which the reader last found the end of the file incomplete."""
        self.has_grown_after_stall = False
        self.has_reported_stall = False

    @property
    def is_detached(self) -> bool:
        """Whether `descriptor` refers to a file that was deleted, moved away or replaced by a copy."""
        if not self.descriptor:
            return False
        return self.offset.is_missing or self.signature.inode != self.offset.signature.inode

    @property
    def is_rotated(self) -> bool:
        """Whether the file is a generation of a log other than the active one."""
        return self.offset.is_log and (self.offset.is_missing or self.offset.path != self.offset.base_path)

    @property
    def is_pending(self) -> bool:
        """Whether the file has bytes that must and can still be read."""
        if self.offset.role != FileRole.INPUT or self.offset.is_drained:
            return False
        return not self.offset.is_missing or self.descriptor is not None

    @property
    def is_stalled(self) -> bool:
        """Whether the file is unchanged since the reader found its last line incomplete."""
        return self._stalled_signature == self.signature

    @property
    def is_started(self) -> bool:
        """Whether any bytes of the file have been consumed."""
        return self.offset.byte_count > 0

    @property
    def has_distinctive_fingerprint(self) -> bool:
        """Whether the consumed bytes go beyond a first line, which the generations of a log may share."""
        line_count = self.offset.line_count
        header_line_count = max(self.offset.header.count("\n"), 1)
        return self.offset.fingerprint.length > 0 and (line_count is None or line_count > header_line_count)

    def get_intact_descriptor(self) -> BinaryIO | None:
        """Return `descriptor`, or None if it is closed, compressed or no longer matches the fingerprint."""
        if not self.descriptor or self.compression_suffix:
            return None
        return self.descriptor if self.offset.fingerprint.matches_stream(self.descriptor) else None

    def find_started_predecessor(self) -> TrackedFile | None:
        """Return the nearest older generation of which bytes were consumed, or None."""
        file = self.predecessor
        while file and not file.is_started:
            file = file.predecessor
        return file

    def find_nonempty_predecessor(self) -> TrackedFile | None:
        """Return the nearest older generation with a non-empty fingerprint, or None."""
        file = self.predecessor
        while file and not file.offset.fingerprint.length:
            file = file.predecessor
        return file

    def find_nonempty_successor(self) -> TrackedFile | None:
        """Return the nearest newer generation that has bytes and is still readable, or None."""
        file = self.successor
        while file and not (file.signature.size and (file.descriptor or not file.offset.is_missing)):
            file = file.successor
        return file

    def attach_descriptor(self, descriptor: BinaryIO) -> None:
        """Take ownership of `descriptor`, which was opened at the path of `offset`."""
        self.descriptor = descriptor
        self.compression_suffix = get_compression_suffix(self.offset.path)

    def close_descriptor(self) -> None:
        """Close any descriptor, after which the file is again the one that `offset` describes."""
        if self.descriptor:
            self.descriptor.close()
            self.descriptor = None
        self.compression_suffix = ""
        self.signature = self.offset.signature

    def set_offset(self, offset: FileOffset) -> None:
        """Replace `offset`. Only the monitor's `update_offset` also stores it in the position."""
        self.offset = offset

    def record_scan(self, offset: FileOffset) -> None:
        """Set the `offset` at which a scan found the modified or renamed file, and `last_change_time`.

        `signature` becomes that of `offset`, unless the file `is_detached`.
        """
        self.offset = offset
        self.record_change(self.signature if self.is_detached else offset.signature)

    def record_change(self, signature: FileSignature) -> None:
        """Set `signature`, and set `last_change_time` to now."""
        self.signature = signature
        self.last_change_time = time.monotonic()

    def record_stall(self) -> None:
        """Record that the file, at its current signature, ends in an incomplete line."""
        self._stalled_signature = self.signature

    def record_read(self) -> None:
        """Set `has_grown_after_stall` if `signature` has changed since `record_stall`."""
        if self._stalled_signature is not None and not self.is_stalled:
            self.has_grown_after_stall = True

    def record_stall_warning(self) -> None:
        """Record that the warning about the file's incomplete last line was logged."""
        self.has_reported_stall = True

    def set_rank(self, rank: int) -> None:
        """Set the file's index in the reading order."""
        self.rank = rank

    def unlink_generations(self) -> None:
        """Clear `predecessor` and `successor`, the links to the adjacent generations of the log."""
        self.predecessor = None
        self.successor = None

    @staticmethod
    def link_generations(files: Sequence[TrackedFile]) -> None:
        """Set `predecessor`, `successor` and `is_in_started_log` of `files`, one log, oldest first."""
        is_started = any(file.is_started for file in files)
        for file in files:
            file.is_in_started_log = is_started
        for predecessor, successor in itertools.pairwise(files):
            predecessor.successor = successor
            successor.predecessor = predecessor
