"""One stream of a hub, as its owner holds it."""

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Literal, overload

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.engine.structs import ENCODED, FLOATS
from voxloom.stream.audio import pairing
from voxloom.stream.audio.packets import Packets, as_packet
from voxloom.stream.audio.pairing import Audio, FarEnd
from voxloom.stream.results import Result
from voxloom.stream.runtime.inbox import packet_record
from voxloom.stream.runtime.iteration import EventIterator, Waiter

if TYPE_CHECKING:
    from voxloom.stream.runtime.hub import Hub


class Stream(EventIterator):
    def __init__(self, hub: "Hub", id: Hashable, slot: int, far_end: FarEnd) -> None:
        sources = hub._input.sources
        self._hub, self._slot, self._format = hub, slot, sources.formats[slot]
        self.id, self.rate, self.encoding = id, sources.rates.item(slot), self._format.encoding
        # These view its entries in the hub's arrays until it finishes, and are quicker than NumPy.
        self._fed, self._unchecked = (
            x[slot : slot + 1].data for x in (sources.fed, hub._unchecked)
        )
        self._inbox, self._finished = hub._input.inbox, False
        self._pairing = pairing.pairing_for(id, far_end, self._format, self.rate, self.offset)

    @property
    def offset(self) -> int:
        """The bytes fed, an array's samples as if encoded."""
        return self._fed[0]

    def feed(
        self, audio: Audio, timeout: float | None = 1.0, *, far_end: Audio | None = None
    ) -> None:
        """Copy and queue bytes in the stream's encoding, or an array of int16 or floats.

        At the buffer's limit, wait `timeout` for a `poll`, then raise without taking the audio.
        `far_end` is what was played meanwhile, and is as long. Left out, it is silence.
        """
        floats, format, paired = False, self._format, self._pairing
        if paired:
            audio, floats = paired.join(audio, far_end)
        elif far_end is not None:
            raise pairing.unpaired(self.id)
        elif type(audio) is not bytes:
            audio, floats = as_packet(audio, format)
        inbox, fed, size = self._inbox, self._fed, len(audio)
        advance = format.advance(size, True) if floats else size
        with inbox.lock:  # This is `Inbox.put` written out: a call costs a twentieth of a step.
            offset = fed[0] + advance
            if offset > self._unchecked[0] or (floats and offset % format.width):
                packets = Packets([self.id], audio, np.array([size]), floats)
                self._hub._admit(self._own_slot, packets, timeout)
                offset = fed[0] + advance
            inbox.packets += packet_record(self._slot, size, FLOATS if floats else ENCODED)
            inbox.audio += audio
            fed[0] = offset
            if paired:
                paired.commit()
            if self._hub._waiting:
                self._hub._changed.notify_all()

    def run(self, audio: Audio, *, far_end: Audio | None = None) -> Result:
        """Feed, wait until all the stream's audio has run, and take its result, even if empty."""
        self.feed(audio, far_end=far_end)
        return self._hub._caught_up(self._hub._run, self)

    @overload
    def finish(self, wait: Literal[True] = True) -> Result: ...
    @overload
    def finish(self, wait: bool) -> Result | None: ...
    def finish(self, wait: bool = True) -> Result | None:
        """End the stream and free its slot. Returns the rest, or without `wait`, `poll` does."""
        return self._hub._finish(self, wait)

    def flush(self) -> None:
        """End the utterance at this sample, and keep the stream. A "flushed" follows its events."""
        self._hub._work(self._hub._flush, self)

    def configure(self, settings: Mapping[str, object]) -> None:
        """Change decoder keys for this stream, from the next sample fed."""
        self._hub._work(lambda _: self._hub._configure(self, settings), None)

    def abort(self) -> None:
        """Drop the stream with its audio and unread results. It does nothing if that is gone."""
        self._hub._work(self._hub._abort, self)

    def snapshot(self) -> bytes:
        """Save the stream after all the audio fed so far. Its results still come by `poll`."""
        return self._hub._caught_up(self._hub._snapshot, self)

    def __repr__(self) -> str:
        return f"Stream({self.id!r}, rate={self.rate}, encoding={self.encoding!r})"

    def _own_slot(self) -> Array:
        self._hub._check(self)
        return np.array([self._slot])

    async def _take_result(self) -> bool:
        hub, waiter = self._hub, Waiter()
        with hub._feeding:
            hub._waiting += 1
            hub._changed.listeners.add(waiter.wake)
            if hub._has_work_for(self):
                waiter.wake()  # It waits even so, which lets other tasks run between steps.
        try:
            await waiter.wait()
        finally:
            with hub._feeding:
                hub._waiting -= 1
                hub._changed.listeners.discard(waiter.wake)
        return not hub._has_work_for(self) or hub._work(hub._iterate, self)
