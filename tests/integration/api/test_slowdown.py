"""The slowdown statistic of a run: the ratio of response time to processing time."""

import itertools
import time

import fedopt


def test_work_never_exceeds_the_response_time(monkeypatch):
    """The patched clock simulates overlapping steps, whose total CPU time exceeds the elapsed time."""
    ticks = itertools.count()
    monkeypatch.setattr(time, "thread_time", lambda: 1000.0 * next(ticks))
    sql = """CREATE TABLE plugs WITH (connector = 'smart_plugs', seconds = '2');
        SELECT window_end, avg(value) FROM TUMBLE(plugs, ts, INTERVAL 1 SECOND) GROUP BY ALL"""
    slowdown = fedopt.optimize(sql).execute().run().slowdown
    assert slowdown.count == 2
    assert slowdown.mean >= 1
