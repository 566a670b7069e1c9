"""Runs a scheduling policy under a virtual clock, on queries that are only costs and selectivities."""

import math
import random
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from numbers import Real
from typing import NamedTuple

from fedopt.errors import OptionError
from fedopt.scheduling.latency_histogram import LatencyStats
from fedopt.scheduling.policies import DEFAULT_POLICY, SchedulingPolicy, create_policy
from fedopt.scheduling.priorities import SchedulingGroup


@dataclass(frozen=True, eq=False)
class Step:
    """A simulated operator. Queries that start with the same `Step` objects share them."""

    seconds: float
    """The processing time of one arrival."""
    passes: float | Sequence[bool] = 1
    """The probability that an arrival passes, or a repeating sequence of whether each does."""
    planned: Step | None = None
    """The policy's initial estimate of this step, if that is not exact."""

    def __post_init__(self) -> None:
        if isinstance(self.passes, Iterable):
            object.__setattr__(self, "passes", list(map(bool, self.passes)))
        if not _is_finite_number(self.seconds) or self.seconds <= 0:
            raise OptionError(f"A Step's seconds must be a positive number, not {self.seconds!r}.")
        if not _is_finite_number(self.selectivity) or not 0 <= self.selectivity <= 1:
            raise OptionError(
                f"A Step's passes must be a probability from 0 to 1 or booleans, not {self.passes!r}."
            )

    @property
    def selectivity(self) -> float:
        """The fraction of arrivals that pass."""
        passes = self.passes
        return sum(passes) / max(len(passes), 1) if isinstance(passes, Sequence) else passes


class _SimulatedQuery(NamedTuple):
    steps: Sequence[Step]
    stats: LatencyStats


class _SimulatedStep(NamedTuple):
    seconds: float
    does_next_pass: Callable[[], bool]


@dataclass(eq=False, slots=True)
class _StepChain:
    """Consecutive steps that serve the same queries, and so form one scheduling group."""

    group: SchedulingGroup
    steps: list[_SimulatedStep]
    ideal_seconds: float
    """The processing time of these steps and all before them."""
    output_stats: list[LatencyStats]
    """The statistics of the queries that end with these steps."""
    consumers: list[_StepChain] = field(default_factory=list)
    arrival_times: deque[float] = field(default_factory=deque)
    """The input queue."""


def simulate(
    queries: Sequence[Sequence[Step]],
    arrivals: Iterable[float],
    policy: str = DEFAULT_POLICY,
    *,
    patience: float = math.inf,
    seed: int = 0,
) -> list[LatencyStats]:
    """Feed every arrival to every query on one simulated core, and return each query's latency statistics.

    Args:
        queries: The steps of each query.
        arrivals: The time of each arrival, in seconds.
        policy: The name of the scheduling policy, as for a `Runtime`.
        patience: The maximum seconds for which `bsd` and `lsf` let a query wait.
        seed: Determines which arrivals pass each step. They are the same under every policy.
    """
    if not isinstance(queries, Sequence) or not all(map(_is_valid_query, queries)):
        raise OptionError(
            "queries must be a list of non-empty lists of steps, such as [[Step(1)], [Step(2), Step(3)]]."
        )
    arrival_times = list(arrivals) if isinstance(arrivals, Iterable) else None
    if arrival_times is None or not all(map(_is_finite_number, arrival_times)):
        raise OptionError("arrivals must be a list of finite times.")
    simulated_queries = [_SimulatedQuery(steps, LatencyStats()) for steps in queries]
    _Simulator(simulated_queries, create_policy(policy, patience), seed).run(arrival_times)
    return [query.stats for query in simulated_queries]


