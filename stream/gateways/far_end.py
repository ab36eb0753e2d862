"""Joining a call's two tracks, which come apart and have gaps, as a microphone and its far end."""

from voxloom.stream.audio.encodings import ENCODINGS
from voxloom.stream.gateways.sessions import Session

_SILENCE = ENCODINGS["mulaw"].silence
_WAIT = 0.1  # seconds for which the microphone waits for its far end, which then counts as silent
_KEPT = 30  # seconds of the far end, at most, that wait for the microphone


def interleaved(microphone: bytes, far_end: bytes) -> bytes:
    """Join two tracks of mu-law. A far end that is shorter ends in silence."""
    both = bytearray(2 * len(microphone))
    both[::2], both[1::2] = microphone, far_end.ljust(len(microphone), _SILENCE)
    return bytes(both)


class TrackJoiner:
    """Feeds both to a session of interleaved mu-law, in which a sample of a track is a byte."""

    def __init__(self, session: Session) -> None:
        self._session, self._rate = session, session.rate
        self._microphone, self._far_end = bytearray(), bytearray()
        self._far_start = 0  # the sample with which `_far_end` begins

    def hear(self, gap: int, audio: bytes) -> None:
        """Take the microphone's next packet, which follows so many samples of silence."""
        if (long := gap - self._rate) > 0:  # What was played before its last second has no echo.
            self.release()
            self._session.pad(2 * long)
        self._microphone += _SILENCE * min(gap, self._rate) + audio
        self.release(_WAIT)

    def play(self, gap: int, audio: bytes) -> None:
        """Take the far end's next packet, likewise."""
        kept, end = _KEPT * self._rate, self._far_start + len(self._far_end) + gap + len(audio)
        self._far_end += _SILENCE * min(gap, kept) + audio
        del self._far_end[:-kept]
        self._far_start = end - len(self._far_end)
        self.release(_WAIT)

    def release(self, wait: float = 0) -> None:
        """Feed the microphone as far as the far end has come, or up to its last `wait` seconds."""
        waiting, start = len(self._microphone), self._session.offset // 2 - self._far_start
        count = max(min(len(self._far_end) - start, waiting), waiting - round(wait * self._rate))
        if count > 0:
            used = max(start + count, 0)
            played = _SILENCE * min(-start, count) + self._far_end[max(start, 0) : used]
            self._session.feed(interleaved(bytes(self._microphone[:count]), played))
            self._far_start += min(used, len(self._far_end))
            del self._microphone[:count], self._far_end[:used]
