"""Every error that a user can cause. Anything else that escapes fedopt is a bug."""

import contextlib
import difflib
import logging
from collections.abc import Iterable, Iterator

from fedopt.common.redaction import redact_secrets
from fedopt.common.terminal import escape_control_characters


class Error(Exception):
    """The base of all fedopt's errors. Its message is complete without a traceback."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(sanitize_message(arg) if isinstance(arg, str) else arg for arg in args))

    def __str__(self) -> str:
        return sanitize_message(super().__str__())  # Callers add context by assigning to `args`.


class SqlError(Error):
    """The query is malformed, or names something that does not exist."""

    offset: int | None = None
    """The index of the offending character in the SQL, where there is one."""


class UnsupportedError(SqlError):
    """The query is valid SQL, but cannot run on a stream."""


class InputError(Error):
    """An input is missing, unreadable or ambiguous, or contains a bad row."""


class OutputError(Error):
    """The results cannot be written."""


class CheckpointError(Error):
    """A checkpoint is damaged, in use, or of another query, or it cannot be written."""


class OptionError(Error):
    """An argument, a statistic or a cost profile is invalid."""


class ExecutionError(Error):
    """An operator failed on the data, for example by overflow."""


def sanitize_message(message: str) -> str:
    """Redact secrets and escape control characters."""
    return escape_control_characters(redact_secrets(message))


def sanitize_log_record(record: logging.LogRecord) -> bool:
    """Redact secrets and escape control characters in the message of `record`, in place.

    Always return True. As a filter of the `fedopt` logger, it also covers the user's handlers.
    """
    record.msg = sanitize_message(record.getMessage())
    record.args = None
    return True


def detach_unsafe_causes(error: BaseException | None) -> None:
    """Unlink each exception in the chain of `error` whose message has a secret or a control character.

    The `__cause__` or `__context__` that refers to it is set to None, so that no traceback prints it.
    """
    pending = [error] if error else []
    visited = set()
    while pending:
        current = pending.pop()
        visited.add(id(current))
        for attribute in ("__cause__", "__context__"):
            cause = getattr(current, attribute)
            if cause is None or id(cause) in visited:
                continue
            if sanitize_message(str(cause)) == str(cause):
                pending.append(cause)
            else:
                setattr(current, attribute, None)


@contextlib.contextmanager
def sanitize_exception_chain() -> Iterator[None]:
    """Remove from an `Error` that leaves this context each cause with a secret or a control character.

    The error is re-raised. This guards the public API, so that a traceback does not print those causes.
    """
    try:
        yield
    except Error as error:
        detach_unsafe_causes(error)
        raise


def suggest_name(name: str, known_names: Iterable[str], *, max_listed: int = 12) -> str:
    """Return " Did you mean …?" with the one of `known_names` closest to the unknown `name`.

    Without a close match, return a sentence that lists up to `max_listed` of `known_names`, or "" if there
    are none. The result is appended to an error message.
    """
    by_lower_case = {known_name.lower(): known_name for known_name in known_names}
    closest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    if closest:
        return f" Did you mean {by_lower_case[closest[0]]}?"
    names = list(by_lower_case.values())
    if not names:
        return ""
    ending = ", …" if len(names) > max_listed else "."
    return f" Known: {', '.join(names[:max_listed])}{ending}"
