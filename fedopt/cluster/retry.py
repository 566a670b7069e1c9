"""The limit on restarts after a cluster loses a worker."""

from fedopt.cluster.dask_cluster import MAX_ATTEMPTS
from fedopt.cluster.rpc import WorkerLostError
from fedopt.errors import ExecutionError


class RetryBudget:
    """Counts the attempts of one query that have failed without progress between them."""

    def __init__(self) -> None:
        self.has_failed = False
        """Whether any attempt has failed. `reset` does not clear this."""
        self._failure_count = 0

    def record_failure(self, error: WorkerLostError) -> None:
        """Count a failed attempt. Raises `ExecutionError` at `MAX_ATTEMPTS` failures since `reset`."""
        self.has_failed = True
        self._failure_count += 1
        if self._failure_count >= MAX_ATTEMPTS:
            raise ExecutionError(f"{error} The query has been tried {self._failure_count} times.") from None

    def reset(self) -> None:
        """Restore the full budget, because the query has made progress."""
        self._failure_count = 0
