"""Which of a model's events are its results, where several stages tell of the same stretch."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from voxloom.stream.pipeline import Pipeline
from voxloom.stream.results import Event


@dataclass(frozen=True)
class Findings:
    subject: str | None  # what the model finds, such as "speech"; None if it has no events
    stages: Mapping[str, str | None] = field(default_factory=dict)  # the same of each, in order

    @classmethod
    def of(cls, pipeline: Pipeline) -> Self:
        return cls(pipeline.subject, {x.name: x.decoder.subject for x in pipeline.stage_list})

    def is_result(self, event: Event) -> bool:
        """Words, if the model has any; else keywords and labels; else speech."""
        if self.subject == "words":
            return bool(event.words)
        if event.stage and self.stages.get(event.stage) == "speech":
            return "events" not in self.stages.values() and self.is_turn(event)
        return True

    def is_turn(self, event: Event) -> bool:
        """Whether it says when somebody spoke. The last detector does, or else the results."""
        detectors = [name for name, subject in self.stages.items() if subject == "speech"]
        if detectors and event.stage:
            return event.stage == detectors[-1]
        return self.subject != "words" or bool(event.words)


class Warnings:
    """Tells an input's warnings from their repeats, as each of its channels may give one."""

    def __init__(self) -> None:
        self._told: set[tuple[str | None, str]] = set()

    def is_new(self, event: Event) -> bool:
        kind = event.stage, re.sub(r"[0-9][0-9,.]*", "", event.text or "")  # Counts may differ.
        new = kind not in self._told
        self._told.add(kind)
        return new
