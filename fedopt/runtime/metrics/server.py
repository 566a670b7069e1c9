"""The options and the lifetime of the metrics endpoint. Prometheus's client is imported only to serve it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, NamedTuple

from fedopt.errors import OptionError

if TYPE_CHECKING:
    from fedopt.runtime.metrics.status import Status

_LOOPBACK_HOST = "127.0.0.1"


class MetricsAddress(NamedTuple):
    host: str
    port: int


def parse_metrics_address(host: object, port: object) -> MetricsAddress | None:
    """Return the address for the options `metrics_host` and `metrics_port`, or None without a `port`.

    `host` defaults to the loopback address. Raises `OptionError` for an invalid value, or a `host` without a
    `port`.
    """
    if port is None:
        if host is not None:
            raise OptionError("metrics_host needs metrics_port.")
        return None
    if not isinstance(port, int) or isinstance(port, bool) or not 0 < port < 65_536:
        raise OptionError(f"metrics_port must be an integer from 1 to 65,535, not {port!r}.")
    if host is None:
        return MetricsAddress(_LOOPBACK_HOST, port)
    if not isinstance(host, str) or not host:
        raise OptionError(f"metrics_host must be a host name or an IP address, not {host!r}.")
    return MetricsAddress(host, port)


def serve_metrics(
    address: MetricsAddress | None,
    get_status: Callable[[], Status],
    get_query_states: Callable[[], Mapping[str, str]] = dict,
) -> AbstractContextManager[None]:
    """Return a context in which Prometheus metrics are served at `address`, unless that is None.

    The server's threads call `get_status` and `get_query_states` for each request.
    """
    if not address:
        return nullcontext()
    from fedopt.runtime.metrics.prometheus import StatusCollector, run_http_server

    return run_http_server(address.host, address.port, StatusCollector(get_status, get_query_states))
