"""Frameworks hand over one packet of one call and wait for its answer. This puts all such calls
of a process on one hub, or one client of a server."""

import itertools
import os
import threading
import weakref
from collections import deque
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from numpy.typing import ArrayLike

from voxloom.stream.audio.encodings import Bytes
from voxloom.stream.errors import StreamError
from voxloom.stream.pipeline import Pipeline
from voxloom.stream.results import Result, joined
from voxloom.stream.runtime.hub import Hub, Stream

if TYPE_CHECKING:
    from voxloom.stream.net.client.blocking import Client, RemoteStream

File: TypeAlias = str | os.PathLike[str]
Server: TypeAlias = "str | Client"
AnyStream: TypeAlias = "Stream | RemoteStream"

DETECTOR_SLOTS, DENOISER_SLOTS = 4096, 512  # a denoiser's state is many times larger

_switchboards: dict[Hashable, "Switchboard"] = {}
_loading = threading.Lock()


def switchboard(
    model: File, weights: File | None = None, server: "Server | None" = None, *, audio: bool = False
) -> "Switchboard":
    """This process's switchboard for a model, which must make `audio`, or else scores."""
    if weights is not None and server is not None:
        raise ValueError("a server has its own weights: give onnx_file_path or server, not both")
    name, path = os.fspath(model), None if weights is None else str(Path(weights).absolute())
    key = os.getpid(), name, path, server  # threads and sockets do not survive a fork
    with _loading:
        if key not in _switchboards:
            _switchboards[key] = _connect(name, path, server)
        board = _switchboards[key]
    if board.makes_audio != audio:
        kinds = "a detector, not a denoiser" if audio else "a denoiser, not a detector"
        raise ValueError(f"{name} is {kinds}")
    return board


def _connect(name: str, weights: str | None, server: "Server | None") -> "Switchboard":
    if server is None:
        pipeline = Pipeline.load(name, {"network.path": weights} if weights else None)
        slots = DENOISER_SLOTS if pipeline.makes_audio else DETECTOR_SLOTS
        return Switchboard(pipeline.hub(slots), pipeline)
    if not isinstance(server, str):
        return Switchboard(server)
    from voxloom.stream.net.client.blocking import Client

    client = Client(server, name, publish=False)
    try:
        return Switchboard(client)
    except BaseException:
        client.close()
        raise


class Switchboard:
    """Whichever thread polls runs all the audio that waits, and sorts the results by stream."""

    def __init__(self, hub: "Hub | Client", pipeline: Pipeline | None = None) -> None:
        self.pipeline = pipeline  # None if it runs on a server
        self.loading = threading.Lock()  # held while an engine for it is made
        self._hub, self._ids = hub, itertools.count()
        self._polling = threading.Lock()
        self._news: dict[Hashable, list[Result]] = {}
        # The garbage collector may run while a lock is held, so it only leaves streams here.
        self.abandoned: deque[AnyStream] = deque()
        # An empty stream compiles the model or reaches the server now, and tells its kind.
        self.makes_audio = self.open(None).finish().audio is not None
        self._news.clear()

    def open(self, rate: int | None) -> AnyStream:
        self.sweep()
        stream = self._hub.open(f"line-{os.getpid()}-{next(self._ids)}", rate, timeout=1)
        self._news[stream.id] = []
        return stream

    def run(self, stream: AnyStream, audio: Bytes | ArrayLike) -> Result | None:
        """All that this audio completes, if it completes anything."""
        stream.feed(audio)
        if not isinstance(stream, Stream):
            stream.snapshot()  # its answer follows the results, even when there are none
        with self._polling:
            self._sort()
            news = self._news.get(stream.id, [])
            result = joined(news) if news else None
            news.clear()
        if result and result.error:
            raise StreamError("failed", result.error)
        return result

    def sweep(self) -> None:
        """Free the slots of abandoned streams."""
        if self.abandoned:
            with self._polling:
                while self.abandoned:
                    stream = self.abandoned.popleft()
                    del self._news[stream.id]
                    with suppress(StreamError):  # the owner of a client may have closed it
                        stream.finish(wait=False)
                self._sort()

    def _sort(self) -> None:
        while results := self._hub.poll():
            for id, result in results.items():
                self._news.get(id, []).append(result)


class Line:
    """One call. It holds a slot from its first audio until `reset`, or until it is collected."""

    def __init__(self, board: Switchboard, rate: int) -> None:
        self._board, self._rate = board, rate
        self._stream: AnyStream | None = None
        self._failure: StreamError | None = None

    def run(self, audio: Bytes | ArrayLike) -> Result | None:
        """Blocks. After a failure it raises at once, rather than go on with fresh state."""
        if self._failure is not None:
            raise StreamError(self._failure.code, str(self._failure))
        try:
            if (stream := self._stream) is None:
                stream = self._board.open(self._rate)
                self._abandon = weakref.finalize(self, self._board.abandoned.append, stream)
                self._stream = stream
            return self._board.run(stream, audio)
        except StreamError as error:
            self._failure = StreamError(error.code, str(error))  # a traceback would pin this line
            raise

    def reset(self) -> None:
        """Free the slot. Any further audio starts a new stream."""
        stream, self._stream, self._failure = self._stream, None, None
        if stream is not None:
            self._abandon()
            self._board.sweep()
