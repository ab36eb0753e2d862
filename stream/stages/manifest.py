"""Manifests: the TOML files that name a front end, networks and a decoder."""

import inspect
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from voxloom.engine import Model, load
from voxloom.engine.storage import expanded
from voxloom.stream import validation
from voxloom.stream.audio.resample import MAX_RATE, MIN_RATE
from voxloom.stream.decoders import DECODERS
from voxloom.stream.decoders.base import Count, Settings
from voxloom.stream.errors import ManifestError
from voxloom.stream.frontends import FRONT_ENDS
from voxloom.stream.frontends.base import FrontEnd
from voxloom.stream.frontends.settings import Context, Frames
from voxloom.stream.frontends.spectral import Window
from voxloom.stream.recognition.decoder import Kaldi
from voxloom.stream.stages.archives import untarred
from voxloom.stream.stages.weights import Download, fetch
from voxloom.stream.texts import TextError, read_text
from voxloom.stream.utterances import UTTERANCE_MODELS
from voxloom.stream.utterances.base import UtteranceSettings

VERSION = 1
MAX_BYTES = 1 << 20
MAX_NETWORKS = 64

Rate = Annotated[int, msgspec.Meta(ge=MIN_RATE, le=MAX_RATE)]
Language = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z]{2,3}(-[A-Za-z0-9]{1,8}){0,8}\Z")]


class _Table(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Network(_Table, frozen=True, kw_only=True):
    path: str
    shapes: dict[str, tuple[int, ...]] | None = None
    constants: dict[str, bool | int | float | list[Any]] | None = None
    states: dict[str, str] | None = None
    time: dict[str, int] | None = None
    outputs: list[str] | None = None
    feature_transform: str | None = None
    softmax: bool = True
    counts: str | None = None
    context: tuple[int, int] = (0, 0)
    subsampling: int = 1
    separate_windows: bool = False
    takes: str | dict[str, str] | None = None  # a signal, or one for each input; None: the latest
    gives: str | dict[str, str] = "features"  # a signal for all outputs, or one for each in use
    transposed: tuple[str, ...] = ()  # inputs and outputs whose last two axes are swapped
    activation: Literal["none", "sigmoid", "softmax"] = "none"
    scale: float = 1  # its outputs are multiplied by this, after the activation,
    offset: float = 0  # and then this is added
    window_axis: Count | None = None  # its first input holds the last few frames, along this axis
    window_step: Frames = 1  # rows of that window in each frame
    partial_sums: bool = False  # convolutions keep those as their state, where they are fewer
    lag: Context = 0  # its mask, filter or spectrum is for the frame this long before its input's
    taps: Frames = 1  # of its filter

    def options(self, locate: Callable[[str], Path]) -> dict[str, Any]:
        """Give the keyword arguments of `load`."""
        options = {key: getattr(self, key) for key in inspect.getfullargspec(load).kwonlyargs}
        return options | {key: locate(name) for key, name in self.other_files.items()}

    @property
    def taken(self) -> set[str]:
        """The signals that `takes` names."""
        return {self.takes} if isinstance(self.takes, str) else {*(self.takes or {}).values()}

    @property
    def given(self) -> set[str]:
        return {self.gives} if isinstance(self.gives, str) else {*self.gives.values()}

    @property
    def other_files(self) -> dict[str, str]:
        names = {"feature_transform": self.feature_transform, "counts": self.counts}
        return {key: name for key, name in names.items() if name is not None}


class Quiet(_Table, frozen=True, kw_only=True):
    seconds: Annotated[float, msgspec.Meta(gt=0, le=3600)]
    threshold: float = 0.35
    column: Count = 0


class _RateTables(_Table, frozen=True, kw_only=True):
    """The tables that may differ from rate to rate."""

    frontend: dict[str, Any] | None = None
    network: dict[str, Any] | list[dict[str, Any]] | None = None
    decoder: dict[str, Any] | None = None
    reset_when_quiet: dict[str, Any] | None = None


class _Document(_RateTables, frozen=True, kw_only=True):
    version: int = VERSION
    name: str | None = None
    description: str = ""
    licence: str = ""
    language: Language | None = None
    rates: Rate | Annotated[list[Rate], msgspec.Meta(min_length=1, max_length=16)] = 16000
    at: dict[str, dict[str, Any]] = {}
    files: dict[str, Download] = {}


@dataclass(frozen=True)
class Recipe:
    """What runs at one sample rate."""

    rate: int
    frontend: FrontEnd
    networks: tuple[Network, ...]
    decoder: Settings
    quiet: Quiet | None

    @property
    def in_graph(self) -> int:
        """How many of the networks are joined to the front end. The decoder runs the rest."""
        return len(self.networks) - len(self.decoder.networks)


@dataclass(frozen=True)
class Embedded:
    """What stands in for the files that a manifest names, once it is quantised or in a `.vlm`."""

    models: Mapping[int, Sequence[Model]]  # by rate
    files: Mapping[str, Path]  # those of the front end and the decoder
    digest: str


@dataclass(frozen=True)
class Manifest:
    name: str
    source: str  # for messages
    folder: Path
    description: str
    licence: str
    language: str | None  # a BCP 47 tag, such as "de" or "en-US"
    files: Mapping[str, Download]
    recipes: Mapping[int, Recipe]  # from the lowest rate up
    table: Mapping[str, object]  # as written, and the settings laid over it
    settings: Mapping[str, object]
    compiled: Embedded | None = None

    def locate(self, name: str) -> Path:
        """Fetch a file that the settings name if `[files]` lists it, or else look in `folder`."""
        if self.compiled and name in self.compiled.files:
            return self.compiled.files[name]
        if name in self.files:
            return fetch(name, self.files[name], self.files)
        archive, _, member = name.partition("/")
        if archive in self.files:
            return untarred(fetch(archive, self.files[archive]), member)
        path = self.folder / expanded(name)
        if not path.is_file():
            raise ManifestError(f"{self.source}: it names {name!r}, but {path} is not a file")
        return path


def read(path: Path, settings: Mapping[str, object] | None = None) -> Manifest:
    return parse(table_in(path), path.parent, str(path), path.stem, settings)


def table_in(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, MAX_BYTES))
    except OSError as error:
        raise ManifestError(f"{path}: {error.strerror}") from None
    except TextError as error:
        raise ManifestError(f"{path}: not a manifest, which is TOML: {error.cause}") from None
    except tomllib.TOMLDecodeError as error:
        raise ManifestError(f"{path}: {validation.toml_fault(error)}") from None
    except RecursionError:
        raise ManifestError(f"{path}: its values are nested too deeply") from None


