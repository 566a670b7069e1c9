"""Progress on standard error: a live display on a terminal, and otherwise a periodic log line."""

import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import NamedTuple

from rich.console import Console, RenderableType
from rich.live import Live
from rich.markup import escape

from fedopt.api.result import Result
from fedopt.api.runtime import Runtime
from fedopt.cli.status_format import build_status_tables, format_status_line

_INITIAL_DELAY_SECONDS = 1
_SECONDS_PER_TABLE_FRAME = 1
_SECONDS_PER_BAR_FRAME = 0.2
_SECONDS_PER_LOG_LINE = 10
_MIN_REPORTED_LAG_SECONDS = 0.5


class _ProgressReport(NamedTuple):
    description: str
    completed: int
    total: int | None


def show_run_progress(run: Result | Runtime, *, is_unbounded: bool) -> AbstractContextManager[None]:
    """Return a context manager that shows the progress of `run` on standard error while it is open.

    A terminal gets status tables if `is_unbounded`, and otherwise a bar. Any other stream gets a periodic log
    line.
    """

    def get_report() -> _ProgressReport:
        """Return the status line with any lag, the input rows read, and their total if it is known."""
        stats = run.stats
        description = format_status_line(run.status())
        lag = max((input_stats.lag for input_stats in stats.inputs.values()), default=0)
        if lag >= _MIN_REPORTED_LAG_SECONDS:
            description += f", {lag:.1f} s behind"
        row_counts = [input_stats.total_rows or 0 for input_stats in stats.inputs.values()]
        total = sum(row_counts) if row_counts and all(row_counts) else None
        return _ProgressReport(description, stats.input_rows, total)

    def build_tables() -> RenderableType:
        return build_status_tables(run.status())

    return _show_progress(get_report, build_tables if is_unbounded else None)


@contextmanager
def show_task_progress(title: str) -> Iterator[Callable[[float], None]]:
    """Show a task's progress while the context is open. Yield a function that sets its completed fraction."""
    report = _ProgressReport(title, 0, None)

    def set_fraction(fraction: float) -> None:
        nonlocal report
        report = _ProgressReport(f"{title}: {fraction:.0%}", round(100 * fraction), 100)

    with _show_progress(lambda: report):
        yield set_fraction


@contextmanager
def _show_progress(
    get_report: Callable[[], _ProgressReport], build_tables: Callable[[], RenderableType] | None = None
) -> Iterator[None]:
    """Show progress on standard error from a background thread, which is joined when the context exits.

    A terminal gets the tables of `build_tables` if given, and otherwise a bar for `get_report`. Any other
    stream gets periodic log lines.
    """
    if not sys.stderr.isatty():
        display_loop = partial(_log_progress, get_report)
    elif build_tables:
        display_loop = partial(_draw_tables, build_tables)
    else:
        display_loop = partial(_draw_bar, get_report)
    finished = threading.Event()
    thread = threading.Thread(target=display_loop, args=(finished,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


def _log_progress(get_report: Callable[[], _ProgressReport], finished: threading.Event) -> None:
    """Log the description from `get_report` every `_SECONDS_PER_LOG_LINE`, until `finished` is set."""
    while not finished.wait(_SECONDS_PER_LOG_LINE):
        logging.getLogger("fedopt").info(get_report().description)


def _draw_tables(build_tables: Callable[[], RenderableType], finished: threading.Event) -> None:
    """Redraw `build_tables()` on standard error periodically until `finished` is set, then erase it."""
    console = Console(stderr=True)
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as display:
        while not finished.wait(_SECONDS_PER_TABLE_FRAME):
            display.update(build_tables(), refresh=True)


def _draw_bar(get_report: Callable[[], _ProgressReport], finished: threading.Event) -> None:
    """Redraw a progress bar for `get_report()` on standard error until `finished` is set, then erase it.

    Nothing is drawn during the first `_INITIAL_DELAY_SECONDS`.
    """
    if finished.wait(_INITIAL_DELAY_SECONDS):
        return
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as bar:
        task_id = bar.add_task(escape(get_report().description), total=None)
        while not finished.wait(_SECONDS_PER_BAR_FRAME):
            description, completed, total = get_report()
            bar.update(
                task_id, description=escape(description), completed=completed, total=total, refresh=True
            )
