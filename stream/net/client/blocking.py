"""A hub whose streams run on a server."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Literal, Self, TypeVar, cast, overload

from numpy.typing import ArrayLike

from voxloom.stream.audio.pairing import Audio, FarEnd
from voxloom.stream.net.client.requests import ClientBase, Request, StreamBase
from voxloom.stream.net.protocol import Listing, Offer
from voxloom.stream.results import Batch, Result

T = TypeVar("T")


class RemoteStream(StreamBase):
    """One stream of a client, used like one of a hub."""

    _client: "Client"

    def feed(
        self, audio: Audio, timeout: float | None = 1.0, *, far_end: Audio | None = None
    ) -> None:
        """Copy and send bytes in the stream's encoding, or an array of int16 or floats.

        At the buffer's limit, wait `timeout` for a `poll`, then raise without taking the audio.
        `far_end` is what was played meanwhile, and is as long. Left out, it is silence.
        """
        if not (type(audio) is bytes and far_end is None and self._offer_bytes(audio)):
            self._client._run(self._feed(*self._packet(audio, far_end), timeout))

    def run(self, audio: Audio, *, far_end: Audio | None = None) -> Result:
        """Feed, wait until all the stream's audio has run, and take its results, if any."""
        return self._client._run(self._run_audio(*self._packet(audio, far_end)))

    @overload
    def finish(self, wait: Literal[True] = True) -> Result: ...
    @overload
    def finish(self, wait: bool) -> Result | None: ...
    def finish(self, wait: bool = True) -> Result | None:
        """End the stream and free its slot. Returns the rest, or without `wait`, `poll` does."""
        return self._client._run(self._finish(wait))

    def flush(self) -> None:
        """End the utterance at this sample, and keep the stream. A "flushed" follows its events."""
        self._client._run(self._flush())

    def configure(self, settings: Mapping[str, object]) -> None:
        """Change decoder keys for this stream, from the next sample fed."""
        self._client._run(self._configure(settings))

    def abort(self) -> None:
        """Drop the stream with its audio and unread results. It does nothing if that is gone."""
        self._client._run(self._abort())

    def snapshot(self) -> bytes:
        """The stream after all the audio fed so far, whose results still come through `poll`."""
        return self._client._run(self._snapshot())

    def polled_seconds(self) -> float:
        """Internal: how much of the audio has had all its results taken by `poll`."""
        stream = self._machine
        with self._io.lock:
            polled = self._table.offsets(stream.row).polled if stream.row else stream.offset
        return stream.format.seconds(polled, self.rate)


class Client(ClientBase):
    """Runs many streams on a server, and moves them when a worker is lost. It is thread-safe."""

    @property
    def slots(self) -> int:
        """The slots of all the workers that run the model, which other clients share."""
        return self._run(self._describe())[1]

    def describe(self) -> Offer:
        """The server's pipeline: its `name`, native `rates`, whether it makes `audio`, and more."""
        return self._run(self._describe())[0]

    def status(self) -> list[Listing]:
        """The server's workers and their load, as `voxloom status --json` gives them."""
        return self._run(self._status())

    def open(
        self,
        id: Hashable,
        rate: int | None = None,
        encoding: str | None = None,
        snapshot: bytes | None = None,
        timeout: float | None = 0,
        *,
        settings: Mapping[str, object] | None = None,
        want: Iterable[str] | None = None,
        wait: bool = True,
        live: bool | None = None,
        far_end: FarEnd = False,
    ) -> RemoteStream:
        """Start a stream, by default of "s16le" at the pipeline's highest rate, or resume one.

        If the server is full, wait `timeout` for a slot. A refusal is a `StreamError`.
        Without `wait`, the stream can be fed at once, and a refusal comes as its `Result.error`.
        `live` says whether it is a call or a file, which otherwise its pace shows.
        With `far_end`, the stream can be fed what was played too, for an echo canceller.
        """
        opening = self._open(
            id, rate, encoding, snapshot, timeout, settings, want, wait, live, far_end
        )
        return RemoteStream(self, self._run(opening))

    def feed_many(
        self,
        ids: Sequence[Hashable],
        audio: Audio,
        sizes: ArrayLike | None = None,
        timeout: float | None = 1.0,
        *,
        far_end: Audio | None = None,
    ) -> None:
        """Feed a packet to each of `ids`, or raise and feed none. No id may repeat."""
        self._run(self._feed_many(ids, audio, sizes, timeout, far_end))

    def poll(self, timeout: float | None = 0) -> dict[Hashable, Result]:
        """The results that have come. Wait `timeout` for some; None: for ever."""
        return self._run(self._poll(timeout))

    def poll_batches(self, timeout: float | None = 0) -> list[Batch]:
        """Like `poll`, but return the results in arrays, oldest first."""
        return self._run(self._poll_batches(timeout))

    def close(self) -> None:
        """Drop the streams that are still open, and wake any call that waits."""
        self._io.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _run(self, request: Request[T]) -> T:
        self._check_process()
        with self._io.lock:
            try:
                while True:
                    self._io.changed.wait(next(request))
            except StopIteration as end:
                return cast(T, end.value)
            finally:
                request.close()