def _is_finite_number(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def _is_valid_query(query: object) -> bool:
    """Return whether `query` is a non-empty sequence of `Step` objects."""
    return isinstance(query, Sequence) and len(query) > 0 and all(isinstance(step, Step) for step in query)


class _Simulator:
    """A discrete-event simulation of a tree of step chains."""

    def __init__(self, queries: Sequence[_SimulatedQuery], policy: SchedulingPolicy, seed: int) -> None:
        self._policy = policy
        self._seed_generator = random.Random(seed)
        self._chains_by_group: dict[SchedulingGroup, _StepChain] = {}
        """In topological order."""
        self._root_chains = self._build_chains(queries, 0, 1)
        self._now = -math.inf
        policy.set_groups(list(self._chains_by_group))

    def run(self, arrival_times: Iterable[float]) -> None:
        """Process all of `arrival_times` under the virtual clock, and record each query's latencies."""
        future_arrivals = deque(sorted(arrival_times))
        while future_arrivals or self._policy.ready_count:
            if not self._policy.ready_count:
                self._now = max(self._now, future_arrivals[0])
            while future_arrivals and future_arrivals[0] <= self._now:
                self._enqueue_arrival(self._root_chains, future_arrivals.popleft())
            if self._policy.ready_count:
                self._process_arrival(self._chains_by_group[self._policy.dequeue(self._now)])

    def _enqueue_arrival(self, chains: Iterable[_StepChain], arrival_time: float) -> None:
        """Append `arrival_time` to the input queue of each of `chains`, and enqueue those not yet queued."""
        for chain in chains:
            chain.arrival_times.append(arrival_time)
            if chain.group.enqueued_at is None:
                self._policy.enqueue(chain.group, chain.arrival_times[0], self._now)

    def _process_arrival(self, chain: _StepChain) -> None:
        """Run the oldest arrival of `chain` through its steps until one drops it, advancing the clock.

        If it passes all steps, queue it for the consumers and record its latency. `chain` is enqueued again
        if it has more arrivals.
        """
        arrival_time = chain.arrival_times.popleft()
        for seconds, does_next_pass in chain.steps:
            self._now += seconds
            chain.group.record_exact_seconds(seconds)
            if not does_next_pass():
                break
        else:
            self._enqueue_arrival(chain.consumers, arrival_time)
            for stats in chain.output_stats:
                chain.group.record_results(1, chain.ideal_seconds)
                stats.record_latency(1, self._now - arrival_time, chain.ideal_seconds)
        if chain.arrival_times:
            self._policy.enqueue(chain.group, chain.arrival_times[0], self._now)

    def _build_chains(
        self, queries: Sequence[_SimulatedQuery], prefix_length: int, prefix_selectivity: float
    ) -> list[_StepChain]:
        """Return the chains that follow the first `prefix_length` steps, which all `queries` share.

        `prefix_selectivity` is the estimated fraction of arrivals that pass those steps.
        """
        queries_by_next_step: dict[Step, list[_SimulatedQuery]] = {}
        for query in queries:
            if len(query.steps) > prefix_length:
                queries_by_next_step.setdefault(query.steps[prefix_length], []).append(query)
        return [
            self._build_chain(branch_queries, prefix_length, prefix_selectivity)
            for branch_queries in queries_by_next_step.values()
        ]

    def _build_chain(
        self, queries: Sequence[_SimulatedQuery], prefix_length: int, prefix_selectivity: float
    ) -> _StepChain:
        """Build and register the chain of the steps that all `queries` share after the first `prefix_length`.

        Its consumers are built too. `prefix_selectivity` is the estimated fraction of arrivals that pass the
        first `prefix_length` steps.
        """
        shared_steps = _find_common_prefix(queries)
        chain_steps = shared_steps[prefix_length:]
        estimated_seconds = 0.0
        selectivity = prefix_selectivity
        for step in chain_steps:
            estimate = step.planned or step
            estimated_seconds += selectivity * estimate.seconds
            selectivity *= estimate.selectivity
        output_stats = [query.stats for query in queries if len(query.steps) == len(shared_steps)]
        estimated_ideal_seconds = math.inf
        if output_stats:
            estimated_ideal_seconds = sum((step.planned or step).seconds for step in shared_steps)

        group = SchedulingGroup(estimated_seconds, selectivity * len(output_stats), estimated_ideal_seconds)
        steps = [_SimulatedStep(step.seconds, self._create_predicate(step)) for step in chain_steps]
        chain = _StepChain(group, steps, sum(step.seconds for step in shared_steps), output_stats)
        self._chains_by_group[group] = chain
        chain.consumers += self._build_chains(queries, len(shared_steps), selectivity)
        group.consumers += [consumer.group for consumer in chain.consumers]
        return chain

    def _create_predicate(self, step: Step) -> Callable[[], bool]:
        """Return a function that tells for each successive arrival whether it passes `step`."""
        passes = step.passes
        if isinstance(passes, Sequence):
            return cycle(passes or [False]).__next__
        generator = random.Random(self._seed_generator.random())
        return lambda: generator.random() < passes


def _find_common_prefix(queries: Sequence[_SimulatedQuery]) -> list[Step]:
    """Return the leading `Step` objects that all `queries` share."""
    prefix = []
    for steps in zip(*(query.steps for query in queries), strict=False):
        if len(set(steps)) > 1:
            break
        prefix.append(steps[0])
    return prefix
