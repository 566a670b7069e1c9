"""Rebatching, sampling and prefetching of sequences of record batches."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa

from fedopt.common.resources import get_cpu_count
from fedopt.connectors.source_batch import SourceBatch
from fedopt.execution.batch import RowWidthEstimator, count_bytes
from fedopt.execution.batch_config import MAX_BATCH_BYTES, get_batch_row_count

SAMPLE_ROWS = 16_384
SAMPLE_BYTES = 16 << 20
SAMPLE_RUN_COUNT = 16
"""The number of runs of consecutive rows that a sample of a whole input consists of."""
_MAX_COALESCED_ROWS = 16_384
"""From this row count on, copying a batch to merge it costs more than processing it alone."""
_MAX_DECODE_THREADS = 8


def build_record_batch(columns: Sequence[pa.Array], schema: pa.Schema, row_count: int) -> pa.RecordBatch:
    """Return a record batch of `columns` that has `row_count` rows even if there are no columns."""
    if columns:
        return pa.RecordBatch.from_arrays(columns, schema=schema)
    return pa.RecordBatch.from_arrays([pa.nulls(row_count)], [""]).select([])


def _get_record_batch(batch: pa.RecordBatch | SourceBatch) -> pa.RecordBatch:
    return batch.batch if isinstance(batch, SourceBatch) else batch


def _count_bytes(batch: pa.RecordBatch | SourceBatch) -> int:
    return count_bytes(_get_record_batch(batch))


def rebatch[B: (pa.RecordBatch, SourceBatch)](
    batches: Iterable[B], batch_rows: int, concat: Callable[[list[B]], B] = pa.concat_batches
) -> Iterator[B]:
    """Yield the same rows in batches of 1 to `batch_rows` rows, and about `MAX_BATCH_BYTES` at most.

    Only small batches are copied, to merge them with `concat`.
    """
    min_large_rows = min(batch_rows // 2, _MAX_COALESCED_ROWS)
    width_estimator = RowWidthEstimator()
    pending: list[B] = []
    pending_rows = pending_bytes = 0
    for batch in batches:
        total_rows = batch.num_rows
        if not total_rows:
            continue
        row_bytes = width_estimator.estimate_row_bytes(_get_record_batch(batch))
        step = get_batch_row_count(row_bytes, batch_rows)
        for start in range(0, total_rows, step):
            row_count = min(step, total_rows - start)
            chunk = batch if row_count == total_rows else batch.slice(start, row_count)
            byte_count = row_count * row_bytes
            is_large = row_count >= min_large_rows or byte_count >= MAX_BATCH_BYTES // 2
            is_full = pending_rows + row_count > batch_rows or pending_bytes + byte_count > MAX_BATCH_BYTES
            if pending and (is_large or is_full):
                yield concat(pending) if len(pending) > 1 else pending[0]
                pending = []
                pending_rows = pending_bytes = 0
            if is_large:
                yield chunk
            else:
                pending.append(chunk)
                pending_rows += row_count
                pending_bytes += byte_count
    if pending:
        yield concat(pending) if len(pending) > 1 else pending[0]


def take_first_batches[B: (pa.RecordBatch, SourceBatch)](
    batches: Iterable[B], max_rows: int = SAMPLE_ROWS, max_bytes: int = SAMPLE_BYTES
) -> list[B]:
    """Return the leading `batches`, through the first whose total exceeds `max_rows` or `max_bytes`."""
    first_batches = []
    row_count = byte_count = 0
    for batch in batches:
        first_batches.append(batch)
        row_count += batch.num_rows
        byte_count += _count_bytes(batch)
        if row_count > max_rows or byte_count > max_bytes:
            break
    return first_batches


def is_within_sample_size(batches: Sequence[pa.RecordBatch | SourceBatch]) -> bool:
    """Return whether `batches` fit in a sample. If so, `take_first_batches` has taken the whole input."""
    row_count = sum(batch.num_rows for batch in batches)
    return row_count <= SAMPLE_ROWS and sum(map(_count_bytes, batches)) <= SAMPLE_BYTES


def get_sample_row_count(row_bytes: float) -> int:
    """Return how many rows of `row_bytes` bytes each fit in `SAMPLE_ROWS` and `SAMPLE_BYTES`.

    It is at least `SAMPLE_RUN_COUNT`, the number of row ranges that a sample is taken from.
    """
    return max(get_batch_row_count(row_bytes, SAMPLE_ROWS, SAMPLE_BYTES), SAMPLE_RUN_COUNT)


def build_sample_table(batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> pa.Table:
    """Return the first rows of `batches` in one chunk: up to `SAMPLE_ROWS`, and about `SAMPLE_BYTES`."""
    first_batches = take_first_batches(rebatch(batches, SAMPLE_ROWS))
    if not first_batches:
        return pa.Table.from_batches([], schema)
    batch = pa.concat_batches(first_batches) if len(first_batches) > 1 else first_batches[0]
    return pa.Table.from_batches([batch.slice(0, min(batch.num_rows, SAMPLE_ROWS))])


def get_sample_run_fractions() -> list[float]:
    """Return where each run of a sample starts, as a fraction of the input from 0 to 1.

    The steps are uneven, because equal steps could meet periodic data in the same phase every time.
    """
    last_run = SAMPLE_RUN_COUNT - 1
    inner_starts = [run + 0.6 * (math.sqrt(run + 0.5) * 97 % 1 - 0.5) for run in range(1, last_run)]
    return [start / last_run for start in (0, *inner_starts, last_run)]


def choose_sample_ranges(total_rows: int, sample_rows: int) -> list[range]:
    """Return `SAMPLE_RUN_COUNT` row ranges, about `sample_rows` in total, spread over `total_rows`.

    If `total_rows <= sample_rows`, return one range of all rows.
    """
    if total_rows <= sample_rows:
        return [range(total_rows)]
    length = sample_rows // SAMPLE_RUN_COUNT
    unsampled_rows = total_rows - length * SAMPLE_RUN_COUNT
    starts = [
        run * length + int(fraction * unsampled_rows)
        for run, fraction in enumerate(get_sample_run_fractions())
    ]
    return [range(start, start + length) for start in starts]


def map_with_prefetch[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield `function` of each of `items` in order, computing a few results ahead on a thread pool."""
    thread_count = min(pa.cpu_count(), get_cpu_count(), _MAX_DECODE_THREADS)
    pool = ThreadPoolExecutor(thread_count, thread_name_prefix="fedopt-decode")
    try:
        yield from pool.map(function, items, buffersize=thread_count)
    finally:
        # The garbage collector may close this generator on a pool thread, which cannot wait for itself.
        pool.shutdown(wait=False, cancel_futures=True)
