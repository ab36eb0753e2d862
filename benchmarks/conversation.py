"""`python -m benchmarks conversation`: a flush's delay, and calls beside a busy Whisper."""

import os
import signal
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import click
import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream import Client, Event, HubLike, Pipeline
from voxloom.stream.net.worker.service import Limits
from voxloom.stream.server.supervisor import Supervisor
from voxloom.tools.bench import trials
from voxloom.tools.bench.load import CallLoad, Scripts, encoded
from voxloom.tools.output.table import print_table

_DETECTOR, _RATE, _PACKET = "silero-vad", 16_000, 320
_FLUSHES, _CALLS, _TALKERS = 40, 200, 4
_TALK = 120  # seconds that each of Whisper's callers has said, which outlast a trial


@click.command()
@click.argument("recognisers", nargs=-1)
@click.option("--whisper", default="whisper:base", show_default=True, help="The utterance stage.")
@trials.trial_seconds_option
@trials.speech_option
def command(recognisers: list[str], whisper: str, trial_seconds: float, speech: Path) -> None:
    """Time flushes of the streaming RECOGNISERS, and then load and kill a worker with Whisper.

    \b
    Example:
      python -m benchmarks conversation sherpa:FOLDER vosk:FOLDER
    """
    trials.require_two_cores()
    audio = encoded(speech, _RATE, "s16le")
    rows = [["from flush to transcript", "p50 ms", "max ms"]]
    for model in recognisers:
        with (pipeline := Pipeline.load(model)).hub(1) as hub:
            rows.append([f"{pipeline.name}, a hub", *_flush_delays(hub, audio)])
        with trials.served(model, 1) as (server, _), Client(str(server)) as client:
            rows.append([f"{pipeline.name}, a server", *_flush_delays(client, audio)])
    print_table(rows, "<>")

    scripts = Scripts(Pipeline.load(_DETECTOR), speech, trial_seconds)
    model = Pipeline.load(whisper).name
    with Supervisor() as supervisor:
        server = trials.serve(supervisor, [_DETECTOR, whisper], Limits(), workers=1)
        pid, rows = supervisor.children[-1].process.pid, [trials.HEADINGS]
        for name, count in [("alone", 0), *[("beside Whisper", _TALKERS)] * 3]:
            with Client(str(server), _DETECTOR) as client, Client(str(server), model) as talkers:
                for id in range(count):
                    talker = talkers.open(id, _RATE, settings={"window_s": 0}, live=False)
                    talker.feed(np.resize(audio, _TALK * _RATE))
                rows.append(trials.row_of(CallLoad(client, scripts, _CALLS).run(pid), name))
    print_table(rows, "<>")
    click.echo(f"After a worker was killed in mid-utterance: {_after_a_kill(whisper, audio)}.")


def _flush_delays(hub: HubLike, audio: Array) -> list[str]:
    """Speak in real time for a second or so, flush, and wait for the "flushed" after the text."""
    call, delays, at = hub.open("call", _RATE, live=True), [], 0
    for packets in np.random.default_rng(0).integers(30, 70, _FLUSHES):
        for _ in range(packets):
            hub.poll()
            time.sleep(_PACKET / _RATE)
            call.feed(audio.take(range(at, at := at + _PACKET), mode="wrap"))
        began, events = time.perf_counter(), list[Event]()
        call.flush()
        while not any(event.type == "flushed" for event in events):
            events += hub.poll(None)["call"].events
        if any(event.type == "transcript" for event in events):
            delays.append(1000 * (time.perf_counter() - began))
    return [f"{np.median(delays):.1f}", f"{max(delays):.1f}"]


def _after_a_kill(model: str, audio: Array) -> str:
    with Pipeline.load(model).hub(1) as hub:
        (unbroken := hub.open("call", _RATE)).feed(audio)
        expected = _by_stage(unbroken.finish().events)
    with Supervisor() as supervisor:
        server = trials.serve(supervisor, [model], Limits(), workers=2)
        with Client(str(server)) as client:
            call = client.open("call", _RATE)
            events = call.run(audio).events
            while not any(event.type == "transcript" for event in events):
                events += client.poll(None)["call"].events
            loads = {worker.address: worker.load for worker in client.status()}
            load = loads[call.worker or ""]
            assert load
            os.kill(load.pid, signal.SIGKILL)
            done = sum(event.type == "transcript" for event in events)
            found = _by_stage([*events, *call.finish().events])
    count = sum(event.type == "transcript" for own in expected.values() for event in own)
    verdict = "the same events, each once" if found == expected else "OTHER EVENTS"
    return f"{verdict}; {done} of {count} transcripts had come"


def _by_stage(events: Iterable[Event]) -> dict[str | None, list[Event]]:
    found = defaultdict[str | None, list[Event]](list)
    for event in events:
        found[event.stage].append(event)
    return found
