"""A pipeline at one of its native rates, ready to run."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from voxloom.engine import Model, ModelError
from voxloom.stream import weights
from voxloom.stream.chain import OUTPUT, Chain
from voxloom.stream.decoders.base import Audio, Layout, Settings
from voxloom.stream.errors import ManifestError
from voxloom.stream.frontends.base import Framing
from voxloom.stream.manifest import Manifest, Recipe


@dataclass(frozen=True)
class Plan:
    rate: int
    framing: Framing
    model: Model
    decoder: Settings
    layout: Layout
    skip: int | None  # samples that the model gives before the stream's first; None: no audio
    fingerprint: bytes  # of the settings and the files, and the same on every machine

    @property
    def latency(self) -> float:
        """Seconds from the first sample that a frame stands for to the frame's result."""
        framing = self.framing
        waited = framing.size - framing.lead + self.model.lookahead * framing.hop
        return (waited + (self.skip or 0)) / self.rate


def make(manifest: Manifest, rate: int) -> Plan:
    recipe = manifest.recipes[rate]
    files: dict[str, Path] = {}

    def locate(name: str) -> Path:
        if name not in files:
            files[name] = manifest.locate(name)
        return files[name]

    try:
        chain = Chain(recipe, locate)
        if isinstance(recipe.decoder, Audio):
            graph, block = chain.audio(recipe.decoder)
            framing, skip = _overlapping(chain.framing, block, recipe.decoder.delay)
            width = 0
        else:
            graph, framing, skip = chain.scores(), chain.framing, None
            width = graph.outputs[OUTPUT].size
        layout = Layout(rate, framing.hop * graph.stride, width, locate)
        recipe.decoder.create(layout, 1)  # so that a misfit is found now, not by the first stream
    except (ManifestError, ModelError):
        raise
    except ValueError as error:
        raise ManifestError(f"{manifest.source}: {error}") from None
    fingerprint = _fingerprint(recipe, list(files.values()))
    return Plan(rate, framing, Model(graph), recipe.decoder, layout, skip, fingerprint)


def _overlapping(framing: Framing, block: int, delay: int) -> tuple[Framing, int]:
    """Add frames at both ends until every sample has all its overlaps."""
    hop = framing.hop
    lead = framing.lead + max(-(-(framing.size - hop - framing.lead) // hop), 0) * hop
    skip = lead - (framing.size - block) + delay  # a block is the end of its frame
    return replace(framing, lead=lead, count=lambda n: -(-(n + skip) // hop) if n else 0), skip


def _fingerprint(recipe: Recipe, files: list[Path]) -> bytes:
    networks = [msgspec.structs.replace(network, path="") for network in recipe.networks]
    stages = [recipe.frontend, *networks, recipe.decoder, recipe.quiet]
    described = [(type(stage).__name__, _chosen(stage)) for stage in stages if stage is not None]
    content = recipe.rate, described, [weights.digest(path) for path in files]
    return hashlib.sha256(msgspec.json.encode(content, enc_hook=_name, order="sorted")).digest()[
        :16
    ]


def _name(factory: object) -> str:
    """What stands for a user's own decoder."""
    return str(getattr(factory, "__qualname__", type(factory).__qualname__))


def _chosen(stage: msgspec.Struct) -> dict[str, object]:
    """The settings that differ from their defaults, so that adding one keeps snapshots valid."""
    defaults = {each.name: each.default for each in msgspec.structs.fields(stage)}
    return {k: value for k, value in msgspec.structs.asdict(stage).items() if value != defaults[k]}
