"""The checkpoint directory: its lock, its checkpoint file, and the savepoints of detached queries."""

import contextlib
import os
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fedopt.checkpoints.archive import (
    ArchiveWriter,
    NewerFormatError,
    QueryContexts,
    read_archive,
)
from fedopt.checkpoints.checkpoint import Checkpoint, QueryCheckpoint
from fedopt.common.atomic_files import PRIVATE_FILE_MODE, create_directory, replace_atomically
from fedopt.errors import CheckpointError, OptionError

_CHECKPOINT_FILE_NAME = "fedopt-checkpoint.zip"
_LOCK_FILE_NAME = "fedopt.lock"
_SAVEPOINT_PREFIX = "aside-"


class Savepoint(NamedTuple):
    """The separate checkpoint of a query that failed, or was not added again, while others continued."""

    storage: CheckpointStorage
    query_name: str
    query: QueryCheckpoint


class CheckpointStorage:
    """Loads and atomically replaces the checkpoint in one directory."""

    def __init__(self, directory: object) -> None:
        """`directory` is the user's `checkpoint` option."""
        if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
            raise OptionError(f"checkpoint takes the path of a directory, not {directory!r}.")
        self.label = os.fsdecode(directory)
        self.path = Path(self.label).expanduser().resolve()
        self._checkpoint_path = self.path / _CHECKPOINT_FILE_NAME
        self._writer = ArchiveWriter()

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Create the directory and hold its file lock for the duration of the block.

        Raises `CheckpointError` without waiting if another run holds the lock. The operating system releases
        the lock if the process dies.
        """
        import filelock

        lock = filelock.FileLock(
            self.path / _LOCK_FILE_NAME, mode=PRIVATE_FILE_MODE, blocking=False, thread_local=False
        )
        with self._wrap_write_errors():
            create_directory(self.path, is_private=True)  # State contains input rows.
            try:
                lock.acquire()
            except filelock.Timeout:
                raise CheckpointError(
                    f"Another run is using the checkpoint directory {self.label}."
                    " Stop that run, or use another directory."
                ) from None
        try:
            yield
        finally:
            lock.release()

    @property
    def has_checkpoint(self) -> bool:
        return self._checkpoint_path.exists()

    def allocate_savepoint(self, query_name: str) -> CheckpointStorage:
        """Return the storage of the first subdirectory `aside-NAME[-N]` that has no checkpoint.

        NAME is the URL-quoted `query_name`. The subdirectory is not created.
        """
        base_name = _SAVEPOINT_PREFIX + urllib.parse.quote(query_name, safe="")
        storage = CheckpointStorage(Path(self.label, base_name))
        suffix = 1
        while storage.has_checkpoint:
            suffix += 1
            storage = CheckpointStorage(Path(self.label, f"{base_name}-{suffix}"))
        return storage

    def list_savepoints(self) -> list[Savepoint]:
        """Return the savepoints in this directory, without loading their operator state."""
        savepoints = []
        for path in sorted(self.path.glob(f"{_SAVEPOINT_PREFIX}*")):
            storage = CheckpointStorage(Path(self.label, path.name))
            checkpoint = storage.load((), with_operators=False) or Checkpoint()
            for query_name, query in checkpoint.queries.items():
                savepoints.append(Savepoint(storage, query_name, query))
        return savepoints

    def load(self, query_contexts: QueryContexts, *, with_operators: bool) -> Checkpoint | None:
        """Return the stored checkpoint, or None if there is none.

        `query_contexts` supply its UDFs. Operator state is loaded only if `with_operators`. Raises
        `CheckpointError` if the file is unreadable, damaged or of a newer format.
        """
        try:
            file = self._checkpoint_path.open("rb")
        except FileNotFoundError:
            return None
        except OSError as error:
            raise CheckpointError(f"Cannot read the checkpoint in {self.label}: {error.strerror}.") from error
        try:
            with file:
                return read_archive(file, query_contexts, with_operators=with_operators)
        except NewerFormatError as error:
            raise CheckpointError(
                f"The checkpoint in {self.label} has format {error}, which needs a newer fedopt."
            ) from None
        except CheckpointError, MemoryError:
            raise
        except Exception as error:  # A damaged archive can cause any exception.
            raise CheckpointError(
                f"The checkpoint in {self.label} is damaged ({error}). Nothing was changed. Restore it from"
                " a backup, or start over with a new checkpoint directory."
            ) from error

    def save(self, checkpoint: Checkpoint) -> None:
        """Replace the stored checkpoint, atomically and durably."""
        with self._wrap_write_errors(), replace_atomically(self._checkpoint_path, is_private=True) as file:
            self._writer.write(file, checkpoint)

    @contextlib.contextmanager
    def _wrap_write_errors(self) -> Iterator[None]:
        """Convert an `OSError` raised in the block to a `CheckpointError`."""
        try:
            yield
        except OSError as error:
            raise CheckpointError(
                f"Cannot write a checkpoint to {self.label}: {error.strerror or error}."
                " The previous checkpoint, if any, is intact, and the same command resumes from it."
            ) from error
