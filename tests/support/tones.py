"""A language whose sounds are tones, and the small Vosk model of it that Kaldi has built."""

import functools
import shutil
import struct
from pathlib import Path

import numpy as np

CASES = Path(__file__).parents[1] / "stream" / "recognition" / "cases"
RATE, SOUND, PAUSE = 8000, 0.12, 0.21  # the last two are seconds
HERTZ = {"a": 300, "e": 650, "i": 1100, "k": 1700, "n": 2400, "t": 3200}
WORDS = "a", "at", "ate", "eat", "in", "ink", "kite", "knit", "net", "tea", "ten", "tin", "tenk"
# Each word's sounds. The last two words sound alike, and [unk] is a hiss.
LEXICON = {word: word for word in WORDS} | {"né": "ne", "nee": "ne", "[unk]": "x"}


def sound(letter, seconds=SOUND):
    """A space is silence, and "x" is a hiss."""
    n = round(seconds * RATE)
    noise = np.random.RandomState(ord(letter)).standard_normal(n)
    tone = np.sin(2 * np.pi * HERTZ.get(letter, 0) * np.arange(n) / RATE)
    return (6000 * tone + (3000 if letter == "x" else 30) * noise).astype(np.int16)


def speak(text):
    """16-bit samples, and each word with its times. A "." is a pause that ends an utterance."""
    parts, words = [sound(" ", PAUSE)], []
    for word in text.split():
        if word == ".":
            parts.append(sound(" ", 2.4))
            continue
        start = sum(map(len, parts)) / RATE
        parts += [*map(sound, LEXICON[word]), sound(" ", PAUSE)]
        words.append((word, start, start + SOUND * len(LEXICON[word])))
    return np.concatenate(parts), words


def seeded(seed, rows, width, scale):
    """Scores or features, on which Kaldi's stored results rest."""
    return (np.random.RandomState(seed).standard_normal((rows, width)) * scale).astype(np.float32)


def copy(folder, graph="composed"):
    """The model in a folder of its own, with its graph in another form if that is named."""
    shutil.copytree(CASES / "model", folder)
    if graph == "plain-grammar":
        for name in "Gr.fst", "words.txt":
            shutil.copy(CASES / graph / name, folder / "graph")
    elif graph != "composed":
        for name in "HCLr.fst", "Gr.fst":
            (folder / "graph" / name).unlink()
        shutil.copy(CASES / f"HCLG-{graph}.fst", folder / "graph" / "HCLG.fst")
        shutil.copy(CASES / "words.txt", folder / "graph")
    return folder


def with_graph(folder, *states, claimed=None):
    """Each state is a list of arcs: (transition, word, weight, next state)."""
    head = struct.pack("<Ii6si8siiQqqq", 0x7EB2FDD6, 6, b"vector", 8, b"standard", 2, 0, 0, 0,
                       claimed or len(states), 0)  # fmt: skip
    body = (
        struct.pack("<fq", 0, len(arcs)) + b"".join(struct.pack("<iifi", *arc) for arc in arcs)
        for arcs in states
    )
    (copy(folder, "vector") / "graph/HCLG.fst").write_bytes(head + b"".join(body))
    return folder


@functools.cache
def pipeline():
    from voxloom.stream import Pipeline

    return Pipeline.load(f"vosk:{CASES / 'model'}")


def transcripts(events):
    return [event.text for event in events if event.type == "transcript"]
