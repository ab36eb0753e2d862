"""The "warning" events of a stream: what its owner should know, though its results stand."""

from collections.abc import Iterator

from voxloom.stream.decoders.base import Audio, Settings
from voxloom.stream.results import Event


def narrowed(decoder: Settings, native: int, rate: int, stage: str | None) -> Iterator[Event]:
    """State the band that a denoiser keeps, if its stream has a wider one."""
    if isinstance(decoder, Audio) and native < rate and decoder.attenuation_limit_db != 0:
        limit = decoder.attenuation_limit_db
        above = f"is {limit:g} dB quieter" if any(decoder.memories().values()) else "is removed"
        text = (
            f"the denoiser runs at {native / 1000:g} kHz, so it keeps the band up to "
            f"{native / 2000:g} kHz, and what the input has above that {above}"
        )
        yield Event("warning", 0.0, stage=stage, text=text)


def no_far_end(stage: str | None) -> Event:
    text = "it has no far end, so no echo is cancelled: give the audio that was played too"
    return Event("warning", 0.0, stage=stage, text=text)


def at_end(seconds: float, split_sample: bool, saturations: int) -> Iterator[Event]:
    if split_sample:
        yield Event("warning", seconds, text="the audio ends in the middle of a sample")
    if saturations:
        text = f"{saturations:,} values did not fit fixed point: calibrate on audio like this"
        yield Event("warning", seconds, text=text)
