"""Measures Nexmark q0 to q22 with `changes=True`, in millions of events per CPU second of the process.

Each query runs once on events in memory and once on the built-in generator. The time includes planning and
building every result batch. Arguments select queries, as in `q4 q5`.
"""

import statistics
import sys
import time

from harness import NEXMARK_DIRECTORY, generate_nexmark_events, print_header, print_row

import fedopt

EVENT_COUNT = 10_000_000
QUERY_NAMES = [f"q{number}" for number in range(23)]


def measure_query(sql: str, inputs: dict[str, object] | None) -> tuple[float, int]:
    """Return the throughput of `sql` in M events per CPU second, and the number of changes that it emits."""
    start_time = time.process_time()
    stats = fedopt.optimize(sql, inputs, changes=True).execute().run()
    return EVENT_COUNT / (time.process_time() - start_time) / 1e6, stats.output_rows


def main() -> None:
    events = generate_nexmark_events(EVENT_COUNT)
    generator_options = f"connector = 'nexmark', events = '{EVENT_COUNT}'"
    memory_rates, generator_rates = [], []
    print_header("Query", "From memory", "With the generator", "Changes")
    for name in sys.argv[1:] or QUERY_NAMES:
        sql = (NEXMARK_DIRECTORY / f"{name}.sql").read_text()
        measure_query(sql, {"events": events[:100_000]})  # The warm-up loads the kernels.
        memory_rate, change_count = measure_query(sql, {"events": events})
        generator_rate, _ = measure_query(sql.replace("connector = 'nexmark'", generator_options), None)
        memory_rates.append(memory_rate)
        generator_rates.append(generator_rate)
        print_row(name, f"{memory_rate:.1f}", f"{generator_rate:.1f}", f"{change_count:,}")
    means = [f"{statistics.geometric_mean(rates):.1f}" for rates in (memory_rates, generator_rates)]
    print_row("Geometric mean", *means, "")


if __name__ == "__main__":
    main()
