"""Removes the default schema from column references, as in `main.orders.id`."""

import re
from collections.abc import Iterable

from fedopt.sql.tokens import TokenSpan, TokenStream

DEFAULT_SCHEMA_PREFIX = re.compile(r"^(memory\.main|memory|main)\.", re.IGNORECASE)

_KEYWORDS_BEFORE_DECLARED_NAME = ("TABLE", "VIEW", "EXISTS")
_DEFAULT_QUALIFIERS = (["memory", ".", "main", "."], ["memory", "."], ["main", "."])


def remove_schema_qualifiers(tokens: TokenStream, bound_names: Iterable[str]) -> TokenStream:
    """Return `tokens` with each `main.t.c`, `memory.t.c` and `memory.main.t.c` reduced to `t.c`.

    This applies only if `t` is a declared table or view, or among the input names `bound_names`. Otherwise
    the reference is to a field of a struct, as in DuckDB. Character offsets are preserved.
    """
    words = [tokens.get_lowercase(index) for index in range(len(tokens))]
    table_names = {name.lower() for name in bound_names}
    for index, word in enumerate(words):
        if tokens.get_word(index - 1) in _KEYWORDS_BEFORE_DECLARED_NAME:
            table_names.add(word)
    qualifier_spans = []
    for start, word in enumerate(words):
        if word not in ("memory", "main") or tokens.get_word(start - 1) == ".":
            continue
        for qualifier in _DEFAULT_QUALIFIERS:
            stop = start + len(qualifier)
            is_qualifier = words[start:stop] == qualifier and tokens.get_word(stop + 1) == "."
            if is_qualifier and words[stop] in table_names:
                qualifier_spans.append(TokenSpan(start, stop))
                break
    return tokens.mask_spans(qualifier_spans)
