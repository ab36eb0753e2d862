"""What a `Hub` and a `Client` both do, for code that takes either."""

from collections.abc import AsyncIterator, Hashable, Iterable, Mapping, Sequence
from typing import Literal, Protocol, Self, overload

from numpy.typing import ArrayLike

from voxloom.stream.audio.pairing import Audio, FarEnd
from voxloom.stream.results import Batch, Event, Result


class StreamLike(Protocol):
    @property
    def id(self) -> Hashable: ...
    @property
    def rate(self) -> int: ...
    @property
    def encoding(self) -> str: ...

    @property
    def offset(self) -> int:
        """The bytes fed, an array's samples as if encoded."""

    def feed(
        self, audio: Audio, timeout: float | None = 1.0, *, far_end: Audio | None = None
    ) -> None:
        """Copy and queue bytes in the stream's encoding, or an array of int16 or floats.

        At the buffer's limit, wait `timeout` for a `poll`, then raise without taking the audio.
        `far_end` is what was played meanwhile, and is as long. Left out, it is silence.
        """

    def run(self, audio: Audio, *, far_end: Audio | None = None) -> Result:
        """Feed, wait until all the stream's audio has run, and take its result, even if empty."""

    @overload
    def finish(self, wait: Literal[True] = True) -> Result: ...
    @overload
    def finish(self, wait: bool) -> Result | None: ...
    def finish(self, wait: bool = True) -> Result | None:
        """End the stream and free its slot. Returns the rest, or without `wait`, `poll` does."""

    def flush(self) -> None:
        """End the utterance at this sample, and keep the stream. A "flushed" follows its events."""

    def configure(self, settings: Mapping[str, object]) -> None:
        """Change decoder keys for this stream, from the next sample fed."""

    def abort(self) -> None:
        """Drop the stream with its audio and unread results. It does nothing if that is gone."""

    def snapshot(self) -> bytes:
        """Save the stream after all the audio fed so far. Its results still come by `poll`."""

    def __aiter__(self) -> AsyncIterator[Event]:
        """Give its events as they come, in place of `poll`, until it has ended."""


class HubLike(Protocol):
    @property
    def slots(self) -> int: ...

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
    ) -> StreamLike:
        """Start a stream, by default of "s16le" at the pipeline's highest rate, or resume one.

        If no slot is free, wait `timeout` for one. A refusal is a `StreamError`.
        `settings` are decoder keys, and `want` has some of scores, events, audio and utterances.
        Without `wait`, it returns at once, and a server's refusal comes later as `Result.error`.
        `live` says whether it is a call or a file.
        With `far_end`, the stream can be fed what was played too, for an echo canceller.
        """

    def feed_many(
        self,
        ids: Sequence[Hashable],
        audio: Audio,
        sizes: ArrayLike | None = None,
        timeout: float | None = 1.0,
        *,
        far_end: Audio | None = None,
    ) -> None:
        """Feed a packet to each of `ids`, or raise and feed none. No id may repeat.

        The packets follow one another in `audio`, or are the rows of an array. `sizes` counts
        each one's bytes, or an array's elements; without it, they are all of one size.
        """

    def poll(self, timeout: float | None = 0) -> dict[Hashable, Result]:
        """Take the results, by stream. Wait `timeout` for some; None: for ever."""

    def poll_batches(self, timeout: float | None = 0) -> list[Batch]:
        """Take the same results in arrays, oldest first, with no object made for each stream."""

    def close(self) -> None:
        """Drop the streams that are still open, and wake any call that waits."""

    def __enter__(self) -> Self: ...
    def __exit__(self, *error: object) -> None: ...
