"""Describes which arguments of a call DuckDB evaluates for every row, and whether evaluations agree."""

from collections.abc import Sequence

from fedopt.plan.expressions import Call, Expression, iter_calls, make_case, make_constant
from fedopt.plan.fallibility import can_fail
from fedopt.plan.sql_tokens import collect_keywords

_EAGER_IN_FIRST_ARGUMENT = frozenset({"and", "or", "case", "if", "coalesce", "ifnull", "nullif", "in"})
_CONDITIONAL_CONSTRUCTS = _EAGER_IN_FIRST_ARGUMENT | {"try", "lambda", "for"}


def get_eager_arguments(call: Call) -> Sequence[Expression]:
    """Return the arguments whose failure always fails `call`. If in doubt, an argument is left out."""
    if call.name in _EAGER_IN_FIRST_ARGUMENT:
        return call.arguments[:1]
    callees = call.resolve_callees()
    constructs = callees.functions | collect_keywords(call.template_sql)
    if callees.macros or not constructs.isdisjoint(_CONDITIONAL_CONSTRUCTS):
        return ()
    return call.arguments


def force_short_circuit(condition: Expression) -> Expression:
    """Return `condition` in a form that, computed as a value, skips the operands that WHERE would skip.

    DuckDB short-circuits AND and OR in a condition, but not in a value.
    """
    has_guarded_operand = any(
        call.name in ("and", "or") and any(map(can_fail, call.arguments[1:]))
        for call in iter_calls(condition)
    )
    if not has_guarded_operand:
        return condition
    return make_case(condition, make_constant("true"), make_constant("false"))


def is_deterministic(call: Call) -> bool:
    """Return whether the arguments determine `call`. This holds for `error()`, although it is volatile."""
    return not call.is_volatile or "error" in call.resolve_callees().functions
