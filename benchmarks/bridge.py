"""`python -m benchmarks bridge`: what live calls cost a bridge."""

import json
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import zmq

from benchmarks.peers.plain_server import MODEL
from voxloom.stream import Pipeline
from voxloom.tools.bench import trials
from voxloom.tools.bench.load import PACKET, PERIOD, RATE, Scripts, cpu_seconds
from voxloom.tools.bench.trials import one_core
from voxloom.tools.output.table import print_table

_MORE = int(zmq.SNDMORE)
_PATIENCE = 60  # seconds


@click.command()
@click.option("--calls", type=click.IntRange(1, 10_000), default=500, show_default=True)
@click.option("--seconds", type=trials.SECONDS, default=10, show_default=True)
@trials.speech_option
def command(calls: int, seconds: float, speech: Path) -> None:
    """Publish real-time calls, a 20 ms packet a message, to a bridge that has a core to itself.

    The publisher and a Silero worker share another core. The bridge holds the calls if their
    events are right and it is not far behind at the end.

    \b
    Example:
      python -m benchmarks bridge --calls 500 --seconds 10
    """
    trials.require_two_cores()
    scripts = Scripts(Pipeline.load(MODEL), speech, seconds)
    events = [[event.as_dict() for event in result.events] for result in scripts.expected]
    expected = {str(call): events[call % len(events)] for call in range(calls)}
    with trials.served(MODEL, calls) as (server, _), zmq.Context() as context:
        with one_core():
            publisher = context.socket(zmq.XPUB)  # which starts ZeroMQ's thread
        publisher.sndhwm = publisher.linger = 0
        source = f"127.0.0.1:{publisher.bind_to_random_port('tcp://127.0.0.1')}"
        options = f"--server={server}", f"--rate={RATE}", "--encoding=mulaw", "--log-level=warning"
        with trials.other_core():
            arguments = [sys.executable, "-P", "-m", "voxloom.tools", "bridge", source, *options]
            bridge = subprocess.Popen(arguments, stdout=subprocess.PIPE)
        with publisher, bridge, one_core(), ThreadPoolExecutor() as pool:
            try:
                if not publisher.poll(_PATIENCE * 1000):
                    raise click.ClickException("the bridge did not start")
                reading = pool.submit(_events, bridge, sum(map(len, expected.values())))
                before, started = cpu_seconds(bridge.pid), time.perf_counter()
                _publish(publisher, scripts, calls, started)
                found = reading.result(_PATIENCE)
                elapsed = time.perf_counter() - started
                busy = (cpu_seconds(bridge.pid) - before) / elapsed
            except TimeoutError:
                raise click.ClickException("the bridge did not give all the events") from None
            finally:
                bridge.kill()
    wrong = sum(found[id] != events for id, events in expected.items())
    behind = max(elapsed - scripts.length * PERIOD, 0) * 1000
    row = f"{calls:,}", f"{busy:.0%}", f"{behind:.0f}", wrong
    print_table([("calls", "bridge's CPU", "ms behind at the end", "wrong"), row], ">")


def _publish(socket: "zmq.Socket[bytes]", scripts: Scripts, calls: int, started: float) -> None:
    sounds = [[*map(bytes, packets), b""] for packets in scripts.packets]  # empty at the end
    topics = [(b"%d" % call, sounds[call % len(sounds)]) for call in range(calls)]
    for turn in range(scripts.length + 1):
        time.sleep(max(started + turn * PERIOD - time.perf_counter(), 0))
        offset = b"%d" % (turn * PACKET)
        for topic, packets in topics:
            socket.send(topic, _MORE)
            socket.send(packets[turn], _MORE)
            socket.send(offset)


def _events(bridge: "subprocess.Popen[bytes]", count: int) -> dict[str, list[object]]:
    found = defaultdict[str, list[object]](list)
    for _, line in zip(range(count), bridge.stdout or (), strict=False):
        event = json.loads(line)
        found[event.pop("id")].append(event)
    return found
