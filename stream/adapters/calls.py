"""What the drop-ins share. A framework hands over a call's packet, and waits for the answer."""

import itertools
import os
import threading
import weakref
from collections import deque
from collections.abc import Hashable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeAlias

from voxloom.stream.audio.sample_format import SampleFormat
from voxloom.stream.errors import StreamError
from voxloom.stream.pipeline import Pipeline
from voxloom.stream.results import Event, Result
from voxloom.stream.runtime.interface import HubLike, StreamLike

if TYPE_CHECKING:
    from voxloom.stream.net.client.blocking import Client

File: TypeAlias = str | os.PathLike[str]
Server: TypeAlias = "str | Client"

WINDOW_SECONDS = 0.032  # Silero's frame, by which all three interfaces count time

_models: dict[Hashable, "SharedModel"] = {}
_loading = threading.Lock()
_ids = itertools.count()


def shared_model(
    model: File,
    weights: File | None = None,
    server: "Server | None" = None,
    role: Literal["detector", "denoiser", "recogniser"] = "detector",
) -> "SharedModel":
    """Load a model once for this process, and refuse one that cannot serve in this role."""
    if weights is not None and server is not None:
        raise ValueError("a server has its own weights: give onnx_file_path or server, not both")
    name, path = os.fspath(model), None if weights is None else str(Path(weights).absolute())
    key = os.getpid(), name, path, server  # Threads and sockets do not survive a fork.
    with _loading:
        if key not in _models:
            _models[key] = _connect(name, path, server)
    if role not in (roles := _models[key].roles):
        found = roles[0] if roles else "keyword spotter"
        raise ValueError(f"{name or 'the model on the server'} is a {found}, not a {role}")
    return _models[key]


def _connect(name: str, weights: str | None, server: "Server | None") -> "SharedModel":
    if server is None:
        return SharedModel(Pipeline.load(name, {"network.path": weights} if weights else None))
    if not isinstance(server, str):
        return SharedModel(server)
    from voxloom.stream.net.client.blocking import Client

    client = Client(server, name or None, publish=False)
    try:
        return SharedModel(client)
    except BaseException:
        client.close()
        raise


class SharedModel:
    """What the calls of a process share: a loaded pipeline, or a client of a server."""

    def __init__(self, runner: "Pipeline | Client") -> None:
        self._runner, self.local = runner, isinstance(runner, Pipeline)
        self.description = own = runner if isinstance(runner, Pipeline) else runner.describe()
        if isinstance(own, Pipeline):
            audio, scores = own.makes_audio, any(x.gives_scores for x in own.stage_list)
        else:
            audio, scores = own.audio, bool(own.stages)
        self.roles = ["denoiser"] if audio else ["detector"] * scores
        self.roles += ["recogniser"] * (own.subject == "words")
        self.compiled: set[tuple[int, str]] = set()  # the rates and encodings that have run here
        # The garbage collector may run while a lock is held, so it only leaves streams here.
        self.abandoned: deque[StreamLike] = deque()

    def hub(self) -> HubLike:
        """A local call has a hub to itself, so that it never waits for another."""
        return self._runner.hub(1) if isinstance(self._runner, Pipeline) else self._runner

    def abort_abandoned(self) -> None:
        with suppress(IndexError):  # None is left.
            while True:
                self.abandoned.popleft().abort()


class CallStream:
    """One call. It holds a stream from its first audio until `reset`, or until it is collected."""

    def __init__(
        self, model: SharedModel, rate: int, encoding: str = "s16le", want: list[str] | None = None
    ) -> None:
        self._want, self._settings = want, dict[str, object]()
        self.rate, self.window = rate, round(rate * WINDOW_SECONDS)
        self._model, self._hub, self.format = model, model.hub(), SampleFormat.of(encoding)
        self._input, self._window_size = (rate, encoding), self.format.offset(self.window)
        self._stream: StreamLike | None = None
        self._failure: tuple[str, str] | None = None  # An exception would keep `self` alive.
        self._score = 0.0

    @property
    def nonblocking(self) -> bool:
        """Whether nothing waits for a server or the compiler, so that an event loop may call."""
        return self._input in self._model.compiled

    def warm_up(self) -> None:
        """Compile now, and not during a call."""
        if self._model.local and not self.nonblocking:
            self.run(bytes(self._window_size))
            self.reset()

    def run(self, audio: bytes) -> Result:
        """Wait for the results. After a failure it raises, rather than go on with fresh state."""
        if self._failure:
            raise StreamError(*self._failure)
        try:
            result = self._stream.run(audio) if self._stream else self._begin(audio)
            if result.error:
                raise StreamError("failed", result.error)
        except StreamError as error:
            self._failure = error.code, str(error)
            raise
        return result

    def score(self, window: bytes) -> float:
        """The mean score of the frames that end in this window, or else the previous score."""
        if len(window) != self._window_size:
            size = len(window) / self.format.width
            raise ValueError(f"give {self.window} samples at {self.rate} Hz, not {size:.10g}")
        scores = self.run(window).scores
        if len(scores):
            self._score = scores.item(0) if len(scores) == 1 else float(scores[:, 0].mean())
        return self._score

    def configure(self, settings: Mapping[str, object]) -> None:
        """Change the settings of the stream that is open, and of those after it."""
        (self._stream or self._open()).configure(settings)
        self._settings.update(settings)

    def finish(self) -> list[Event]:
        """End the stream, and give its last events. Any further audio starts a new one."""
        if self._failure:
            raise StreamError(*self._failure)
        try:
            result = self._stream and self._stream.finish()
        finally:
            self.reset()
        if result and result.error:
            raise StreamError("failed", result.error)
        return result.events if result else []

    def reset(self) -> None:
        """End the stream. Any further audio starts a new one."""
        stream, self._stream, self._failure, self._score = self._stream, None, None, 0.0
        if stream:
            self._abandon.detach()
            stream.abort()
        self._model.abort_abandoned()

    def _open(self) -> StreamLike:
        self._model.abort_abandoned()
        id, settings = f"line-{os.getpid()}-{next(_ids)}", self._settings or None
        stream = self._hub.open(id, *self._input, timeout=1, settings=settings, want=self._want)
        self._abandon = weakref.finalize(self, self._model.abandoned.append, stream)
        self._stream = stream
        return stream

    def _begin(self, audio: bytes) -> Result:
        result = self._open().run(audio)
        if self._model.local:
            self._model.compiled.add(self._input)
        return result
