"""A file that arrives in chunks, such as a browser's WebM, decoded as it comes."""

import asyncio
import errno
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, cast

from voxloom.stream.audio.files import open_audio
from voxloom.stream.audio.reader import ChannelReader
from voxloom.stream.errors import AudioError, StreamError, collecting
from voxloom.stream.gateways.sessions import Session, as_stream_error

MAX_STARTING = 256  # files that have a thread but no stream yet. The server's slots limit the rest.
MAX_SOUNDLESS = 1 << 26  # bytes in a row that give no sound, as when an MP4's index comes last
_BLOCK = 1 << 14  # samples decoded at a time

_starting: dict["Upload", None] = {}  # the oldest first


class Upload:
    """The decoders pull their input, so they run in a thread, and read this as a pipe."""

    def __init__(
        self,
        open: Callable[[int, str], Session],
        count: Callable[[int], None],
        done: Callable[[StreamError | None], None],
        track: int | None,
    ) -> None:
        """`open` takes a rate and encoding, and `count` the bytes that join or leave the pipe."""
        self._open, self._count, self._done, self._track = open, count, done, track
        self._loop = asyncio.get_running_loop()
        self._chunks = queue.SimpleQueue[bytes]()
        self._chunk, self._soundless, self._ended = b"", 0, False
        self._session: Session | None = None
        self._error: StreamError | None = None  # why it was aborted
        self._fed = threading.Semaphore(0)
        self._thread: threading.Thread | None = None

    def write(self, chunk: bytes) -> None:
        if chunk:
            self._count(len(chunk))
            self._put(chunk)

    def end(self) -> None:
        """End the file. What has come is still decoded."""
        self._put(b"")

    def abort(self, error: StreamError) -> None:
        """Stop decoding at once."""
        self._error = self._error or error
        self._put(b"")
        _starting.pop(self, None)

    def _put(self, chunk: bytes) -> None:
        self._chunks.put(chunk)
        if self._thread:
            return
        if len(_starting) >= MAX_STARTING:  # Refusing the newest would let idlers keep all out.
            cause = f"the audio has given no sound, and {MAX_STARTING} newer files are waiting"
            next(iter(_starting)).abort(StreamError("full", cause))
        thread = threading.Thread(target=self._run, name="voxloom-upload", daemon=True)
        thread.start()
        self._thread, _starting[self] = thread, None

    # These run in the thread.

    def read(self, size: int) -> bytes:
        if not (self._chunk or self._ended):
            self._chunk = self._chunks.get()
            self._ended = not self._chunk
            self._call(self._count, -len(self._chunk))
        if self._error:
            raise OSError(errno.ECANCELED, str(self._error))
        data, self._chunk = self._chunk[:size], self._chunk[size:]
        self._soundless += len(data)
        if self._soundless > MAX_SOUNDLESS:
            cause = f"{MAX_SOUNDLESS >> 20} MiB of it give no sound: send a format that streams"
            raise OSError(errno.EFBIG, cause)
        return data

    def _run(self) -> None:
        error, warnings, pipe, track = None, list[str](), cast(IO[bytes], self), self._track
        try:
            with collecting(warnings), open_audio(pipe, name="the audio", track=track) as audio:
                self._call(self._begin, audio.rate)
                for (samples,) in ChannelReader(audio, "mix", live=True).chunks(_BLOCK):
                    self._soundless = 0
                    self._send_warnings(warnings)
                    self._call(self._feed, samples.astype("<f4").tobytes())
                    self._fed.acquire()
                    if self._error:
                        break
        except AudioError as cause:
            error = StreamError("audio", str(cause))
        except Exception as cause:
            error = as_stream_error(cause)
        self._send_warnings(warnings)
        self._call(self._finish, error)

    def _send_warnings(self, warnings: list[str]) -> None:
        while warnings:
            self._call(self._warn, warnings.pop(0))

    def _call(self, function: Callable[..., None], *arguments: Any) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(function, *arguments)

    # The thread has the event loop run these.

    def _begin(self, rate: int) -> None:
        _starting.pop(self, None)
        try:
            self._session = None if self._error else self._open(rate, "f32le")
        except StreamError as error:
            self.abort(error)

    def _feed(self, audio: bytes) -> None:
        """The thread goes on once this has been taken, since a small file can hold hours."""
        if self._session and not self._error:
            self._session.feed(audio, then=self._fed.release)
        else:
            self._fed.release()

    def _warn(self, text: str) -> None:
        if self._session and not self._error:
            self._session.warn(text)

    def _finish(self, error: StreamError | None) -> None:
        _starting.pop(self, None)
        while not self._chunks.empty():
            self._count(-len(self._chunks.get()))
        self._done(self._error or error)
