"""The limit on restarts after the loss of a worker."""

import pytest

from fedopt.cluster.dask_cluster import MAX_ATTEMPTS
from fedopt.cluster.retry import RetryBudget
from fedopt.cluster.rpc import WorkerLostError
from fedopt.errors import ExecutionError


def test_only_failures_without_progress_between_them_exhaust_the_budget():
    budget = RetryBudget()
    assert not budget.has_failed
    for _ in range(2):
        budget.reset()
        for _ in range(MAX_ATTEMPTS - 1):
            budget.record_failure(WorkerLostError("Worker a left."))
    assert budget.has_failed
    with pytest.raises(ExecutionError, match=f"Worker a left. The query has been tried {MAX_ATTEMPTS} times"):
        budget.record_failure(WorkerLostError("Worker a left."))
