"""Measures the latency of a warm `optimize()` on n-way joins of windowed aggregates.

The time runs from SQL text to plan, includes sampling the input, and is the best of five runs.
"""

from functools import partial

from harness import generate_smart_plugs, print_header, print_row, time_best_run

import fedopt

INPUT_COUNTS = (2, 5, 8, 10, 16)


def build_join_query(input_count: int) -> str:
    """Return a join of `input_count` aggregates whose join graph is a clique.

    Each input has a different filter, so only the scan is shared.
    """
    subqueries = [
        f"""(SELECT window_end, house_id, plug_id, avg(value) AS mean_{index}
             FROM HOP(plugs, ts, INTERVAL 10 SECONDS, INTERVAL {index} MINUTES)
             WHERE value > {index} GROUP BY ALL)"""
        for index in range(1, input_count + 1)
    ]
    joins = [f" JOIN {subquery} USING (window_end, house_id, plug_id)" for subquery in subqueries[1:]]
    return f"SELECT * FROM {subqueries[0]}{''.join(joins)}"


def main() -> None:
    inputs = {"plugs": generate_smart_plugs(240)}
    print_header("Inputs", "Operators", "Milliseconds")
    for input_count in INPUT_COUNTS:
        plan_query = partial(fedopt.optimize, build_join_query(input_count), inputs)
        seconds, plan = time_best_run(plan_query, run_count=5)
        step_count = sum(len(operator.steps) for operator in plan.operators)
        print_row(input_count, step_count, f"{seconds * 1e3:.0f}")


if __name__ == "__main__":
    main()
