"""The life cycle of a query within a run."""

import threading
from enum import Enum, auto


class QueryState(Enum):
    WAITING = auto()
    """The query has been added, and the executor has not taken it yet."""
    STARTING = auto()
    """It is being planned or restored, and its sinks are being opened."""
    RUNNING = auto()
    FINISHING = auto()
    """It produces no more rows, and waits for its last commit."""
    FINISHED = auto()
    STOPPED = auto()
    """It ended with open windows. A later run can resume it from its checkpoint."""
    CANCELLED = auto()
    FAILED = auto()

    @property
    def is_terminal(self) -> bool:
        return self not in _TRANSITIONS


_TRANSITIONS = {
    QueryState.WAITING: {QueryState.STARTING, QueryState.CANCELLED},
    # A query that had finished before the checkpoint was taken ends without running.
    QueryState.STARTING: {QueryState.RUNNING, QueryState.FINISHED, QueryState.CANCELLED, QueryState.FAILED},
    QueryState.RUNNING: {QueryState.FINISHING, QueryState.FAILED},
    QueryState.FINISHING: {QueryState.FINISHED, QueryState.STOPPED, QueryState.CANCELLED, QueryState.FAILED},
}


class QueryStateMachine:
    """Holds the state of one query, and rejects invalid transitions. Its methods are thread-safe."""

    def __init__(self) -> None:
        self._state = QueryState.WAITING
        self._condition = threading.Condition()

    @property
    def state(self) -> QueryState:
        return self._state

    def transition_to(self, target: QueryState) -> None:
        """Change to `target` and wake all waiters. Raises `AssertionError` for an invalid transition."""
        with self._condition:
            if target not in _TRANSITIONS.get(self._state, ()):
                raise AssertionError(f"A query cannot change from state {self._state.name} to {target.name}.")
            self._state = target
            self._condition.notify_all()

    def try_transition(self, expected: QueryState, target: QueryState) -> bool:
        """Change to `target` if the state is `expected`, and return whether it was."""
        with self._condition:
            if self._state is not expected:
                return False
            self.transition_to(target)
            return True

    def wait_until_started(self) -> None:
        """Block until the query is running or has ended."""
        with self._condition:
            self._condition.wait_for(lambda: self._state not in (QueryState.WAITING, QueryState.STARTING))

    def wait_until_ended(self, timeout: float | None = None) -> bool:
        """Block for up to `timeout` seconds, and return whether the state is terminal."""
        with self._condition:
            return self._condition.wait_for(lambda: self._state.is_terminal, timeout)
