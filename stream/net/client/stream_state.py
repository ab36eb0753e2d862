"""A client's record of one stream: enough to go on at another worker as if nothing had happened."""

import secrets
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.audio.encodings import ENCODINGS
from voxloom.stream.errors import StreamError
from voxloom.stream.net.client.replay_buffer import Tape
from voxloom.stream.net.protocol import ANSWER, SNAPSHOT, Open, Opened
from voxloom.stream.results import Event, Result, joined


@dataclass(slots=True)
class _Counts:
    frames: int = 0
    samples: int = 0
    events: int = 0


class Track:
    # With so many attributes, a dictionary each would slow every packet down.
    __slots__ = (
        *("id", "request", "opened", "tape", "width", "snapshot", "saved", "wanted", "_given"),
        *("_at_snapshot", "_repeats", "worker", "epoch", "slot", "sent", "credit", "window"),
        *("flags", "since", "refusals", "cause", "asked", "retry", "deadline", "patience", "news"),
        *("done", "polled", "limit", "finished", "claimed", "error", "final", "misfit", "floats"),
        "barrier",
    )

    def __init__(self, id: Hashable, request: Open, snapshot: bytes, publish: bool) -> None:
        self.id = id
        self.request = request
        request.opening = secrets.token_hex(8) if publish else None
        self.opened: Opened | None = None  # the first answer, which fixes what the stream is
        self.tape = Tape(0, 1)
        self.width = 1

        self.snapshot, self.saved = snapshot, -1  # the latest, and its offset
        self.wanted = -1  # the offset that a caller wants a snapshot at, or beyond
        self._given = _Counts()  # results so far
        self._at_snapshot = _Counts()
        self._repeats: _Counts | None = None  # results that a replay has yet to give again

        # Where it is now.
        self.worker: str | None = None
        self.epoch = 0
        self.slot: int | None = None  # None until that worker has answered
        self.sent = self.credit = self.window = 0
        self.flags = 0  # of its next chunk that reaches the tape's end
        self.barrier = SNAPSHOT  # the flag that makes its worker say when its audio has run
        self.floats = False  # the kind of its last chunk
        self.since = 0.0  # when it was first asked for, and then when it got its slot

        # Its search for a worker.
        self.refusals: dict[str, StreamError] = {}  # in this round, by worker
        self.cause: StreamError | None = None  # why it has none
        self.misfit: StreamError | None = None  # from a worker whose pipeline is another
        self.asked = 0  # a list of workers is news to it if requested after this
        self.retry = 0.0
        self.deadline: float | None = None
        self.patience = 0.0  # until when "full" is no answer

        self.news: list[Result] = []
        self.done = self.polled = 0  # offsets that have been run, and whose results are taken
        self.limit = 0.0  # how far the tape may run ahead of `polled`
        self.finished = False  # by its owner
        self.claimed = False  # its results are for `finish` or `run`, not for `poll`
        self.error: StreamError | None = None
        self.final = False

    def reopening(self, epoch: int) -> Open:
        self.epoch = self.request.epoch = epoch
        self.request.frames = self._at_snapshot.frames
        self.request.events = self._at_snapshot.events
        return self.request

    def start(self, opened: Opened) -> None:
        """A worker has the stream as of our snapshot."""
        if self.opened is None:
            self.opened, self.width = opened, ENCODINGS[opened.encoding].width
            self.tape = Tape(opened.offset, self.width)
            self.done = self.polled = opened.offset
            self.request.rate, self.request.encoding = opened.rate, opened.encoding
            self.request.fingerprint = opened.fingerprint
        given, saved = self._given, self._at_snapshot
        self._repeats = None
        if given != saved:
            self._repeats = _Counts(
                given.frames - saved.frames,
                given.samples - saved.samples,
                given.events - saved.events,
            )
        self.barrier = opened.flags & ANSWER or SNAPSHOT
        self.slot, self.window = opened.slot, opened.window
        self.sent, self.credit = opened.offset, opened.offset + opened.window

    def receive(self, scores: Array, events: list[Event], audio: Array | None, offset: int) -> None:
        self.credit = offset + self.window
        if (repeats := self._repeats) is not None:
            frames, found = min(repeats.frames, len(scores)), min(repeats.events, len(events))
            samples = 0 if audio is None else min(repeats.samples, len(audio))
            scores, events = scores[frames:], events[found:]
            audio = None if audio is None else audio[samples:]
            left = _Counts(
                repeats.frames - frames, repeats.samples - samples, repeats.events - found
            )
            self._repeats = None if left == _Counts() else left
        if offset > self.done:
            self.done = offset
        given, samples = self._given, 0 if audio is None else len(audio)
        if len(scores) or events or samples:
            given.frames += len(scores)
            given.samples += samples
            given.events += len(events)
            self.news.append(Result(scores.copy(), events, None if audio is None else audio.copy()))
        elif not self.news:
            self.polled = self.done

    def save(self, snapshot: bytes, offset: int) -> None:
        """Keep a snapshot that follows the results received so far."""
        given, repeats = self._given, self._repeats or _Counts()
        self._at_snapshot = _Counts(
            given.frames - repeats.frames,
            given.samples - repeats.samples,
            given.events - repeats.events,
        )
        if offset > self.saved:
            self.deadline = None  # it is getting somewhere
        self.snapshot, self.saved = snapshot, offset
        self.tape.forget(offset)

    def conclude(self, saturations: int = 0) -> None:
        """Give its owner the news that it has failed, or ended, or both."""
        assert self.opened is not None
        self.final, error = self.finished, str(self.error) if self.error else None
        scores = np.empty((0, self.opened.width), np.float32)
        audio = np.empty(0, np.float32) if self.opened.audio else None
        self.news.append(Result(scores, [], audio, error, self.final, saturations))
        self.tape.forget(self.tape.end)

    def take(self) -> Result:
        news, self.news, self.polled = self.news, [], self.done
        if news:
            return joined(news)
        assert self.opened is not None
        audio = np.empty(0, np.float32) if self.opened.audio else None
        return Result(np.empty((0, self.opened.width), np.float32), [], audio)
