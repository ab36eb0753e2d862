"""Live audio from PortAudio, on a clock that stays right when samples are lost."""

import queue
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from voxloom.stream import extras
from voxloom.stream.audio.sources import AudioFile, Samples
from voxloom.stream.errors import AudioError, warn

QUEUE_SECONDS = 10.0  # of audio that waits for a slow consumer; what comes after is lost
SILENT_SECONDS = 15  # with nothing from the device, after which it counts as gone
_BLOCK_SECONDS = 0.02
_DEVICE_SECONDS = 0.2  # asked of the device's own buffer, which covers pauses of the interpreter


class Device(NamedTuple):
    number: int
    name: str
    system: str  # ALSA, Core Audio, ...
    channels: int
    rate: int
    default: bool


class _Capture(NamedTuple):
    start: int  # frames since the recording began, those that were lost included
    samples: Samples
    overran: bool  # whether the device lost audio just before these


def _portaudio() -> Any:
    try:
        import sounddevice
    except ImportError as error:
        raise AudioError(
            f"the microphone needs sounddevice; {extras.advice('microphone')}"
        ) from error
    except OSError as error:
        raise AudioError(
            "the microphone needs the PortAudio library: apt install libportaudio2 "
            "(Debian, Ubuntu), dnf install portaudio (Fedora) or brew install portaudio (macOS)"
        ) from error
    except Exception as error:  # The import starts PortAudio, whose error class is out of reach.
        raise AudioError(f"PortAudio did not start; is the sound server up? {error}") from error
    return sounddevice


def devices() -> list[Device]:
    """Lists the devices that can record, and raises AudioError if there is none."""
    portaudio = _portaudio()
    found = [
        Device(
            index,
            info["name"],
            portaudio.query_hostapis(info["hostapi"])["name"],
            info["max_input_channels"],
            round(info["default_samplerate"]),
            index == portaudio.default.device[0],
        )
        for index, info in enumerate(portaudio.query_devices())
        if info["max_input_channels"]
    ]
    if not found:
        raise AudioError(
            "no microphone found: connect one and check that this user may record (in a "
            "container, pass in /dev/snd or the sound server), or pipe audio to `voxloom score -`"
        )
    return found


def find_device(wanted: str | None = None) -> Device:
    """Finds the device with this number, name or part of a name, or else the default one."""
    known = devices()
    if wanted is None:
        return next((device for device in known if device.default), known[0])
    matches = [device for device in known if wanted in (str(device.number), device.name)]
    if not matches and not wanted.isdecimal():
        matches = [device for device in known if wanted.casefold() in device.name.casefold()]
    if len(matches) == 1:
        return matches[0]
    choices = ", ".join(f"{device.number} ({device.name})" for device in matches or known)
    problem = "several microphones match" if matches else "no microphone matches"
    raise AudioError(f"{problem} {wanted!r}: choose from {choices}")


class Microphone:
    """Records from entering the context until `stop`.

    It takes the first of `rates` that the device offers, or else the device's own, and at least
    `channels` channels. Lost audio is replaced by as much silence, so that later times stay true.
    """

    def __init__(self, device: Device, rates: Sequence[int], channels: int = 1) -> None:
        self.name = device.name
        self.lost = 0  # frames
        self.gaps = 0
        self._portaudio = _portaudio()
        self._queue = queue.SimpleQueue[_Capture]()
        # Each counter has one writer, so the callback never waits for a lock.
        self._position = self._queued = self._taken = 0
        self._due: float | None = None  # when the next block should have been captured
        self._stopped = self._gone = False
        self._stream, self.rate, self.channels = self._open(device, rates, channels)

    def audio(self) -> AudioFile:
        return AudioFile(self.name, self.rate, self.channels, lambda _: self.blocks())

    def _open(self, device: Device, rates: Sequence[int], least: int) -> tuple[Any, int, int]:
        cause: object = f"it has only {device.channels} channels"
        counts = sorted(n for n in {least, 2, device.channels} if least <= n <= device.channels)
        for rate in dict.fromkeys([*rates, device.rate, 48000, 44100]):
            for channels in counts:
                try:
                    stream = self._portaudio.InputStream(
                        device=device.number,
                        samplerate=rate,
                        channels=channels,
                        dtype="float32",
                        blocksize=round(rate * _BLOCK_SECONDS),
                        latency=_DEVICE_SECONDS,
                        callback=self._capture,
                    )
                except self._portaudio.PortAudioError as error:
                    cause = error
                else:
                    return stream, rate, channels
        raise self._refusal(cause)

    def _refusal(self, cause: object) -> AudioError:
        advice = "close whatever else is using it, or choose another device"
        return AudioError(f"{self.name}: cannot record: {cause}; {advice}")

    def _capture(self, samples: Samples, frames: int, times: Any, status: Any) -> None:
        """Queues a block. PortAudio calls this from its own thread."""
        # An overrun does not say how much it lost, so that is read off the clock.
        now = times.inputBufferAdcTime or time.monotonic()
        overran = bool(status.input_overflow)
        if overran and self._due is not None:
            self._position += max(0, round((now - self._due) * self.rate))
        self._due = now + frames / self.rate
        if self._queued - self._taken + frames <= QUEUE_SECONDS * self.rate:
            self._queued += frames
            self._queue.put(_Capture(self._position, samples.copy(), overran))
        self._position += frames

    def blocks(self) -> Iterator[Samples]:
        """Yields the device's own blocks. After `stop`, they end with what was already captured."""
        position = 0
        for start, samples, overran in self._captures():
            self._taken += len(samples)
            if overran or start > position:
                yield from self._fill(position, start)
            yield samples
            position = start + len(samples)
        if self._position > position:
            yield from self._fill(position, self._position)
        if self._gone:
            raise AudioError(f"{self.name}: the device stopped after {position / self.rate:.1f} s")

    def _captures(self) -> Iterator[_Capture]:
        waits = 0
        while not self._stopped and self._stream.active and waits < SILENT_SECONDS * 10:
            try:
                yield self._queue.get(timeout=0.1)
                waits = 0
            except queue.Empty:
                waits += 1
        self._gone = not self._stopped
        self._stream.stop()
        while not self._queue.empty():
            yield self._queue.get()

    def _fill(self, start: int, end: int) -> Iterator[Samples]:
        self.lost += end - start
        self.gaps += 1
        warn(
            f"{self.name}: {(end - start) / self.rate:.3f} s of audio lost at "
            f"{start / self.rate:.3f} s, as it was not read in time; silence takes its place"
        )
        for left in range(end - start, 0, -self.rate):
            yield np.zeros((min(left, self.rate), self.channels), np.float32)

    def stop(self) -> None:
        """Ends the recording. A signal handler or another thread may call this."""
        self._stopped = True

    def __enter__(self) -> Self:
        try:
            self._stream.start()
        except self._portaudio.PortAudioError as error:
            self._stream.close()
            raise self._refusal(error) from error
        return self

    def __exit__(self, *exception: object) -> None:
        self._stream.close()
