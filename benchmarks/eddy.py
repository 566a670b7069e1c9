"""Measures the CPU time of each eddy routing policy, as a multiple of the best fixed operator order's.

`steady` has constant costs and selectivities, `swaps` exchanges them halfway through the input, and `joins`
repeats the join experiments of the eddy paper. Each eddy starts from the order that is initially worst.
"""

import argparse
import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from harness import print_header, print_row

import fedopt
from fedopt.engines.eddy.spec import ROUTINGS

RUN_COUNT = 5
FILTER_ROWS_PER_PHASE = 10_000_000
LOOKUP_ROWS_PER_PHASE = 6_000_000
RNG = np.random.default_rng(0)

type InputFactory = Callable[[], dict[str, object]]


class FilterProfile(NamedTuple):
    cost: int
    selectivity: float


class QueryTiming(NamedTuple):
    phase_seconds: list[float]
    output_row_count: int


def evaluate_predicate(value: pa.DoubleArray, cost: pa.Int64Array) -> pa.BooleanArray:
    """Return `value < 1`, after using CPU time in proportion to `cost`."""
    values = value.to_numpy()
    scratch = values
    for _ in range(cost[0].as_py()):
        scratch = np.sin(scratch)
    return pa.array(values < 1)


def time_query(sql: str, create_inputs: InputFactory, swap_row: int | None, **options: object) -> QueryTiming:
    """Return the minimum CPU seconds of each phase over RUN_COUNT runs, without planning.

    With `swap_row`, a second phase starts when the output column `n` reaches about that value.
    """
    runs = []
    for _ in range(RUN_COUNT):
        plan = fedopt.optimize(
            sql, create_inputs(), functions=[evaluate_predicate], workers=1, join_order="written", **options
        )
        row_count = 0
        phase_starts = [time.process_time()]
        for batch in plan.execute(adapt=False):
            row_count += len(batch)
            if swap_row and len(phase_starts) == 1 and batch["n"][-1].as_py() >= swap_row - 20_000:
                phase_starts.append(time.process_time())
        runs.append(np.diff([*phase_starts, time.process_time()]))
    return QueryTiming(np.min(runs, axis=0).tolist(), row_count)


def compare_orders(
    label: str, queries: list[str], create_inputs: InputFactory, swap_row: int | None = None
) -> None:
    """Time `queries`, which are one query in every order, and each routing policy. Print a row per phase."""
    fixed_timings = {
        sql: time_query(sql, create_inputs, swap_row, routing="fixed", placement="spe") for sql in queries
    }
    worst_sql = max(queries, key=lambda sql: fixed_timings[sql].phase_seconds[0])
    eddy_timings = [time_query(worst_sql, create_inputs, swap_row, routing=routing) for routing in ROUTINGS]
    row_counts = {timing.output_row_count for timing in (*fixed_timings.values(), *eddy_timings)}
    if len(row_counts) > 1:
        raise SystemExit(f"The output row counts of {label!r} differ: {sorted(row_counts)}")
    phase_labels = [f"{label}, before", f"{label}, after"] if swap_row else [label]
    for phase, phase_label in enumerate(phase_labels):
        fixed_seconds = [timing.phase_seconds[phase] for timing in fixed_timings.values()]
        eddy_seconds = [timing.phase_seconds[phase] for timing in eddy_timings]
        best_seconds = min(fixed_seconds)
        ratios = [f"{seconds / best_seconds:.2f}" for seconds in (max(fixed_seconds), *eddy_seconds)]
        print_row(phase_label, f"{best_seconds:.2f}", *ratios)


def compare_filters(label: str, *phases: Sequence[FilterProfile], as_sql: bool = False) -> None:
    """Compare the orders of a conjunction. Its predicates are Python functions unless `as_sql` is set."""
    row_count = FILTER_ROWS_PER_PHASE * len(phases)
    columns = {"n": np.arange(row_count)}
    conditions = []
    for index, predicate in enumerate(phases[0]):
        selectivities = np.repeat([phase[index].selectivity for phase in phases], FILTER_ROWS_PER_PHASE)
        columns[f"x{index}"] = RNG.random(row_count) / selectivities
        columns[f"e{index}"] = np.repeat([phase[index].cost for phase in phases], FILTER_ROWS_PER_PHASE)
        if as_sql:
            conditions.append(f"{'sqrt(' * predicate.cost}x{index}{')' * predicate.cost} < 1")
        else:
            conditions.append(f"evaluate_predicate(x{index}, e{index})")
    queries = [f"SELECT n FROM t WHERE {' AND '.join(order)}" for order in itertools.permutations(conditions)]
    table = pa.table(columns)
    compare_orders(label, queries, lambda: {"t": table}, FILTER_ROWS_PER_PHASE if len(phases) > 1 else None)


