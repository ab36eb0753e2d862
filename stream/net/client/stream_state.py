"""A client's record of one stream: what changes only when it opens, moves or ends."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.audio.encodings import ENCODINGS
from voxloom.stream.errors import StreamError
from voxloom.stream.net.pieces import Incoming
from voxloom.stream.net.protocol import PACE, SNAPSHOT, Configured, Open, Opened
from voxloom.stream.results import Result

_PATIENCE = 5.0  # seconds that a call on the move waits for a worker that has time for it


@dataclass(slots=True, eq=False)
class Change:
    """Of a stream's settings. It is sent again after a failover, until a snapshot covers it."""

    offset: int
    settings: dict[str, Any]
    answer: Configured | None = None


@dataclass(slots=True, eq=False)
class Download:
    """A large snapshot on its way. Until it is whole, the one before it serves for failover."""

    incoming: Incoming
    offset: int
    counts: Array  # of the results that came before it
    saved: int  # the offset that it counts as, for a caller who waits


@dataclass(slots=True, eq=False)
class StreamState:
    id: Hashable
    request: Open
    snapshot: bytes  # the one that it was opened with, until the table has it
    deadline: float | None  # for finding a worker
    patience: float  # until when "full" is no answer
    opened: Opened | None = None  # the first answer, which fixes what the stream is
    row: int = 0  # in the table, from when it may be fed until its final result is delivered
    length: int = 0  # its offset after that
    wanted: int = -1  # the offset that a caller wants a snapshot at, or beyond
    live: bool | None = None  # by its owner's word
    began: tuple[float, int] = (0.0, 0)  # the time and its offset, when it could first be fed
    behind: float = 0.0  # seconds, by its worker's last word
    settings: dict[str, Any] | None = None  # that it was opened with
    changes: list[Change] = field(default_factory=list)
    claims: list[bool] = field(default_factory=list)  # calls that await results: True for `finish`

    # Where it is now.
    worker: str | None = None
    placed: bool = False  # whether that worker has answered
    barrier: int = SNAPSHOT  # the flag that makes that worker say when its audio has run
    configurable: bool = False  # whether it knows changes of settings
    unanswered: list[Change] = field(default_factory=list)  # those that were sent to it
    download: Download | None = None
    since: float = 0.0  # when it was first asked for, and then when it was placed

    # Its search for a worker.
    refusals: dict[str, StreamError] = field(default_factory=dict)  # in this round, by worker
    cause: StreamError | None = None  # why it has none
    misfit: StreamError | None = None  # from a worker whose pipeline is another
    saved: int = -1  # the offset of its snapshot when it last lost one
    asked: int = 0  # a list of workers is news to it if requested after this
    retry: float = 0.0

    finished: bool = False  # by its owner
    final: bool = False  # its last result has come
    error: StreamError | None = None

    def seconds(self, size: int) -> float:
        """Of so many bytes of its audio."""
        assert self.opened is not None
        return size / ENCODINGS[self.opened.encoding].width / self.opened.rate

    def claim(self, fed: int, now: float, failover: float) -> bool | None:
        """The `live` of a stream on the move, whose replay would pass for a file.

        A call that has waited long makes no claim, and so is taken wherever there is a slot.
        """
        assert self.deadline is not None
        (since, offset), waited = self.began, now - (self.deadline - failover)
        if self.live is False:
            return False
        paced = self.live or self.seconds(fed - offset) < PACE * (now - since) + 1
        return True if paced and waited < min(_PATIENCE, failover / 2) else None

    def empty_result(self) -> Result:
        error = str(self.error) if self.error else None
        if self.opened is None:
            return Result(np.empty((0, 0), np.float32), [], None, error, self.final)
        scores = np.empty((0, self.opened.width), np.float32)
        audio = np.empty(0, np.float32) if self.opened.audio else None
        return Result(scores, [], audio, error, self.final, widths=self.opened.stages)
