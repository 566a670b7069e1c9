"""A bounded queue that a reader thread fills from a blocking producer, so that the consumer never blocks."""

import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from fedopt.common.clock import SYSTEM_CLOCK, Clock
from fedopt.connectors.batch_utils import SAMPLE_ROWS
from fedopt.errors import Error, InputError
from fedopt.execution.batch_config import MAX_BATCH_BYTES

PREFETCH_ROW_COUNT = 4 * SAMPLE_ROWS
"""The capacity of a queue whose items are measured in rows."""
BYTES_PER_ROW = MAX_BATCH_BYTES // PREFETCH_ROW_COUNT
"""A wider row counts as several, so that such a queue holds about `MAX_BATCH_BYTES` at most."""

_OPTIONAL_SAMPLE_TIMEOUT_SECONDS = 0.5
"""How long planning waits for a sample that it does not require."""
_SAMPLE_FILL_SECONDS = 0.05
"""How long planning waits for further items once it has enough."""
_BACKPRESSURE_POLL_SECONDS = 0.01
_THREAD_ADVICE = (
    " fedopt reads a live iterable on a thread of its own. Open the connection inside the generator,"
    " allow other threads (for sqlite3, check_same_thread=False), or pass a list."
)

type Produce[T] = Callable[[Any], Iterable[tuple[T, int] | None]]
"""Yields the remaining items of an input, each with its size. A polling producer yields None while idle."""


