"""The rule driver, which applies rewrites in order and checks the plan after each, and the list of rules.

To add a rule that always pays, write it as a function and give it an entry in `list_normalization_rules`.
"""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from fedopt.engines.base import Engine
from fedopt.engines.registry import get_engine
from fedopt.errors import Error
from fedopt.optimizer.rules.changelog import (
    add_weight_column,
    derive_bucket_watermarks,
    find_display_order,
    pull_up_join_conditions,
    rewrite_incremental_sort,
)
from fedopt.optimizer.rules.common_subplans import eliminate_common_subplans
from fedopt.optimizer.rules.derive_event_time import (
    convert_tables_to_streams,
    derive_event_times,
    stream_row_wise_query,
    swap_interval_join_inputs,
)
from fedopt.optimizer.rules.invariants import PlanChecker
from fedopt.optimizer.rules.prune_columns import prune_columns
from fedopt.optimizer.rules.push_down_filter import push_down_filters
from fedopt.optimizer.rules.push_down_struct_fields import push_down_struct_fields
from fedopt.optimizer.rules.slice_windows import (
    fuse_session_aggregate,
    pull_up_window,
    slice_aggregate,
    split_distinct_aggregate,
)
from fedopt.plan.nodes import LogicalPlan, Node, map_nodes
from fedopt.plan.physical.fragments import EngineId
from fedopt.plan.plan_text import format_plan

_logger = logging.getLogger("fedopt")


class InvalidPlanError(Error):
    """A rewrite rule produced a plan that violates an invariant, which is a bug in that rule."""


@dataclass(frozen=True)
class Rule:
    """A named rewrite. `apply` returns a plan with the same result as its argument."""

    name: str
    apply: Callable[[LogicalPlan], LogicalPlan]

    @classmethod
    def from_root_rewrite(cls, name: str, rewrite_root: Callable[[Node], Node]) -> Rule:
        """Return the rule that calls `rewrite_root` once, on the root node."""
        return cls(name, lambda plan: replace(plan, root=rewrite_root(plan.root)))

    @classmethod
    def from_node_rewrite(cls, name: str, rewrite_node: Callable[[Node], Node]) -> Rule:
        """Return the rule that calls `rewrite_node` on each node, from the leaves up."""
        return cls.from_root_rewrite(name, lambda root: map_nodes(root, rewrite_node))


class RuleApplication(NamedTuple):
    """One application of a rule that changed the plan."""

    rule_name: str
    before: LogicalPlan
    after: LogicalPlan


type RuleObserver = Callable[[RuleApplication], None]


def apply_rules(
    plan: LogicalPlan, rules: Iterable[Rule], observer: RuleObserver | None = None
) -> LogicalPlan:
    """Apply each of `rules` once, in order, and return the resulting plan.

    `observer` is called for each rule that changed the plan's text form, before the plan is checked. Without
    one, the changes are logged at DEBUG level. Raises `InvalidPlanError` if a rule violates an invariant.
    """
    if observer is None and _logger.isEnabledFor(logging.DEBUG):
        observer = _log_application
    checker = PlanChecker(plan)
    for rule in rules:
        new_plan = rule.apply(plan)
        if new_plan == plan:  # Nodes are compared by identity, so this takes no traversal.
            continue
        if observer and format_plan(new_plan) != format_plan(plan):
            observer(RuleApplication(rule.name, plan, new_plan))
        violation = checker.find_violation(new_plan)
        if violation:
            raise InvalidPlanError(
                f"The optimizer rule {rule.name} produced an invalid plan: {violation}."
                " This is a bug in fedopt."
            )
        plan = new_plan
    return plan


def list_normalization_rules(
    stream_engine: Engine, *, is_unbounded: bool, force_changelog: bool
) -> list[Rule]:
    """Return the rules that never make a plan slower, and so run on every query, in order.

    The rules ask `stream_engine` what it can compute only to choose among equivalent plans. `is_unbounded`
    says that an input never ends. With `force_changelog`, even an append-only result gets the `_diff` column.
    """
    return [
        Rule.from_root_rewrite("push_down_filters", push_down_filters),
        Rule.from_root_rewrite("derive_event_times", partial(derive_event_times, is_unbounded=is_unbounded)),
        Rule.from_root_rewrite("stream_row_wise_query", stream_row_wise_query),
        Rule.from_node_rewrite("convert_tables_to_streams", convert_tables_to_streams),
        Rule.from_node_rewrite("swap_interval_join_inputs", swap_interval_join_inputs),
        Rule.from_node_rewrite(
            "rewrite_incremental_sort", partial(rewrite_incremental_sort, is_unbounded=is_unbounded)
        ),
        Rule.from_node_rewrite(
            "pull_up_join_conditions", partial(pull_up_join_conditions, stream_engine=stream_engine)
        ),
        Rule.from_root_rewrite(
            "derive_bucket_watermarks", partial(derive_bucket_watermarks, is_unbounded=is_unbounded)
        ),
        # An unused median would keep its aggregate from being sliced, so pruning precedes slicing too.
        Rule("prune_columns", prune_columns),
        Rule.from_node_rewrite("pull_up_window", pull_up_window),
        Rule.from_node_rewrite("push_down_struct_fields", push_down_struct_fields),
        Rule.from_node_rewrite("split_distinct_aggregate", split_distinct_aggregate),
        Rule.from_node_rewrite("slice_aggregate", slice_aggregate),
        Rule.from_node_rewrite(
            "fuse_session_aggregate", partial(fuse_session_aggregate, stream_engine=stream_engine)
        ),
        Rule("eliminate_common_subplans", eliminate_common_subplans),
        Rule("prune_columns", prune_columns),
        Rule("add_weight_column", partial(add_weight_column, force_changelog=force_changelog)),
    ]


def normalize_plan(
    plan: LogicalPlan, *, is_unbounded: bool, force_changelog: bool, observer: RuleObserver | None = None
) -> LogicalPlan:
    """Apply the normalization rules to the bound `plan`.

    `is_unbounded` says that an input never ends. With `force_changelog`, even an append-only result gets the
    `_diff` column.
    """
    rules = list_normalization_rules(
        get_engine(EngineId.SPE), is_unbounded=is_unbounded, force_changelog=force_changelog
    )
    return apply_rules(replace(plan, display_order=find_display_order(plan)), rules, observer)


def _log_application(application: RuleApplication) -> None:
    """Log the name of the applied rule and the resulting plan, at DEBUG level."""
    _logger.debug("Plan after the rule %s:\n%s", application.rule_name, format_plan(application.after))
