"""Analyses of a call depend on the functions that it invokes, and not on what its text happens to contain."""

import pytest

from fedopt.common.duckdb_connection import PythonUdf, SessionContext
from fedopt.plan.expressions import Call, Column, is_udf_call
from fedopt.plan.nodes.passthrough import needs_statistics
from fedopt.plan.short_circuits import get_eager_arguments, is_deterministic
from fedopt.plan.types import BIGINT

ARGUMENT = Column("v", BIGINT)
CONTEXT = SessionContext(
    macros=(
        ("calls_udf", "CREATE MACRO calls_udf(x) AS u(x) + 1"),
        ("calls_macro", "CREATE MACRO calls_macro(x) AS calls_udf(x)"),
        ("names_udf", "CREATE MACRO names_udf(u) AS u || 'u('"),
        ("fail", "CREATE MACRO fail(x) AS error(x)"),
    ),
    functions=(PythonUdf("u", ("BIGINT",), "BIGINT", lambda values: values, is_vectorized=True),),
)


def create_call(template, *, is_volatile=False):
    return Call("", tuple(template.split("{}")), (ARGUMENT,), BIGINT, False, is_volatile, CONTEXT)


@pytest.mark.parametrize(
    "template",
    [
        "u({})",
        '"U" ({})',
        "({}).u()",
        "u /* a comment */ ({})",
        "list_transform([{}], lambda x: U(x))",
        """(({})."it's" || 'é' || u('x'))""",
        "calls_udf({})",
        "calls_macro({})",
    ],
)
def test_call_of_udf_is_detected(template):
    assert is_udf_call(create_call(template))


@pytest.mark.parametrize(
    "template",
    [
        "round({})",
        "menu({})",
        "({}).u",
        '({})."u("',
        "concat({}, 'u(')",
        "concat({}, $$u($$)",
        "names_udf({})",
    ],
)
def test_text_that_resembles_a_udf_call_is_not_one(template):
    assert not is_udf_call(create_call(template))


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("coalesce({}, error('missing'))", True),
        ("fail({})", True),
        ("({} || random() || 'error(')", False),
        ("({} || random() || 'fail')", False),
    ],
)
def test_volatile_call_is_deterministic_only_if_it_calls_error(template, expected):
    assert is_deterministic(create_call(template, is_volatile=True)) is expected


@pytest.mark.parametrize(
    ("template", "is_eager"),
    [
        ("({} LIKE 'this or that')", True),
        ('({})."case"', True),
        ("({}).fail", True),
        ("TRY({})", False),
        ("(ifnull(1, {}))", False),
        ("(CASE 1 WHEN 2 THEN {} END)", False),
        ("list_transform([], lambda x: {})", False),
        ("calls_udf({})", False),
    ],
)
def test_argument_is_eager_unless_the_syntax_can_skip_it(template, is_eager):
    assert list(get_eager_arguments(create_call(template))) == ([ARGUMENT] if is_eager else [])


@pytest.mark.parametrize(
    ("select_list", "expected"),
    [
        ("bitstring_agg(v)", True),
        ("BITSTRING_AGG (coalesce(v, 0))", True),
        ("bitstring_agg(v, 0, 9), bitstring_agg([v, k][1])", True),
        ("bitstring_agg(abs(v), 0, 9)", False),
        ("'bitstring_agg(v)'", False),
    ],
)
def test_only_bitstring_agg_without_bounds_needs_statistics(select_list, expected):
    assert needs_statistics(f"SELECT {select_list} FROM events") is expected
