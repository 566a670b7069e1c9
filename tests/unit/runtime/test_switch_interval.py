"""The thread switch interval during overlapping live runs."""

import sys
from contextlib import ExitStack

import pytest

from fedopt.runtime.switch_interval import limit_switch_interval


def assert_interval(expected):
    assert sys.getswitchinterval() == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize(("first_latency", "second_latency"), [(0.1, 0.02), (0.02, 0.1), (0.1, 0.1)])
def test_the_first_run_to_end_leaves_the_interval_of_the_other(first_latency, second_latency):
    original = sys.getswitchinterval()
    with ExitStack() as first_run:
        first_run.enter_context(limit_switch_interval(first_latency))
        with limit_switch_interval(second_latency):
            assert_interval(min(first_latency, second_latency) / 100)
            first_run.close()
            assert_interval(second_latency / 100)
    assert sys.getswitchinterval() == original


def test_the_interval_is_never_raised():
    original = sys.getswitchinterval()
    with limit_switch_interval(3_600):
        assert sys.getswitchinterval() == original
