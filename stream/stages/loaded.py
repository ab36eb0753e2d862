"""A pipeline at one of its native rates, ready to run."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from voxloom.engine import Model, ModelError, load
from voxloom.engine.cache import mapped
from voxloom.engine.precisions import PRECISIONS
from voxloom.stream import checksums
from voxloom.stream.audio import resample
from voxloom.stream.decoders.base import Audio, Layout, Settings
from voxloom.stream.errors import ManifestError
from voxloom.stream.frontends.base import Framing
from voxloom.stream.stages.assembly import OUTPUT, Assembly
from voxloom.stream.stages.manifest import Manifest, Recipe
from voxloom.stream.utterances.base import UtteranceSettings


@dataclass(frozen=True)
class LoadedStage:
    rate: int
    framing: Framing
    model: Model
    decoder: Settings
    layout: Layout
    skip: int | None  # samples that the model gives before the stream's first; None: no audio
    fingerprint: bytes  # of the settings and the files, and the same on every machine
    networks: tuple[Model, ...]
    files: dict[str, Path]  # that the front end and the decoder read
    manifest: Manifest

    @property
    def precision(self) -> str:
        """The narrowest of its networks'."""
        used = {network.precision for network in self.networks}
        return next((name for name in PRECISIONS if name in used), "float32")

    @property
    def latency(self) -> float:
        """Seconds from the first sample that a frame stands for to the frame's result."""
        framing = self.framing
        waited = framing.size - framing.lead + self.model.lookahead * framing.hop
        waited += self.decoder.lookahead(self.layout) * self.layout.step
        return (waited + (self.skip or 0)) / self.rate

    def needed_for_row(self, rate: int, row: int) -> int:
        """Count the samples that a stream at `rate` must have for this row to be made."""
        framing, frame = self.framing, row * self.model.stride + self.model.lookahead
        native = max(frame * framing.hop + framing.size - framing.lead, framing.least)
        return resample.needed(rate, self.rate, native)

    def needed_for_audio(self, rate: int, length: int) -> int:
        """Count the samples that a stream at `rate` must have to get so much audio back."""
        if not (native := resample.needed(self.rate, rate, length)):
            return 0
        row = (native + (self.skip or 0) - 1) // self.framing.hop
        return max(self.needed_for_row(rate, row), resample.needed(rate, self.rate, native), length)

    def row_end(self, rate: int, row: int) -> int:
        """Give the position, in a stream at `rate`, at which a row ends."""
        return (row + 1) * self.layout.step * rate // self.rate

    def row_at(self, rate: int, position: int) -> int:
        """Give the first row that ends at this position or later."""
        return -(-position * self.rate // (self.layout.step * rate)) - 1


def make(manifest: Manifest, rate: int) -> LoadedStage:
    recipe, compiled = manifest.recipes[rate], manifest.compiled
    files: dict[str, Path] = {}
    small_files: dict[str, Path] = {}
    networks: list[Model] = []

    def locate_weights(name: str) -> Path:
        if name not in files:
            files[name] = manifest.locate(name)
        return files[name]

    def locate(name: str) -> Path:
        return small_files.setdefault(name, locate_weights(name))

    try:
        assembly = Assembly(recipe, locate)
        for number, network in enumerate(recipe.networks):
            if compiled:
                networks.append(compiled.models[rate][number])
            else:
                path, options = locate_weights(network.path), network.options(locate_weights)
                options["separate_windows"] |= network.window_axis is not None
                model = load(path, **options)
                networks.append(assembly.sliding(network, model))
            if number < recipe.in_graph:
                assembly.add(number, network, networks[-1])
        if isinstance(recipe.decoder, Audio):
            graph, block, delay = assembly.audio(recipe.decoder)
            framing, skip = _overlapping(assembly.framing, block, delay)
            width = 0
        else:
            graph, framing, skip = assembly.scores(), assembly.framing, None
            width = graph.outputs[OUTPUT].size
        own = dict(zip(recipe.decoder.networks, networks[recipe.in_graph :], strict=True))
        layout = Layout(rate, framing.hop * graph.stride, width, locate, own)
        recipe.decoder.check(layout)  # so that a misfit is found now, not by the first stream
    except (ManifestError, ModelError):
        raise
    except ValueError as error:
        raise ManifestError(f"{manifest.source}: {error}") from None
    if isinstance(recipe.decoder, UtteranceSettings):
        recipe.decoder.files(locate)  # Locating them puts them in the fingerprint.
    companions = [path for network in networks for path in network.companions]
    digests = [checksums.digest(path) for path in (*files.values(), *companions)]
    fingerprint = _fingerprint(recipe, [*digests, compiled.digest] if compiled else digests)
    runs = rate, framing, Model(mapped(graph)), recipe.decoder, layout, skip
    return LoadedStage(*runs, fingerprint, tuple(networks), small_files, manifest)


def _overlapping(framing: Framing, block: int, delay: int) -> tuple[Framing, int]:
    """Add frames at both ends until every sample has all its overlaps."""
    hop = framing.hop
    lead = framing.lead + max(-(-(framing.size - hop - framing.lead) // hop), 0) * hop
    skip = lead - (framing.size - block) + delay  # a block is the end of its frame
    return replace(framing, lead=lead, count=lambda n: -(-(n + skip) // hop) if n else 0), skip


def _fingerprint(recipe: Recipe, digests: list[str]) -> bytes:
    networks = [  # Where files lie, and what only permits loading them, changes no result.
        msgspec.structs.replace(
            network, separate_windows=False, **dict.fromkeys(["path", *network.other_files], "")
        )
        for network in recipe.networks
    ]
    parts = [recipe.frontend, *networks, recipe.decoder, recipe.quiet]
    described = [(type(part).__name__, _chosen(part)) for part in parts if part is not None]
    content = recipe.rate, described, digests
    encoded = msgspec.json.encode(content, enc_hook=_name, order="sorted")
    return hashlib.sha256(encoded).digest()[:16]


def _name(factory: object) -> str:
    """Name a user's own decoder."""
    return str(getattr(factory, "__qualname__", type(factory).__qualname__))


def _chosen(part: msgspec.Struct) -> dict[str, object]:
    """Leave out the settings that have their defaults, so that a new one keeps snapshots valid."""
    defaults = {each.name: each.default for each in msgspec.structs.fields(part)}
    return {k: value for k, value in msgspec.structs.asdict(part).items() if value != defaults[k]}
