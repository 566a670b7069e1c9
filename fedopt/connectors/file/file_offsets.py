"""A prefix of a file, with a fingerprint by which its bytes can be recognized after a restart."""

import hashlib
import math
import os
from pathlib import Path
from typing import BinaryIO, NamedTuple

MIN_DIGEST_BLOCK_BYTES = 4_096
_DIGEST_BLOCK_COUNT = 16


class FilePrefix(NamedTuple):
    """The first `length` bytes of a file. The field order is a stored format."""

    path: str
    inode: int
    modified_ns: int
    length: int
    block_bytes: int
    digest: str
    line_count: int | None = None
    """The lines within `length`, if they were counted."""
    row_count: int | None = None
    """The rows read so far, if the file is unfinished and cannot be resumed at a byte offset."""

    @classmethod
    def from_open_file(
        cls, path: Path, file: BinaryIO, length: int, block_bytes: int = MIN_DIGEST_BLOCK_BYTES
    ) -> FilePrefix:
        """Return the identity of the first `length` bytes of `file`: inode, modification time and digest.

        The digest samples blocks of `block_bytes`. `path` is recorded but not accessed, since it may name
        another file by now.
        """
        stat = os.fstat(file.fileno())
        digest = compute_digest(file, length, block_bytes)
        return cls(str(path), stat.st_ino, stat.st_mtime_ns, length, block_bytes, digest)

    @classmethod
    def from_whole_file(cls, path: Path, block_bytes: int = MIN_DIGEST_BLOCK_BYTES) -> FilePrefix:
        """Return the identity of all bytes of `path`, whose digest samples blocks of `block_bytes`."""
        with path.open("rb") as file:
            return cls.from_open_file(path, file, os.fstat(file.fileno()).st_size, block_bytes)

    @property
    def name(self) -> str:
        """The last component of `path`."""
        return Path(self.path).name

    def is_prefix_of_file(self, path: Path) -> bool:
        """Return whether the file `path` starts with this prefix, judging by the sampled digest."""
        with path.open("rb") as file:
            return compute_digest(file, self.length, self.block_bytes) == self.digest


def compute_digest(file: BinaryIO, length: int, block_bytes: int) -> str:
    """Return a digest of the first `length` bytes of `file`, and preserve its position.

    A long prefix is sampled in blocks of `block_bytes`, from its first byte to its last.
    """
    digest = hashlib.sha256()
    read_size = min(block_bytes, math.ceil(length / _DIGEST_BLOCK_COUNT))
    original_offset = file.tell()
    for index in range(_DIGEST_BLOCK_COUNT):
        file.seek((length - read_size) * index // (_DIGEST_BLOCK_COUNT - 1))
        digest.update(file.read(read_size))
    file.seek(original_offset)
    return digest.hexdigest()[:16]
