"""A thread-safe queue whose capacity is measured in bytes."""

import threading
from collections.abc import Callable, Sequence


class BoundedQueue[T]:
    """Holds items until a consumer takes all of them at once.

    The bound is cooperative: `put_all` never blocks, so that a worker thread can always finish its step. A
    producer applies backpressure by checking `is_full` or calling `wait_for_capacity`.
    """

    def __init__(self, capacity_bytes: int, measure_bytes: Callable[[T], int]) -> None:
        self._capacity_bytes = capacity_bytes
        self._measure_bytes = measure_bytes
        self._condition = threading.Condition()
        self._items: list[T] = []
        self._byte_count = 0
        self._put_count = 0
        self._is_closed = False

    @property
    def is_full(self) -> bool:
        """Whether the queued items total at least the capacity in bytes."""
        return self._byte_count >= self._capacity_bytes

    @property
    def put_count(self) -> int:
        """The number of items that have ever been added."""
        return self._put_count

    def put_all(self, items: Sequence[T]) -> None:
        """Append `items`, even if the queue is full."""
        with self._condition:
            self._items += items
            self._byte_count += sum(map(self._measure_bytes, items))
            self._put_count += len(items)
            self._condition.notify_all()

    def take_all(self, timeout: float = 0) -> list[T]:
        """Remove and return all items. If there are none, wait up to `timeout` seconds for the first."""
        with self._condition:
            self._condition.wait_for(lambda: self._items or self._is_closed, timeout)
            items = self._items
            self._items = []
            self._byte_count = 0
            self._condition.notify_all()
        return items

    def wait_for_capacity(self) -> None:
        """Block while the queue is full and open."""
        with self._condition:
            self._condition.wait_for(lambda: not self.is_full or self._is_closed)

    def set_capacity(self, capacity_bytes: int) -> None:
        """Set the size at which the queue is full, and wake the waiting producers. No item is dropped."""
        with self._condition:
            self._capacity_bytes = capacity_bytes
            self._condition.notify_all()

    def close(self) -> None:
        """End all current and future waits. The remaining items can still be taken."""
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()
