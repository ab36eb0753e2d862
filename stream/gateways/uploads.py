"""A file that arrives in chunks, such as a browser's WebM, and the protocols that take one."""

import asyncio
import errno
import queue
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import IO, Any, ClassVar, cast

from voxloom.stream.audio.files import RawFormat, open_audio
from voxloom.stream.audio.reader import Channel, ChannelReader
from voxloom.stream.audio.sources import AudioFile, Samples
from voxloom.stream.errors import AudioError, StreamError, collecting
from voxloom.stream.gateways.handlers import Handler, Peer
from voxloom.stream.gateways.sessions import ClientPool, Session, as_stream_error
from voxloom.stream.texts import printable

MAX_STARTING = 256  # files that have a thread but no stream yet. The server's slots limit the rest.
MAX_STORED = 4  # times the largest file, in all temporary files together
_FREE = 1 << 22  # bytes that a file may keep whatever others do, so that live calls always begin
_BLOCK = 1 << 14  # samples decoded at a time
_NAME = 200  # characters at the end of a file's name


class FileHandler(Handler):
    """A protocol whose audio may be a file. It ends only once that has been decoded."""

    def __init__(self, pool: ClientPool, peer: Peer, max_upload: int) -> None:
        super().__init__(pool, peer)
        self.max_upload = max_upload
        self.upload: Upload | None = None

    # Its upload calls these.

    def on_file(self, audio: AudioFile, streams: int) -> Sequence[Session]:
        """Open so many sessions of "f32le", now that the file's rate is known."""
        raise NotImplementedError

    def on_samples(self, samples: Samples) -> None:
        """Each session has been fed its row of these."""

    def on_flush(self) -> None:
        """The decoder has reached a flush. It may still need more bytes to open the file."""

    def on_decoded(self, error: StreamError | None) -> None:
        """A close that came while the file was being decoded has waited for this."""
        self.upload, self.closing = None, False
        self.close(error)

    def on_error(self, session: Session, error: StreamError) -> None:
        if self.upload:
            self.upload.abort(error)
        self.close(error)

    def abort(self, error: StreamError) -> None:
        if self.upload:
            self.upload.abort(error)
        super().abort(error)

    def _finish_sessions(self) -> None:
        if self.upload:
            self.upload.end()
        else:
            super()._finish_sessions()

    def _close_if_done(self) -> None:
        if not self.upload:
            super()._close_if_done()


