"""The line of SQL that an error message quotes, with its secrets masked.

The script may be malformed, so secrets are found in its characters and not in its tokens.
"""

import re
from collections.abc import Iterator

from fedopt.common.redaction import MASK, find_secret_shapes, is_secret_name, replace_spans
from fedopt.common.terminal import escape_control_characters
from fedopt.plan.table_options import VARIABLE_REFERENCE

_EXCERPT_LENGTH = 100
_QUOTES = "'\"`‘’“”"
_NAME = re.compile(r"[\w.-]+")
_SEPARATOR = re.compile(rf"[{_QUOTES}]?\s*(?:(?::=|=>|==|=|:|,|TO\b)\s*)?", re.IGNORECASE)
_ASSIGNED_STRING = re.compile(r"""["']?\s*(?:(?::=|=>|=|:|TO\b)\s*|\s)'((?:[^']|'')*+)'?""", re.IGNORECASE)
_COMPLETE_OPTION = re.compile(
    r"""['"`]?\s*=\s*'((?:[^']|'')*+)'(?=\s*(?:\)\s*(?:;\s|;?\Z)|,\s*(['"`]?)[\w.-]+\2\s*=\s))"""
)
_OPTION_LIST_BOUNDARY = re.compile(r"(\bWITH\s*\(|\bCREATE\s+SECRET\b)|\)\s*;|\bSELECT\s", re.IGNORECASE)
_PREFIXED_OPTION = re.compile(r"(?:properties|sasl|ssl|storage)\.", re.IGNORECASE)


def format_sql_error(sql: str, offset: int, message: str) -> str:
    """Return `message`, then the line of `sql` around `offset`, then a caret below `offset`.

    The line is cut to `_EXCERPT_LENGTH` characters. Secrets are masked in the line, and in `message` if
    `offset` is in or just after a secret.
    """
    secret_ranges = [
        (start, end)
        for start, end in (*_find_secret_values(sql), *find_secret_shapes(sql))
        if start < end and not VARIABLE_REFERENCE.fullmatch(sql, start, end)
    ]
    masked_sql = replace_spans(sql, [(start, end, MASK) for start, end in secret_ranges])
    preceding_masks = [(start, min(end, offset), MASK) for start, end in secret_ranges if start < offset]
    caret_offset = len(replace_spans(sql[:offset], preceding_masks))
    if any(start < offset < end for start, end in secret_ranges):
        caret_offset -= len(MASK)
    line_start = max(masked_sql.rfind("\n", 0, caret_offset) + 1, caret_offset - _EXCERPT_LENGTH // 2)
    line = masked_sql[line_start : line_start + _EXCERPT_LENGTH].split("\n")[0].replace("\t", " ").rstrip()
    indent = len(escape_control_characters(masked_sql[line_start:caret_offset]))
    for start, end in secret_ranges:
        # A parser quotes the token at which it fails, or one of the two before that.
        if start <= offset < end + _EXCERPT_LENGTH and len(sql[end:offset].split()) <= 2:
            message = _mask_words(message, sql[start:end])
    return f"{message}\n  {line}\n  {' ' * indent}^"


def _find_secret_values(sql: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end offsets in `sql` of the value after each name such as `password`.

    The value of a malformed option extends to the end of its line.
    """
    boundaries = _OPTION_LIST_BOUNDARY.finditer(sql)
    boundary = next(boundaries, None)
    is_in_option_list = False
    masked_until = 0
    for name in _NAME.finditer(sql):
        if name.start() < masked_until or not is_secret_name(name[0]):
            continue
        if sql.endswith("${", 0, name.start()):
            continue
        while boundary and boundary.start() < name.start():
            is_in_option_list = boundary[1] is not None
            boundary = next(boundaries, None)
        is_option = is_in_option_list or _PREFIXED_OPTION.match(name[0]) is not None
        if value := (_COMPLETE_OPTION if is_option else _ASSIGNED_STRING).match(sql, name.end()):
            start, masked_until = value.span(1)
        elif is_option:
            separator = _SEPARATOR.match(sql, name.end())
            assert separator
            start = separator.end()
            string = _ASSIGNED_STRING.match(sql, name.end())
            line_end = sql.find("\n", string.end(1) if string else start)
            masked_until = len(sql) if line_end < 0 else line_end
        else:
            continue
        yield start, masked_until


def _mask_words(message: str, secret: str) -> str:
    """Return `message` with a mask for each word that also occurs in `secret`."""
    words = set(re.findall(r"\w+", secret.lower()))
    return re.sub(r"\w+", lambda word: MASK if word[0].lower() in words else word[0], message)