def parse(
    table: Mapping[str, object],
    folder: Path,
    source: str,
    name: str,
    settings: Mapping[str, object] | None = None,
) -> Manifest:
    """Check a manifest's content. `settings` win over it, and over its tables for single rates."""
    try:
        table, settings = validation.plain(table), validation.plain(settings or {})
        settings = {_in_full(key): value for key, value in settings.items()}
        if "stage" in table:
            raise ValueError("it is a list of stages, and cannot be one of them")
        if isinstance(table.get("version"), int) and table["version"] != VERSION:
            raise ValueError(
                f"its version is {table['version']!r}, and this Voxloom reads versions 1 and 2"
            )
        document = validation.checked(validation.overridden(table, settings), _Document)
        rates = sorted({document.rates} if isinstance(document.rates, int) else {*document.rates})
        written = validation.checked(table, _Document).at
        for key in document.at:
            validation.checked(document.at[key], _RateTables, f"at.{key}")
            if key not in map(str, rates) and not ("rates" in settings and key in written):
                raise ValueError(f"[at.{key}] is for a rate that is not in rates = {rates}")
        recipes = {}
        for rate in rates:
            own = validation.overridden(
                validation.merged(table, document.at.get(str(rate), {})), settings
            )
            recipes[rate] = _recipe(rate, validation.checked(own, _Document))
    except (ValueError, RecursionError) as error:
        raise ManifestError(f"{source}: {error}") from None
    about = document.description, document.licence, document.language
    return Manifest(
        document.name or name,
        source,
        folder.absolute(),
        *about,
        document.files,
        recipes,
        table,
        settings,
    )


def utterance_recipe(rate: int, decoder: UtteranceSettings) -> Recipe:
    """No stream runs its graph, which is there so that tools can treat every stage alike."""
    return Recipe(rate, Window(size=rate // 100), (), decoder, None)


def _in_full(key: str) -> str:
    """A plain key is the decoder's, unless it is one of a manifest's own."""
    return key if "." in key or key in _Document.__struct_fields__ else f"decoder.{key}"


def _recipe(rate: int, tables: _RateTables) -> Recipe:
    decoders = DECODERS | {"kaldi": Kaldi} | UTTERANCE_MODELS
    decoder = validation.typed(tables.decoder or {"type": "scores"}, decoders, "decoder")
    if isinstance(decoder, UtteranceSettings):
        if tables.frontend or tables.network or tables.reset_when_quiet:
            raise ValueError("this decoder hears whole utterances, so it takes no other table")
        return utterance_recipe(rate, decoder)
    if tables.frontend is None:
        raise ValueError("the table [frontend] is missing")
    if isinstance(tables.network, dict):
        networks = {"network": tables.network}
    else:
        networks = {f"network.{i}": table for i, table in enumerate(tables.network or [])}
    if len(networks) > MAX_NETWORKS:
        raise ValueError(f"it chains {len(networks)} networks, and the limit is {MAX_NETWORKS}")
    quiet = tables.reset_when_quiet
    recipe = Recipe(
        rate,
        validation.typed(tables.frontend, FRONT_ENDS, "frontend"),
        tuple(validation.checked(table, Network, where) for where, table in networks.items()),
        decoder,
        None if quiet is None else validation.checked(quiet, Quiet, "reset_when_quiet"),
    )
    if names := recipe.decoder.networks:
        if recipe.in_graph < 0 or quiet:
            needs = f"a [network] for each of {', '.join(names)}"
            raise ValueError(f"this decoder takes {needs}, and no [reset_when_quiet]")
        loading = {"path", *inspect.getfullargspec(load).kwonlyargs}
        own = list(networks.values())[recipe.in_graph :]
        if unused := [key for table in own for key in table if key not in loading]:
            raise ValueError(f"with this decoder, [network] takes no {unused[0]!r}")
    return recipe
