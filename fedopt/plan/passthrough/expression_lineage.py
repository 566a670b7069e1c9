"""Follows window bounds through the expressions and conditions of DuckDB's plan."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from fedopt.plan.passthrough.duckdb_plan import PlanJson
from fedopt.plan.passthrough.traced_relation import MaybeTraced, TracedRelation
from fedopt.plan.time_domain import DAY

_SIGN_BY_OPERATOR = {"+": 1, "-": -1}


@dataclass(frozen=True)
class ExpressionTracer:
    """Traces expressions whose column references are indexes into a list of traced columns."""

    time_zone: str
    traces_keys: bool
    """Whether the traced bounds stand for ordinary keys, which can be NULL and are not shifted in time."""

    def trace(self, expression: PlanJson, columns: Sequence[MaybeTraced]) -> MaybeTraced:
        """Return the lineage of `expression`, whose column references are indexes into `columns`.

        Return None unless it is a column reference, a COALESCE of window bounds or, without `traces_keys`, a
        window bound plus or minus a fixed interval.
        """
        if expression["type"] == "BOUND_REF":
            return columns[expression.get("index", 0)]
        operands = expression.get("children", ())
        if expression["type"] == "OPERATOR_COALESCE":
            return _trace_coalesce(self.trace_all(operands, columns))
        sign = _SIGN_BY_OPERATOR.get(expression.get("qname", {}).get("path", [""])[-1])
        if sign is None or len(operands) != 2 or self.traces_keys:
            return None
        micros = self._get_interval_micros(operands[1])
        bound = self.trace(operands[0], columns)
        if micros is None or bound is None or bound.offset is None:
            return None
        return bound._replace(offset=bound.offset + sign * micros, input_column=None)

    def trace_all(self, expressions: Iterable[PlanJson], columns: Sequence[MaybeTraced]) -> list[MaybeTraced]:
        """Return the input column or window bound that each of `expressions` derives from, or None.

        `columns` has the lineage of the operator's input columns, which `expressions` reference by index.
        """
        return [self.trace(expression, columns) for expression in expressions]

    def apply_conditions(self, relation: TracedRelation, conditions: Iterable[PlanJson]) -> TracedRelation:
        """Return `relation` with the stream groups merged whose window bounds one of `conditions` equates."""
        for condition in iter_conjuncts(conditions):
            operands = condition.get("children", ())
            if len(operands) == 2:
                left, right = self.trace_all(operands, relation.columns)
                relation = self.apply_comparison(relation, condition["type"], left, right)
        return relation

    def apply_comparison(
        self, relation: TracedRelation, comparison: str, left: MaybeTraced, right: MaybeTraced
    ) -> TracedRelation:
        """Return `relation` with the stream groups of `left` and `right` merged, if they are equated bounds.

        Otherwise return it unchanged. `comparison` is DuckDB's expression type: `COMPARE_EQUAL` equates, and
        so does `COMPARE_NOT_DISTINCT_FROM` if it cannot match the NULL padding of an outer join.
        """
        if left is None or right is None or left.offset is None or right.offset is None:
            return relation
        if left.group is right.group:
            return relation
        is_padded = [bool(left.null_padded_sides), bool(right.null_padded_sides)]
        # A key can be NULL by itself, whereas a bound is NULL only where an outer join padded it.
        can_match_padding = any(is_padded) if self.traces_keys else all(is_padded)
        is_equality = comparison == "COMPARE_EQUAL" or (
            comparison == "COMPARE_NOT_DISTINCT_FROM" and not can_match_padding
        )
        return relation.merge_groups(left, right) if is_equality else relation

    def _get_interval_micros(self, expression: PlanJson) -> int | None:
        """Return the microseconds of the interval constant `expression`, or None if it is not one.

        Also return None if its length varies: it has months, or it has days and `time_zone` is not UTC.
        """
        constant = expression.get("value", {})
        if constant.get("type", {}).get("id") != "INTERVAL":
            return None
        interval = constant.get("value")
        if interval is None or interval.get("months") or (interval.get("days") and self.time_zone != "UTC"):
            return None
        micros: int = interval.get("days", 0) * DAY + interval.get("micros", 0)
        return micros


def iter_conjuncts(conditions: Iterable[PlanJson]) -> Iterator[PlanJson]:
    """Yield `conditions`, with each AND replaced by its operands."""
    for condition in conditions:
        if condition["type"] == "CONJUNCTION_AND":
            yield from iter_conjuncts(condition["children"])
        else:
            yield condition


def _trace_coalesce(operands: Sequence[MaybeTraced]) -> MaybeTraced:
    """Return the lineage of a COALESCE of `operands`, or None if it mixes different values.

    If the first operand can be NULL-padded, the fallbacks must be the same window bound. A FULL JOIN never
    pads both of its sides, so a COALESCE of the two sides' bounds is not padded.
    """
    result, *fallbacks = operands
    for fallback in fallbacks:
        if result is None or not result.null_padded_sides:
            break
        if fallback is None or result.offset is None:
            return None
        if fallback.group is not result.group or fallback.offset != result.offset:
            return None
        padded_sides = result.null_padded_sides
        differing_sides = padded_sides ^ fallback.null_padded_sides
        are_opposite = len(differing_sides) == 2 and len({side.join_id for side in differing_sides}) == 1
        if fallback.null_padded_sides <= padded_sides or are_opposite:
            padded_sides &= fallback.null_padded_sides
        result = result._replace(null_padded_sides=padded_sides, input_column=None)
    return result
