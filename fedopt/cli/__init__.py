"""The `fedopt` command."""

import gc
import logging
import signal
import sys
from typing import NoReturn

from fedopt.cli.streams import discard_unwritable_output, reopen_closed_streams
from fedopt.errors import Error

_SIGNAL_STATUS_BASE = 128


def main() -> None:
    """Run the command in `sys.argv`, after installing signal handlers and configuring logging.

    A fedopt `Error` prints its message and exits with status 1. By default, SIGINT and SIGTERM exit with 128
    plus the signal number.
    """
    received_signals: list[int] = []

    def exit_on_signal(signal_number: int, _frame: object) -> NoReturn:
        """Record `signal_number`, and raise `SystemExit` with the status 128 plus that number."""
        # Exiting by an exception removes a half-written output, and restores the terminal's cursor.
        received_signals.append(signal_number)
        sys.exit(_SIGNAL_STATUS_BASE + signal_number)

    signal.signal(signal.SIGTERM, exit_on_signal)
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, exit_on_signal)
    reopen_closed_streams()
    _configure_logging()
    try:
        # Imported after the handlers are installed, because it takes most of the start-up time.
        from fedopt.cli.commands import run_command_line

        run_command_line()
    except Exception as error:
        if received_signals:  # An extension module turns an interrupted import into an ImportError.
            sys.exit(_SIGNAL_STATUS_BASE + received_signals[0])
        if isinstance(error, Error):
            sys.exit(f"fedopt: error: {error}")
        raise
    finally:
        discard_unwritable_output()
        gc.freeze()  # The last collection would take a tenth of a second.


def _configure_logging() -> None:
    """Log to standard error with an ISO 8601 time and a level. Libraries log from WARNING up."""
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(name)s: %(message)s", datefmt="%Y-%m-%dT%H:%M:%S%z"
    )
    logging.getLogger("fedopt").setLevel(logging.INFO)
