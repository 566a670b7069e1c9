"""Atomic and durable file writes, and the permissions of the files that they create."""

import contextlib
import errno
import os
import secrets
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Self

PRIVATE_FILE_MODE = 0o600
PRIVATE_DIRECTORY_MODE = 0o700


def _sync_descriptor(descriptor: int) -> None:
    """Flush the open file or directory `descriptor` to durable storage."""
    if sys.platform == "darwin":
        import fcntl

        # On macOS, fsync leaves the data in the drive's cache. Network file systems refuse this call.
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def sync_file(file: BinaryIO) -> None:
    """Flush `file` to durable storage."""
    file.flush()
    _sync_descriptor(file.fileno())


def sync_directory(directory: Path) -> None:
    """Make the entries of `directory` durable. Windows neither needs nor allows this."""
    if os.name != "posix":
        return
    try:
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            _sync_descriptor(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # A write-only directory cannot be opened, and some network file systems cannot sync one.
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):
            raise


def create_directory(directory: Path, *, is_private: bool = False) -> None:
    """Durably create `directory` and its missing parents. An existing directory keeps its mode.

    With `is_private`, only the owner can access a new `directory`. The parents get the default mode.
    """
    if directory.is_dir():
        return
    if not directory.parent.exists() and directory.parent != directory:
        create_directory(directory.parent)
    directory.mkdir(PRIVATE_DIRECTORY_MODE if is_private else 0o777, exist_ok=True)
    sync_directory(directory.parent)


def open_private(path: str | os.PathLike[str], flags: int) -> int:
    """Open `path`, creating it so that only its owner can access it. This is an `opener` for `open`."""
    return os.open(path, flags, PRIVATE_FILE_MODE)


def create_temporary_file(path: Path, target: Path, *, is_private: bool = False) -> BinaryIO:
    """Create and open `path`, which is to replace `target`, deleting any existing file at `path`.

    It gets the owner and mode of `target` if that exists, or with `is_private` access for its owner only.
    Unless `is_private`, a write-protected `target` raises `OSError`.
    """
    path.unlink(missing_ok=True)
    if is_private:
        return open(path, "xb", opener=open_private)
    if not target.exists():
        return path.open("xb")
    target.open("ab").close()  # A rename would bypass the write protection of `target`.
    target_stat = target.stat()
    # It starts private, because a descriptor opened before chmod would keep its access.
    file = open(path, "xb", opener=open_private)  # noqa: SIM115
    if os.name == "posix":
        for user_id, group_id in ((-1, target_stat.st_gid), (target_stat.st_uid, -1)):
            with contextlib.suppress(OSError):  # Only root may assign any owner.
                os.fchown(file.fileno(), user_id, group_id)
    with contextlib.suppress(PermissionError):  # FAT and some network file systems have no modes.
        path.chmod(stat.S_IMODE(target_stat.st_mode))
    return file


class FileTransaction:
    """Writes files under temporary names, and renames them only if all of them were written."""

    def __init__(self) -> None:
        self._temporary_paths: dict[Path, Path] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                self._commit()
        finally:
            for path in self._temporary_paths.values():
                with contextlib.suppress(OSError):
                    path.unlink()

    @contextlib.contextmanager
    def create_file(
        self, target: Path, *, is_private: bool = False, is_only_writer: bool = True
    ) -> Iterator[BinaryIO]:
        """Open a temporary file that replaces `target` when the transaction commits.

        It gets the permissions of `target`, or with `is_private` access for its owner only. `is_only_writer`
        says that no other writer replaces `target` concurrently. The temporary name is then fixed, so a retry
        removes what a killed attempt left.
        """
        stem = target.name if is_only_writer else f"fedopt-{secrets.token_hex(6)}"
        path = target.with_name(f".{stem}.part")
        self._temporary_paths[target] = path
        with close_on_exit(create_temporary_file(path, target, is_private=is_private)) as file:
            yield file
            sync_file(file)

    def _commit(self) -> None:
        """Rename each temporary file to its target, and sync the targets' directories."""
        for target, path in self._temporary_paths.items():
            path.replace(target)
        for directory in {target.parent for target in self._temporary_paths}:
            sync_directory(directory)
        self._temporary_paths.clear()


@contextlib.contextmanager
def replace_atomically(
    target: Path, *, is_private: bool = False, is_only_writer: bool = True
) -> Iterator[BinaryIO]:
    """Yield a temporary file that atomically and durably replaces `target` if the context succeeds.

    `target` keeps its permissions, unless `is_private` restricts it to its owner. Set `is_only_writer` to
    False if writers may be concurrent, so that each gets a random temporary name.
    """
    with (
        FileTransaction() as transaction,
        transaction.create_file(target, is_private=is_private, is_only_writer=is_only_writer) as file,
    ):
        yield file


@contextlib.contextmanager
def close_on_exit(file: BinaryIO) -> Iterator[BinaryIO]:
    """Close `file` on exit. After an exception, a failure to close is suppressed so as not to hide it."""
    try:
        yield file
    except BaseException:
        with contextlib.suppress(OSError):
            file.close()
        raise
    file.close()
