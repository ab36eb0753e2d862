"""A gateway's own Prometheus page."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from voxloom.stream.gateways.requests import Response
from voxloom.stream.gateways.scoreboard import Scoreboard, State

_PROTOCOLS = "stream", "deepgram", "openai", "twilio", "vosk", "wyoming", "audiosocket"
_COUNTERS = {
    "accepted": ("Connections and uploads that were taken.", ["protocol"]),
    "refusals": ("Requests and calls that were turned away.", ["protocol", "code"]),
    "errors": ("Connections and uploads that ended in an error.", ["protocol", "code"]),
}


def page(board: Scoreboard) -> Response:
    registry = CollectorRegistry()
    registry.register(_Collector(board))
    return Response(generate_latest(registry), "text/plain; version=0.0.4")


class _Collector(Collector):
    def __init__(self, board: Scoreboard) -> None:
        self._board = board

    def collect(self) -> Iterator[Metric]:
        counts, running = self._board.counts(), sum(x != State.ABSENT for x in self._board.states())
        yield GaugeMetricFamily("voxloom_gateway_processes", "Processes behind the ports.", running)
        text = "Connections and uploads under way."
        gauge = GaugeMetricFamily("voxloom_gateway_connections", text, labels=["protocol"])
        for protocol in _PROTOCOLS:
            gauge.add_metric([protocol], counts["connections", protocol])
        yield gauge
        for name, (text, labels) in _COUNTERS.items():
            counter = CounterMetricFamily(f"voxloom_gateway_{name}", text, labels=labels)
            for (kind, *values), count in sorted(counts.items()):
                if kind == name:
                    counter.add_metric(values, count)
            yield counter
