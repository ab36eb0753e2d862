"""Utterance stages that users write in Python."""

import importlib
import importlib.util
import math
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import msgspec

from voxloom.stream.errors import ManifestError
from voxloom.stream.results import Event
from voxloom.stream.utterances.base import Locate, Utterance, UtteranceModel, UtteranceSettings

PREFIX = "python:"

UtteranceFunction = Callable[[Utterance], Iterable[Event] | None]


class Function(UtteranceSettings, frozen=True, kw_only=True):
    fixed = "function", "transcribes"

    function: Any
    transcribes: bool = False  # whether it is a recogniser

    @property
    def subject(self) -> str:  # type: ignore[override]
        return "words" if self.transcribes else "events"

    def load(self, locate: Locate, threads: int) -> UtteranceModel:
        return lambda utterance, _: [_checked(event) for event in self.function(utterance) or ()]


def imported(text: str) -> UtteranceFunction:
    """Find the function of "python:MODULE:NAME" or "python:FILE.py:NAME"."""
    place, _, name = text.removeprefix(PREFIX).rpartition(":")
    if not (place and name.isidentifier()):
        raise ManifestError(
            f"{text}: give a file or a module, and a function: {PREFIX}notes.py:take"
        )
    try:
        module = _run(Path(place)) if place.endswith(".py") else importlib.import_module(place)
    except Exception as error:  # It is the user's code, and may raise anything.
        raise ManifestError(f"{place}: {type(error).__name__}: {error}") from None
    if not callable(function := getattr(module, name, None)):
        raise ManifestError(f"{place}: it has no function {name!r}")
    return function  # type: ignore[no-any-return]


def _run(path: Path) -> object:
    """Import a file once, under a name that no other module can have."""
    if (name := str(path.expanduser().resolve())) not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, name)
        assert spec
        assert spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _checked(event: object) -> Event:
    """Turn NumPy's scalars into Python's, and refuse what JSON could not carry to a client."""
    if not isinstance(event, Event):
        raise TypeError(f"it gave {event!r}, which is not an Event")
    plain = msgspec.to_builtins(event.as_dict(), enc_hook=lambda scalar: scalar.item())
    checked = msgspec.json.decode(msgspec.json.encode(plain), type=Event)
    if not math.isfinite(event.score or 0):
        raise ValueError(f"it gave a score of {event.score}")
    return checked
