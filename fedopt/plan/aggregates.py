"""Decomposes aggregates into partial aggregates, which can be computed on subsets of the rows and merged."""

from collections.abc import Callable
from typing import NamedTuple

from fedopt.plan.expressions import (
    Call,
    Expression,
    make_case,
    make_cast,
    make_constant,
    make_function_call,
    make_infix,
)
from fedopt.plan.types import BIGINT, DOUBLE


class _VarianceForm(NamedTuple):
    """How a variance or standard deviation derives from `var_pop`."""

    is_sample: bool
    is_standard_deviation: bool


_SELF_MERGING_AGGREGATES = frozenset({"min", "max", "bool_and", "bool_or", "bit_and", "bit_or", "bit_xor"})
_COUNT_AGGREGATES = frozenset({"count", "count_star", "total"})
"""`total` is the stored name of a sum of partial counts, which is a BIGINT like the counts."""
_VARIANCE_FORMS = {
    "var_pop": _VarianceForm(is_sample=False, is_standard_deviation=False),
    "var_samp": _VarianceForm(is_sample=True, is_standard_deviation=False),
    "variance": _VarianceForm(is_sample=True, is_standard_deviation=False),
    "stddev_pop": _VarianceForm(is_sample=False, is_standard_deviation=True),
    "stddev_samp": _VarianceForm(is_sample=True, is_standard_deviation=True),
    "stddev": _VarianceForm(is_sample=True, is_standard_deviation=True),
}
NULL_SKIPPING_AGGREGATES = _SELF_MERGING_AGGREGATES | _VARIANCE_FORMS.keys() | {"count", "sum", "avg", "mean"}
"""The decomposable aggregates that ignore rows whose argument is NULL."""

type AggregateResolver = Callable[[Expression], Expression]
"""Maps a partial aggregate to the expression, usually a column, that will hold its value."""


def decompose_aggregate(aggregate: Expression, resolve: AggregateResolver) -> Expression | None:
    """Return `aggregate` as a scalar expression over partial aggregates, or None if it has no such form.

    `resolve` maps each partial aggregate to the expression that will hold its value. For example, `avg(x)`
    becomes `resolve(sum(x)) / resolve(count(x))`.
    """
    assert isinstance(aggregate, Call)
    if aggregate.name in _COUNT_AGGREGATES or aggregate.name == "pooled_variance":
        return resolve(aggregate)
    if len(aggregate.arguments) != 1:
        return None
    (operand,) = aggregate.arguments
    if aggregate.name in _SELF_MERGING_AGGREGATES:
        return resolve(aggregate)
    if aggregate.name not in NULL_SKIPPING_AGGREGATES or not operand.type.is_number:
        return None
    if aggregate.name == "sum":
        return resolve(aggregate)
    if aggregate.name in ("avg", "mean"):
        operand_sum = make_cast(resolve(make_function_call("sum", operand)), DOUBLE)
        return make_infix("/", operand_sum, resolve(make_function_call("count", operand)))
    form = _VARIANCE_FORMS[aggregate.name]
    variance = resolve(make_function_call("var_pop", operand))
    if form.is_sample:
        count = make_cast(resolve(make_function_call("count", operand)), DOUBLE)
        one = make_constant("1")
        sample_variance = make_infix("/", make_infix("*", variance, count), make_infix("-", count, one))
        variance = make_case(make_infix(">", count, one), sample_variance, make_constant("NULL"))
    return make_function_call("sqrt", variance) if form.is_standard_deviation else variance


def build_merge_aggregate(partial: Expression, resolve: AggregateResolver) -> Expression:
    """Return the aggregate that computes `partial` for all rows from aggregates of disjoint subsets.

    `resolve` maps an aggregate to the expression that holds its value for one subset. For example, `count(x)`
    becomes the sum of `resolve(count(x))`.
    """
    assert isinstance(partial, Call)
    if partial.name in _COUNT_AGGREGATES:
        return Call("total", ("CAST(sum(", ") AS BIGINT)"), (resolve(partial),), BIGINT, is_aggregate=True)
    if partial.name == "var_pop":
        count = resolve(make_function_call("count", *partial.arguments))
        mean = resolve(make_function_call("avg", *partial.arguments))
        return _build_pooled_variance(count, mean, resolve(partial))
    return make_function_call(partial.name, resolve(partial))


def _build_pooled_variance(count: Expression, mean: Expression, variance: Expression) -> Expression:
    """Return the aggregate that merges the variances of subsets, given each one's `count` and `mean`.

    It sums squares about the pooled mean in a second pass, since the one-pass formula loses precision.
    """
    syntax = (
        "CASE WHEN sum({}) = 1 THEN 0 ELSE list_sum(list_transform(list([{}, {}, {}]), lambda part:"
        " part[1] * (part[3] + (part[2] - sum({} * {}) / sum({})) ** 2))) / sum({}) END"
    )
    arguments = (count, count, mean, variance, count, mean, count, count)
    return Call("pooled_variance", tuple(syntax.split("{}")), arguments, DOUBLE, is_aggregate=True)
