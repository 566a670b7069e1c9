"""Removes secrets from text: values that are known to be secret, and text that is shaped like one."""

import json
import os
import re
from collections.abc import Iterator

MASK = "***"

_SECRET_WORDS = (
    r"passw(?:or)?d|passphrase|pwd|secret|token|credential|jaas|authorization|oauthbearer\.config|user\.info"
    r"|(?:api|access|account|private|ssl)[._-]?key|\.pem"
)
_SECRET_NAME = re.compile(_SECRET_WORDS, re.IGNORECASE)
# Each pattern captures the secret. The bounds keep a search linear in the length of the text.
_SECRET_SHAPES = re.compile(
    # The user information of a URL. `pathlib` reduces its two slashes to one.
    r"""(?<=\w):/{1,2}((?:[^\s/:@'"]{0,256}:\S{0,1024}|[^\s/'"]{1,1024}))@"""
    # A parameter of a URL.
    rf"""|[?&][\w.-]{{0,64}}(?:{_SECRET_WORDS}|sig|key)[\w.-]{{0,64}}=([^\s&'"]+)"""
    # A field of a connection string or of a JAAS configuration.
    r"""|(?:password|pwd|secret|accountkey)=("[^"\n]*"|[^\s;,'"]+)"""
    # A table option, unless it is only a reference to an environment variable.
    r"""|(?:password|passphrase|secret)['"`]?\s{0,8}=\s{0,8}'(?!\$\{\w+\}')((?:[^'\n]|'')++)'"""
    r"|(-----BEGIN [A-Z ]{0,32}PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]+-----|\Z))",
    re.IGNORECASE,
)
_MIN_LENGTH = 4
"""A shorter value cannot be told from the other words and numbers of a message."""
DISTINCTIVE_LENGTH = 8
"""A value of this length is replaced wherever it occurs, and a shorter one only as a whole word."""

_registered: dict[str, tuple[str, bool]] = {}
"""For each spelling of a value: its replacement, and whether to replace truncated copies too."""


def is_secret_name(name: str) -> bool:
    """Return whether the option or environment variable `name` holds a password, key or token."""
    return _SECRET_NAME.search(name) is not None


def register_secret(value: str, replacement: str = MASK, *, match_prefix: bool = True) -> None:
    """Make `redact_secrets` replace `value` with `replacement` for the rest of the process.

    Its lower-case and escaped spellings are replaced too, and with `match_prefix` also copies that are
    truncated after `DISTINCTIVE_LENGTH` characters. A value shorter than `_MIN_LENGTH` is ignored.
    """
    value = value.strip()
    if len(value) >= _MIN_LENGTH:
        for spelling in (value, value.lower(), repr(value)[1:-1], json.dumps(value)[1:-1]):
            _registered.setdefault(spelling, (replacement, match_prefix))


def find_secret_shapes(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end offsets of credentials in URLs, connection strings and PEM blocks."""
    for match in _SECRET_SHAPES.finditer(text):
        yield match.span(match.lastindex or 0)


def redact_secrets(text: str) -> str:
    """Return `text` without the values passed to `register_secret`, or anything shaped like a credential.

    Each is replaced by its registered replacement, or else by `MASK`. Idempotent.
    """
    spans = [(start, end, MASK) for start, end in find_secret_shapes(text)]
    for value, (replacement, match_prefix) in _registered.copy().items():
        spans += [(start, end, replacement) for start, end in _find_value(text, value, match_prefix)]
    return replace_spans(text, spans)


def replace_spans(text: str, spans: list[tuple[int, int, str]]) -> str:
    """Return `text` with each `(start, end, replacement)` of `spans` applied to `text[start:end]`.

    Overlapping spans are merged, and get the replacement of the one that starts first.
    """
    segments = []
    offset = 0
    for start, end, replacement in sorted(spans, key=lambda span: (span[0], -span[1])):
        if start >= offset:
            segments += [text[offset:start], replacement]
        offset = max(offset, end)
    return "".join(segments) + text[offset:]


def _find_value(text: str, value: str, match_prefix: bool) -> Iterator[tuple[int, int]]:
    """Yield the start and end offsets of `value` in `text`, and with `match_prefix` of truncated copies."""
    prefix = value[:DISTINCTIVE_LENGTH] if match_prefix else value
    if prefix not in text:
        return
    pattern = re.escape(prefix)
    if len(value) < DISTINCTIVE_LENGTH:
        pattern = rf"(?<!\w)(?<!\$\{{){pattern}(?!\w)"
    for match in re.finditer(pattern, text):
        start = match.start()
        length = len(os.path.commonprefix([value, text[start : start + len(value)]]))  # noqa: RUF071
        yield start, start + length
