"""Generated append-only queries match the oracle under every placement and batch size."""

import os

import pytest
from support.generated_cases import check_windowed_query

SEEDS = range(int(os.environ.get("FEDOPT_TEST_QUERIES", "300")))


@pytest.mark.parametrize("seed", SEEDS)
def test_generated_windowed_query_matches_oracle(seed, names_database):
    check_windowed_query(seed, names_database)