def get_item_size(row_count: int, byte_count: int) -> int:
    """Return a queue item's size in rows: `row_count`, or `byte_count // BYTES_PER_ROW` if greater."""
    return max(row_count, byte_count // BYTES_PER_ROW)


class PrefetchedItems[T](NamedTuple):
    """The result of one `PrefetchQueue.take`."""

    items: list[T]
    was_full: bool
    """Whether the queue had reached its capacity."""
    arrival_time: float | None
    """The monotonic time at which the last item arrived. None if there is none, or for the first items."""


class PrefetchQueue[T]:
    """Prefetches items on a daemon thread, which pauses while their sizes add up to `capacity`.

    Only the thread refers to the input. It ends when no source is attached, and a later source restarts it.
    While it is paused, it calls `on_backpressure` repeatedly.
    """

    def __init__(
        self,
        label: str,
        produce: Produce[T],
        capacity: int,
        on_backpressure: Callable[[], None] | None = None,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self._label = label
        self._produce = produce
        self._capacity = capacity
        self._on_backpressure = on_backpressure
        self._clock = clock
        # It is reentrant, since the garbage collector may call `_detach_source` on any thread at any time.
        self._condition = threading.Condition()
        self._items: list[T] = []
        self._size = 0
        self._sample: list[T] = []
        self._source_count = 0
        self._thread: threading.Thread | None = None
        self._is_thread_running = False
        self._has_consumer = False
        self._has_ended = False
        self._is_closed = False
        self._error: Error | None = None
        self._callback: Callable[[], None] | None = None
        self._notifies_on_any_item = False
        self._creation_time = clock.get_monotonic_time()
        self._last_arrival_time = self._creation_time

    @property
    def size(self) -> int:
        """The total size of the queued items."""
        return self._size

    @property
    def is_sample_pending(self) -> bool:
        """Whether `peek_sample` has no items although some may still arrive."""
        return not self._sample and not self._has_ended

    def attach(self, source: object, producer_input: object) -> None:
        """Keep prefetching until `source` is garbage-collected.

        Unless the thread is running or the input has ended, start it on `produce(producer_input)`.
        """
        with self._condition:
            self._source_count += 1
            weakref.finalize(source, PrefetchQueue._detach_source, weakref.ref(self))
            if not self._is_thread_running and not self._has_ended:
                self._is_thread_running = True
                self._thread = threading.Thread(
                    target=self._run_producer, args=(producer_input,), name="fedopt-feed", daemon=True
                )
                self._thread.start()

    def put(self, item: T, size: int) -> bool:
        """Add `item`, which takes `size` of the capacity. Return False if the queue has ended or is closed.

        It runs on the caller's thread, and waits for capacity only once there is a consumer.
        """
        with self._condition:
            self._condition.wait_for(
                lambda: self._size < self._capacity or not self._has_consumer or self._is_stopped
            )
            if self._is_stopped:
                return False
            self._append_item(item, size)
        if self._callback:
            self._notify_consumer()
        return True

    def end(self, error: Error | None = None) -> None:
        """End the input after the queued items. `take` then raises `error`, unless the input had ended."""
        with self._condition:
            if not self._error and not self._has_ended:
                self._error = error
            self._has_ended = True
            self._condition.notify_all()
        self._notify_consumer()

    def peek_sample(
        self, is_sufficient: Callable[[list[T]], bool], *, is_required: bool, extra_capacity: int = 0
    ) -> list[T]:
        """Return the first items without removing them, once `is_sufficient` or the queue is full or ended.

        Later calls return the same items, and prefetching pauses until `take`. The items may exceed the
        capacity by `extra_capacity`. If `is_required`, raise the producer's error when there are none.
        Otherwise the result is empty after a timeout.
        """
        with self._condition:
            if not self._sample:
                timeout = None
                if not is_required:
                    timeout = (
                        self._creation_time
                        + _OPTIONAL_SAMPLE_TIMEOUT_SECONDS
                        - self._clock.get_monotonic_time()
                    )
                self._capacity += extra_capacity
                self._condition.notify_all()
                try:
                    has_sample = self._condition.wait_for(
                        lambda: self._is_full_or_ended() or is_sufficient(self._items), timeout
                    )
                finally:
                    self._capacity -= extra_capacity
                if has_sample:
                    self._condition.wait_for(self._is_full_or_ended, _SAMPLE_FILL_SECONDS)
                    self._sample = self._items.copy()
            if is_required and not self._sample and self._error:
                raise self._error
            return self._sample

    def take(self, timeout: float = 0) -> PrefetchedItems[T] | None:
        """Remove and return all queued items, after waiting up to `timeout` seconds for the queue to fill.

        After the last item, return None or raise the producer's error.
        """
        with self._condition:
            if timeout:
                self._condition.wait_for(self._is_full_or_ended, timeout)
            arrival_time = self._last_arrival_time if self._items and self._has_consumer else None
            result = PrefetchedItems(self._items, self._size >= self._capacity, arrival_time)
            self._items = []
            self._size = 0
            self._sample = []
            self._has_consumer = True
            self._condition.notify_all()
            if result.items or not self._has_ended:
                return result
        if self._error:
            raise self._error
        return None

    def request_notification(self, callback: Callable[[], None], *, on_any_item: bool) -> None:
        """Call `callback` once, from any thread, when the queue is full or ends.

        With `on_any_item`, one item suffices. This replaces any earlier callback, and may call it at once.
        """
        with self._condition:
            self._callback = callback
            self._notifies_on_any_item = on_any_item
        self._notify_consumer()

    def close(self, timeout: float = 0) -> None:
        """Stop prefetching, and wait up to `timeout` seconds for the thread to end."""
        with self._condition:
            self._is_closed = True
            self._callback = None
            self._condition.notify_all()
        if timeout and self._thread and self._thread is not threading.current_thread():
            self._thread.join(timeout)

    @property
    def _is_stopped(self) -> bool:
        """Whether the input has ended or the queue is closed."""
        return self._has_ended or self._is_closed

    def _is_full_or_ended(self) -> bool:
        return self._has_ended or self._size >= self._capacity

    @staticmethod
    def _detach_source(queue_reference: weakref.ref[PrefetchQueue[Any]]) -> None:
        """Decrement the source count of the queue, if it still exists, and wake its thread."""
        queue = queue_reference()
        if queue:
            with queue._condition:
                queue._source_count -= 1
                queue._condition.notify_all()

    def _run_producer(self, producer_input: object) -> None:
        """Queue the items of `produce(producer_input)`, pausing at capacity, and then end the input.

        This is the thread's body. An exception is stored for `take` to raise. The thread returns early,
        without ending the input, if the queue is closed or has no source.
        """
        try:
            if not self._wait_for_capacity():
                return
            for sized_item in self._produce(producer_input):
                with self._condition:
                    if sized_item:
                        self._append_item(*sized_item)
                    may_pause = (
                        self._size >= self._capacity
                        or self._sample
                        or self._is_stopped
                        or not self._source_count
                    )
                if self._callback:
                    self._notify_consumer()
                if may_pause and not self._wait_for_capacity():
                    return
        except Error as error:
            self._error = error
        except BaseException as error:  # Even SystemExit must not look like the end of the data.
            advice = _THREAD_ADVICE if "thread" in str(error).lower() else ""
            self._error = InputError(f"Reading {self._label} raised {type(error).__name__}: {error}{advice}")
            self._error.__cause__ = error
        self.end()

    def _wait_for_capacity(self) -> bool:
        """Block until there is capacity and return True, or return False if the thread must end.

        It calls `on_backpressure` while waiting. After `peek_sample`, there is no capacity until `take`.
        """
        timeout = _BACKPRESSURE_POLL_SECONDS if self._on_backpressure else None
        while True:
            with self._condition:
                if not self._source_count or self._is_stopped:
                    self._is_thread_running = False
                    return False
                if self._size < self._capacity and not self._sample:
                    return True
                is_notified = self._condition.wait(timeout)
            if self._on_backpressure and not is_notified:
                self._on_backpressure()

    def _append_item(self, item: T, size: int) -> None:
        """Queue `item`, record its arrival time and wake all waiters. The caller holds `_condition`."""
        self._items.append(item)
        self._size += size
        self._last_arrival_time = self._clock.get_monotonic_time()
        self._condition.notify_all()

    def _notify_consumer(self) -> None:
        """Clear and call the callback of `request_notification` if its condition holds."""
        with self._condition:
            callback = self._callback
            is_ready = self._is_full_or_ended() or (self._items and self._notifies_on_any_item)
            if not callback or not is_ready:
                return
            self._callback = None
        callback()