class Upload:
    """The decoders pull their input, so they run in a thread, and read this as a pipe."""

    _starting: ClassVar[dict["Upload", None]] = {}  # the oldest first
    _all_stored = 0  # bytes

    def __init__(
        self,
        handler: FileHandler,
        name: str = "",
        *,
        raw: RawFormat | None = None,
        track: int | None = None,
        channel: Channel = "mix",
        whole: bool = False,
    ) -> None:
        """With `whole`, it goes to a temporary file, and is decoded once it has ended."""
        self.name = printable(name[-_NAME:]) or "the audio"  # Its suffix may tell the format.
        self.taken = 0  # bytes
        self._handler, self._loop = handler, asyncio.get_running_loop()
        self._raw, self._track, self._channel, self._whole = raw, track, channel, whole
        self._queue = queue.SimpleQueue[bytes | None]()  # None is a flush, and b"" the end.
        self._chunk, self._ended = b"", False
        self._soundless = self._stored = 0  # bytes since the last sound, and the most of those
        self._sessions: Sequence[Session] = ()
        self._error: StreamError | None = None  # why it was aborted
        self._fed = threading.Semaphore(0)
        self._thread: threading.Thread | None = None

    def write(self, chunk: bytes) -> None:
        if chunk and not self._error:
            self._put(chunk)

    def flush(self) -> None:
        """Call `on_flush` once its sessions have all the samples that its bytes so far give."""
        self._put(None)

    def end(self) -> None:
        """End the file. What has come is still decoded."""
        self._put(b"")

    def abort(self, error: StreamError) -> None:
        """Stop decoding at once."""
        self._error = self._error or error
        self._put(b"")
        self._starting.pop(self, None)

    def _put(self, chunk: bytes | None) -> None:
        self._queue.put(chunk)
        self._handler.add_queued(_cost(chunk))
        if self._thread:
            return
        # Refusing the newest would let idlers keep all out.
        if len(self._starting) >= MAX_STARTING:
            cause = f"the audio has given no sound, and {MAX_STARTING} newer files are waiting"
            next(iter(self._starting)).abort(StreamError("full", cause))
        thread = threading.Thread(target=self._run, name="voxloom-upload", daemon=True)
        thread.start()
        self._thread, self._starting[self] = thread, None

    # These run in the thread.

    def read(self, size: int) -> bytes:
        while not (self._chunk or self._ended):
            chunk = self._queue.get()
            self._chunk, self._ended = chunk or b"", chunk == b""
            self._call(self._count, chunk)
            if chunk is None:
                self._call(self._flush)
        if self._error:
            raise OSError(errno.ECANCELED, str(self._error))
        data, self._chunk = self._chunk[:size], self._chunk[size:]
        return data

    def _run(self) -> None:
        error, warnings = None, list[str]()
        try:
            with collecting(warnings), ExitStack() as resources:
                file = self._spooled(resources) if self._whole else cast(IO[bytes], self)
                with open_audio(file, self._raw, track=self._track) as audio:
                    self._decode(audio, warnings)
        except AudioError as cause:
            error = StreamError("audio", str(cause))
        except OSError as cause:
            error = StreamError("full", f"the gateway cannot store the file: {cause.strerror}")
        except Exception as cause:
            error = as_stream_error(cause)
        self._send_warnings(warnings)
        self._call(self._finish, error)

    def _spooled(self, resources: ExitStack) -> IO[bytes]:
        file = resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        file.writelines(iter(lambda: self.read(1 << 20), b""))
        file.seek(0)
        cast(Any, file).raw.name = self.name
        return file

    def _decode(self, audio: AudioFile, warnings: list[str]) -> None:
        reader = ChannelReader(audio, self._channel, live=not self._whole)
        self._call(self._begin, audio, reader.streams)
        self._fed.acquire()
        for samples in reader.chunks(_BLOCK) if self._sessions else ():
            self._send_warnings(warnings)
            self._call(self._feed, samples)
            for _ in samples:
                self._fed.acquire()
            if self._error:
                break

    def _send_warnings(self, warnings: list[str]) -> None:
        while warnings:
            self._call(self._warn, warnings.pop(0))

    def _call(self, function: Callable[..., None], *arguments: Any) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(function, *arguments)

    # The thread has the event loop run these.

    def _count(self, chunk: bytes | None) -> None:
        """Bytes that give no sound yet, as when an MP4's index comes last, are kept on disk."""
        self._handler.add_queued(-_cost(chunk))
        self.taken += len(chunk or b"")
        self._soundless += len(chunk or b"")
        if self._soundless > self._stored:
            Upload._all_stored += self._soundless - self._stored
            self._stored, limit = self._soundless, self._handler.max_upload
            if self._stored > limit:
                self.abort(_too_large(limit))
            elif self._all_stored > MAX_STORED * limit and self._stored > _FREE:
                self.abort(StreamError("full", "the gateway has no room for another file"))

    def _begin(self, audio: AudioFile, streams: int) -> None:
        self._starting.pop(self, None)
        try:
            self._sessions = () if self._error else self._handler.on_file(audio, streams)
        except Exception as error:
            self.abort(as_stream_error(error))
        self._fed.release()

    def _feed(self, samples: Samples) -> None:
        """The thread goes on once these have been taken, since a small file can hold hours."""
        self._soundless = 0
        if self._error:
            return self._fed.release(len(samples))
        for session, row in zip(self._sessions, samples, strict=True):
            session.feed(row.astype("<f4").tobytes(), then=self._fed.release)
        self._handler.on_samples(samples)

    def _flush(self) -> None:
        if not self._error:
            self._handler.on_flush()

    def _warn(self, text: str) -> None:
        if self._sessions and not self._error:
            self._sessions[0].warn(text)

    def _finish(self, error: StreamError | None) -> None:
        self._starting.pop(self, None)
        Upload._all_stored -= self._stored
        while not self._queue.empty():
            self._handler.add_queued(-_cost(self._queue.get()))
        self._handler.on_decoded(self._error or error)


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise _too_large(limit)


def _too_large(limit: int) -> StreamError:
    return StreamError(
        "size", f"a file may take {limit >> 20:,} MiB, by the gateway's --max-upload"
    )


def _cost(chunk: bytes | None) -> int:
    """Count what waits in the pipe, as bytes."""
    return _BLOCK if chunk is None else len(chunk)
