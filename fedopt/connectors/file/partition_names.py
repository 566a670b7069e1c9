"""Encodes and decodes the names of Hive partition directories, `key=value`."""

import hashlib
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from fedopt.errors import InputError

NULL_MARKER = "__HIVE_DEFAULT_PARTITION__"
MAX_NAME_BYTES = 255
VALUE_FILE_NAME = "_partition_value"
"""Holds the value of a partition whose directory name had to be truncated."""
PARTITION_TYPES_KEY = b"fedopt.partition_types"
"""In the metadata of a Parquet part: a JSON object with the DuckDB type of each partition column."""

_DIGEST_LENGTH = 32
# An escaped value never contains `%-`, so no other name matches.
_TRUNCATED_SUFFIX = re.compile(rf"%-[0-9a-f]{{{_DIGEST_LENGTH}}}$")


class PartitionValue(NamedTuple):
    """One `key=value` directory, where a `text` of None is NULL."""

    key: str
    text: str | None
    is_escaped: bool


def format_directory_name(key: str, value: str | None, *, escape_all: bool = False) -> str:
    """Return the percent-escaped name `key=value`, where a `value` of None is NULL.

    A name over `MAX_NAME_BYTES` is truncated, and ends with a digest of `value`. With `escape_all`, names of
    different values differ under case folding and Unicode normalization too.
    """
    prefix = re.sub(r"^\.", "%2E", _escape_special_characters(key)) + "="
    if value is None:
        return prefix + NULL_MARKER
    escaped_value = _escape_all_bytes(value) if escape_all else _escape_special_characters(value)
    if escaped_value.upper() == NULL_MARKER:
        escaped_value = _escape_all_bytes(value[0]) + value[1:]
    if len((prefix + escaped_value).encode()) <= MAX_NAME_BYTES:
        return prefix + escaped_value
    suffix = "%-" + hashlib.sha256(value.encode()).hexdigest()[:_DIGEST_LENGTH]
    available_bytes = max(MAX_NAME_BYTES - len((prefix + suffix).encode()), 0)
    return prefix + re.sub(r"[^a-zA-Z0-9_-]+", "_", value)[:available_bytes] + suffix


def is_truncated(directory_name: str) -> bool:
    """Return whether `directory_name` ends with a digest, so that its value is in `VALUE_FILE_NAME`."""
    return bool(_TRUNCATED_SUFFIX.search(directory_name))


def parse_partition_values(directory: Path) -> list[PartitionValue]:
    """Return the unescaped value of each `key=value` component of `directory`, outermost first.

    A truncated name's value is read from its `VALUE_FILE_NAME`. Raise `InputError` for invalid UTF-8.
    """
    values = []
    for index, name in enumerate(directory.parts):
        key, separator, escaped_value = name.partition("=")
        if not key or not separator or "=" in escaped_value:
            continue
        partition_directory = Path(*directory.parts[: index + 1])
        try:
            if is_truncated(name):
                text: str | None = _read_value_file(partition_directory)
            else:
                text = None if escaped_value == NULL_MARKER else unquote(escaped_value, errors="strict")
            name.encode()  # Fails for a name whose bytes the file system encoding could not decode.
            values.append(PartitionValue(unquote(key, errors="strict"), text, "%" in escaped_value))
        except UnicodeError as error:
            raise InputError(f"The partition {str(partition_directory)!r} is not valid UTF-8.") from error
    return values


def _read_value_file(directory: Path) -> str:
    """Return the full partition value that `directory`, whose name is truncated, has in a file.

    Raise `InputError` if that file, `VALUE_FILE_NAME`, is unreadable.
    """
    path = directory / VALUE_FILE_NAME
    try:
        return path.read_bytes().decode()
    except OSError as error:
        raise InputError(f"Cannot read {path}, which holds a partition's value: {error.strerror}.") from error


def _escape_special_characters(text: str) -> str:
    """Percent-encode `text`, except for Unicode letters, digits and `_.-~`."""
    return re.sub(r"\W", lambda match: quote(match[0], safe=""), text)


def _escape_all_bytes(text: str) -> str:
    """Percent-encode every UTF-8 byte of `text`."""
    return "".join(f"%{byte:02X}" for byte in text.encode())
