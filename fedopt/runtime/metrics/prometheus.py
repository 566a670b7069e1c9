"""Exports a run's status in Prometheus's format."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fedopt.errors import OptionError
from fedopt.runtime.metrics.status import InputStatus, OperatorStatus, Status


@dataclass(frozen=True)
class _MetricDefinition[S]:
    """A metric with one sample for each input or operator."""

    name: str
    """The part after `fedopt_input_` or `fedopt_operator_`. A counter's ends with `_total`."""
    description: str
    get_value: Callable[[S], float | None]
    """Returns None to omit the sample."""

    def build_family(self, label: str, statuses: Mapping[str, S]) -> Metric:
        """Return the metric `fedopt_{label}_{name}`, with one sample for each entry of `statuses`.

        The keys of `statuses` are the values of `label`. A name that ends with `_total` is a counter, and any
        other a gauge.
        """
        family_type = CounterMetricFamily if self.name.endswith("_total") else GaugeMetricFamily
        family = family_type(f"fedopt_{label}_{self.name}", self.description, labels=[label])
        for label_value, status in statuses.items():
            value = self.get_value(status)
            if value is not None:
                family.add_metric([label_value], value)
        return family


_INPUT_METRICS: tuple[_MetricDefinition[InputStatus], ...] = (
    _MetricDefinition("rows_total", "Rows read.", lambda status: status.rows),
    _MetricDefinition("rows_per_second", "Recent rows read per second.", lambda status: status.rate),
    _MetricDefinition("backlog_rows", "Approximate rows waiting to be read.", lambda status: status.backlog),
    _MetricDefinition(
        "watermark_lag_seconds",
        "Seconds by which the watermark trails the wall clock.",
        lambda status: status.watermark_lag,
    ),
    _MetricDefinition("late_rows_total", "Rows dropped as late.", lambda status: status.late_rows),
    _MetricDefinition(
        "rejected_rows_total", "Rows written to the rejects file.", lambda status: status.rejected_rows
    ),
    _MetricDefinition(
        "silent_partitions",
        "Idle partitions that hold back the watermark.",
        lambda status: len(status.silent_partitions),
    ),
)
_OPERATOR_METRICS: tuple[_MetricDefinition[OperatorStatus], ...] = (
    _MetricDefinition("rows_total", "Rows emitted.", lambda status: status.rows),
    _MetricDefinition("state_bytes", "Size of the operator's state.", lambda status: status.state_bytes),
    _MetricDefinition("utilization", "Recent CPU seconds per second.", lambda status: status.utilization),
)


class StatusCollector(Collector):
    """Converts the current status and query states to metrics, on each request."""

    def __init__(
        self, get_status: Callable[[], Status], get_query_states: Callable[[], Mapping[str, str]]
    ) -> None:
        self._get_status = get_status
        self._get_query_states = get_query_states

    def collect(self) -> Iterator[Metric]:
        """Yield the current input, operator, output, query state and checkpoint metrics for one scrape."""
        status = self._get_status()
        for input_metric in _INPUT_METRICS:
            yield input_metric.build_family("input", status.inputs)
        for operator_metric in _OPERATOR_METRICS:
            yield operator_metric.build_family("operator", status.operators)
        yield CounterMetricFamily("fedopt_output_rows_total", "Rows of the result.", status.output_rows)
        if query_states := self._get_query_states():
            states = GaugeMetricFamily(
                "fedopt_query_state", "1 for the current state of each query.", labels=["query", "state"]
            )
            for query_name, state in query_states.items():
                states.add_metric([query_name, state], 1)
            yield states
        if status.checkpoint_age is not None:
            yield GaugeMetricFamily(
                "fedopt_checkpoint_age_seconds",
                "Seconds of work that a crash would undo.",
                status.checkpoint_age,
            )


@contextlib.contextmanager
def run_http_server(host: str, port: int, collector: Collector) -> Iterator[None]:
    """Serve the metrics of `collector` on a background thread, for the duration of the context."""
    registry = CollectorRegistry()
    registry.register(collector)
    try:
        server, _ = start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "the host name is malformed"
        raise OptionError(f"Cannot serve metrics on {host}:{port}: {reason}.") from error
    with server:
        try:
            yield
        finally:
            server.shutdown()
