"""The standard streams of the command, which may be closed, full or a terminal."""

import os
import sys
from typing import IO, Any

from fedopt.errors import OutputError, sanitize_message


def reopen_closed_streams() -> None:
    """Replace each closed standard stream in `sys` by one on the null device.

    No data file can then be opened on a standard descriptor. Standard error discards its text, while reading
    standard input or writing standard output still fails, with EBADF.
    """
    sys.stdin = sys.stdin or _open_null_device(os.O_WRONLY, "r")
    sys.stdout = sys.stdout or _open_null_device(os.O_RDONLY, "w")
    sys.stderr = sys.stderr or _open_null_device(os.O_WRONLY, "w")


def _open_null_device(flags: int, mode: str) -> IO[Any]:
    """Open the null device with `flags` on the lowest free descriptor, as a text stream with `mode`."""
    return os.fdopen(os.open(os.devnull, flags), mode, errors="backslashreplace", closefd=False)


def discard_unwritable_output() -> None:
    """Flush standard output, or else redirect it to the null device.

    Otherwise Python would report a second failure to flush it at exit, and change the exit status.
    """
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def print_message(message: str) -> None:
    """Print `message` to standard error, without secrets or control characters."""
    print(sanitize_message(message), file=sys.stderr, flush=True)


def print_output(text: str) -> None:
    """Print `text` to standard output, and flush it.

    `BrokenPipeError` propagates, and any other `OSError` is raised as `OutputError`.
    """
    try:
        print(text, flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise OutputError(f"Cannot write to standard output: {error.strerror}.") from error
