"""Synthetic speech."""

import functools
import io
import subprocess

import soundfile
from scipy.signal import resample_poly

from support.sound import program
from voxloom.stream.audio.encodings import as_int16


@functools.cache
def said(text, voice="en-us"):
    """int16 at 16 kHz, by default in a voice that openWakeWord's stock words respond to."""
    command = [program("espeak-ng"), "-v", voice, "-s", "140", "--stdout", text]
    wav = subprocess.run(command, capture_output=True, check=True).stdout
    samples, rate = soundfile.read(io.BytesIO(wav))
    return as_int16(resample_poly(samples, 16000, rate))
