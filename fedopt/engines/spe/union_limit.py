"""`UNION ALL` and `LIMIT`, which hold no rows but determine their output watermark."""

from collections.abc import Iterable, Iterator

from fedopt.execution.batch import Batch
from fedopt.execution.operator import Message, Operator
from fedopt.plan.expressions import INSERT_WEIGHT, WEIGHT_COLUMN
from fedopt.plan.nodes import Gather, Limit, Union, make_identity_mapping
from fedopt.plan.physical.stages import Stage
from fedopt.plan.time_domain import MAX_WATERMARK, MIN_WATERMARK


class UnionOperator(Operator, stored_keys={"_input_watermarks": "marks"}):
    """Passes on the rows of all inputs in order of arrival.

    Time contract: the output watermark is the minimum of the inputs'. If any input is a changelog, so is the
    output, in which the rows of the other inputs are insertions.
    """

    def __init__(self, stage: Stage, node: Union | Gather) -> None:
        self.inputs = stage.edges
        port_count = len(stage.edges)
        if isinstance(node, Union):
            self._column_mappings = [node.get_input_mapping(port) for port in range(port_count)]
        else:
            self._column_mappings = [make_identity_mapping(stage.columns)] * port_count
        self._emits_retractions = node.emits_retractions
        self._input_watermarks = [MIN_WATERMARK] * port_count

    def process_batch(self, port: int, batch: Batch) -> Iterable[Message]:
        """Return `batch` with the columns of input `port` renamed to the output columns.

        If the union emits retractions, a batch without `WEIGHT_COLUMN` is marked as insertions.
        """
        rows = batch.rename(self._column_mappings[port])
        if not self._emits_retractions:
            return (rows,)
        weights = (
            batch.get_values(WEIGHT_COLUMN) if WEIGHT_COLUMN in batch.columns else INSERT_WEIGHT.evaluate()
        )
        return (rows.with_columns({WEIGHT_COLUMN: weights}),)

    def process_watermark(self, port: int, watermark: int) -> Iterable[Message]:
        """Record `watermark` for `port`, and return the minimum watermark of all inputs."""
        self._input_watermarks[port] = watermark
        return (min(self._input_watermarks),)


class LimitOperator(Operator, stored_keys={"_input_row_count": "seen", "_has_ended": "has_ended"}):
    """Passes on the rows with an index in `[offset, offset + count)`, in order of arrival.

    Time contract: `MAX_WATERMARK` follows the last of them at once, which ends a run that waits for nothing
    else. Until then, watermarks pass unchanged.
    """

    def __init__(self, stage: Stage, node: Limit) -> None:
        self.inputs = stage.edges
        self._start_index = node.offset
        self._stop_index = MAX_WATERMARK if node.count is None else node.offset + node.count
        self._input_row_count = 0
        self._has_ended = False

    def process_batch(self, port: int, batch: Batch) -> Iterator[Message]:
        """Yield the rows of `batch` within the offset and limit, and `MAX_WATERMARK` at the limit."""
        start = max(self._start_index - self._input_row_count, 0)
        stop = min(self._stop_index - self._input_row_count, batch.length)
        self._input_row_count += batch.length
        if start < stop:
            yield batch.slice(start, stop)
        if self._input_row_count >= self._stop_index:
            yield from self.process_watermark(port, MAX_WATERMARK)

    def process_watermark(self, port: int, watermark: int) -> Iterator[Message]:
        """Forward `watermark`, or `MAX_WATERMARK` for `LIMIT 0`. Yield nothing after `MAX_WATERMARK`."""
        if not self._has_ended:
            self._has_ended = watermark == MAX_WATERMARK or self._stop_index == self._start_index
            yield MAX_WATERMARK if self._has_ended else watermark
