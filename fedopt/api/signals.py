"""Turns SIGINT and SIGTERM into a graceful stop of a run."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextlib.contextmanager
def defer_stop_signals(can_stop_gracefully: Callable[[], bool], stop: Callable[[], None]) -> Iterator[None]:
    """Call `stop` at the first signal within the block, and deliver that signal again after the block.

    A second signal, or a first one while `can_stop_gracefully` returns False, has its usual effect at once.
    Outside the main thread, which alone can install signal handlers, this does nothing.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handlers = {}
    for signal_number in _STOP_SIGNALS:
        handler = signal.getsignal(signal_number)
        if handler not in (None, signal.SIG_IGN):
            previous_handlers[signal_number] = handler
    deferred_signals: list[int] = []

    def restore_handlers() -> None:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        """Restore the previous handlers, then call `stop` in a new thread or raise the signal again."""
        restore_handlers()
        if not can_stop_gracefully():
            signal.raise_signal(signal_number)
            return
        deferred_signals.append(signal_number)
        # The interrupted thread may hold a lock that `stop` needs.
        threading.Thread(target=stop, name="fedopt-stop").start()

    for signal_number in previous_handlers:
        signal.signal(signal_number, handle_signal)
    try:
        yield
    finally:
        restore_handlers()
    for deferred_signal in deferred_signals:
        signal.raise_signal(deferred_signal)
