"""A soak's traffic: streams of every kind, each checked, and clients that misbehave."""

import itertools
import random
import secrets
import time
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import zmq

from voxloom.stream import Client, Event, Pipeline, Result
from voxloom.stream.audio.encodings import ENCODINGS
from voxloom.stream.net import protocol
from voxloom.stream.net.addresses import Address
from voxloom.stream.net.client.blocking import RemoteStream
from voxloom.stream.net.sockets import Sockets, waiting
from voxloom.stream.net.worker.streams import offer_of
from voxloom.stream.results import joined
from voxloom.stream.runtime import warnings
from voxloom.tools.bench.load import encoded

PATIENCE = 30.0  # seconds without the result that is due, after which something has stalled
_RATES = 8000, 11025, 16000, 44100, 48000
LONGEST = 10.0  # seconds of a stream
_KINDS = {"live": 12, "at once": 1, "poisoned": 2}  # and how common each is


@dataclass
class _Call:
    pipeline: Pipeline
    stream: RemoteStream
    kind: str
    clean: bytes
    sent: bytes  # the same, but for any NaN, and perhaps with part of one more sample
    started: float = field(default_factory=time.monotonic)
    results: list[Result] = field(default_factory=list)
    worker: str | None = None
    finished: float | None = None

    def __str__(self) -> str:
        return f"{self.stream!r} ({self.pipeline.name}, {self.kind})"

    def right(self) -> bool:
        """A poisoned stream must fail, having given only what the clean one would have.

        If no frame covers the bad sample, as at the end of Kaldi's features, it must give it all.
        """
        got, stream = joined(self.results), self.stream
        expected = self.pipeline.score(ENCODINGS[stream.encoding].decode(self.clean), stream.rate)
        ours, theirs = _outputs(got), _outputs(expected)
        if self.kind == "poisoned" and got.error:  # a later stage ends as if its audio had
            return theirs[0].startswith(ours[0])
        seconds = len(self.clean) // ENCODINGS[stream.encoding].width / stream.rate
        cut = list(warnings.at_end(seconds, len(self.sent) > len(self.clean), 0))
        events = [event for event in got.events if event not in cut]
        told = len(events) + len(cut) == len(got.events)
        events, right = (in_order(self.pipeline, each) for each in (events, expected.events))
        return told and (ours, events, got.error) == (theirs, right, None)


def in_order(pipeline: Pipeline, events: Sequence[Event]) -> list[Event]:
    """An utterance stage's events come when they are ready, so only their own order counts."""
    late = offer_of(pipeline).utterance_stages
    return sorted(events, key=lambda x: late.index(x.stage) if x.stage in late else -1)


def affordable(pipelines: Sequence[Pipeline], running: Iterable[Pipeline]) -> Sequence[Pipeline]:
    """Run one stream with an utterance stage at a time, where there is a choice.

    Each costs as much as hundreds of the others, and more would queue for so long that they
    would pass for stalled.
    """
    if not any(map(_hears_utterances, running)):
        return pipelines
    return [each for each in pipelines if not _hears_utterances(each)] or pipelines


def _hears_utterances(pipeline: Pipeline) -> bool:
    return any(stage.hears_utterances for stage in pipeline.stage_list)


def _as_live(model: str, pipeline: Pipeline) -> Pipeline:
    """The pipeline that scores a file as a call is run: Whisper then hears each utterance alone."""
    late = [x for x in pipeline.stage_list if x.name in offer_of(pipeline).utterance_stages]
    unset = [x.name for x in late if getattr(x.decoder, "window_s", 0) is None]
    return Pipeline.load(model, {f"{name}.window_s": 0 for name in unset}) if unset else pipeline


def _outputs(result: Result) -> list[bytes]:
    stages = result.stages.values() or [result]
    return [(x.scores if x.audio is None else x.audio).tobytes() for x in stages]


