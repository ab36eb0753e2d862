"""Telling the repeats that Whisper falls into from those that were said."""

import re
from collections.abc import Sequence

import numpy as np

from voxloom.stream.utterances.whisper_words import Spoken

_LOOP = 16  # the fewest tokens that count as a loop, after its first round
_SHORTEST = 4  # frames that the words of a phrase take on average, however fast they are said


def loop_start(tokens: Sequence[int]) -> int | None:
    """If the tokens have a loop, give where the second round of the longest begins."""
    values, longest, start = np.array(tokens), _LOOP - 1, None
    for period in range(1, len(values) // 2 + 1):
        same = values[period:] == values[:-period]
        changes = np.flatnonzero(np.pad(~same, 1, constant_values=True))
        lengths = np.diff(changes) - 1
        if (length := lengths.max()) > max(longest, period - 1):
            longest, start = length, int(changes[lengths.argmax()]) + period
    return start


def without_echoes(words: Sequence[Spoken]) -> list[Spoken]:
    """Of a phrase that comes twice in a row, drop a copy for which the audio has no time."""
    kept, keys = list[Spoken](), list[str]()
    for word in words:
        kept.append(word)
        keys.append(re.sub(r"\W", "", word.text).casefold())
        for count in range(1, len(keys) // 2 + 1):
            if keys[-1] == keys[-1 - count] and keys[-count:] == keys[-2 * count : -count]:
                copies = slice(-count, None), slice(-2 * count, -count)
                frames = [sum(x.end - x.start for x in kept[copy]) for copy in copies]
                if min(frames) < _SHORTEST * count:
                    copy = copies[frames.index(min(frames))]
                    del kept[copy], keys[copy]
                    break
    return kept
