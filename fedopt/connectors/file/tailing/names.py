"""The names that log rotation gives to files, and the order of the generations that they denote."""

import functools
import os
import re
from collections.abc import Container
from typing import NamedTuple

from fedopt.connectors.file.tailing.content import get_compression_suffix

_NUMERIC_SUFFIX = re.compile(r"(?:[._-]\d[\dT:]*+)++$")
_INDEX = re.compile(r"\.(0|[1-9]\d{0,3})")
_YEAR_FIRST_DATE = re.compile(r"[._-](19|20)\d\d[._-]?(0\d|1[0-2])")
_MIN_DATE_DIGITS = 6


class LogName(NamedTuple):
    """A path, split into the path of the active log and what rotation added to it."""

    base_path: str
    rotation_suffix: str = ""
    """Such as `.2` or `-20260101`. It is empty for the active log."""
    is_infix: bool = False
    """Whether `rotation_suffix` precedes the extension, as in `app.2.log`."""

    def get_rotation_index(self) -> int | None:
        """Return the 2 of `app.log.2`, or None for a date suffix or the active log."""
        match = _INDEX.fullmatch(self.rotation_suffix)
        return int(match[1]) if match else None

    def get_sort_key(self, modified_ns: int) -> tuple[int, int, str]:
        """Return a key that sorts the generations of one log oldest first."""
        if not self.rotation_suffix:
            return 3, 0, ""
        index = self.get_rotation_index()
        if index is not None:
            return 0, -index, ""
        if _YEAR_FIRST_DATE.match(self.rotation_suffix):
            return 1, 0, re.sub(r"\d+", lambda digits: digits[0].zfill(20), self.rotation_suffix)
        return 2, modified_ns, self.rotation_suffix

    def can_become(self, other: LogName) -> bool:
        """Return whether rotation can give a file of this name the name `other`."""
        if not self.rotation_suffix or self.rotation_suffix == other.rotation_suffix:
            return True
        index, other_index = self.get_rotation_index(), other.get_rotation_index()
        return index is not None and other_index is not None and index < other_index


def remove_compression_suffix(path: str) -> str:
    return path.removesuffix(get_compression_suffix(path))


@functools.lru_cache(1 << 15)
def list_interpretations(path: str) -> tuple[LogName, ...]:
    """Return each way to read `path` as a rotated log, those with the longest base first."""
    path = remove_compression_suffix(path)
    names = []
    for stem, extension in dict.fromkeys([(path, ""), os.path.splitext(path)]):  # noqa: PTH122
        match = _NUMERIC_SUFFIX.search(stem)
        if not match:
            continue
        for start in range(len(stem) - 1, match.start() - 1, -1):
            suffix = stem[start:]
            is_date = suffix[0] in "._-" and sum(map(str.isdigit, suffix)) >= _MIN_DATE_DIGITS
            if is_date or _INDEX.fullmatch(suffix):
                names.append(LogName(stem[:start] + extension, suffix, is_infix=bool(extension)))
    return tuple(names)


def parse_log_name(path: str, base_paths: Container[str], infix_base_paths: Container[str]) -> LogName:
    """Split `path` into the path of its active log and its rotation suffix, which may be empty.

    `base_paths` are the known active logs, and `infix_base_paths` those that are rotated as `app.1.log`.
    """
    names = list_interpretations(path)
    for name in names:
        if name.base_path in (infix_base_paths if name.is_infix else base_paths):
            return name
    # Without its active log, `app.log.1` is still a rotated name, but `chunk.1` is not.
    for name in reversed(names):
        if not name.is_infix and os.path.splitext(name.base_path)[1]:  # noqa: PTH122
            return name
    return LogName(remove_compression_suffix(path))
