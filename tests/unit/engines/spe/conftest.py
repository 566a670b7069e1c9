"""The fixture that creates operators for the tests of this directory."""

from contextlib import ExitStack, closing

import pytest
from support.operator_harness import OperatorHarness


@pytest.fixture(params=[False, True], ids=["continuous", "restored"])
def create_harness(request):
    """`OperatorHarness.from_sql`. Each test runs without restores, and with one after every step."""
    with ExitStack() as harnesses:

        def create_from_sql(sql, stage_name, **options):
            harness = OperatorHarness.from_sql(sql, stage_name, restores_each_step=request.param, **options)
            return harnesses.enter_context(closing(harness))

        yield create_from_sql
