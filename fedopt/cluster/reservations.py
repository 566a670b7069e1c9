"""The worker's side of a reservation: a task that tells Dask's scheduler that the worker is in use."""

import threading

_POLL_SECONDS = 0.25

_release_events: dict[str, threading.Event] = {}
"""By task key."""


def hold_reservation(key: str) -> None:
    """Block as the Dask task `key` until `release_reservation`, cancellation or worker shutdown.

    The task secedes from the worker's thread pool, so it occupies no slot.
    """
    from distributed import get_worker, secede
    from distributed.worker import WORKER_ANY_RUNNING

    worker = get_worker()
    released = _release_events.setdefault(key, threading.Event())
    task = worker.state.tasks[key]
    secede()
    while task.state in ("executing", "long-running") and worker.status in WORKER_ANY_RUNNING:
        if released.wait(_POLL_SECONDS):
            break
    del _release_events[key]


def release_reservation(key: str) -> bool:
    """End the reservation task `key`, and return whether that task had started."""
    released = _release_events.get(key)
    if released:
        released.set()
    return released is not None
