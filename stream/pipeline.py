"""A pipeline: audio in, and scores, events or audio out."""

import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from voxloom.engine.graph.cells import Array
from voxloom.engine.quantize.report import PRECISIONS
from voxloom.engine.runtime.structs import FLOATS
from voxloom.engine.storage import atomic_write
from voxloom.stream.audio.given import Given, opened
from voxloom.stream.build import bundles, loading
from voxloom.stream.build.parts import INPUT, Part
from voxloom.stream.build.stages import Stage, feeding
from voxloom.stream.decoders.custom import Plugged, StreamDecoder
from voxloom.stream.errors import AudioError, ManifestError, StreamError
from voxloom.stream.results import Result, joined
from voxloom.stream.runtime.chain import Chain
from voxloom.stream.runtime.hub import Hub
from voxloom.stream.runtime.slots import TURN, Slots

Recording = str | os.PathLike[str] | tuple[ArrayLike, int]


class Pipeline:
    """Stages, each a front end, networks and a decoder. Immutable, and shared by hubs."""

    def __init__(self, name: str, parts: Sequence[Part]) -> None:
        self.name, self.parts = name, tuple(parts)
        for part in parts:
            part.at(self.rates[-1])  # other rates are loaded by their first stream

    @classmethod
    def load(
        cls, name_or_path: str | os.PathLike[str], settings: Mapping[str, object] | None = None
    ) -> Self:
        """From the catalogue, a manifest or a `.vlm`, or several joined by "+".

        `settings` are like `{"decoder.threshold": 0.6}`, after a stage's name where needed.
        """
        return cls(*loading.load(name_or_path, settings or {}))

    @classmethod
    def from_settings(
        cls, table: Mapping[str, object], folder: str | os.PathLike[str] = "."
    ) -> Self:
        """From a manifest's content. Paths in it start from `folder`."""
        return cls(*loading.parse(table, Path(folder), "settings", "pipeline", {}))

    def with_decoder(self, factory: Callable[[], StreamDecoder]) -> Self:
        """This pipeline with your own decoder in its last stage: `factory` makes one a stream."""
        *earlier, last = self.parts
        if not last.gives_scores:
            made = "makes audio" if last.makes_audio else "gives words"
            raise ManifestError(f"{last.name} {made}, so it has no scores to decode")
        recipes = last.manifest.recipes
        plugged = {rate: replace(recipes[rate], decoder=Plugged(factory)) for rate in recipes}
        last = replace(last, manifest=replace(last.manifest, recipes=plugged))
        return type(self)(self.name, [*earlier, last])

    def quantize(
        self, precision: str, calibration: Iterable[Recording] | None = None, **options: Any
    ) -> Self:
        """This pipeline with its networks in fixed point; the options are `Model.quantize`'s.

        Each recording, a file or `(samples, rate)`, calibrates every network at every rate.
        """
        given = [calibration] if isinstance(calibration, str | os.PathLike) else calibration
        recordings, parts = list(given or ()), []
        for part in self.parts:
            if _has_network(part) or not any(map(_has_network, self.parts)):
                data = functools.partial(self.network_inputs, part, recordings)
                each, fed = [*map(part.at, part.rates)], None if given is None else data
                fixed = bundles.quantized(part.manifest, each, precision, fed, options)
                part = replace(part, manifest=fixed)
            parts.append(part)
        return type(self)(self.name, parts)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole pipeline as one `.vlm` file, which `Pipeline.load` reads."""
        each = {x.name: bundles.encode(x.manifest, [*map(x.at, x.rates)]) for x in self.parts}
        data = each[self.parts[0].name]
        if len(each) > 1:
            entries = [
                {"model": x.name, "name": x.name, "when": x.when, "pre_roll_ms": x.pre_roll_ms}
                for x in self.parts
            ]
            data = bundles.encode_list({"version": 2, "name": self.name, "stage": entries}, each)
        with atomic_write(Path(path)) as file:
            file.write(data)

    @property
    def stages(self) -> tuple[str, ...]:
        """Their names, in order."""
        return tuple(part.name for part in self.parts)

    @property
    def precision(self) -> str:
        """The narrowest in use."""
        used = {part.at(self.rates[-1]).precision for part in self.parts}
        return min(used, key=PRECISIONS.index)

    @property
    def rates(self) -> tuple[int, ...]:
        """The stages' native sample rates, rising. A stage resamples any other to its highest."""
        return tuple(sorted({rate for part in self.parts for rate in part.rates}))

    @property
    def latency(self) -> float:
        """The seconds of audio that a result waits for, at the highest rate, with look-ahead."""
        waits = {INPUT: 0.0}
        for number, part in enumerate(self.parts):
            waits[number] = waits[part.hears] + part.at(self.rates[-1]).latency
        return max(waits.values())

    @property
    def frame_seconds(self) -> float:
        """The time from one row of scores to the next, at the highest rate."""
        return self.stage_at(self.rates[-1]).layout.seconds(1)

    @property
    def makes_audio(self) -> bool:
        return any(part.makes_audio for part in self.parts)

    @property
    def subject(self) -> str | None:
        """What it finds: "words", "speech", or other "events". None if it gives no events."""
        subjects = [part.decoder.subject for part in self.parts if part.decoder.subject]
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
        """A hub for up to `slots` live streams, each with up to `buffer_seconds` waiting."""
        return Hub(Chain(self.parts, slots, threads, backend), self.rates[-1], buffer_seconds)

    def score(
        self,
        audio: Given,
        rate: int | None = None,
        *,
        channel: int | None = None,
        backend: str = "native",
    ) -> Result:
        """Run a whole file, or samples and their rate. Channels are mixed unless one is picked."""
        chain = Chain(self.parts, 1, 1, backend, live=False)
        with opened(audio, rate, channel) as (name, blocks, own_rate):
            return _score(chain, chain.open, name, blocks, own_rate)

    def __repr__(self) -> str:
        return f"Pipeline({self.name!r}, rates={self.rates})"

    def stage_at(self, rate: int) -> Stage:
        """Internal: the stage whose scores a stream at this rate gets, or else its audio."""
        return max(reversed(self.parts), key=lambda x: (x.gives_scores, not x.makes_audio)).at(rate)

    def network_inputs(
        self, part: Part, recordings: Iterable[Recording], rate: int, number: int
    ) -> Iterator[dict[str, Array]]:
        """Internal: for each recording, what a stage's network is given at a native rate."""
        whole = part.at(rate)
        start, inputs = feeding(part.manifest, whole, number), whole.networks[number].inputs
        ends = np.cumsum([math.prod(shape) for shape in inputs.values()])
        before = (
            type(self)(self.name, self.parts[: part.hears + 1]) if part.hears != INPUT else None
        )
        for recording in recordings:
            audio, given = recording if isinstance(recording, tuple) else (recording, None)
            with opened(audio, given, None) as (name, blocks, own_rate):
                if before:
                    heard = before.score(
                        np.concatenate([np.zeros(0, "f"), *blocks]), own_rate
                    ).audio
                    blocks = iter([np.asarray(heard)])
                slots = Slots(lambda _: start, 1, live=False)
                result = _score(slots, slots.take, name, blocks, own_rate)
            if result.error:
                raise AudioError(f"{name}: {result.error}")
            if whole.decoder.runs_network:
                yield whole.decoder.network_inputs(whole.layout, result.scores)
            else:
                yield dict(zip(inputs, np.split(result.scores, ends[:-1], axis=1), strict=True))


def _has_network(part: Part) -> bool:
    return any(recipe.networks for recipe in part.manifest.recipes.values())


def _score(
    slots: Slots, take: Callable[[int], int], name: str, blocks: Iterable[Array], rate: int
) -> Result:
    try:
        slot = take(rate)
    except StreamError as error:
        raise AudioError(f"{name}: {error}") from None
    results: list[Result] = []

    def run() -> None:
        while slots.busy:
            results.extend(each for news in slots.step() for each in news.results([0]).values())

    for block in blocks:
        for at in range(0, len(block), TURN):
            part = np.ascontiguousarray(block[at : at + TURN], np.float32).data.cast("B")
            slots.inbox.put(slot, part, FLOATS, len(part) // 2)
            run()
    slots.end([slot])
    run()
    return joined(results)
