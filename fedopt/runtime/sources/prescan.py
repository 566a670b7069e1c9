"""The first pass over a bounded stream, which orders its splits and finds each block's minimum timestamp."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa

from fedopt.connectors.scan import ScanRequest
from fedopt.connectors.source import BoundedSource
from fedopt.execution.batch_config import LARGE_BATCH_ROWS, BatchConfig
from fedopt.execution.timestamps import to_micros
from fedopt.plan.expressions import Column, collect_columns
from fedopt.plan.nodes import Scan
from fedopt.plan.time_domain import MAX_EVENT_TIME, MAX_WATERMARK
from fedopt.runtime.sources.timestamp_extraction import scan_rows

_BLOCKS_PER_STEP = 64
_MAX_WATERMARK_INTERVALS_PER_BLOCK = 4
"""Statistics of larger blocks are not used: operators would have to buffer a whole block."""


class BlockStatistics(NamedTuple):
    """A block of consecutive rows of a bounded stream."""

    row_count: int
    min_timestamps: tuple[int, ...]
    """The minimum of each event time of the scan."""


class PrescanResult(NamedTuple):
    """The reading order of a bounded stream."""

    splits: Sequence[Any]
    blocks: list[BlockStatistics]
    """The blocks of all `splits`, in that order."""


def should_order_splits(scan: Scan, source: BoundedSource, splits: Sequence[Any]) -> bool:
    """Return whether `scan` reads the `splits` of `source` in event-time order."""
    # The order decides which row an upsert key keeps, so it must not depend on the query.
    if source.options.is_upsert:
        return False
    if len(splits) < 2 or not scan.event_times:
        return False
    # A time from the clock or from `_offset` depends on the order, and so cannot decide it.
    return not scan.has_processing_time and scan.offset_column not in _collect_time_inputs(scan)


def prescan_source(
    scan: Scan,
    source: BoundedSource,
    splits: Sequence[Any],
    config: BatchConfig,
    *,
    has_batch_sized_blocks: bool,
) -> Generator[None, None, PrescanResult]:
    """Return `splits` in reading order, with the row count and minimum event times of each block of rows.

    Splits are sorted by minimum event time if `should_order_splits`. `has_batch_sized_blocks` forces blocks
    of `config.batch_rows` rows instead of the source's statistics. Yields regularly, so that a run can stop.
    """
    if not should_order_splits(scan, source, splits):
        blocks = yield from _find_blocks(scan, source, splits, config, has_batch_sized_blocks)
        return PrescanResult(splits, blocks)
    results = []
    for split in splits:
        blocks = yield from _find_blocks(scan, source, [split], config, has_batch_sized_blocks)
        results.append(PrescanResult([split], blocks))
        if len(results) % _BLOCKS_PER_STEP == 0:
            yield
    results.sort(
        key=lambda result: min((block.min_timestamps[0] for block in result.blocks), default=MAX_WATERMARK)
    )
    return PrescanResult(
        [result.splits[0] for result in results], [block for result in results for block in result.blocks]
    )


def _find_blocks(
    scan: Scan,
    source: BoundedSource,
    splits: Sequence[Any],
    config: BatchConfig,
    has_batch_sized_blocks: bool,
) -> Generator[None, None, list[BlockStatistics]]:
    """Return the row count and minimum timestamps of each block of `splits`, yielding regularly.

    The source's statistics are used if they suffice, and otherwise the event-time columns are scanned.
    `has_batch_sized_blocks` forces a scan with blocks of `config.batch_rows` rows.
    """
    known_blocks = (
        None if has_batch_sized_blocks else _get_blocks_from_statistics(scan, source, splits, config)
    )
    if known_blocks:
        return known_blocks
    block_rows = (
        config.batch_rows if has_batch_sized_blocks else min(config.source_watermark_rows, LARGE_BATCH_ROWS)
    )
    time_scan = _project_to_time_inputs(scan)
    request = ScanRequest(
        list(time_scan.fields.values()), block_rows, next_columns=list(scan.fields.values())
    )
    blocks = []
    # Rejected rows are ignored here: the pass that reads all columns meets them again and accounts for them.
    for rows in scan_rows(time_scan, source, request, splits):
        blocks.append(BlockStatistics(rows.consumed_count, tuple(rows.min_timestamps)))
        if len(blocks) % _BLOCKS_PER_STEP == 0:
            yield
    return blocks


def _get_blocks_from_statistics(
    scan: Scan, source: BoundedSource, splits: Sequence[Any], config: BatchConfig
) -> list[BlockStatistics] | None:
    """Return the blocks of `splits` from the statistics of `source`, which is empty if it has none.

    Return None unless the only event time of `scan` is a source column, and every block is small enough and
    has a valid minimum.
    """
    time_column, *other_time_columns = scan.event_times
    if other_time_columns or time_column not in scan.fields:
        return None
    max_row_count = _MAX_WATERMARK_INTERVALS_PER_BLOCK * config.source_watermark_rows
    blocks = []
    for row_count, minimum in source.get_block_minimums(scan.fields[time_column], splits) or ():
        if row_count > max_row_count or not minimum.is_valid:
            return None
        min_timestamp = int(to_micros(pa.repeat(minimum, 1))[0])
        # Such a timestamp belongs to a bad row, and hides the minimum of the others.
        if abs(min_timestamp) > MAX_EVENT_TIME:
            return None
        blocks.append(BlockStatistics(row_count, (min_timestamp,)))
    return blocks


def _collect_time_inputs(scan: Scan) -> set[Column]:
    """Return the columns from which the event times of `scan` and their guards are computed."""
    columns: set[Column] = set()
    for event_time in scan.event_times.values():
        columns.update(collect_columns(event_time.value))
        if event_time.guard:
            columns.update(collect_columns(event_time.guard))
    return columns


def _project_to_time_inputs(scan: Scan) -> Scan:
    """Return `scan` reduced to the columns that its event times and their guards read."""
    time_inputs = _collect_time_inputs(scan)
    fields = {column: name for column, name in scan.fields.items() if column in time_inputs}
    return replace(
        scan, fields=fields, offset_column=scan.offset_column if scan.offset_column in time_inputs else None
    )
