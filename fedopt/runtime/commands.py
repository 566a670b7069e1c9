"""The commands that other threads send to an executor, and their queue."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

from fedopt.runtime.query_execution import QueryExecution


@dataclass(frozen=True)
class AddQueries:
    """Plan and deploy `executions` together."""

    executions: Sequence[QueryExecution]


@dataclass(frozen=True)
class CancelQuery:
    """End `execution` permanently, without closing its windows."""

    execution: QueryExecution


@dataclass(frozen=True)
class StopRun:
    """End all queries after a last checkpoint, without closing their windows."""


type Command = AddQueries | CancelQuery | StopRun


class CommandQueue:
    """A thread-safe queue that can be closed, so that no command is accepted and then never executed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._commands: list[Command] = []
        self._is_closed = False

    def submit(self, command: Command) -> bool:
        """Append `command`. Return False if the queue is closed."""
        with self._lock:
            if not self._is_closed:
                self._commands.append(command)
            return not self._is_closed

    def take_all(self) -> Sequence[Command]:
        """Remove and return the queued commands in order, without waiting."""
        if not self._commands:
            return ()
        with self._lock:
            commands = self._commands
            self._commands = []
        return commands

    def close_if_empty(self) -> bool:
        """Close the queue unless it holds a command, and return whether it is closed."""
        with self._lock:
            if not self._commands:
                self._is_closed = True
            return self._is_closed

    def close(self) -> None:
        """Make `submit` refuse further commands. The queued ones can still be taken."""
        with self._lock:
            self._is_closed = True
