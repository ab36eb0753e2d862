"""`python -m benchmarks soak`: does an ill-treated server grow, stall or give other results?"""

import ctypes
import itertools
import logging
import os
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import click
import zmq

from benchmarks.gateway import require_gateway
from benchmarks.soak_load import PATIENCE, Traffic
from voxloom.stream import catalogue
from voxloom.stream.errors import collecting
from voxloom.stream.gateways.settings import GatewaySettings
from voxloom.stream.net import coordinator
from voxloom.stream.net.addresses import Address, Port
from voxloom.stream.net.protocol import Listing
from voxloom.stream.net.sockets import Sockets
from voxloom.stream.net.worker.service import Limits
from voxloom.stream.server.gateways import Gateways
from voxloom.stream.server.roles import GatewayRole
from voxloom.stream.server.supervisor import Child, Supervisor
from voxloom.tools.bench.trials import serve, speech_option
from voxloom.tools.common import report

if TYPE_CHECKING:
    from benchmarks.soak_gateways import Callers

_NAMES = "coordinator", "proxy", "spared", "victim 1", "victim 2", "gateway"  # as they are started
_BLOWS = {signal.SIGKILL: "kills", signal.SIGTERM: "drains", signal.SIGSTOP: "freezes"}
_TICK = 0.04  # seconds between packets
_READINGS = 20
_OUTAGE = 15.0  # seconds between the ends of workers: a client avoids one that it lost for 10
_WARM = 120.0  # seconds that a run needs, for its memory to be judged
_GROWTH = 5.0  # megabytes, from a run's second quarter to its last
_DESCRIPTORS = 10  # that a process may gain: pyzmq opens 7, once, for its first large message
_CLIENT = 25  # descriptors of a client with three workers
_SPARE = 256  # slots, for what clients leave behind
_M_MMAP_THRESHOLD, _LARGE = -3, 1 << 20  # glibc unmaps a freed block of so many bytes
_STAGES = """
version = 2
name = "stages"
stage = [
    {{ model = "{denoiser}" }},
    {{ model = "silero-vad" }},
    {{ model = "silero-vad", name = "again", when = "speech" }},
]
"""
_FILTER = """
rates = [16000]
frontend = { type = "stft", size = 512, hop = 256 }
decoder = { type = "audio" }
"""


class Usage(NamedTuple):
    megabytes: float
    descriptors: int

    @classmethod
    def of(cls, pid: int) -> "Usage":
        try:
            pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
            descriptors = len(list(Path(f"/proc/{pid}/fd").iterdir()))
        except OSError:  # it has just ended
            pages = descriptors = 0
        return cls(pages * os.sysconf("SC_PAGE_SIZE") / 1e6, descriptors)


@click.command()
@click.option(
    "-m",
    "--model",
    "models",
    metavar="NAME|FILE",
    multiple=True,
    help="May be repeated.  [default: silero-vad, and a list of stages with a gate]",
)
@click.option(
    "--also", metavar="NAME|FILE", multiple=True, help="One more, beside those. May be repeated."
)
@click.option("--seconds", type=click.FloatRange(1, 1e6), default=600, show_default=True)
@click.option(
    "--streams", type=click.IntRange(1, 10_000), default=16, show_default=True, help="At a time."
)
@click.option(
    "--gateway-calls",
    type=click.IntRange(0, 256),
    default=8,
    show_default=True,
    help="At a time, through a gateway's protocols.",
)
@click.option("--seed", type=int, default=0, show_default=True)
@speech_option
def command(
    models: Sequence[str],
    also: Sequence[str],
    seconds: float,
    streams: int,
    gateway_calls: int,
    seed: int,
    speech: Path,
) -> None:
    """Start a server on loopback, ill-treat it, and check every stream against `Pipeline.score`.

    Streams come and go at mixed rates and encodings, among bad audio, damaged messages and clients
    that vanish. Other calls come through a gateway. Two of three workers are killed, drained and
    frozen in turn; the other is spared, to show any leak. The exit status is 1 if anything grows,
    stalls or differs.

    \b
    Examples:
      python -m benchmarks soak
      python -m benchmarks soak --seconds 1800 --streams 500 --model silero-vad
      python -m benchmarks soak --also sherpa:path/to/model --also whisper:tiny
    """
    if sys.platform != "linux":
        raise click.ClickException("this needs Linux")
    if gateway_calls:  # now, in case an extra is missing
        require_gateway()
        from benchmarks.soak_gateways import Callers
    _return_freed_memory()
    logging.getLogger("voxloom").setLevel(logging.ERROR)  # workers are lost on purpose
    with tempfile.TemporaryDirectory() as folder, Supervisor() as supervisor, Sockets() as sockets:
        models = list(models) or ["silero-vad", _write_stages(Path(folder))]
        usual = len(models) - 1  # the gateway's
        models += also
        # With two workers down, the third must take every call, however busy the machine is.
        limits = Limits(streams + gateway_calls + _SPARE, idle_timeout=3, by_load=False)
        server, callers = serve(supervisor, models, limits, workers=3), None
        soak = _Soak(server, sockets, supervisor)
        with ExitStack() as stack:
            traffic = stack.enter_context(closing(Traffic(server, models, speech, seed)))
            if gateway_calls:
                settings = _start_gateway(supervisor, server, traffic.pipelines[usual].name)
                callers = Callers(settings, traffic.for_files, speech, gateway_calls, seed)
                stack.callback(callers.close)
            if seconds >= _WARM:
                with collecting([]):
                    traffic.warm()
            idle = soak.usages()
            soak.run(traffic, callers, seconds, streams)
        faults = traffic.faults + (callers.faults if callers else [])
        faults += soak.leftovers(idle) + (soak.growth() if seconds >= _WARM else [])
    counts = ", ".join(f"{name} {count:,}" for name, count in sorted(traffic.counts.items()))
    if callers:
        calls = ", ".join(f"{name} {count:,}" for name, count in sorted(callers.counts.items()))
        click.echo(f"Calls through the gateway: {calls}")
    click.echo(f"{seconds:g} s of {' and '.join(x.name for x in traffic.pipelines)}: {counts}")
    for fault in faults:
        report("error", fault)
    if faults:
        sys.exit(1)
    click.echo(f"Nothing {'grew' if seconds >= _WARM else 'was left open'}, stalled or differed.")


