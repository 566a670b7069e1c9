"""A generated query that is stopped and restored at random rows matches the oracle."""

import os

import numpy as np
import pyarrow as pa
import pytest
from support.changelogs import accumulate_changes, add_retractions, materialize_changelog
from support.datasets import NAMES_TABLE, generate_events
from support.generated_cases import PLACEMENTS, draw_windowed_case
from support.oracle import assert_tables_equal, run_oracle, to_sorted_rows
from support.updating_grammar import UpdatingQueryGenerator

import fedopt
from fedopt.runtime.sources.source_reader import SourceReader

SEEDS = range(int(os.environ.get("FEDOPT_TEST_QUERIES", "80")))
SEED_OFFSET = 1_000_000
"""Makes the queries differ from those of the tests without restarts."""
RESTART_COUNT = 4


def read_until_stopped(result, row_limit):
    """Return the batches of `result`, which is stopped once its sources have exceeded `row_limit` rows."""
    emit_batch = SourceReader._emit_batch
    row_count = 0

    def count_and_emit_batch(reader, batch, progress):
        nonlocal row_count
        row_count += batch.num_rows
        if row_count > row_limit:
            result.stop()
        return emit_batch(reader, batch, progress)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SourceReader, "_emit_batch", count_and_emit_batch)
        return list(result)


def run_with_restarts(plan, random, checkpoint_directory):
    """Return the output of `plan` over several runs, each restored from the previous run's checkpoint."""
    batches = []
    for _ in range(RESTART_COUNT):
        result = plan.execute(checkpoint=checkpoint_directory)
        batches += read_until_stopped(result, row_limit=random.integers(30))
    batches += plan.execute(checkpoint=checkpoint_directory)
    return pa.Table.from_batches(batches, result.schema)


@pytest.mark.parametrize("seed", SEEDS)
def test_restarted_windowed_query_matches_oracle(seed, names_database, tmp_path_factory):
    case = draw_windowed_case(seed + SEED_OFFSET, names_database)
    for plan in case.plans[:3]:
        actual = run_with_restarts(plan, np.random.default_rng(seed), tmp_path_factory.mktemp("checkpoint"))
        assert_tables_equal(actual, case.expected, f"{case.description}\n{plan}")


@pytest.mark.parametrize("seed", SEEDS)
def test_restarted_updating_query_matches_oracle(seed, names_database, tmp_path_factory):
    random = np.random.default_rng(seed + SEED_OFFSET)
    sql = UpdatingQueryGenerator(random).generate_query()
    events = generate_events(random, 60)
    if seed % 3:
        events = add_retractions(random, events, 0.3)
    oracle_inputs = {"events": materialize_changelog(events), "names": NAMES_TABLE}
    expected = to_sorted_rows(run_oracle(sql, oracle_inputs))
    options = {"database": names_database, "batch_rows": 9, "changes": True}
    for placement in PLACEMENTS:
        plan = fedopt.optimize(sql, {"events": events}, placement=placement, **options)
        changelog = run_with_restarts(plan, random, tmp_path_factory.mktemp("checkpoint"))
        assert accumulate_changes(changelog.to_batches()) == expected, f"{sql}\n{plan}"
