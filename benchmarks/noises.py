"""Sounds that are no speech, on which a recogniser must give no words."""

from collections.abc import Callable, Iterable

import numpy as np

from voxloom.engine.graph.cells import Array

RATE = 16000


def noises(seconds: float, seed: int = 0) -> dict[str, Array]:
    """Make so many seconds of each, as float32."""
    random, count = np.random.default_rng(seed), round(seconds * RATE)
    time = np.arange(count) / RATE

    def coloured(slope: float) -> Array:
        spectrum = np.fft.rfft(random.normal(size=count))
        sound = np.fft.irfft(spectrum / (1 + np.arange(len(spectrum))) ** slope, count)
        return np.asarray(0.1 * sound / sound.std())

    def tones(pitches: Iterable[float], time: Array) -> Array:
        return np.asarray(np.mean([np.sin(2 * np.pi * x * time) for x in pitches], axis=0))

    def notes(length: float, note: Callable[[Array], Array]) -> Array:
        own = np.arange(round(length * RATE)) / RATE
        return np.concatenate([note(own) for _ in range(count // len(own) + 1)])[:count]

    def key(time: Array) -> Array:
        pair = random.choice([697, 770, 852, 941]), random.choice([1209, 1336, 1477])
        return np.asarray(0.4 * tones(pair, time) * (time < 0.1))

    def chord(time: Array) -> Array:
        root = 110 * 2 ** (random.integers(24) / 12)
        partials = (tones(n * root * np.array([1, 1.26, 1.5]), time) / n for n in range(1, 7))
        return np.asarray(0.25 * sum(partials) * np.exp(-4 * time))

    def sung(time: Array) -> Array:
        phase = 2 * np.pi * 220 * 2 ** (random.integers(12) / 12) * time + np.sin(35 * time)
        partials = (np.sin(n * phase) / n for n in range(1, 12))
        return np.asarray(0.1 * sum(partials) * np.hanning(len(time)) ** 0.3)

    def beat(time: Array) -> Array:
        return np.asarray(random.normal(0, random.uniform(0, 0.3), len(time)) * np.exp(-80 * time))

    sounds = {
        "silence": np.zeros(count),
        "hiss": coloured(0) / 1000,
        "white noise": coloured(0),
        "pink noise": coloured(0.5),
        "rumble": coloured(1),
        "gusts": coloured(0.5) * np.maximum(0, tones([2], time)),
        "hum": 0.1 * np.sign(tones([50], time)),
        "tone": 0.3 * tones([440], time),
        "sweep": 0.3 * np.sin(2 * np.pi * time * (100 + 1500 * time / seconds)),
        "ringing": 0.2 * tones([440, 480], time) * (time % 3 < 1.5),
        "DTMF": notes(0.2, key),
        "chords": notes(0.4, chord),
        "melody": notes(0.3, sung) + notes(0.25, beat),
        "clicks": notes(0.17, beat),
    }
    return {name: sound.astype(np.float32) for name, sound in sounds.items()}
