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
from voxloom.stream.gateways.sessions import Session, blame

MAX_UPLOADS = 256  # at once, since each has a thread
MAX_SOUNDLESS = 1 << 26  # bytes in a row that give no sound, as when an MP4's index comes last
_TURN = 1 << 14  # samples

_threads = threading.BoundedSemaphore(MAX_UPLOADS)


class Upload:
    """The decoders pull their input, so they run in a thread, and read this as a pipe."""

    def __init__(
        self,
        open: Callable[[int], Session],
        count: Callable[[int], None],
        done: Callable[[StreamError | None], None],
    ) -> None:
        """`open` is told the rate, and `count` the bytes that join or leave the pipe."""
        if not _threads.acquire(blocking=False):
            raise StreamError("full", f"the gateway is decoding {MAX_UPLOADS} files, the most")
        self._open, self._count, self._done = open, count, done
        self._loop = asyncio.get_running_loop()
        self._pieces = queue.SimpleQueue[bytes]()
        self._piece, self._soundless, self._ended = b"", 0, False
        self._abandoned = False
        self._room = threading.Semaphore(0)
        threading.Thread(target=self._run, name="voxloom-upload", daemon=True).start()

    def write(self, piece: bytes) -> None:
        if piece:
            self._count(len(piece))
            self._pieces.put(piece)

    def end(self, abandon: bool = False) -> None:
        """What has come is still decoded, unless it is abandoned."""
        self._abandoned |= abandon
        self._pieces.put(b"")

    # The thread.

    def read(self, size: int) -> bytes:
        if not (self._piece or self._ended):
            self._piece = self._pieces.get()
            self._ended = not self._piece
            self._call(self._count, -len(self._piece))
        data, self._piece = self._piece[:size], self._piece[size:]
        self._soundless += len(data)
        if self._soundless > MAX_SOUNDLESS:
            cause = f"{MAX_SOUNDLESS >> 20} MiB of it give no sound: send a format that streams"
            raise OSError(errno.EFBIG, cause)
        return data

    def _run(self) -> None:
        error = None
        try:
            with collecting([]), open_audio(cast(IO[bytes], self), name="the audio") as audio:
                for (samples,) in Reader(audio, "mix", live=True).turns(_TURN):
                    self._soundless = 0
                    self._call(self._feed, samples.astype("<f4").tobytes(), audio.rate)
                    self._room.acquire()
                    if self._abandoned:
                        break
        except AudioError as cause:
            error = StreamError("audio", str(cause))
        except Exception as cause:
            error = blame(cause)
        _threads.release()
        self._call(self._finish, error)

    def _call(self, function: Callable[..., None], *arguments: Any) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(function, *arguments)

    # On the loop again.

    _session: Session | None = None
    _refusal: StreamError | None = None

    def _feed(self, audio: bytes, rate: int) -> None:
        """The thread goes on once this has been taken, since a small file can hold hours."""
        try:
            self._session = self._session or self._open(rate)
        except StreamError as error:
            self._refusal, self._abandoned = error, True
            return self._room.release()
        self._session.feed(audio, then=self._room.release)

    def _finish(self, error: StreamError | None) -> None:
        while not self._pieces.empty():
            self._count(-len(self._pieces.get()))
        self._done(self._refusal or error)
