"""Replaces groups of filters and joins by eddies, where choosing their order at run time is likely to pay."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from fedopt.engines.eddy.spec import DEFAULT_ROUTING, ROUTINGS, EddySpec
from fedopt.engines.eddy.steps import (
    EddyStep,
    FilterStep,
    LookupStep,
    RoutingGraph,
    SymmetricJoinStep,
    is_cheap_filter,
)
from fedopt.engines.registry import get_spec
from fedopt.errors import OptionError, suggest_name
from fedopt.optimizer.placement.costed_plan import CostedPlan
from fedopt.optimizer.placement.engine_placement import Placement
from fedopt.plan.expressions import contains_udf_call
from fedopt.plan.fallibility import can_fail
from fedopt.plan.nodes import Filter, Join, JoinType, Node, Project, collect_scans
from fedopt.plan.physical.fragments import Fragment
from fedopt.plan.physical.stages import Edge, Stage

_MAX_STEPS = 32
_MAX_STEPS_WITH_STREAM_JOINS = 10
"""A join stores its rows separately for each set of steps that they have been through."""
_MAX_EDDY_COST_RATIO = 1.25
"""With `routing="auto"`, eddies may raise the estimated utilization by at most this factor."""


def validate_routing(routing: str) -> None:
    """Raise `OptionError` unless `routing` is a valid value of that option."""
    valid_values = ("auto", "fixed", *ROUTINGS)
    if routing not in valid_values:
        raise OptionError(f"There is no routing {routing!r}.{suggest_name(str(routing), valid_values)}")


def place_with_eddies(
    plan: CostedPlan, *, routing: str, placement: str | Mapping[str, str], running: Sequence[Fragment] = ()
) -> tuple[CostedPlan, Placement]:
    """Return `plan` with chains of filters and joins fused into eddies, and its best engine placement.

    An eddy reorders its steps at run time. With `routing="fixed"` there are none. With `"auto"` they are used
    only if `placement` is `"auto"` too, and they are worthwhile and cost little more. Any other value is the
    routing policy for all possible eddies. The placement respects the user's option `placement`, and leaves
    the `running` fragments as they are.
    """
    running_operators = _match_running_operators(plan, running)

    def place_around(eddies: Sequence[Fragment]) -> tuple[CostedPlan, Placement]:
        """Return `plan` with `eddies` and the running operators fixed, and its best placement."""
        fixed_operators = (*running_operators, *eddies)
        new_plan = replace(plan, fixed_operators=fixed_operators) if fixed_operators else plan
        return new_plan, new_plan.problem.find_best(
            {**new_plan.resolve_pins(placement), **new_plan.pin_fragments(running)}
        )

    if routing == "fixed" or (routing == "auto" and placement != "auto"):
        return place_around([])
    spec = EddySpec(DEFAULT_ROUTING if routing == "auto" else routing)
    running_nodes = {stage.node for fragment in running for stage in fragment.stages}
    eddies = [
        eddy
        for eddy in _EddyFinder(spec, plan.stages, running_nodes).find_eddies()
        if len({plan.sites.get(stage) for stage in eddy.stages}) == 1
    ]
    if routing != "auto":
        return place_around(eddies)
    without_eddies = place_around([])
    is_continuous = any(scan.is_continuous_source for scan in collect_scans(plan.logical_plan.root))
    eddies = [eddy for eddy in eddies if _is_worthwhile(eddy, is_continuous=is_continuous)]
    if not eddies:
        return without_eddies
    with_eddies = place_around(eddies)
    is_affordable = _get_utilization(*with_eddies) <= _MAX_EDDY_COST_RATIO * _get_utilization(*without_eddies)
    return with_eddies if is_affordable else without_eddies


class _EddyFinder:
    """Finds the largest disjoint groups of stages that can each run as one eddy."""

    def __init__(self, spec: EddySpec, stages: Sequence[Stage], running_nodes: Collection[Node]) -> None:
        self._spec = spec
        self._stages = stages
        self._running_nodes = running_nodes
        self._consumer_counts = Counter(edge.producer for stage in stages for edge in stage.edges)

    def find_eddies(self) -> list[Fragment]:
        """Return disjoint eddies, nearest to the root first, preferring those with stream joins."""
        eddies = []
        covered_stages: set[Stage] = set()
        for root in reversed(self._stages):
            if root in covered_stages or not _can_drop_rows(root):
                continue
            eddy = self._grow_eddy(root, has_stream_joins=True)
            if eddy is None:
                eddy = self._grow_eddy(root, has_stream_joins=False)
            if eddy:
                eddies.append(eddy)
                covered_stages.update(eddy.stages)
        return eddies

    def _grow_eddy(self, root: Stage, *, has_stream_joins: bool) -> Fragment | None:
        """Return the largest eddy that ends at `root`, with a stream join if and only if `has_stream_joins`.

        Return None if `root` cannot be in an eddy, or if the largest eddy contradicts `has_stream_joins`,
        receives the same column on two inputs, or has fewer than two steps or more than the maximum.
        """
        if not self._can_include(root, has_stream_joins):
            return None
        inner_edges = frozenset(self._collect_inner_edges(root, has_stream_joins))
        eddy = Fragment(self._spec.engine, root, inner_edges, operator_tag=self._spec.tag)
        if any(map(_is_stream_join, eddy.stages)) != has_stream_joins:
            return None
        max_steps = _MAX_STEPS_WITH_STREAM_JOINS if has_stream_joins else _MAX_STEPS
        input_columns = [column for edge in eddy.inputs for column in edge.column_mapping]
        has_distinct_inputs = len(set(input_columns)) == len(input_columns)
        return eddy if has_distinct_inputs and 2 <= len(RoutingGraph(eddy).steps) <= max_steps else None

    def _collect_inner_edges(self, stage: Stage, has_stream_joins: bool) -> list[Edge]:
        """Return the edges below `stage` to fuse into its eddy, recursively.

        `has_stream_joins` says whether that eddy is of the type that may join streams. A branch is included
        if its stages are eligible and have one consumer, and it contains a filter or a join. Below a stream
        join, it must contain a join.
        """
        # A filter on one input of a stream join is best applied before it, and a value computed when needed.
        is_reorderable = _is_join if _is_stream_join(stage) else _can_drop_rows
        inner_edges = []
        for edge in stage.stream_edges:
            is_shared = self._consumer_counts[edge.producer] > 1
            if not is_shared and self._can_include(edge.producer, has_stream_joins):
                branch = [edge, *self._collect_inner_edges(edge.producer, has_stream_joins)]
                if any(is_reorderable(branch_edge.producer) for branch_edge in branch):
                    inner_edges += branch
        return inner_edges

    def _can_include(self, stage: Stage, has_stream_joins: bool) -> bool:
        """Return whether `stage` is not running yet and can be a step of an eddy.

        An eddy that `has_stream_joins` excludes fallible projections, and any other eddy excludes stream
        joins.
        """
        node = stage.node
        if node in self._running_nodes or not self._spec.matches(stage):
            return False
        if not has_stream_joins:
            return not _is_stream_join(stage)
        # A row that a join has stored cannot be taken back, to retry a step that failed.
        return not (isinstance(node, Project) and any(map(can_fail, node.computed.values())))


def _match_running_operators(plan: CostedPlan, running: Sequence[Fragment]) -> list[Fragment]:
    """Return the `running` fragments that a rule chose, such as eddies, rebuilt over the stages of `plan`.

    A fragment whose root is not in `plan` is omitted.
    """
    stages_by_node = {stage.node: stage for stage in plan.stages}
    operators = []
    for fragment in running:
        root = stages_by_node.get(fragment.root.node)
        if not root or not fragment.operator_tag or not get_spec(fragment).is_chosen_by_rule:
            continue
        inner_edges: set[Edge] = set()
        for stage in fragment.stages:
            edge_pairs = zip(stage.edges, stages_by_node[stage.node].edges, strict=True)
            inner_edges.update(
                new_edge for old_edge, new_edge in edge_pairs if old_edge in fragment.fused_edges
            )
        operators.append(
            Fragment(fragment.engine, root, frozenset(inner_edges), operator_tag=fragment.operator_tag)
        )
    return operators


def _is_worthwhile(eddy: Fragment, *, is_continuous: bool) -> bool:
    """Return whether `eddy` has at least two costly steps whose best order the planner cannot estimate well.

    One of them must call a UDF, which is never sampled, or be a join while the input `is_continuous`. DuckDB
    reorders its own conditions by itself.
    """
    steps = RoutingGraph(eddy).steps
    costly_steps = [step for step in steps if not is_cheap_filter(step) and not _keeps_every_row(step)]
    if len(costly_steps) < 2:
        return False
    has_join = any(isinstance(step, LookupStep | SymmetricJoinStep) for step in costly_steps)
    return any(map(_calls_udf, costly_steps)) or (is_continuous and has_join)


def _get_utilization(plan: CostedPlan, placement: Placement) -> float:
    """Return the estimated CPU seconds per second of `plan` under `placement`."""
    return plan.problem.compute_cost(placement).utilization


def _keeps_every_row(step: EddyStep) -> bool:
    """Return whether `step` is a left lookup join, which never drops a row."""
    return isinstance(step, LookupStep) and step.join_type is JoinType.LEFT


def _calls_udf(step: EddyStep) -> bool:
    """Return whether the filter condition of `step`, or a value computed for its first port, calls a UDF."""
    if isinstance(step, FilterStep) and contains_udf_call(step.condition):
        return True
    return any(contains_udf_call(computation.value) for computation in step.ports[0].computations)


def _can_drop_rows(stage: Stage) -> bool:
    """Return whether `stage` is a filter or a join of any type."""
    return isinstance(stage.node, Filter | Join)


def _is_join(stage: Stage) -> bool:
    return isinstance(stage.node, Join)


def _is_stream_join(stage: Stage) -> bool:
    """Return whether `stage` is a `Join` other than a lookup join."""
    return isinstance(stage.node, Join) and not stage.node.is_lookup
