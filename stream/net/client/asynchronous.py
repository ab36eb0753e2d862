"""`Client` for asyncio. Any call may be cancelled, and no result is lost by it."""

import asyncio
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Literal, Self, overload

from numpy.typing import ArrayLike

from voxloom.stream.audio.pairing import Audio, FarEnd
from voxloom.stream.net.client.requests import ClientBase, StreamBase
from voxloom.stream.net.protocol import Listing, Offer
from voxloom.stream.results import Batch, Result


class AsyncStream(StreamBase):
    _client: "AsyncClient"

    async def feed(
        self, audio: Audio, timeout: float | None = 1.0, *, far_end: Audio | None = None
    ) -> None:
        if not (type(audio) is bytes and far_end is None and self._offer_bytes(audio)):
            await self._client._await(self._feed(*self._packet(audio, far_end), timeout))

    async def run(self, audio: Audio, *, far_end: Audio | None = None) -> Result:
        return await self._client._await(self._run_audio(*self._packet(audio, far_end)))

    @overload
    async def finish(self, wait: Literal[True] = True) -> Result: ...
    @overload
    async def finish(self, wait: bool) -> Result | None: ...
    async def finish(self, wait: bool = True) -> Result | None:
        return await self._client._await(self._finish(wait))

    async def flush(self) -> None:
        await self._client._await(self._flush())

    async def configure(self, settings: Mapping[str, object]) -> None:
        await self._client._await(self._configure(settings))

    async def abort(self) -> None:
        await self._client._await(self._abort())

    async def snapshot(self) -> bytes:
        return await self._client._await(self._snapshot())


class AsyncClient(ClientBase):
    """Takes the arguments of `Client`, and has its methods as coroutines."""

    async def describe(self) -> Offer:
        return (await self._await(self._describe()))[0]

    async def status(self) -> list[Listing]:
        return await self._await(self._status())

    async def open(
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
    ) -> AsyncStream:
        opening = self._open(
            id, rate, encoding, snapshot, timeout, settings, want, wait, live, far_end
        )
        return AsyncStream(self, await self._await(opening))

    async def feed_many(
        self,
        ids: Sequence[Hashable],
        audio: Audio,
        sizes: ArrayLike | None = None,
        timeout: float | None = 1.0,
        *,
        far_end: Audio | None = None,
    ) -> None:
        await self._await(self._feed_many(ids, audio, sizes, timeout, far_end))

    async def poll(self, timeout: float | None = 0) -> dict[Hashable, Result]:
        await asyncio.sleep(0)  # A loop of polls that never wait must let other tasks run.
        return await self._await(self._poll(timeout))

    async def poll_batches(self, timeout: float | None = 0) -> list[Batch]:
        await asyncio.sleep(0)
        return await self._await(self._poll_batches(timeout))

    async def close(self) -> None:
        await asyncio.to_thread(self._io.stop)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()
