"""Opus with no container, as WebRTC and chat programs carry it: a packet in each message."""

import numpy as np

from voxloom.stream.errors import StreamError

RATE = 48_000


class Packets:
    def __init__(self, channels: int) -> None:
        import av  # late, as it takes 0.1 s to load

        if channels > 2:
            raise StreamError("audio", "Opus with over two channels needs a container, such as Ogg")
        self._decoder = av.AudioCodecContext.create("opus", "r")
        self._decoder.layout = "mono" if channels == 1 else "stereo"

    def decode(self, packet: bytes) -> bytes:
        """Give its samples as interleaved "f32le"."""
        import av

        try:
            frames = self._decoder.decode(av.Packet(packet))
        except av.FFmpegError:
            raise StreamError("audio", "a message is not one packet of Opus") from None
        return b"".join(np.asarray(frame.to_ndarray().T, "<f4").tobytes() for frame in frames)
