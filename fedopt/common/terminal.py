"""Escapes the characters with which data could control a terminal."""

import io
import re
from collections.abc import Buffer
from typing import BinaryIO, cast

# C0 except tab and line feed; DEL and C1; bidirectional embeddings, overrides and isolates; and surrogates,
# which stand for the undecodable bytes of a file name.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    r"""Replace each control character with `\uXXXX`, which keeps the value of a JSON string. Idempotent."""
    return _CONTROL_CHARACTER.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def escape_if_terminal(file: BinaryIO) -> BinaryIO:
    """Return `file`, or a writer that escapes control characters if `file` is a terminal."""
    return cast(BinaryIO, _EscapingWriter(file)) if file.isatty() else file


class _EscapingWriter(io.RawIOBase):
    """Escapes each write, which must be whole UTF-8 characters. Closing it leaves the wrapped file open."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def writable(self) -> bool:
        return True

    def write(self, data: Buffer) -> int:
        """Write the UTF-8 `data` to the wrapped file with control characters escaped, and flush it.

        Return the size of `data` in bytes, before escaping.
        """
        content = bytes(data)
        self._file.write(escape_control_characters(content.decode(errors="surrogateescape")).encode())
        self._file.flush()
        return len(content)
