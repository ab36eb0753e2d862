"""A pipeline: audio in, and scores, events or audio out."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from voxloom.engine.graph.cells import Array
from voxloom.engine.precisions import PRECISIONS
from voxloom.engine.storage import atomic_write
from voxloom.stream import loading
from voxloom.stream.audio.given import Given, opened
from voxloom.stream.decoders.custom import Plugged, StreamDecoder
from voxloom.stream.errors import ManifestError, warn
from voxloom.stream.fixed_point import running
from voxloom.stream.fixed_point.running import Recording
from voxloom.stream.results import Result
from voxloom.stream.runtime import offline
from voxloom.stream.runtime.chain import Chain
from voxloom.stream.runtime.hub import Hub
from voxloom.stream.stages import bundles
from voxloom.stream.stages.loaded import LoadedStage
from voxloom.stream.stages.stage import INPUT, Stage, linked
from voxloom.stream.utterances.function import UtteranceFunction


class Pipeline:
    """Stages, each a front end, networks and a decoder. Immutable, and shared by hubs."""

    def __init__(self, name: str, stages: Sequence[Stage]) -> None:
        self.name, self.stage_list = name, tuple(stages)
        for stage in stages:
            stage.at(self.rates[-1])  # other rates are loaded by their first stream

    @classmethod
    def load(
        cls, name_or_path: str | os.PathLike[str], settings: Mapping[str, object] | None = None
    ) -> Self:
        """Load from the catalogue, a manifest or a `.vlm`, or several of them joined by "+".

        `settings` are like `{"decoder.threshold": 0.6}`, after a stage's name where needed.
        """
        return cls(*loading.load(name_or_path, settings or {}))

    @classmethod
    def from_settings(
        cls, table: Mapping[str, object], folder: str | os.PathLike[str] = "."
    ) -> Self:
        """Make a pipeline of a manifest's content. Paths in it start from `folder`."""
        return cls(*loading.parse(table, Path(folder), "settings", "pipeline", {}))

    def with_decoder(self, factory: Callable[[], StreamDecoder]) -> Self:
        """Copy this pipeline with your decoder in its last stage. `factory` makes one a stream."""
        *earlier, last = self.stage_list
        if not last.gives_scores:
            made = "makes audio" if last.makes_audio else "gives words"
            raise ManifestError(f"{last.name} {made}, so it has no scores to decode")
        recipes = last.manifest.recipes
        plugged = {rate: replace(recipes[rate], decoder=Plugged(factory)) for rate in recipes}
        last = replace(last, manifest=replace(last.manifest, recipes=plugged))
        return type(self)(self.name, [*earlier, last])

    def with_utterance_stage(
        self,
        function: UtteranceFunction,
        name: str | None = None,
        settings: Mapping[str, object] | None = None,
    ) -> Self:
        """Copy this pipeline with your function as its last stage, which hears each utterance."""
        name = name or getattr(function, "__name__", type(function).__name__)
        last = Stage(str(name), loading.of_function(function, str(name), settings or {}))
        return type(self)(f"{self.name}+{name}", linked([*self.stage_list, last], self.name))

    def quantize(
        self, precision: str, calibration: Iterable[Recording] | None = None, **options: Any
    ) -> Self:
        """Copy this pipeline with its networks in fixed point, by `Model.quantize`'s options.

        Each recording, a file or `(samples, rate)`, calibrates every network at every rate.
        Layers are made wider until each stage's result is near to that of float, at any level.
        """
        from voxloom.stream.fixed_point.quantizing import quantized  # most programs never need it

        given = [calibration] if isinstance(calibration, str | os.PathLike) else calibration
        recordings = None if given is None else list(given)
        return type(self)(self.name, quantized(self.stage_list, precision, recordings, options))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole pipeline as one `.vlm` file, which `Pipeline.load` reads."""
        each = {x.name: bundles.encode(x.manifest, [*map(x.at, x.rates)]) for x in self.stage_list}
        data = each[self.stage_list[0].name]
        if len(each) > 1:
            entries = [
                {"model": x.name, "name": x.name, "when": x.when, "pre_roll_ms": x.pre_roll_ms}
                for x in self.stage_list
            ]
            data = bundles.encode_list({"version": 2, "name": self.name, "stage": entries}, each)
        with atomic_write(Path(path)) as file:
            file.write(data)

    @property
    def stages(self) -> tuple[str, ...]:
        """Their names, in order."""
        return tuple(stage.name for stage in self.stage_list)

    @property
    def precision(self) -> str:
        """The narrowest in use."""
        used = {stage.at(self.rates[-1]).precision for stage in self.stage_list}
        return min(used, key=PRECISIONS.index)

    @property
    def rates(self) -> tuple[int, ...]:
        """The stages' native sample rates, rising. A stage resamples any other to its highest."""
        return tuple(sorted({rate for stage in self.stage_list for rate in stage.rates}))

    @property
    def latency(self) -> float:
        """The seconds of audio that a result waits for, at the highest rate, with look-ahead."""
        waits = {INPUT: 0.0}
        for number, stage in enumerate(self.stage_list):
            waits[number] = waits[stage.hears] + stage.at(self.rates[-1]).latency
        return max(waits.values())

    @property
    def frame_seconds(self) -> float:
        """The time from one row of scores to the next, at the highest rate."""
        return self.stage_at(self.rates[-1]).layout.seconds(1)

    @property
    def makes_audio(self) -> bool:
        return any(stage.makes_audio for stage in self.stage_list)

    @property
    def takes_far_end(self) -> bool:
        """Whether it cancels the echo of what was played."""
        return self.stage_list[0].takes_far_end

    @property
    def subject(self) -> str | None:
        """What it finds: "words", "speech", or other "events". None if it gives no events."""
        subjects = [stage.decoder.subject for stage in self.stage_list if stage.decoder.subject]
        if "words" in subjects:
            return "words"
        scored = self.stage_at(self.rates[-1]).decoder.subject  # speech must be what is scored
        return scored if subjects in ([], [scored]) else "events"

    def hub(
        self,
        slots: int = 256,
        *,
        threads: int = 1,
        backend: str = "native",
        buffer_seconds: float = 600,
    ) -> Hub:
        """Make a hub for up to `slots` live streams, each with up to `buffer_seconds` waiting."""
        return Hub(Chain(self.stage_list, slots, threads, backend), self.rates[-1], buffer_seconds)

    def score(
        self,
        audio: Given,
        rate: int | None = None,
        *,
        channel: int | None = None,
        backend: str = "native",
        track: int | None = None,
        far_end: Given | None = None,
    ) -> Result:
        """Run a whole file, or samples and their rate. Channels are mixed unless one is picked.

        `track` picks a file's audio track, counted from 0. `far_end` is what was played, for an
        echo canceller: a file of any rate and length, or samples at the audio's rate.
        """
        with opened(audio, rate, channel, track, far_end) as (name, blocks, own_rate):
            result = offline.score(
                self.stage_list, name, blocks, own_rate, backend, far_end is not None
            )
        for event in result.events:
            if event.type == "warning":  # for a caller who takes only the audio or the scores
                warn(f"{name}: {event.text}")
        return result

    def __repr__(self) -> str:
        return f"Pipeline({self.name!r}, rates={self.rates})"

    def stage_at(self, rate: int) -> LoadedStage:
        """Internal: give the stage whose scores a stream at this rate gets, or else its audio."""
        stage = max(reversed(self.stage_list), key=lambda x: (x.gives_scores, not x.makes_audio))
        return stage.at(rate)

    def network_inputs(
        self, stage: Stage, recordings: Iterable[Recording], rate: int, number: int
    ) -> Iterator[dict[str, Array]]:
        """Internal: give, for each recording, the inputs of a stage's network at a native rate."""
        clips = (running.heard(self.stage_list, stage, running.read(each)) for each in recordings)
        return running.network_inputs(stage.at(rate), number, clips)
