"""A pipeline: audio in, and scores, events or audio out."""

import functools
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from voxloom.engine.graph.cells import Array
from voxloom.engine.runtime.structs import FLOATS
from voxloom.stream import catalogue
from voxloom.stream.audio.given import Given, opened
from voxloom.stream.build import bundles, manifest, stages, validation
from voxloom.stream.decoders.custom import Plugged, StreamDecoder
from voxloom.stream.errors import AudioError, ManifestError, StreamError
from voxloom.stream.results import Result, joined
from voxloom.stream.runtime.hub import Hub
from voxloom.stream.runtime.slots import TURN, Slots

Recording = str | os.PathLike[str] | tuple[ArrayLike, int]


class Pipeline:
    """A front end, networks and a decoder. Immutable, and shared by any number of hubs."""

    def __init__(self, source: manifest.Manifest) -> None:
        self._manifest = source
        self._stages: dict[int, stages.Stage] = {}
        self._lock = threading.Lock()
        self.stage_at(self.rates[-1])  # other rates are loaded by their first stream

    @classmethod
    def load(
        cls, name_or_path: str | os.PathLike[str], settings: Mapping[str, object] | None = None
    ) -> Self:
        """From the catalogue, a manifest or a `.vlm`. `settings`: `{"decoder.threshold": 0.6}`."""
        if isinstance(name_or_path, str) and (
            known := catalogue.manifest_of(name_or_path, settings)
        ):
            return cls(known)
        path = Path(name_or_path)
        if not path.exists() and str(name_or_path) == path.stem:
            fix = validation.suggestion(path.name, catalogue.names())
            raise ManifestError(f"{path.name!r} is neither a file nor in the catalogue: {fix}")
        if bundles.is_pipeline(path):
            return cls(bundles.read(path, settings or {}))
        if path.suffix.lower() in (".onnx", ".tflite", ".xml", ".vlm") and path.exists():
            raise ManifestError(f"{path} is a network: give a manifest that names it in [network]")
        return cls(manifest.read(path, settings))

    @classmethod
    def from_settings(
        cls, table: Mapping[str, object], folder: str | os.PathLike[str] = "."
    ) -> Self:
        """From a manifest's content. Paths in it start from `folder`."""
        return cls(manifest.parse(table, Path(folder), "settings", "pipeline"))

    def with_decoder(self, factory: Callable[[], StreamDecoder]) -> Self:
        """This pipeline with a decoder of your own: `factory` makes one for each stream."""
        if self.makes_audio:
            raise ManifestError(f"{self.name} makes audio, so it has no scores to decode")
        recipes = self._manifest.recipes
        plugged = {rate: replace(recipes[rate], decoder=Plugged(factory)) for rate in recipes}
        return type(self)(replace(self._manifest, recipes=plugged))

    def quantize(
        self, precision: str, calibration: Iterable[Recording] | None = None, **options: Any
    ) -> Self:
        """This pipeline with its networks in fixed point; the options are `Model.quantize`'s.

        Each recording, a file or `(samples, rate)`, calibrates every network at every rate.
        """
        given = [calibration] if isinstance(calibration, str | os.PathLike) else calibration
        data = None if given is None else functools.partial(self._fed, recordings=list(given))
        each = [self.stage_at(rate) for rate in self.rates]
        return type(self)(bundles.quantized(self._manifest, each, precision, data, options))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole pipeline as one `.vlm` file, which `Pipeline.load` reads."""
        bundles.write(Path(path), self._manifest, [self.stage_at(rate) for rate in self.rates])

    @property
    def precision(self) -> str:
        return self.stage_at(self.rates[-1]).precision

    @property
    def name(self) -> str:
        return self._manifest.name

    @property
    def rates(self) -> tuple[int, ...]:
        """The native sample rates, rising. Any other is resampled to the highest."""
        return tuple(self._manifest.recipes)

    @property
    def latency(self) -> float:
        """The seconds of audio that a result waits for, at the highest rate, with look-ahead."""
        return self.stage_at(self.rates[-1]).latency

    @property
    def frame_seconds(self) -> float:
        """The time from one row of scores to the next, at the highest rate."""
        return self.stage_at(self.rates[-1]).layout.seconds(1)

    @property
    def makes_audio(self) -> bool:
        return self.stage_at(self.rates[-1]).skip is not None

    @property
    def subject(self) -> str | None:
        """What it finds: "speech", or other "events". None if it gives no events."""
        return self.stage_at(self.rates[-1]).decoder.subject

    def hub(
        self,
        slots: int = 256,
        *,
        threads: int = 1,
        backend: str = "native",
        buffer_seconds: float = 600,
    ) -> Hub:
        """A hub for up to `slots` live streams, each with up to `buffer_seconds` waiting."""
        return Hub(Slots(self.stage_at, slots, threads, backend), self.rates[-1], buffer_seconds)

    def score(
        self,
        audio: Given,
        rate: int | None = None,
        *,
        channel: int | None = None,
        backend: str = "native",
    ) -> Result:
        """Run a whole file, or samples and their rate. Channels are mixed unless one is picked."""
        with opened(audio, rate, channel) as (name, blocks, own_rate):
            return _score(Slots(self.stage_at, 1, 1, backend, live=False), name, blocks, own_rate)

    def __repr__(self) -> str:
        return f"Pipeline({self.name!r}, rates={self.rates})"

    def _fed(
        self, rate: int, number: int, recordings: Iterable[Recording]
    ) -> Iterator[dict[str, Array]]:
        """For each recording, the frames that one of the networks is given at a native rate."""
        whole = self.stage_at(rate)
        start, inputs = stages.feeding(self._manifest, whole, number), whole.networks[number].inputs
        ends = np.cumsum([math.prod(shape) for shape in inputs.values()])
        for recording in recordings:
            audio, given = recording if isinstance(recording, tuple) else (recording, None)
            with opened(audio, given, None) as (name, blocks, own_rate):
                result = _score(Slots(lambda _: start, 1, live=False), name, blocks, own_rate)
            if result.error:
                raise AudioError(f"{name}: {result.error}")
            yield dict(zip(inputs, np.split(result.scores, ends[:-1], axis=1), strict=True))

    def stage_at(self, rate: int) -> stages.Stage:
        """Internal: what a stream at this rate runs."""
        native = rate if rate in self._manifest.recipes else self.rates[-1]
        with self._lock:
            if native not in self._stages:
                self._stages[native] = stages.make(self._manifest, native)
            return self._stages[native]


def _score(slots: Slots, name: str, blocks: Iterable[Array], rate: int) -> Result:
    try:
        slot = slots.open(rate)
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
