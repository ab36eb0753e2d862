"""Audio as a voice framework hands it over."""

import functools

from support.commands import SPEECH
from voxloom.stream.adapters.silero import read_audio
from voxloom.stream.audio.encodings import as_int16


@functools.cache
def spoken(rate):
    """Four sentences, as int16."""
    return as_int16(read_audio(SPEECH, rate))


def packets(audio, size):
    return [audio[at : at + size].tobytes() for at in range(0, len(audio), size)]
