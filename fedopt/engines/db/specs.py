"""One `OperatorSpec` for each way of running a statement in DuckDB.

The migration (MIG) operators differ in when they run their statement, which follows from the state scope of
the fragment. Any node in `SUPPORTED_NODES` can be part of that statement.
"""

from collections.abc import Mapping
from dataclasses import replace

from fedopt.costs.cost import WorkUnits
from fedopt.costs.rates import StageRates
from fedopt.costs.state_sizes import InputSize, StageSize, get_buffer_span
from fedopt.engines.base import OperatorContext, OperatorSpec
from fedopt.engines.db.batch_sql import TableSql
from fedopt.engines.db.costs import estimate_statement_work, get_call_rate
from fedopt.engines.db.fragment_sql import FragmentSql
from fedopt.engines.db.operators import BlockingMig, StatelessMig, TimeOrderedMig, WindowMig
from fedopt.engines.db.stateful_sql import TimeOrderedSql, keeps_all_rows
from fedopt.engines.db.supported_nodes import SUPPORTED_NODES
from fedopt.engines.descriptions import (
    ALL_KEYS,
    ALL_ROWS,
    describe_incremental_state,
    describe_unbounded_state,
    format_description,
    format_expressions,
)
from fedopt.execution.operator import Operator
from fedopt.plan.event_time import StateScope
from fedopt.plan.nodes import Aggregate, Over, collect_scans
from fedopt.plan.physical.fragments import EngineId, Fragment
from fedopt.plan.physical.stages import Stage

_COMPARISON_FACTOR = 4
"""Comparing a result value with the previous result costs as much as gathering this many input values."""


class TableLoadSpec(OperatorSpec):
    """Evaluates a subplan over tables alone, before the streams start."""

    engine = EngineId.DB
    label = "DuckDB"

    def matches(self, stage: Stage) -> bool:
        return stage.node.is_table

    def estimate_work(self, stage: Stage, rates: StageRates) -> WorkUnits:
        value_count = rates.key_count * (len(stage.columns) + 2 * rates.count_text_units(stage.columns))
        return {"db.table.start": rates.run_rate, "db.table.value": value_count * rates.run_rate}

    def estimate_state(self, fragment: Fragment, sizes: Mapping[Stage, StageSize]) -> float:
        size = sizes[fragment.root]
        return size.window_row_count * size.row_bytes

    def describe(self, stage: Stage) -> str:
        table_names = ", ".join(scan.source for scan in collect_scans(stage.node))
        return " ".join(f"loaded once from {table_names or 'the query'}".split())

    def render_sql(self, fragment: Fragment) -> str:
        return str(TableSql(fragment.root))

    def create(self, fragment: Fragment, context: OperatorContext) -> Operator:
        """Raise `TypeError`: the runtime's table loader evaluates `fragment` without an operator."""
        raise TypeError(f"{fragment.name} has no operator: the runtime's table loader evaluates it.")


class MigSpec(OperatorSpec):
    """The base of the MIG specs. Its methods also apply to each stage that is fused into the fragment."""

    engine = EngineId.DB
    label = "DuckDB"
    state_scope: StateScope
    is_incremental = False

    def matches(self, stage: Stage) -> bool:
        """Return whether `stage` has this spec's `state_scope` and `is_incremental`, and a supported node.

        `SUPPORTED_NODES` decides which nodes are supported. A table never matches.
        """
        node = stage.node
        support = SUPPORTED_NODES.get(type(node))
        if (
            not support
            or node.is_incremental != self.is_incremental
            or stage.state_scope is not self.state_scope
        ):
            return False
        return not node.is_table and support.is_supported(node)

    def estimate_work(self, stage: Stage, rates: StageRates) -> WorkUnits:
        return estimate_statement_work(stage, rates, SUPPORTED_NODES[type(stage.node)].estimate_work)

    def estimate_state(self, fragment: Fragment, sizes: Mapping[Stage, StageSize]) -> float:
        """Return the bytes of the buffered stream rows. Tables are left out: DuckDB holds their copies."""
        total_bytes = 0.0
        span = get_buffer_span(fragment)
        for stage in fragment.stages:
            size = sizes[stage]
            for edge in stage.stream_edges:
                if edge in fragment.fused_edges:
                    continue
                input_size = size.inputs[edge]
                if self.state_scope is StateScope.UNBOUNDED:
                    total_bytes += input_size.estimate_total_bytes(is_hashed=self.is_incremental)
                else:
                    retained_row_count = self._estimate_retained_rows(stage, size.rates, input_size)
                    total_bytes += input_size.estimate_buffer_bytes(
                        size.rates.inputs[edge], span, retained_row_count
                    )
        return total_bytes

    def describe(self, stage: Stage) -> str:
        action = SUPPORTED_NODES[type(stage.node)].describe(stage.node)
        return format_description(stage, action, self._describe_state(stage))

    def render_sql(self, fragment: Fragment) -> str:
        return str(FragmentSql(fragment))

    def _estimate_retained_rows(self, stage: Stage, rates: StageRates, input_size: InputSize) -> float:
        """Return how many rows of one input of `stage` are kept between calls, besides open windows.

        `input_size` describes that input. The default is 0.
        """
        return 0

    def _describe_state(self, stage: Stage) -> list[str]:
        """Return the EXPLAIN notes on the state that the operator keeps for `stage`."""
        return []