class Traffic:
    def __init__(self, server: Address, models: Sequence[str], speech: Path, seed: int) -> None:
        self.counts = Counter[str]()
        self.faults: list[str] = []
        self.calls: dict[Hashable, _Call] = {}
        self._server, self._random, self._ids = server, random.Random(seed), itertools.count()
        files = [Pipeline.load(model) for model in models]
        self.pipelines = [*map(_as_live, models, files)]
        self.for_files = dict(zip(self.pipelines, files, strict=True))
        self._sounds = {
            (rate, encoding): encoded(speech, rate, encoding)
            for rate in _RATES
            for encoding in ENCODINGS
        }
        self._clients = {each: Client(str(server), each.name) for each in self.pipelines}

    def warm(self) -> None:
        """Compile all that checking needs now, since later it would look like growth."""
        for pipeline, rate in itertools.product(
            {*self.pipelines, *self.for_files.values()}, _RATES
        ):
            pipeline.score(self._sounds[rate, "f32le"], rate)
        for part in (part for pipeline in self.pipelines for part in pipeline.stage_list):
            for rate in part.rates:
                part.at(rate).model.frame_groups.build()

    def open(self, longest: float) -> None:
        """Most streams are of the first model."""
        chance, id = self._random, next(self._ids)
        running = {call.pipeline for call in self.calls.values()}
        pipeline = chance.choice(affordable(self.pipelines[:1] * 3 + self.pipelines, running))
        (kind,) = chance.choices(list(_KINDS), list(_KINDS.values()))
        rate = chance.choice(_RATES)
        encoding = "f32le" if kind == "poisoned" else chance.choice(list(ENCODINGS))
        sound = self._sounds[rate, encoding]
        size = chance.randint(1, round(min(longest, LONGEST) * rate))
        sound = sound.take(np.arange(size) + chance.randrange(len(sound)), mode="wrap")
        clean = sound.tobytes()
        if kind == "poisoned":
            sound[chance.randrange(size)] = chance.choice([np.nan, np.inf])
        stream = self._clients[pipeline].open(id, rate, encoding, timeout=PATIENCE)
        sent = sound.tobytes() + bytes(chance.randrange(sound.itemsize))
        self.calls[id] = _Call(pipeline, stream, kind, clean, sent)

    def advance(self) -> None:
        """Send what is due, cut at any byte, and check the streams that have ended."""
        now = time.monotonic()
        for client in self._clients.values():  # first, or a pause of our own would be a stall
            polled = client.poll()
            for id in polled.keys() & self.calls.keys():
                self.calls[id].results.append(polled[id])
                if polled[id].final:
                    self._judge(self.calls.pop(id))
        for id, call in list(self.calls.items()):
            stream = call.stream
            if (worker := stream.worker) is not None:
                self.counts["moves"] += call.worker not in (None, worker)
                call.worker = worker
            if call.finished is None:
                due = (now - call.started) * stream.rate * ENCODINGS[stream.encoding].width
                end = len(call.sent) if call.kind == "at once" else int(due)
                stream.feed(call.sent[stream.offset : end])
                if stream.offset == len(call.sent):
                    stream.finish(wait=False)
                    call.finished = time.monotonic()  # Checking others may have taken long.
            elif now > call.finished + PATIENCE:
                self.faults.append(f"{call} stalled at {worker}")
                del self.calls[id]

    def _judge(self, call: _Call) -> None:
        self.counts["streams"] += 1
        self.counts["poisoned"] += call.kind == "poisoned"
        if not call.right():
            error = call.results[-1].error
            what = f"failed: {error}" if error and call.kind != "poisoned" else "differs"
            self.faults.append(f"{call} {what}")

    def abandon(self) -> None:
        """A client that goes with its streams unfinished, and their results unread."""
        with Client(str(self._server), self._random.choice(self.pipelines).name) as client:
            for id in range(3):
                client.open(f"left-{id}", timeout=PATIENCE).feed(self._random.randbytes(4001))
        self.counts["abandoned"] += 1

    def garble(self, sockets: Sockets, worker: Address) -> None:
        """A client that opens a stream, sends damaged messages, and vanishes with no goodbye."""
        chance, token = self._random, secrets.token_hex(16).encode()
        line = sockets.dial(zmq.DEALER, worker, routing_id=token, reconnect_ivl=-1)
        # Its chunks name any slot, so mostly that of another client's stream.
        chunk = np.array([(chance.randrange(16), 1, 0, 320, 0)], protocol.CHUNK).tobytes()
        messages = [
            protocol.encode(protocol.Hello()),
            protocol.encode(protocol.Open(1, "garbled", opening="garbled")),
            protocol.encode(protocol.Audio(1), chunk, chance.randbytes(320)),
            protocol.encode(protocol.Open(2, "forged"), chance.randbytes(200)),
        ]
        for message in messages:
            line.send(message)
        for message in chance.choices(messages[1:], k=20):
            at = chance.randrange(len(message))
            rest = message[at + 1 :] * chance.randrange(3)
            line.send(message[:at] + chance.randbytes(1) + rest)
        line.socket.poll(100)
        line.close(0.1)
        self.counts["garbled"] += 1

    def overhear(self, subscriber: "zmq.Socket[bytes]") -> None:
        self.counts["publications"] += sum(1 for _ in waiting(subscriber))

    def close(self) -> None:
        for client in self._clients.values():
            client.close()
