"""The description of a physical plan, and of a measured run of it, that all renderers read.

The field names of `PlacedOperator` and of the classes in it are public: they are attributes of the Python API
and keys of the JSON document.
"""

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from fedopt.costs.cost import Cost, WorkUnits
from fedopt.engines.eddy.spec import EddySpec
from fedopt.engines.registry import get_spec
from fedopt.optimizer.placement.costed_plan import CostedPlan
from fedopt.optimizer.placement.engine_placement import Placement
from fedopt.optimizer.statistics.state_size import estimate_state_bytes
from fedopt.plan.physical.fragments import Fragment
from fedopt.runtime.metrics.stats import OperatorStats, Stats

_LAG_TOLERANCE_SECONDS = 0.2
_UTILIZATION_TOLERANCE = 0.25


@dataclass(frozen=True)
class OperatorTotals:
    """The output rows, CPU seconds and peak state of one operator over one run."""

    rows: float
    seconds: float
    state_bytes: float


@dataclass(frozen=True)
class EddyRoute:
    """An order in which an eddy applied its steps to the rows of one input."""

    input: str
    steps: tuple[str, ...]
    share: float
    """The fraction of that input's rows."""


@dataclass(frozen=True)
class PlacedOperator:
    """One operator of a physical plan, with its estimates."""

    name: str
    engine: str
    """`spe` or `db`."""
    cost: float
    """CPU seconds per second."""
    width: int
    """The number of threads that it can use."""
    rate: float
    """Output rows per second."""
    state_bytes: float
    inputs: tuple[str, ...]
    steps: Mapping[str, str]
    """The label of each stage, inputs first, by the name that `placement` takes. DuckDB fuses several."""
    sql: str | None
    work: WorkUnits
    """The work units per second, whose unit costs add up to `cost`."""
    predicted: OperatorTotals | None = None
    """After a measured run: the estimates for the amount of input that it read."""
    measured: OperatorTotals | None = None
    routing: str | None = None
    """The routing policy, if the operator is an eddy."""
    routes: tuple[EddyRoute, ...] = ()
    """After a measured run of an eddy: its routes by input, the most frequent first."""
    site: str | None = None
    spec_label: str = field(kw_only=True)
    """The label of its `OperatorSpec`, such as "SPE" or "eddy". The JSON document leaves it out."""

    @property
    def utilization(self) -> float:
        """The fraction of the time that each of its threads is busy."""
        return self.cost / self.width

    @property
    def engine_label(self) -> str:
        """The display name of the operator's engine and any site, such as "SPE" or "SPE at edge"."""
        return f"{self.spec_label} at {self.site}" if self.site else self.spec_label


@dataclass(frozen=True)
class LinkUsage:
    """The predicted traffic on the network link between two sites."""

    origin: str
    target: str
    bytes_per_second: float
    utilization: float


@dataclass(frozen=True, kw_only=True)
class PlanDescription:
    """The operators and the cost of one placement of a plan, with the measurements of any run."""

    operators: tuple[PlacedOperator, ...]
    """Inputs first. The last one produces the result."""
    cost: Cost
    profile_name: str | None
    rates: Mapping[str, float]
    """The rows per second of each stream."""
    is_rate_limited: bool
    """Whether rows arrive at `rates`. Otherwise a bounded input is read at full speed."""
    max_rate: float
    run_seconds: float | None
    """The predicted duration of a run over bounded input."""
    links: tuple[LinkUsage, ...]
    avoids_jit_startup: bool
    stats: Stats | None
    """The statistics of the measured run, if there was one."""
    measured_cost: Cost | None
    """The cost of that run, scaled to `rates`."""

    @property
    def bottleneck(self) -> PlacedOperator:
        """The operator with the highest predicted utilization per thread."""
        return max(self.operators, key=lambda operator: operator.utilization)

    @property
    def is_overloaded(self) -> bool:
        """Whether a rate-limited plan falls behind its input.

        That is so if it `is_blocked`, or if the measured cost, or without one the predicted cost, is
        infeasible.
        """
        return self.is_rate_limited and (self.is_blocked or not (self.measured_cost or self.cost).feasible)

    @property
    def is_blocked(self) -> bool:
        """Whether an input of the measured run has more lag than the run's CPU time explains.

        False without a measured cost, or if that cost is infeasible.
        """
        cost = self.measured_cost
        if not self.stats or not cost or not cost.feasible:
            return False
        inputs = [self.stats.inputs[name] for name in self.rates]
        input_seconds = sum(source.rows for source in inputs) / sum(self.rates.values())
        # A measured run executes its operators serially, so their total CPU time explains that much lag.
        explained_lag = _LAG_TOLERANCE_SECONDS + input_seconds * (cost.utilization + _UTILIZATION_TOLERANCE)
        return max(source.lag for source in inputs) > explained_lag


