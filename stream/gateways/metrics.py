"""A gateway's own Prometheus page."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from voxloom.stream.gateways.connections import Connections
from voxloom.stream.gateways.requests import Response

_PROTOCOLS = "stream", "deepgram", "openai", "twilio", "vosk", "wyoming", "audiosocket"
_COUNTERS = {
    "accepted": ("Connections and uploads that were taken.", ["protocol"]),
    "refusals": ("Requests and calls that were turned away.", ["protocol", "code"]),
    "errors": ("Connections and uploads that ended in an error.", ["protocol", "code"]),
}


def page(connections: Connections) -> Response:
    registry = CollectorRegistry()
    registry.register(_Collector(connections))
    return Response(generate_latest(registry), "text/plain; version=0.0.4")


class _Collector(Collector):
    def __init__(self, connections: Connections) -> None:
        self._connections = connections

    def collect(self) -> Iterator[Metric]:
        now = Counter(each.handler.name for each in self._connections)
        text = "Connections and uploads under way."
        gauge = GaugeMetricFamily("voxloom_gateway_connections", text, labels=["protocol"])
        for protocol in _PROTOCOLS:
            gauge.add_metric([protocol], now[protocol])
        yield gauge
        for name, (text, labels) in _COUNTERS.items():
            counter = CounterMetricFamily(f"voxloom_gateway_{name}", text, labels=labels)
            for (kind, *values), count in sorted(self._connections.counts.items()):
                if kind == name:
                    counter.add_metric(values, count)
            yield counter
