"""What workers count, and the Prometheus page that the coordinator makes of it."""

import hmac
import os
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any

from voxloom.stream.errors import StreamError
from voxloom.stream.net.addresses import Address
from voxloom.stream.net.protocol import Directory, Histogram

BATCH_BOUNDS = [1.0, 4, 16, 64, 256, 1024, 4096]
LAG_BOUNDS = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0]


def histogram(bounds: list[float]) -> Histogram:
    return Histogram(bounds, [0] * (len(bounds) + 1))


def observe(histogram: Histogram, value: float) -> None:
    histogram.counts[bisect_left(histogram.bounds, value)] += 1
    histogram.total += value


def serve(address: Address, directory: Callable[[], Directory], token: str | None) -> None:
    """Answer HTTP requests from a thread, for as long as the process lives."""
    from prometheus_client import CollectorRegistry, start_http_server

    registry = CollectorRegistry()
    try:
        server, _ = start_http_server(address.port, address.host, registry)
    except OSError as error:
        cause = f"cannot serve metrics on {address.host}:{address.port}: {error.strerror}"
        raise StreamError("address", cause) from None
    if token is not None:
        server.set_app(partial(_guarded, server.get_app(), token))
    registry.register(_Collector(directory))  # This is last, so nothing is shown unguarded.


def _guarded(page: Any, token: str, request: dict[str, Any], respond: Any) -> Any:
    """A WSGI application that gives the page only to a bearer of the token."""
    scheme, _, given = request.get("HTTP_AUTHORIZATION", "").partition(" ")
    if scheme.lower() == "bearer" and hmac.compare_digest(
        given.strip().encode("latin-1"), os.fsencode(token)
    ):
        return page(request, respond)
    respond("401 Unauthorized", [("WWW-Authenticate", "Bearer"), ("Content-Type", "text/plain")])
    return [b"Send the server's token, as `Authorization: Bearer TOKEN`.\n"]


class _Collector:
    def __init__(self, directory: Callable[[], Directory]) -> None:
        self._directory = directory

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily as Counter
        from prometheus_client.core import GaugeMetricFamily as Gauge
        from prometheus_client.core import HistogramMetricFamily

        directory = self._directory()
        loads = [(worker, worker.load) for worker in directory.workers if worker.load]
        yield Gauge("voxloom_workers", "Workers that are serving.", len(loads))
        figures: list[tuple[Any, str, str, list[float]]] = [
            (Gauge, "slots", "Streams it can hold.", [w.slots for w, _ in loads]),
            (Gauge, "streams", "Streams open.", [w.slots - w.free for w, _ in loads]),
            (Gauge, "clients", "Clients connected.", [x.clients for _, x in loads]),
            (Gauge, "queued_seconds", "Audio waiting to be run.", [x.queued for _, x in loads]),
            (Gauge, "load_ratio", "Calls' share of what it admits.", [w.used for w, _ in loads]),
            (Gauge, "busy_ratio", "Calls' share of its time.", [x.busy for _, x in loads]),
            (Gauge, "calls", "Live streams.", [x.calls for _, x in loads]),
            (Gauge, "files", "Streams faster than real time.", [w.files for w, _ in loads]),
            (Gauge, "calls_behind", "Live streams that are late.", [x.behind for _, x in loads]),
            (Counter, "fell_behind", "Times a call was late.", [x.fell_behind for _, x in loads]),
            (Counter, "opened", "Streams opened or resumed.", [x.opened for _, x in loads]),
            (Counter, "frames", "Frames run.", [x.frames for _, x in loads]),
        ]
        for kind, name, text, values in figures:
            family = kind(f"voxloom_{name}", text, labels=["worker"])
            for (worker, _), value in zip(loads, values, strict=True):
                family.add_metric([worker.address], value)
            yield family
        for name, text, histograms in (
            ("batch_frames", "Frames in a batch.", [x.batches for _, x in loads]),
            ("lag_seconds", "From a batch's first audio to its end.", [x.lags for _, x in loads]),
        ):
            family = HistogramMetricFamily(f"voxloom_{name}", text, labels=["worker"])
            for (worker, _), each in zip(loads, histograms, strict=True):
                bounds = [*map(str, each.bounds), "+Inf"]
                buckets = list(zip(bounds, accumulate(each.counts), strict=False))
                family.add_metric([worker.address], buckets, each.total)
            yield family
        errors = Counter("voxloom_errors", "Errors sent to clients.", labels=["worker", "code"])
        for worker, load in loads:
            for code, count in load.errors.items():
                errors.add_metric([worker.address, code], count)
        yield errors
        restarts = Counter("voxloom_restarts", "Ends of a process.", labels=["process"])
        failing = Gauge("voxloom_failing", "Whether it keeps ending.", labels=["process"])
        for record in directory.restarts:
            restarts.add_metric([record.process], record.count)
            failing.add_metric([record.process], record.failing)
        yield from (restarts, failing)
