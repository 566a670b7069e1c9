"""The client's threads that fetch results from a site, and send the client's own rows to other sites."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

from fedopt.cluster.serialization import SerializedMessage, get_message_size
from fedopt.cluster.streaming.exchange import forward_messages
from fedopt.common.bounded_queue import BoundedQueue
from fedopt.plan.time_domain import MAX_WATERMARK

_BUFFER_BYTES = 64 << 20


class ResultFetcher:
    """Buffers the results of the current epoch, for one attempt at a query."""

    def __init__(self, notify: Callable[[], None]) -> None:
        """`notify` is called at an epoch's first rows, at a full buffer, at the end, and after an error."""
        self.has_rows = False
        """Whether the buffer holds a batch, as opposed to watermarks only."""
        self.has_ended = False
        self.error: Exception | None = None
        self._notify = notify
        self._buffer = BoundedQueue(_BUFFER_BYTES, get_message_size)
        self._lock = threading.Lock()
        """Keeps the flags consistent with the buffer."""
        self._is_closed = False

    @property
    def is_full(self) -> bool:
        """Whether the buffered results have reached the buffer's capacity, so that fetching blocks."""
        return self._buffer.is_full

    @property
    def received_count(self) -> int:
        """The cumulative number of result batches and watermarks received in this attempt."""
        return self._buffer.put_count

    def start_fetching(self, take: Callable[[], list[SerializedMessage]]) -> None:
        """Start a thread that buffers the result messages that `take` returns."""
        self.start_forwarding(take, self._buffer_results)

    def start_forwarding(
        self, take: Callable[[], list[SerializedMessage]], put: Callable[[list[SerializedMessage]], None]
    ) -> None:
        """Start a thread that passes the messages from `take` to `put`. An exception sets `error`."""

        def run_thread() -> None:
            try:
                forward_messages(take, put, lambda: self._is_closed)
            except Exception as error:
                self.error = error
                self._notify()

        threading.Thread(target=run_thread, name="fedopt-fetch", daemon=True).start()

    @contextlib.contextmanager
    def suspend_backpressure(self) -> Iterator[None]:
        """Accept any amount of results within the block, so that the sites can drain their queues."""
        self._buffer.set_capacity(sys.maxsize)
        try:
            yield
        finally:
            self._buffer.set_capacity(_BUFFER_BYTES)

    def take_results(self) -> list[SerializedMessage]:
        """Remove and return all buffered messages without waiting, and clear `has_rows`."""
        with self._lock:
            self.has_rows = False
            return self._buffer.take_all()

    def close(self) -> None:
        """Signal the fetching and forwarding threads to end, without waiting for them."""
        self._is_closed = True
        self._buffer.close()

    def _buffer_results(self, messages: list[SerializedMessage]) -> None:
        """Buffer `messages`, update `has_rows` and `has_ended`, and block while the buffer is full."""
        with self._lock:
            has_first_rows = not self.has_rows and not all(isinstance(message, int) for message in messages)
            self.has_rows |= has_first_rows
            self.has_ended = messages[-1] == MAX_WATERMARK
            self._buffer.put_all(messages)
        if has_first_rows or self.has_ended or self.is_full:
            self._notify()
        self._buffer.wait_for_capacity()
