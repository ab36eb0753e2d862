"""Results in the JSON that Vosk gives."""

import json
from collections.abc import Sequence

from voxloom.stream.results import Word


def vosk_json(words: Sequence[Word], final: bool, timed: bool) -> str:
    """A result, or a partial one. Only a `timed` one lists its words.

    The layout is Vosk's to the byte, since many programs slice the text out or search for
    `"text" : ""`. Our searches keep no lattice, so every word has a confidence of 1.
    """
    text = " ".join(word.text for word in words)
    members = [f'  "{"text" if final else "partial"}" : {_quoted(text)}']
    if timed and words:
        listed = ", ".join(map(_word, words))
        members.append(f'  "{"result" if final else "partial_result"}" : [{listed}]')
    return "{\n" + ",\n".join(sorted(members)) + "\n}"


def _word(word: Word) -> str:
    times = f'"end" : {word.end:f}', f'"start" : {word.start:f}'
    members = '"conf" : 1.000000', *times, f'"word" : {_quoted(word.text)}'
    return "{\n      " + ",\n      ".join(members) + "\n    }"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