def describe_plan(
    plan: CostedPlan, placement: Placement, stats: Stats | None, profile_name: str | None
) -> PlanDescription:
    """Return the operators, costs and links that EXPLAIN shows for `plan` under `placement`.

    `stats` has the measurements of a run, if any. `profile_name` names the cost profile behind the estimates.
    """
    operators = [
        _describe_operator(plan, placement, fragment, cost)
        for fragment, cost in plan.build_fragments(placement).items()
    ]
    cost = plan.problem.compute_cost(placement)
    measured_cost = None
    if stats:
        input_seconds = compute_input_seconds(plan, stats)
        operators = [_add_measurements(operator, stats, input_seconds) for operator in operators]
        measured_operators = [
            (operator.measured.seconds / input_seconds, operator.width)
            for operator in operators
            if operator.measured and operator.cost and input_seconds
        ]
        if measured_operators:
            measured_cost = Cost.from_operators(measured_operators, cost.workers, cost.overlap)
    return PlanDescription(
        operators=tuple(operators),
        cost=cost,
        profile_name=profile_name,
        rates=plan.rates,
        is_rate_limited=plan.is_rate_limited,
        max_rate=plan.estimate_max_rate(placement),
        run_seconds=plan.estimate_seconds(placement),
        links=_describe_links(plan),
        avoids_jit_startup=plan.avoids_jit_startup,
        stats=stats,
        measured_cost=measured_cost,
    )


def compute_input_seconds(plan: CostedPlan, stats: Stats) -> float:
    """Return the seconds that the stream rows in `stats` take to arrive at the total rate of `plan`."""
    return sum(stats.inputs[name].rows for name in plan.rates) / (sum(plan.rates.values()) or 1)


def _describe_operator(
    plan: CostedPlan, placement: Placement, fragment: Fragment, cost: float
) -> PlacedOperator:
    """Return the EXPLAIN entry of `fragment`: its engine, stages, SQL, and estimated rate and state.

    `fragment` is one operator of `plan` under `placement`, and `cost` is its predicted CPU seconds per
    second.
    """
    spec = get_spec(fragment)
    return PlacedOperator(
        name=fragment.name,
        engine=fragment.engine.value,
        cost=cost,
        width=plan.get_parallelism(fragment.root, fragment.engine),
        rate=plan.stage_rates[fragment.root].output.row_rate,
        state_bytes=estimate_state_bytes(plan, fragment),
        inputs=tuple(dict.fromkeys(edge.producer.name for edge in fragment.inputs)),
        steps={stage.name: spec.describe(stage) for stage in fragment.stages},
        sql=spec.render_sql(fragment),
        work=plan.estimate_work(fragment, placement),
        routing=spec.tag if isinstance(spec, EddySpec) else None,
        site=fragment.site or None,
        spec_label=spec.label,
    )


def _describe_links(plan: CostedPlan) -> tuple[LinkUsage, ...]:
    """Return the predicted traffic of each network link that `plan` uses. Empty without sites."""
    site_placer = plan.site_placer
    if not site_placer:
        return ()
    return tuple(
        LinkUsage(*link, traffic.byte_rate, traffic.byte_rate / site_placer.network.get_bandwidth(*link))
        for link, traffic in sorted(site_placer.estimate_link_traffic(plan.sites).items())
    )


def _add_measurements(operator: PlacedOperator, stats: Stats, input_seconds: float) -> PlacedOperator:
    """Return a copy of `operator` with its measured totals and eddy routes from `stats`.

    `input_seconds` is how long the measured input takes to arrive at the planned rates. It scales the
    estimates per second to the predicted totals.
    """
    measured = stats.operators.get(operator.name) or OperatorStats()
    return replace(
        operator,
        predicted=OperatorTotals(
            operator.rate * input_seconds, operator.cost * input_seconds, operator.state_bytes
        ),
        measured=OperatorTotals(measured.rows, measured.seconds, measured.state_bytes),
        routes=_list_routes(measured.routes),
    )


def _list_routes(row_counts: Mapping[tuple[str, ...], int]) -> tuple[EddyRoute, ...]:
    """Return the complete routes of an eddy, sorted by input and then by descending share.

    `row_counts` is keyed by path: an input's name, then the steps applied so far. The rows that a step
    dropped are attributed to the routes that the surviving rows took.
    """
    extensions: dict[tuple[str, ...], list[tuple[str, ...]]] = defaultdict(list)
    for path in row_counts:
        extensions[path[:-1]].append(path)
    routes = []
    queue = deque((path, 1.0) for path in extensions[()])
    while queue:
        path, fraction = queue.popleft()
        total_count = sum(row_counts[extension] for extension in extensions[path])
        if total_count:
            queue += (
                (extension, fraction * row_counts[extension] / total_count) for extension in extensions[path]
            )
        else:
            routes.append(EddyRoute(path[0], path[1:], fraction))
    return tuple(sorted(routes, key=lambda route: (route.input, -route.share)))