def compare_lookups(label: str, *phases: tuple[float, float]) -> None:
    """Compare the orders of two lookups in 1 M keys. A phase has the fraction of rows that each matches."""
    row_count = LOOKUP_ROWS_PER_PHASE * len(phases)
    lookup_table = pa.table({"k": RNG.permutation(1_000_000) * 7})
    columns = {}
    for index in range(2):
        match_fractions = np.repeat([phase[index] for phase in phases], LOOKUP_ROWS_PER_PHASE)
        columns[f"k{index}"] = (RNG.random(row_count) * 1e6 / match_fractions).astype(int) * 7
    stream = pa.table(columns | {"n": np.arange(row_count)})
    joins = ["JOIN u ON k0 = u.k", "JOIN v ON k1 = v.k"]
    queries = [f"SELECT n FROM t {' '.join(order)}" for order in itertools.permutations(joins)]
    swap_row = LOOKUP_ROWS_PER_PHASE if len(phases) > 1 else None
    compare_orders(
        label, queries, lambda: {"t": iter([stream]), "u": lookup_table, "v": lookup_table}, swap_row
    )


def generate_join_input(key_column: str, fanout: float) -> pa.Table:
    """Return a table in which a row of S has `fanout` matches on average."""
    row_count = 250_000
    keys = RNG.integers(int(row_count / fanout), size=row_count)
    return pa.table({key_column: keys, f"{key_column}_value": np.arange(row_count)})


def compare_joins(
    label: str, r_fanout: float, t_fanout: float, *, is_t_indexed: bool = False, is_r_delayed: bool = False
) -> None:
    """Compare the orders of the paper's join of R, S and T, at 25 times its size."""
    s_table = pa.table({name: RNG.integers(125_000, size=2_000_000) for name in ("a", "b")})
    r_table = generate_join_input("a", r_fanout)
    t_table = generate_join_input("b", t_fanout)

    def create_inputs() -> dict[str, object]:
        s_finished = threading.Event()

        def stream_table(table: pa.Table) -> Iterator[pa.RecordBatch]:
            first_batch, *other_batches = table.to_batches(len(table) // 40)
            yield first_batch[:1]
            if table is r_table and is_r_delayed:
                s_finished.wait()
                time.sleep(0.5)
            yield first_batch[1:]
            yield from other_batches
            if table is s_table:
                s_finished.set()

        t_input = t_table if is_t_indexed else stream_table(t_table)
        return {"r": stream_table(r_table), "s": stream_table(s_table), "t": t_input}

    joins = ["JOIN r ON r.a = s.a", "JOIN t ON t.b = s.b"]
    queries = [f"SELECT a_value, b_value FROM s {' '.join(order)}" for order in itertools.permutations(joins)]
    compare_orders(label, queries, create_inputs)


def report_steady_state() -> None:
    reference = FilterProfile(cost=5, selectivity=0.5)
    for cost in (1, 3, 9):
        compare_filters(f"Functions of cost 5 and {cost}, passing 50%", [reference, FilterProfile(cost, 0.5)])
    for selectivity in (0.1, 0.9):
        label = f"Functions of cost 5, passing 50% and {selectivity:.0%}"
        compare_filters(label, [reference, FilterProfile(5, selectivity)])
    predicates = [FilterProfile(12, 0.5), FilterProfile(4, 0.9), FilterProfile(8, 0.1)]
    compare_filters("Three SQL conditions", predicates, as_sql=True)
    compare_lookups("Lookups that match 90% and 10%", (0.9, 0.1))


def report_swaps() -> None:
    predicates = [FilterProfile(5, 0.1), FilterProfile(5, 0.9)]
    compare_filters("Selectivities of 10% and 90% swap", predicates, predicates[::-1])
    predicates = [FilterProfile(1, 0.1), FilterProfile(20, 0.1)]
    compare_filters("Costs of 1 and 20 swap, passing 10%", predicates, predicates[::-1])
    compare_lookups("Lookups of 10% and 90% swap", (0.1, 0.9), (0.9, 0.1))


def report_joins() -> None:
    compare_joins("RS hash 1.8, ST index 0.1", 1.8, 0.1, is_t_indexed=True)
    compare_joins("RS 1.0, ST 0.2", 1, 0.2)
    compare_joins("RS 1.0, ST 1.8", 1, 1.8)
    compare_joins("RS 1.0, ST 0.2, R delayed", 1, 0.2, is_r_delayed=True)


def main() -> None:
    experiments = {"steady": report_steady_state, "swaps": report_swaps, "joins": report_joins}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiments", nargs="*", choices=list(experiments))
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    print_header("Experiment", "Best fixed order, s", "Worst", *ROUTINGS)
    for name in arguments.experiments or experiments:
        experiments[name]()


if __name__ == "__main__":
    main()
