"""The totals of a run's statistics, and the address of its metrics."""

import pytest

from fedopt import OptionError
from fedopt.runtime.metrics.server import parse_metrics_address
from fedopt.runtime.metrics.stats import Stats


def test_merged_stats_count_a_shared_switch_or_refresh_once():
    merged = Stats.merge([Stats(switches=2, refreshes=1), Stats(switches=2, refreshes=3)])
    assert (merged.switches, merged.refreshes) == (2, 3)


@pytest.mark.parametrize("port", [True, 0, 65_536, "9000"])
def test_invalid_metrics_port_is_refused(port):
    with pytest.raises(OptionError, match="metrics_port must be an integer"):
        parse_metrics_address(None, port)