class StatelessMigSpec(MigSpec):
    """Runs its statement on the rows between two watermarks."""

    state_scope = StateScope.STATELESS

    def create(self, fragment: Fragment, context: OperatorContext) -> Operator:
        return StatelessMig(fragment, context)


class WindowMigSpec(MigSpec):
    """Runs its statement on the windows that a watermark has closed."""

    state_scope = StateScope.WINDOW

    def create(self, fragment: Fragment, context: OperatorContext) -> Operator:
        return WindowMig(fragment, context)


class TimeOrderedMigSpec(MigSpec):
    """Runs its statement on new rows together with the earlier rows that they can depend on."""

    state_scope = StateScope.TIME_ORDERED

    def render_sql(self, fragment: Fragment) -> str:
        return str(TimeOrderedSql(fragment))

    def create(self, fragment: Fragment, context: OperatorContext) -> Operator:
        return TimeOrderedMig(fragment, context)

    def _estimate_retained_rows(self, stage: Stage, rates: StageRates, input_size: InputSize) -> float:
        """Return the rows kept between calls: all of `input_size` if `keeps_all_rows`, else one per key."""
        return input_size.total_row_count if keeps_all_rows(stage.node) else rates.key_count

    def _describe_state(self, stage: Stage) -> list[str]:
        node = stage.node
        if isinstance(node, Over) and node.is_unbounded:
            return [describe_unbounded_state(ALL_ROWS if keeps_all_rows(node) else ALL_KEYS)]
        return []


class BlockingMigSpec(MigSpec):
    """Runs its statement once, when every input has ended."""

    state_scope = StateScope.UNBOUNDED

    def create(self, fragment: Fragment, context: OperatorContext) -> Operator:
        return BlockingMig(fragment, context)

    def _describe_state(self, stage: Stage) -> list[str]:
        return ["holds its input until the end"]


class IncrementalMigSpec(MigSpec):
    """Runs its statement on all rows of the groups that a mini-batch touched, and emits the difference."""

    state_scope = StateScope.UNBOUNDED
    is_incremental = True
    uses_kernels = True

    def estimate_work(self, stage: Stage, rates: StageRates) -> WorkUnits:
        """Return the work per second of evaluating `stage` again on all rows of the touched groups.

        This includes gathering those rows, and comparing the new results with the stored ones.
        """
        node = stage.node
        factor = rates.revisited_row_rate / rates.input_row_rate
        inputs = {
            edge: replace(input_rates, row_rate=input_rates.row_rate * factor)
            for edge, input_rates in rates.inputs.items()
        }
        has_bounded_groups = isinstance(node, Aggregate) or (isinstance(node, Over) and node.rank_limit)
        output = (
            rates.output
            if has_bounded_groups
            else replace(rates.output, row_rate=rates.output.row_rate * factor)
        )
        gathered_values = sum(
            input_rates.row_rate * len(edge.column_mapping) for edge, input_rates in inputs.items()
        )
        return {
            **super().estimate_work(stage, replace(rates, inputs=inputs, output=output)),
            "db.revise.call": get_call_rate(rates),
            "db.revise.value": gathered_values + _COMPARISON_FACTOR * output.row_rate * len(stage.columns),
        }

    def create(self, fragment: Fragment, context: OperatorContext) -> Operator:
        from fedopt.engines.db.incremental import IncrementalMig

        return IncrementalMig(fragment, context)

    def _describe_state(self, stage: Stage) -> list[str]:
        keys = stage.partition_keys.result
        scope = f"by {format_expressions(keys)}" if keys else "everything"
        return [f"re-evaluates {scope}", *describe_incremental_state(stage, ALL_ROWS)]
