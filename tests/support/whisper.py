"""OpenAI's smallest Whisper."""

import functools

import pytest
import soundfile

from support import data
from support.pipelines import place_weights
from voxloom.stream import Pipeline, WeightsError, catalogue

RATE = 16000


@functools.cache
def manifest():
    data.package("faster_whisper")
    try:
        return catalogue.manifest_of("whisper:tiny")
    except WeightsError as error:
        pytest.skip(f"needs openai/whisper-tiny: {error}")


@functools.cache
def model(threads=1):
    return manifest().recipes[RATE].decoder.load(manifest().locate, threads)


@functools.cache
def pipeline():
    manifest()
    place_weights("silero-vad")
    return Pipeline.load("whisper:tiny")


def clip(name):
    """The samples of a LibriSpeech clip, and its words."""
    folder = data.shared("audio/librispeech")
    lines = dict(x.split(maxsplit=1) for x in (folder / "text").read_text().splitlines())
    return soundfile.read(folder / f"{name}.flac", dtype="float32")[0], lines[name].lower().split()
