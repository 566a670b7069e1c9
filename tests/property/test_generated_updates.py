"""After every batch, the changelog of a generated query sums to the oracle's result for the input so far."""

import os

import pytest
from support.generated_cases import check_updating_query

SEEDS = range(int(os.environ.get("FEDOPT_TEST_QUERIES", "200")))


@pytest.mark.parametrize("seed", SEEDS)
def test_generated_changelog_matches_oracle_after_every_batch(seed, names_database, monkeypatch):
    check_updating_query(seed, names_database, monkeypatch)
