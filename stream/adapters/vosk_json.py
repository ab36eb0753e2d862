"""Results in the forms that Vosk gives.

The layout is Vosk's to the byte, since many programs slice the text out or search for
`"text" : ""`. One result holds all the utterances that have ended since the one before.
"""

import html
import json
from collections.abc import Iterable, Sequence
from typing import Any

from voxloom.stream.results import Alternative, Event, Word

Table = dict[str, Any]


def partial_result(utterances: Sequence[Event], timed: bool) -> Table:
    """Only a `timed` result lists its words."""
    whole = _joined(map(_best, utterances))
    words = [*map(_rated, whole.words)] if timed else []
    return {"partial": whole.text, "partial_result": words}


def result(utterances: Sequence[Event], timed: bool, alternatives: int) -> Table:
    if not alternatives:
        whole = _joined(map(_best, utterances))
        return {"text": whole.text, "result": [*map(_rated, whole.words)] if timed else []}
    listed = [
        {"confidence": x.confidence, "text": x.text, "result": [*map(_timed, x.words * timed)]}
        for x in _readings(utterances, alternatives)
    ]
    return {"alternatives": listed}


def dumps(value: object, indent: str = "") -> str:
    """Vosk sorts the keys, leaves out empty lists, and indents each list with no new line."""
    inner = indent + "  "
    match value:
        case dict():
            members = (
                f'{inner}"{k}" : {dumps(x, inner)}' for k, x in sorted(value.items()) if x != []
            )
            return "{\n" + ",\n".join(members) + f"\n{indent}}}"
        case list():
            return f"[{', '.join(dumps(each, inner) for each in value)}]"
        case str():
            return json.dumps(value, ensure_ascii=False)
        case float() if 0 < value < 1e-3:  # A long utterance's readings have tiny shares.
            return f"{value:g}"
    return f"{value:f}"


def nlsml(utterances: Sequence[Event], alternatives: int) -> str:
    lines = []
    for each in _readings(utterances, alternatives):
        text = html.escape(each.text, quote=False)
        lines.append(f'<interpretation grammar="default" confidence="{each.confidence:g}">')
        lines += f'<input mode="speech">{text}</input>', f"<instance>{text}</instance>"
        lines.append("</interpretation>")
    return _xml(*lines)


def nothing(alternatives: int, as_nlsml: bool) -> str:
    """Give the answer to any question between two utterances."""
    if not alternatives:
        return '{"text": ""}'
    if not as_nlsml:
        return '{"alternatives" : [{"text": "", "confidence" : 1.0}] }'
    silent = "<instance/>", "<input><noinput/></input>"
    return _xml('<interpretation confidence="1.0">', *silent, "</interpretation>")


def _readings(utterances: Sequence[Event], count: int) -> list[Alternative]:
    """Give the likeliest readings of all the utterances together, the transcripts' own first."""
    readings = [_joined([])]
    for event in utterances:
        endings = event.alternatives or [_best(event)]
        own, *others = (_joined([start, end]) for start in readings for end in endings)
        distinct = {own.text: own}
        for each in sorted(others, key=lambda x: -x.confidence):
            distinct.setdefault(each.text, each)
        readings = [*distinct.values()][:count]
    return readings


def _best(event: Event) -> Alternative:
    return Alternative(event.text or "", event.words or (), 1.0)


def _joined(parts: Iterable[Alternative]) -> Alternative:
    text, words, confidence = "", tuple[Word, ...](), 1.0
    for each in parts:
        text, words = f"{text} {each.text}".strip(), words + each.words
        confidence *= each.confidence
    return Alternative(text, words, confidence)


def _timed(word: Word) -> Table:
    return {"start": word.start, "end": word.end, "word": word.text}


def _rated(word: Word) -> Table:
    """Programs count on `conf`, so it is there even if the search has no figure."""
    return {"conf": 1.0 if word.confidence is None else word.confidence, **_timed(word)}


def _xml(*lines: str) -> str:
    return "\n".join(['<?xml version="1.0"?>', '<result grammar="default">', *lines, "</result>\n"])
