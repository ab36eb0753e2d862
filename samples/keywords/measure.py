"""Measure the keyword spotter, through Voxloom, on the speakers that training left out.

    python measure.py speech_commands/

A clip is right if it gives its keyword once and nothing else; any other word must give nothing.
"""

import argparse
import random
from pathlib import Path

import numpy as np
from corpus import RATE, WORDS, clips

from voxloom.stream import Pipeline

PAUSE = RATE // 2  # after each clip, since a word is named once it has ended


def heard(pipeline, takes):
    """The keywords found in each take, when they are played as one stream."""
    found = [[] for _ in takes]
    for event in pipeline.score(np.concatenate(takes), rate=RATE).events:
        found[min(int(event.end * RATE) // len(takes[0]), len(takes) - 1)].append(event.label)
    return found


def report(title, words, found):
    right = np.array([f == ([w] if w in WORDS else []) for w, f in zip(words, found, strict=True)])
    keyword = np.isin(words, WORDS)
    print(
        f"{title}: {right.mean():.1%} of {len(right)} clips "
        f"(keywords {right[keyword].sum()} of {keyword.sum()}, "
        f"other words {right[~keyword].sum()} of {(~keyword).sum()})"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    held_out = list(clips(parser.parse_args().folder, held_out=True))
    random.Random(0).shuffle(held_out)
    words = [word for word, _ in held_out]
    takes = [np.pad(samples, (0, PAUSE)) for _, samples in held_out]

    pipeline = Pipeline.load(Path(__file__).with_name("keywords.toml"))
    report("one stream", words, heard(pipeline, takes))
    report("each alone", words, [heard(pipeline, [take])[0] for take in takes])
