"""Kaldi's lists of audio: a wav.scp, and a data folder, whose `segments` cut its recordings up."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from voxloom.engine import system
from voxloom.stream.audio.spans import Span
from voxloom.stream.corpus.job import Input
from voxloom.tools.inputs.ids import as_text, token
from voxloom.tools.inputs.lists import Fail, entries, places, seconds


def read_list(
    script: Path | None, segments: Path | None, allow_commands: bool, taken: set[str], fail: Fail
) -> list[Input]:
    """The recordings of a wav.scp, or their segments. Their ids are added to `taken`."""
    if not segments:
        return _parsed(
            script, lambda id, rest: _recording(id, rest, script, allow_commands), taken, fail
        )
    recordings = {each.id: each for each in read_list(script, None, allow_commands, set(), fail)}
    listed = {as_text(line.split()[0]) for _, line in entries(script)}
    return _parsed(segments, lambda id, rest: _segment(id, rest, recordings, listed), taken, fail)


def _parsed(
    listing: Path | None, parse: Callable[[str, str], Input | None], taken: set[str], fail: Fail
) -> list[Input]:
    found = []
    for where, line in entries(listing):
        key, *rest = line.split(maxsplit=1)
        try:
            each = parse(id := as_text(key), "".join(rest))
            if token(id) in taken:
                raise ValueError("this id is given again; only the first is used")
        except ValueError as fault:
            fail(f"{where}: {as_text(key)}: {fault}")
            continue
        taken.add(token(id))
        found += [each] if each else []
    return found


def _recording(id: str, place: str, script: Path | None, allow_commands: bool) -> Input:
    if not place:
        raise ValueError("expected an id and then a path; give a list of paths alone as @FILE")
    if found := places(place, script):
        return Input(id, found[0])
    if place.endswith("|"):
        if not allow_commands:
            raise ValueError("commands are never run without --allow-commands")
        return Input(id, place, command=system.command_in(Path.cwd(), place[:-1]))
    if re.search(r":[0-9]+(\[.*\])?$", place):
        raise ValueError("a place in an archive is not read as audio; features need a model file")
    return Input(id, Path(place))


def _segment(id: str, rest: str, recordings: dict[str, Input], listed: set[str]) -> Input | None:
    """Returns None if the line of its recording has been reported."""
    fields = rest.split()
    if len(fields) not in (3, 4) or not all(field.isdecimal() for field in fields[3:]):
        raise ValueError("expected an id, a recording's id, a start, an end, and perhaps a channel")
    if (name := as_text(fields[0])) not in listed:
        raise ValueError(f"wav.scp has no recording {name}")
    start = seconds(fields[1], "start")
    end = None if re.fullmatch(r"-1(\.0*)?", fields[2]) else seconds(fields[2], "end")
    if end is not None and end <= start:
        raise ValueError(f"its end, {fields[2]}, is not after its start, {fields[1]}")
    span = Span(start, end, int(fields[3]) if fields[3:] else None)
    return replace(recordings[name], id=id, span=span) if name in recordings else None
