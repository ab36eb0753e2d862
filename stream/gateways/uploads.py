"""A file that arrives in pieces, such as a browser's WebM, decoded as it comes."""

import asyncio
import errno
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, cast

from voxloom.stream.audio.files import open_audio
from voxloom.stream.audio.reader import Reader
from voxloom.stream.errors import AudioError, StreamError, collecting
from voxloom.stream.gateways.messages import blame
from voxloom.stream.gateways.sessions import Session

MAX_STARTING = 256  # files that have a thread but no stream yet. The server's slots limit the rest.
MAX_SOUNDLESS = 1 << 26  # bytes in a row that give no sound, as when an MP4's index comes last
_TURN = 1 << 14  # samples
_NAME = "the audio"  # in messages

_starting: dict["Upload", None] = {}  # the oldest first


class Upload:
    """The decoders pull their input, so they run in a thread, and read this as a pipe."""

    def __init__(
        self,
        open: Callable[[int], Session],
        count: Callable[[int], None],
        done: Callable[[StreamError | None], None],
        track: int | None,
    ) -> None:
        """`open` is told the rate, and `count` the bytes that join or leave the pipe."""
        self._open, self._count, self._done, self._track = open, count, done, track
        self._loop = asyncio.get_running_loop()
        self._pieces = queue.SimpleQueue[bytes]()
        self._piece, self._soundless, self._ended = b"", 0, False
        self._session: Session | None = None
        self._abandoned: StreamError | None = None  # why
        self._room = threading.Semaphore(0)
        self._thread: threading.Thread | None = None

    def write(self, piece: bytes) -> None:
        if piece:
            self._count(len(piece))
            self._put(piece)

    def end(self) -> None:
        """What has come is still decoded."""
        self._put(b"")

    def abandon(self, error: StreamError) -> None:
        """Nothing more is decoded."""
        self._abandoned = self._abandoned or error
        self._put(b"")
        _starting.pop(self, None)

    def _put(self, piece: bytes) -> None:
        self._pieces.put(piece)
        if self._thread:
            return
        if len(_starting) >= MAX_STARTING:  # Refusing the newest would let idlers keep all out.
            cause = f"the audio has given no sound, and {MAX_STARTING} newer files are waiting"
            next(iter(_starting)).abandon(StreamError("full", cause))
        thread = threading.Thread(target=self._run, name="voxloom-upload", daemon=True)
        thread.start()
        self._thread, _starting[self] = thread, None

    # The thread.

    def read(self, size: int) -> bytes:
        if not (self._piece or self._ended):
            self._piece = self._pieces.get()
            self._ended = not self._piece
            self._call(self._count, -len(self._piece))
        if self._abandoned:
            raise OSError(errno.ECANCELED, str(self._abandoned))
        data, self._piece = self._piece[:size], self._piece[size:]
        self._soundless += len(data)
        if self._soundless > MAX_SOUNDLESS:
            cause = f"{MAX_SOUNDLESS >> 20} MiB of it give no sound: send a format that streams"
            raise OSError(errno.EFBIG, cause)
        return data

    def _run(self) -> None:
        error, warnings, pipe = None, list[str](), cast(IO[bytes], self)
        try:
            with collecting(warnings), open_audio(pipe, name=_NAME, track=self._track) as audio:
                self._call(self._begin, audio.rate)
                for (samples,) in Reader(audio, "mix", live=True).turns(_TURN):
                    self._soundless = 0
                    self._pass_on(warnings)
                    self._call(self._feed, samples.astype("<f4").tobytes())
                    self._room.acquire()
                    if self._abandoned:
                        break
        except AudioError as cause:
            error = StreamError("audio", str(cause))
        except Exception as cause:
            error = blame(cause)
        self._pass_on(warnings)
        self._call(self._finish, error)

    def _pass_on(self, warnings: list[str]) -> None:
        while warnings:
            self._call(self._warn, warnings.pop(0))

    def _call(self, function: Callable[..., None], *arguments: Any) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(function, *arguments)

    # On the loop again.

    def _begin(self, rate: int) -> None:
        _starting.pop(self, None)
        try:
            self._session = None if self._abandoned else self._open(rate)
        except StreamError as error:
            self.abandon(error)

    def _feed(self, audio: bytes) -> None:
        """The thread goes on once this has been taken, since a small file can hold hours."""
        if self._session and not self._abandoned:
            self._session.feed(audio, then=self._room.release)
        else:
            self._room.release()

    def _warn(self, text: str) -> None:
        if self._session and not self._abandoned:
            self._session.warn(text)

    def _finish(self, error: StreamError | None) -> None:
        _starting.pop(self, None)
        while not self._pieces.empty():
            self._count(-len(self._pieces.get()))
        self._done(self._abandoned or error)
