"""Joining a microphone's packets and its far end's, as the two channels of one stream."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from voxloom.stream.audio import mistakes
from voxloom.stream.audio.encodings import ENCODINGS, Bytes
from voxloom.stream.audio.packets import Packets, as_packet, as_packets
from voxloom.stream.audio.sample_format import SampleFormat
from voxloom.stream.errors import AudioError

FarEnd = bool | Literal["interleaved"]  # The last is for packets that have both channels already.
Audio = Bytes | ArrayLike

_WORDS = {width: np.dtype(f"u{width}") for width in (1, 2, 4)}
_FLOAT, _INT16 = np.dtype("<f4"), np.dtype("<i2")


class Pairing:
    """One stream has one, which holds the first bytes of a sample that is split between packets."""

    def __init__(self, id: Hashable, encoding: str, rate: int, is_new: bool) -> None:
        self.format = SampleFormat.of(encoding)
        self.rest = self._far_rest = b""
        self._rests_after = b"", b""
        self._id, self._rate, self._is_new = id, rate, is_new

    def join(self, microphone: Audio, far_end: Audio | None) -> tuple[bytes, bool]:
        """Give a packet of both, and say whether that is float32. `commit` once it is taken."""
        near, floats = self._packet(microphone)
        far, far_floats = (None, floats) if far_end is None else self._packet(far_end)
        if far is not None and floats != far_floats:
            near, far, floats = self._floats(near, floats), self._floats(far, far_floats), True
        return self.join_bytes(near, far, floats), floats

    def join_bytes(self, near: bytes, far: bytes | None, floats: bool) -> bytes:
        encoding = ENCODINGS["f32le" if floats else self.format.encoding]
        width = encoding.width
        if far is None:
            far = encoding.silence * len(near)
        elif len(far) != len(near):
            raise AudioError(
                f"stream {self._id!r} was fed {len(near) / width:.12g} samples of the microphone "
                f"and {len(far) / width:.12g} of the far end: they must be as long as each other"
            )
        if self._is_new and near:
            if not floats:
                self._check_start(near, far)
            self._is_new = False
        self._rests_after = b"", b""
        if self.rest or len(near) % width:
            if floats:
                raise self._split()
            near, far = self.rest + near, self._far_rest + far
            whole = self.format.floor(len(near))
            near, far, self._rests_after = near[:whole], far[:whole], (near[whole:], far[whole:])
        kind = _WORDS[width]
        both = np.empty(2 * len(near) // width, kind)
        both[::2], both[1::2] = np.frombuffer(near, kind), np.frombuffer(far, kind)
        return both.tobytes()

    def commit(self) -> None:
        self.rest, self._far_rest = self._rests_after

    @property
    def is_plain(self) -> bool:
        """Whether its next packet needs only to be interleaved."""
        return not (self.rest or self._is_new)

    def _packet(self, audio: Audio) -> tuple[bytes, bool]:
        if type(audio) is bytes:
            return audio, False
        if type(audio) is np.ndarray and audio.ndim == 1 and not self.rest:
            if audio.dtype == _FLOAT:
                return audio.tobytes(), True
            if audio.dtype == _INT16 and self.format.encoding == "s16le":
                return audio.tobytes(), False  # half as much to keep and send
        return as_packet(audio, self.format)

    def _floats(self, data: bytes, floats: bool) -> bytes:
        if not floats and self.format.spare(len(data)):
            raise self._split()
        return data if floats else ENCODINGS[self.format.encoding].decode(data).tobytes()

    def _check_start(self, near: bytes, far: bytes) -> None:
        """Look for a file's header now, as it cannot be seen between the other channel's bytes."""
        try:
            for head in near, far:
                mistakes.check_start(head[: mistakes.HEAD], self._rate, self.format.encoding)
        except AudioError as error:
            raise AudioError(f"stream {self._id!r}: {error}") from None

    def _split(self) -> AudioError:
        return AudioError(f"stream {self._id!r} is part way through a sample's bytes")


def pairing_for(
    id: Hashable, far_end: FarEnd, format: SampleFormat, rate: int, offset: int
) -> Pairing | None:
    """Give what a stream that has just been opened needs, if its channels are fed apart."""
    apart = format.channels > 1 and far_end != "interleaved"
    return Pairing(id, format.encoding, rate, is_new=not offset) if apart else None


def checked_far_end(far_end: object) -> bool:
    if not isinstance(far_end, int | np.bool_ | str) or far_end not in (False, True, "interleaved"):
        raise TypeError('far_end must be True, False or "interleaved": its audio goes to feed()')
    return bool(far_end)


def unpaired(id: Hashable) -> AudioError:
    return AudioError(f"stream {id!r} was fed a far end, but is not open with far_end=True")


def as_pairs(
    pairings: Mapping[Hashable, Pairing],
    ids: Sequence[Hashable],
    audio: Audio,
    far_end: Audio | None,
    sizes: ArrayLike | None,
) -> tuple[Packets, list[Pairing]]:
    """Check and copy the arguments of `feed_many`. Also lists the pairings to `commit`."""
    near = as_packets(ids, audio, sizes)
    if far_end is None and (not pairings or pairings.keys().isdisjoint(ids)):
        return near, []
    own, far = [*map(pairings.get, ids)], None
    if far_end is not None:
        if None in own:
            raise unpaired(ids[own.index(None)])
        other = as_packets(ids, far_end, sizes)
        if (len(far := other.data), other.floats) != (len(near.data), near.floats):
            raise AudioError("the far end must be like the audio: as long, and bytes or an array")

    # Streams that are alike are joined all at once, as if they were one.
    formats = {each.format.encoding if each and each.is_plain else None for each in own}
    first = own[0] if len(formats) == 1 and None not in formats else None
    if first and (near.floats or not (near.sizes % first.format.width).any()):
        data = first.join_bytes(near.data, far, near.floats)
        return Packets(ids, data, 2 * near.sizes, near.floats), []
    parts = []
    for each, size, end in zip(own, near.sizes.tolist(), near.sizes.cumsum().tolist(), strict=True):
        data = near.data[end - size : end]
        if each:
            data = each.join_bytes(data, far and far[end - size : end], near.floats)
        parts.append(data)
    lengths = np.array([*map(len, parts)], np.int64)
    return Packets(ids, b"".join(parts), lengths, near.floats), [*filter(None, own)]