def _return_freed_memory() -> None:
    """Allocators keep Whisper's freed buffers, whose bounded growth would pass for a leak."""
    os.environ["CT2_CPU_ALLOCATOR_CACHE_MB"] = "0"
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(_LARGE)
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):  # for this process
        mallopt(_M_MMAP_THRESHOLD, _LARGE)


def _write_stages(folder: Path) -> str:
    """With a denoiser that is cached, or else with a stage that only passes audio through."""
    cached = [name for name in ("gtcrn", "dtln") if catalogue.entry(name).cached]
    (folder / "filter.toml").write_text(_FILTER)
    (folder / "stages.toml").write_text(_STAGES.format(denoiser=[*cached, "filter.toml"][0]))
    return str(folder / "stages.toml")


def _start_gateway(supervisor: Supervisor, server: Address, model: str) -> GatewaySettings:
    http = Address("127.0.0.1", 0).with_free_ports()
    settings = GatewaySettings(
        http=http, wyoming=http.above(1), audiosocket=http.above(2), model=model, return_audio=True
    )
    Gateways(supervisor, GatewayRole(server=server, log_level="error", settings=settings), most=1)
    return settings


class _Soak:
    def __init__(self, server: Address, sockets: Sockets, supervisor: Supervisor) -> None:
        self._server, self._sockets, self._supervisor = server, sockets, supervisor
        self._children = children = supervisor.children
        self._readings: list[dict[str, float]] = []  # megabytes by process
        self._lowest: dict[str, float] = {}  # since the last reading
        self._blows = zip(itertools.cycle(_BLOWS), itertools.cycle(children[3:5]))
        self._struck: Child | None = None

    def run(
        self, traffic: Traffic, callers: "Callers | None", seconds: float, streams: int
    ) -> None:
        click.echo("Least megabytes since the last row / descriptors, and of workers / streams:")
        _print("seconds", "checked", *self.usages())
        started = time.monotonic()
        duties: dict[Callable[[], object], float] = {
            lambda: self._read(traffic, time.monotonic() - started): seconds / _READINGS,
            lambda: self._strike(traffic): min(_OUTAGE, seconds / 3),
            lambda: self._garble(traffic): 0.5,
            lambda: self._sample(traffic): 0.5,
            traffic.abandon: 1.0,
        }
        due = {duty: started + period for duty, period in duties.items()}
        subscriber = self._sockets.dial(zmq.SUB, self._server.above(Port.SUBSCRIBERS))
        subscriber.socket.subscribe(b"")
        while (
            (now := time.monotonic()) < started + seconds
            or traffic.calls
            or (callers and callers.calls)
        ):
            if (left := started + seconds - now) > 0:
                for _ in range(streams - len(traffic.calls)):
                    traffic.open(left + _TICK)
                for duty, period in duties.items():
                    if now >= due[duty]:
                        duty()
                        due[duty] = max(due[duty] + period, now)
            with collecting([]):  # A warning is checked as an event.
                traffic.advance()
                if callers:
                    callers.advance(left)
            traffic.overhear(subscriber.socket)
            self._revive(traffic)
            time.sleep(max(now + _TICK - time.monotonic(), 0))
        subscriber.close()

    def usages(self) -> dict[str, Usage]:
        pids = {name: x.process.pid for name, x in zip(_NAMES, self._children, strict=False)}
        return {name: Usage.of(pid) for name, pid in (pids | {"clients": os.getpid()}).items()}

    def growth(self) -> list[str]:
        quarter, faults = len(self._readings) // 4, []
        for name in (name for name in self._readings[0] if not name.startswith("victim")):
            sizes = [reading[name] for reading in self._readings]
            early, late = map(statistics.median, (sizes[quarter : 2 * quarter], sizes[-quarter:]))
            if late > early + _GROWTH:
                faults.append(f"{name}: memory grew from {early:.0f} to {late:.0f} MB")
        return faults

    def leftovers(self, idle: dict[str, Usage]) -> list[str]:
        """With its clients gone, a server must soon hold no more than before they came."""
        deadline = time.monotonic() + PATIENCE
        kept = len(self._children[2].report.pipelines) * ("gateway" in idle)  # a client for each
        spare = dict.fromkeys(idle, _DESCRIPTORS + kept) | {
            "gateway": _DESCRIPTORS + _CLIENT * kept
        }
        while True:
            faults = [
                f"{worker.address} still has {worker.slots - worker.free} streams, or a session"
                for worker in self._workers().values()
                if worker.free < worker.slots or (worker.load and worker.load.clients > kept)
            ]
            faults += [
                f"{name}: descriptors grew from {idle[name].descriptors} to {usage.descriptors}"
                for name, usage in self.usages().items()
                if usage.descriptors > idle[name].descriptors + spare[name]
            ]
            if not faults or time.monotonic() > deadline:
                return faults
            self._supervisor.supervise(0.2)

    def _workers(self) -> dict[int, Listing]:
        """Those that are listed and are not dead, by process id."""
        pids = {child.process.pid for child in self._children if child is not self._struck}
        listed = coordinator.ask(self._sockets, self._server, PATIENCE).workers
        return {each.load.pid: each for each in listed if each.load and each.load.pid in pids}

    def _sample(self, traffic: Traffic) -> dict[str, Usage]:
        """A leak raises a process's lowest size, and an utterance that is being heard does not."""
        # Or what glibc keeps of the arrays that we check with would look like the clients' growth.
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)
        usages = self.usages()
        # The audio that we keep to check with is not the clients' either, and varies by 10 MB.
        ours = sum(len(call.clean) + len(call.sent) for call in traffic.calls.values()) / 1e6
        usages["clients"] = usages["clients"]._replace(megabytes=usages["clients"].megabytes - ours)
        for name, usage in usages.items():
            self._lowest[name] = min(usage.megabytes, self._lowest.get(name, usage.megabytes))
        return usages

    def _read(self, traffic: Traffic, elapsed: float) -> None:
        usages = self._sample(traffic)
        cells = [f"{self._lowest[name]:.1f} / {x.descriptors}" for name, x in usages.items()]
        self._readings.append(self._lowest)
        self._lowest = {}
        workers = self._workers()
        for number, child in enumerate(self._children):
            if worker := workers.get(child.process.pid):
                cells[number] += f" / {worker.slots - worker.free}"
        _print(f"{elapsed:.0f}", f"{traffic.counts['streams']:,}", *cells)

    def _garble(self, traffic: Traffic) -> None:
        for worker in self._workers().values():
            traffic.garble(self._sockets, Address.parse(worker.address))

    def _strike(self, traffic: Traffic) -> None:
        if self._struck is None:
            number, child = next(self._blows)
            if not child.ready:
                return
            os.kill(child.process.pid, number)
            self._struck = child
            traffic.counts[_BLOWS[number]] += 1

    def _revive(self, traffic: Traffic) -> None:
        for child in self._supervisor.supervise(0):
            if child is not self._struck or child.status > 0:
                traffic.faults.append(f"{child.name}: {child.cause}")
            if child is self._struck:
                self._struck, child.streak = None, 0  # it is not to blame


def _print(seconds: str, checked: str, *cells: str) -> None:
    click.echo(f"{seconds:>7} {checked:>8}" + "".join(f"{cell:>17}" for cell in cells))
