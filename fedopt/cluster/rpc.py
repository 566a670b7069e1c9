"""Remote calls to a Dask worker over Dask's connections, from the client or from another worker."""

import asyncio
import logging
import pickle
import sys
import traceback
import uuid
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from typing import Any

from fedopt.common.duckdb_connection import SessionContext
from fedopt.errors import Error, ExecutionError, OptionError, sanitize_message

PROCESS_ID = uuid.uuid4().hex
"""Identifies this process, so that a worker can tell whether its client is in the same one."""

_VERSIONED_PACKAGES = ("fedopt", "duckdb", "pyarrow")
_MAX_CONCURRENT_CALLS = 1_024
_MAX_UNSENT_WARNINGS = 100

# Most calls block while they wait for rows, and must not delay others. Threads start on demand.
_call_executor = ThreadPoolExecutor(_MAX_CONCURRENT_CALLS, "fedopt-call")
_local_workers: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
"""The Dask workers in this process, by address."""


class WorkerLostError(ExecutionError):
    """A worker has died, or cannot be reached."""


class _WarningBuffer(logging.Handler):
    """Keeps a worker's warnings until they are sent to the client, whose log the user reads."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.unsent: deque[str] = deque(maxlen=_MAX_UNSENT_WARNINGS)

    def emit(self, record: logging.LogRecord) -> None:
        """Append the message of `record` to `unsent`, for a later reply to the client."""
        self.unsent.append(record.getMessage())


warning_buffer = _WarningBuffer()


def get_versions() -> dict[str, str]:
    """Return the versions that must be equal on the client and on every worker."""
    # Functions are sent as bytecode, which changes between minor versions of Python.
    python_version = f"{sys.version_info.major}.{sys.version_info.minor}"
    return {"Python": python_version} | {name: version(name) for name in _VERSIONED_PACKAGES}


def check_udfs_are_picklable(context: SessionContext) -> None:
    """Raise `OptionError` if a UDF of `context` cannot be pickled for a worker."""
    for udf in context.functions:
        try:
            pickle_function(udf.compute)
        except Exception as error:
            raise OptionError(f"The function {udf.name} cannot be sent to a worker: {error}.") from error


def pickle_function(function: Callable[..., object]) -> bytes:
    """Serialize `function` with cloudpickle, which also handles closures and lambdas."""
    import cloudpickle  # It comes with Dask, which planning does not need.

    return bytes(cloudpickle.dumps(function))


def install_handler(client_process_id: str, dask_worker: Any) -> dict[str, str]:
    """Register fedopt's RPC handler on `dask_worker`, and return `get_versions()`. Runs on that worker.

    Unless `client_process_id` is this process, warnings are also buffered for sending to the client.
    """
    dask_worker.handlers["fedopt"] = _handle_request
    _local_workers[dask_worker.address] = dask_worker
    if client_process_id != PROCESS_ID:
        logging.getLogger("fedopt").addHandler(warning_buffer)
    return get_versions()


async def call_worker(connection_pool: Any, address: str, function: Callable[[], object]) -> Any:
    """Run `function` on the worker at `address`, and return its result or raise its error.

    `connection_pool` is the `rpc` attribute of a Dask client or worker.
    """
    from distributed.protocol import to_serialize

    request = to_serialize(pickle_function(function))
    try:
        reply = await connection_pool(address).fedopt(request=request)
    except (OSError, RuntimeError, ValueError) as error:  # The pool may be closed, or the worker replaced.
        raise WorkerLostError(f"The worker {address} cannot be reached ({error}).") from error
    remote_error, result = pickle.loads(reply)
    if remote_error:
        raise remote_error
    return result


def call_peer(local_address: str, peer_address: str, function: Callable[[], object]) -> Any:
    """Run `function` on the worker at `peer_address`, and block until it returns.

    Call this on any thread of the worker at `local_address`, except the thread of its event loop.
    """
    worker = _local_workers[local_address]
    coroutine = call_worker(worker.rpc, peer_address, function)
    return asyncio.run_coroutine_threadsafe(coroutine, worker.loop.asyncio_loop).result()


async def _handle_request(request: bytes) -> object:
    """Run the pickled function in `request` on a pool thread, and return the serialized reply."""
    from distributed.protocol import to_serialize

    reply = await asyncio.get_running_loop().run_in_executor(_call_executor, _execute_request, request)
    return to_serialize(reply)


def _execute_request(request: bytes) -> bytes:
    """Call the pickled function in `request`, and return the pickled pair (error, result).

    An exception that is not a fedopt `Error` is logged, and returned as an `ExecutionError`.
    """
    try:
        function = pickle.loads(request)
        return pickle.dumps((None, function()))
    except Error as error:
        return pickle.dumps((error, None))
    except Exception as error:
        details = sanitize_message(traceback.format_exc())
        logging.getLogger("distributed.worker").error(f"A remote call of fedopt failed.\n{details}")
        return pickle.dumps((ExecutionError(f"A worker failed with {type(error).__name__}: {error}"), None))
