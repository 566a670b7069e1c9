"""Merges several queries into one plan, which shares work among them and reuses running operators."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from fedopt.common.duckdb_connection import DEFAULT_CONTEXT, SessionContext
from fedopt.engines.registry import get_engine
from fedopt.optimizer.multi_query.common_slices import (
    choose_common_divisor,
    choose_common_slices,
    choose_shortest_slices,
    reslice_aggregates,
)
from fedopt.optimizer.multi_query.subplan_matching import CrossQueryMatcher, ScanDropPolicy, split_filter
from fedopt.optimizer.rules.common_subplans import SharedNode, eliminate_common_subplans
from fedopt.optimizer.rules.driver import Rule, RuleObserver, apply_rules
from fedopt.optimizer.rules.prune_columns import prune_columns
from fedopt.plan.event_time import WindowSpec
from fedopt.plan.expressions import WEIGHT_COLUMN, Column, Expression, to_sql
from fedopt.plan.fallibility import can_fail
from fedopt.plan.nodes import (
    Filter,
    LogicalPlan,
    MultiQueryRoot,
    Node,
    Rename,
    Scan,
    count_consumers,
    map_nodes,
    transform_up,
    walk_post_order,
)
from fedopt.plan.physical.fragments import EngineId, Fragment
from fedopt.plan.physical.stages import Stage, build_stages
from fedopt.plan.row_checks import PlanRoot, RowChecks


def build_multi_query_plan(
    results: Mapping[str, tuple[Node, Iterable[Column], SessionContext]],
) -> LogicalPlan:
    """Return a plan with a `MultiQueryRoot` over `results`, without sharing any subplans.

    `results` has the root, the required columns and the session context of each query, by name.
    """
    roots, required_columns, contexts = zip(*results.values(), strict=True)
    return LogicalPlan(
        MultiQueryRoot(roots, tuple(results), tuple(map(tuple, required_columns)), contexts),
        (),
        DEFAULT_CONTEXT,
    )


def merge_queries(
    queries: Mapping[str, LogicalPlan],
    running: Sequence[Fragment],
    get_drop_policy: Callable[[Scan], ScanDropPolicy],
    observer: RuleObserver | None = None,
) -> list[LogicalPlan]:
    """Return candidate plans for all `queries` together, which reuse the `running` fragments.

    The first candidate shares only equal subplans. The others also share slices between windows of different
    lengths, which is not always cheaper. `get_drop_policy` returns which rows a scan may drop, and scans are
    shared only if they drop the same rows. `observer` is told of each rule that changes a plan.
    """
    create_matcher = partial(CrossQueryMatcher, get_drop_policy, get_engine(EngineId.SPE))
    digest_rule = Rule("add_checks_digests", partial(add_checks_digests, get_drop_policy=get_drop_policy))
    sharing_rules = [
        Rule("share_across_queries", lambda plan: eliminate_common_subplans(plan, create_matcher())),
        Rule("prune_columns", prune_columns),
    ]
    reuse_rules = [
        Rule(
            "reuse_running_fragments", lambda plan: reuse_running_fragments(plan, running, create_matcher())
        ),
        Rule.from_root_rewrite("merge_adjacent_filters", partial(merge_adjacent_filters, running=running)),
    ]

    results = {}
    for name, plan in queries.items():
        root = apply_rules(plan, [digest_rule], observer).root
        results[name] = (root, plan.required_columns, plan.context)
    split_rule = Rule.from_root_rewrite("split_filters", partial(split_filters, running=running))
    shared_plan = apply_rules(build_multi_query_plan(results), [split_rule, *sharing_rules], observer)

    candidates = [shared_plan]
    tried_slices: list[Mapping[Node, WindowSpec]] = [{}]
    for strategy in (choose_shortest_slices, choose_common_divisor):
        slices = choose_common_slices(shared_plan.root, strategy)
        if slices not in tried_slices:
            tried_slices.append(slices)
            reslice_rule = Rule.from_root_rewrite(
                "reslice_aggregates", partial(reslice_aggregates, slices=slices)
            )
            candidates.append(apply_rules(shared_plan, [reslice_rule, *sharing_rules], observer))
    return [apply_rules(candidate, reuse_rules, observer) for candidate in candidates]


def add_checks_digests(plan: LogicalPlan, get_drop_policy: Callable[[Scan], ScanDropPolicy]) -> LogicalPlan:
    """Record on each scan with `rejects` a digest of the expressions that can reject its rows.

    Before                                After
      Project: CAST(text AS INTEGER)        Project: CAST(text AS INTEGER)
        Scan                                  Scan: checks=5f0c…

    A scan with `rejects` drops the rows on which its query would fail, so it is shared only between queries
    with the same digest. `get_drop_policy` tells whether a scan has `rejects`.
    """

    def add_digest(node: Node) -> Node:
        if isinstance(node, Scan) and get_drop_policy(node).drops_bad_rows:
            checks = RowChecks.derive(node, PlanRoot.from_query(plan))
            return replace(node, checks_digest=checks.compute_digest(node))
        return node

    return replace(plan, root=map_nodes(plan.root, add_digest))


def split_filters(root: Node, running: Sequence[Fragment]) -> Node:
    """Give each condition a filter of its own, with the most common infallible conditions first.

    Before                                After
      Filter: a > 0, k = 1                  Filter: a > 0
                                              Filter: k = 1
      Filter: k = 1                         Filter: k = 1

    A condition's frequency is counted under `root` and in the `running` fragments, so that new queries can
    share a prefix of filters with those too.
    """
    nodes = walk_post_order(root)
    for fragment in running:
        nodes += [stage.node for stage in fragment.stages]
    condition_counts: Counter[str] = Counter()
    for node in nodes:
        if isinstance(node, Filter):
            condition_counts.update(map(to_sql, node.conditions))

    def get_sort_key(condition: Expression) -> tuple[int, str]:
        """Sort infallible conditions that occur repeatedly first, most frequent first. All others tie."""
        sql = to_sql(condition)
        is_movable = condition_counts[sql] > 1 and not can_fail(condition)
        return (-condition_counts[sql], sql) if is_movable else (0, "")

    def split_node(node: Node) -> Node:
        if not isinstance(node, Filter):
            return node
        return split_filter(replace(node, conditions=tuple(sorted(node.conditions, key=get_sort_key))))

    return map_nodes(root, split_node)


def merge_adjacent_filters(root: Node, running: Sequence[Fragment]) -> Node:
    """Merge each filter that is not `running` into the filter below it, if that has no other consumer.

    Before                                After
      Filter: b > 0                         Filter: a > 0, b > 0
        Filter: a > 0
    """
    running_nodes = _collect_running_nodes(running)
    consumer_counts = count_consumers(root)

    def merge_filter(node: Node, original: Node) -> Node:
        if not isinstance(node, Filter) or not isinstance(node.input, Filter):
            return node
        if original in running_nodes or consumer_counts[original.input] > 1:
            return node
        return replace(node.input, conditions=node.input.conditions + node.conditions)

    return transform_up(root, merge_filter)


def reuse_running_fragments(
    plan: LogicalPlan, running: Sequence[Fragment], matcher: CrossQueryMatcher
) -> LogicalPlan:
    """Replace each subplan by a `running` fragment that emits the same rows with all the required columns.

    Before                                After
      Aggregate                             Aggregate
        Filter: v > 0                         Rename
          Scan                                  (the running Filter: v > 0)

    `matcher` decides which subplans are equivalent. Only the output of a fragment's root can be reused.
    """
    if not running:
        return plan
    running_stages: dict[SharedNode, list[tuple[Stage, Mapping[Column, Column]]]] = defaultdict(list)
    for fragment in running:
        shared, mapping = matcher.match_query(fragment.root.node, fragment.context)
        running_columns = {shared_column: column for column, shared_column in mapping.items()}
        running_stages[shared].append((fragment.root, running_columns))
    matcher.match(plan.root)  # This matches each query in its own session context.
    replacements: dict[Node, Node] = {}
    for stage in build_stages(plan)[:-1]:
        shared, mapping = matcher.match(stage.node)
        required_columns = [column for column in stage.columns if column is not WEIGHT_COLUMN]
        for running_stage, columns_by_shared in running_stages[shared]:
            column_mapping = {
                column: columns_by_shared[shared_column]
                for column, shared_column in mapping.items()
                if shared_column in columns_by_shared
            }
            if all(column_mapping.get(column) in running_stage.columns for column in required_columns):
                replacements[stage.node] = Rename((running_stage.node,), column_mapping)

    def replace_node(node: Node, original: Node) -> Node:
        return replacements.get(original) or _merge_renames(node)

    return replace(plan, root=transform_up(plan.root, replace_node))


def _collect_running_nodes(running: Sequence[Fragment]) -> Collection[Node]:
    """Return the nodes of the `running` fragments, and all nodes below them."""
    common_root = Node(tuple(fragment.root.node for fragment in running))
    return set(walk_post_order(common_root))


def _merge_renames(node: Node) -> Node:
    """Compose `node` with its input if each is a `Rename`, since an edge can carry only one."""
    if not isinstance(node, Rename) or not isinstance(node.input, Rename):
        return node
    inner_mapping = node.input.column_mapping
    column_mapping = {
        new: inner_mapping[old] for new, old in node.column_mapping.items() if old in inner_mapping
    }
    return Rename(node.input.inputs, column_mapping)
