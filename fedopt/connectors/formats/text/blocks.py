"""Blocks of whole text records. A block stores its first line number, so that errors can name a line."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedopt.execution.batch import Integers, find_true_rows

MAX_LINE_BYTES = 16 << 20
LINE_AFTER_ANY_HEADER = 1 << 40
"""The `first_line` of a block whose line number is unknown, so that a parser removes no header from it."""


@dataclass(frozen=True)
class Block:
    """Consecutive whole records, encoded as UTF-8 except for undecodable bytes."""

    data: bytes
    first_line: int
    """The line number at which `data` starts, counted from 1."""
    may_be_truncated: bool = False
    """Whether a record may be incomplete, which a parser cannot distinguish from one that spans lines."""

    @cached_property
    def line_ends(self) -> Integers:
        """The offset after each line break. CR counts as one only in a block without LF."""
        line_break = ord("\n" if b"\n" in self.data else "\r")
        return np.flatnonzero(np.frombuffer(self.data, np.uint8) == line_break) + 1

    def split_lines(self) -> pa.Array:
        """Return the lines as binary values that include their line breaks."""
        ends = self.line_ends
        last_end = ends[-1] if len(ends) else 0
        if last_end < len(self.data):
            ends = np.append(ends, len(self.data))
        return _split_at_offsets(self.data, ends)

    def get_line_numbers(self, offsets: Sequence[int] | Integers) -> Integers:
        """Return the line number of each of the byte `offsets` into `data`."""
        return self.first_line + self.line_ends.searchsorted(offsets, side="right")

    def format_locations(self, label: str, line_numbers: Integers) -> list[str]:
        """Return a location for error messages for each of `line_numbers` in the input `label`."""
        return [f"{label}, line {line_number}" for line_number in line_numbers.tolist()]

    def is_utf8(self) -> bool:
        try:
            _split_at_offsets(self.data, np.array([len(self.data)])).cast(pa.string())
        except pa.ArrowInvalid:
            return False
        return True

    def find_undecodable_lines(self) -> Integers:
        """Return the indices, from 0, of the lines that are not valid UTF-8."""
        if self.is_utf8():
            return np.empty(0, np.int64)
        repaired_block = Block(self.data.decode(errors="replace").encode(), self.first_line)
        return find_true_rows(pc.not_equal(self.split_lines(), repaired_block.split_lines()))


class FooterBlock(Block):
    """The last record of a file, if the parser classifies it as a footer such as a row of totals."""


def count_lines(data: bytes) -> int:
    """Return the number of LF bytes in `data` or, if it has none, the number of CR bytes."""
    codes = np.frombuffer(data, np.uint8)  # Several times as fast as `bytes.count`, and releases the GIL.
    return int(np.count_nonzero(codes == ord("\n")) or np.count_nonzero(codes == ord("\r")))


def find_last_line_end(data: bytes) -> int:
    """Return the offset after the last line break, or 0. A final CR is ignored, since an LF may follow."""
    return data.rfind(b"\n") + 1 or data.rfind(b"\r", 0, max(len(data) - 1, 0)) + 1


def _split_at_offsets(data: bytes, ends: Integers) -> pa.Array:
    """Return `data` as binary values that end at the offsets `ends`, without copying it."""
    offsets = np.concatenate([[0], ends]).astype(np.int32)
    return pa.Array.from_buffers(pa.binary(), len(ends), [None, pa.py_buffer(offsets), pa.py_buffer(data)])
