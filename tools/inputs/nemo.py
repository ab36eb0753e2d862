"""NeMo's manifests: a JSON object on each line, for a recording or a span of one."""

import json
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from voxloom.stream.audio.spans import Span
from voxloom.stream.corpus.job import Input, segment_name
from voxloom.tools.inputs.ids import as_name
from voxloom.tools.inputs.lists import Fail, entries, places, seconds

SUFFIXES = (".json", ".jsonl")
MAX_LINE = 1 << 24  # characters: a line may hold a whole transcript


def read_manifest(manifest: Path, fail: Fail) -> list[Input]:
    """An id is the file's name, with the span in milliseconds unless the file is there alone."""
    found, lines = [], entries(manifest, MAX_LINE)
    if lines[0][1] == "{" or lines[0][1][0] == "[":
        fail(f"{manifest}: not a NeMo manifest, which has one JSON object on each line")
        return []
    for where, line in lines:
        try:
            fields = json.loads(os.fsencode(line).decode("utf-8", "surrogateescape"))
            found.append(input_of(fields, manifest))
        except (json.JSONDecodeError, RecursionError):
            fail(f"{where}: not valid JSON")
        except ValueError as fault:
            fail(f"{where}: {fault}")
    counts = Counter(each.source for each in found)
    return [
        replace(each, id=span_id(each.id, each.span))
        if each.span and (each.span.start or counts[each.source] > 1)
        else each
        for each in found
    ]


def input_of(fields: Any, manifest: Path) -> Input:
    """The recording or the span that a line stands for. Raises ValueError."""
    name = fields.get("audio_filepath") if isinstance(fields, dict) else None
    if not name or not isinstance(name, str):
        raise ValueError('expected an object with a path in "audio_filepath"')
    path = (places(as_name(name), manifest) or [Path(as_name(name))])[0]
    start = seconds(fields.get("offset") or 0, "offset")
    length = seconds(fields.get("duration") or 0, "duration")  # to NeMo, 0 is all the rest
    span = Span(start, start + length if length else None)
    return Input(path.stem, path, span if start or length else None)


def span_id(stem: str, span: Span) -> str:
    if span.end:
        return segment_name(stem, span.start, span.end)
    return f"{stem}-{round(span.start * 1000):08}"
