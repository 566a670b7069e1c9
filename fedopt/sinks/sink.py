"""The sink interface: two-phase commit of a query's results, and the connectors that create sinks."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from fedopt.common.duckdb_connection import ERRORS
from fedopt.connectors.options import ConnectorOptions
from fedopt.errors import OutputError
from fedopt.plan.nodes import LogicalPlan

type SinkState = dict[str, Any]
"""The state of a sink as JSON values. It is stored in checkpoints."""

STANDARD_OUTPUT = "standard output"


class TerminationReason(Enum):
    """Why a run writes no further rows to a sink."""

    FINISHED = auto()
    STOPPED = auto()
    FAILED = auto()
    """Only a continuous run without checkpoints ends a sink this way. The rows written so far are kept."""


class SinkContext(NamedTuple):
    """What a sink needs to know of the run that writes to it."""

    query: LogicalPlan
    schema: pa.Schema
    is_continuous: bool
    """Whether rows should become visible as they come. Otherwise they appear together, at the end."""
    checkpoint_directory: Path | None
    """The run's checkpoint directory, if it has one. A sink may keep files there."""


class Sink(ABC):
    """A destination of result rows, which commits in two phases.

    The runtime calls `commit`, then `start`, then any number of cycles of `write`, `prepare` and `commit`,
    and finally `close`, never from two threads at once. With checkpoints, the state from `prepare` is stored
    before the `commit` that follows. After a restart the sink is created with that state, so the first
    `commit` must complete that transaction, whether or not the earlier run already has.
    """

    commit_deadline = math.inf
    """The monotonic time by which the sink needs a commit. Without checkpoints, a run otherwise commits
    only when it ends."""

    def start(self) -> None:  # noqa: B027
        """Prepare for rows. If the query had already finished, this is not called, and no rows follow."""

    @abstractmethod
    def write(self, batch: pa.RecordBatch) -> None:
        """Add `batch` to the current transaction."""

    def prepare(self, reason: TerminationReason | None, /) -> SinkState:
        """Make the rows so far durable, and return the state to resume from.

        `reason` is None except in the run's last call.
        """
        return {}

    def commit(self) -> None:  # noqa: B027
        """Publish the prepared rows, which will not be written again."""

    def close(self) -> None:  # noqa: B027
        """Release all resources, and discard the rows that were not prepared."""


class SinkFactory(NamedTuple):
    """Describes a destination of results, and creates the sink of each run."""

    label: str
    """The destination's name in messages."""
    create_sink: Callable[[SinkContext, SinkState | None], Sink]
    """Creates a sink, with the state that the run's checkpoint has for it, if any."""
    path: Path | None = None
    """The local file or directory that the sink writes to."""
    table: str = ""
    """The table that the sink writes to. With `path`, it is the key of the sink's state in a checkpoint."""
    example_file: str = ""
    """If `path` is a directory: the relative path of a typical file in it."""

    @property
    def is_standard_output(self) -> bool:
        return self.label == STANDARD_OUTPUT and not self.path

    @property
    def is_exactly_once(self) -> bool:
        """Whether checkpoints store the sink's state, so that no row is committed twice."""
        return bool(self.path or self.table)


class SinkConnector(ABC):
    """A factory of sinks for `INSERT INTO`. One class may be a `SourceConnector` too."""

    sink_options: Collection[str] = ()
    """The table options that the connector takes. A name may end with `*` to stand for a prefix."""

    def get_sink_options(self, options: ConnectorOptions) -> Collection[str]:
        """Return the option names that a table with `options` may have, beyond those of every sink."""
        return self.sink_options

    @abstractmethod
    def create_sink_factory(self, options: ConnectorOptions) -> SinkFactory:
        """Validate `options` and describe the table's sink. This runs during planning, and must not write."""


class CallbackSink(Sink):
    """Passes each batch to a function."""

    def __init__(self, function: Callable[[pa.RecordBatch], object]) -> None:
        self._function = function

    def write(self, batch: pa.RecordBatch) -> None:
        """Call the user's function with `batch` at once, without waiting for a commit."""
        self._function(batch)


@contextlib.contextmanager
def wrap_output_errors(label: object) -> Iterator[None]:
    """Reraise the block's I/O errors as an `OutputError` that names `label`. A broken pipe passes through."""
    try:
        yield
    except BrokenPipeError:
        raise
    except (OSError, pa.ArrowException, *ERRORS) as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise OutputError(f"Cannot write to {label}: {cause}.") from error
