"""Token spans address the user's text."""

import pytest

from fedopt.errors import SqlError
from fedopt.sql.statement_set import split_script
from fedopt.sql.tokens import TokenSpan, TokenStream


def test_split_ignores_separators_in_brackets_and_strings():
    tokens = TokenStream("f(a, b), ',', [1, 2],")
    assert [tokens.to_sql(span) for span in tokens.split(tokens.full_span)] == ["f(a, b)", "','", "[1, 2]"]


def test_to_sql_keeps_comments_and_converts_backticks():
    tokens = TokenStream('SELECT /* why */ `a "b`')
    assert tokens.to_sql(tokens.full_span) == 'SELECT /* why */ "a ""b"'


def test_outer_edit_overrides_inner_edit():
    tokens = TokenStream("a + (b + c) + d")
    edits = {TokenSpan(3, 4): "inner", TokenSpan(2, 7): "x"}
    assert tokens.to_sql(tokens.full_span, edits) == "a + x + d"
    assert tokens.to_sql(tokens.full_span, edits, keep_offsets=True) == "a + x       + d"


def test_error_after_masking_cites_the_original_text():
    masked = TokenStream("SELECT\nmain.t.c").mask_spans([TokenSpan(1, 3)])
    assert masked.get_word(1) == "T"
    assert str(masked.create_error(3, "Wrong.")) == "Line 2, column 8: Wrong.\n  main.t.c\n         ^"


@pytest.mark.parametrize(
    ("sql", "message"),
    [("a (b", r"column 3: This \( is never closed"), ("a (b]", "column 5: This ] has no matching")],
)
def test_unbalanced_bracket_is_located(sql, message):
    with pytest.raises(SqlError, match=message):
        TokenStream(sql)


def test_statement_set_keeps_locations_and_only_required_tables():
    scripts = split_script(
        "CREATE TABLE a;  CREATE TABLE b;\nINSERT INTO x FROM a; INSERT INTO y FROM b", None
    )
    assert scripts == [
        "CREATE TABLE a;\nINSERT INTO x FROM a",
        f"{' ' * 17}CREATE TABLE b;\n{' ' * 22}INSERT INTO y FROM b",
    ]
