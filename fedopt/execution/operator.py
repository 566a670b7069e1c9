"""The protocol that every physical operator implements."""

from collections.abc import Iterable, Mapping, Sequence

from fedopt.execution.batch import Batch
from fedopt.execution.snapshots import Stateful
from fedopt.plan.physical.stages import Edge, Stage

type Message = Batch | int
"""An element of a stream: a batch of rows, or a watermark."""

type MaterializedTables = Mapping[Stage, Batch]
"""The result of each stage that reads no stream."""


class Operator(Stateful):
    """A passive stream operator: it never blocks, and owns no thread or timer.

    Time contract, for every input and for the output:

    - Each row has an *emit time*: its window's end, or one microsecond after its event time.
    - A watermark `w` promises that all rows with an emit time of at most `w` have been delivered.
    - Watermarks never move backward, but may repeat. The last message is `MAX_WATERMARK`.
    - Rows are insertions, unless they have `WEIGHT_COLUMN`: then 1 inserts a row and -1 retracts it.

    Sources decide how often watermarks arrive, which trades latency against the size of calls. An operator
    emits what a watermark completes before it forwards that watermark.

    Outputs may be lazy. The caller exhausts one before the next call, and calls an operator on one thread at
    a time. It takes a snapshot only between calls.
    """

    inputs: Sequence[Edge] = ()
    """The edge at each input port."""
    thread_count = 1
    """The number of cores that the operator uses while it processes a watermark."""
    uses_external_threads = False
    """Whether the operator may wait for other threads, so that its thread's CPU time understates its cost."""

    def process_batch(self, port: int, batch: Batch) -> Iterable[Message]:
        """Consume a non-empty `batch` from input `port`, and return any output."""
        raise NotImplementedError

    def process_watermark(self, port: int, watermark: int) -> Iterable[Message]:
        """Consume `watermark` from input `port`. Return the rows that it completes, then any watermark."""
        return (watermark,)

    def flush(self) -> Iterable[Message]:
        """End a mini-batch of an incremental plan, and return the resulting output.

        All rows of the mini-batch have reached this operator before the call.
        """
        return ()

    def skip_incomplete_windows(self, until: int) -> None:
        """Omit the windows with an emit time of at most `until`, because some of their rows will not arrive.

        This is called before the first batch.
        """

    def interrupt(self) -> None:
        """Ask the processing call in progress to end early. This is called from another thread."""

    def close(self) -> None:
        """Release the resources that garbage collection would release too late."""
