"""What is to be scored, and how."""

import math
import os
import stat
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from voxloom.engine import Model as Network
from voxloom.engine.model import identity as network_identity
from voxloom.engine.storage import expanded, file_digest
from voxloom.stream.audio.far_end import FarEndReader, without_channel
from voxloom.stream.audio.files import RawFormat, open_audio, open_command
from voxloom.stream.audio.reader import Channel as Channel
from voxloom.stream.audio.resample import MAX_RATE, MIN_RATE
from voxloom.stream.audio.sources import AudioFile, Depth
from voxloom.stream.audio.spans import Span, open_span
from voxloom.stream.corpus.matrices import Matrix
from voxloom.stream.errors import AudioError, ManifestError
from voxloom.stream.pipeline import Pipeline
from voxloom.stream.recordings import VIDEOS, OutputDepth, Recording, open_recording
from voxloom.stream.runtime.chain import fingerprint


class FarEndSource(NamedTuple):
    path: str | None  # absolute; None is the input itself
    channel: int | None  # None is the mix


@dataclass(frozen=True, slots=True)
class Input:
    id: str
    source: str | Path  # "-" is standard input
    span: Span | None = None  # None is all of it
    track: int | None = None  # None is the file's default
    command: str | None = None  # a shell line that writes the audio; `source` then only names it
    matrices: tuple[Matrix, ...] = ()  # of features, in place of audio: one for each model input
    far_end: FarEndSource | None = None

    @property
    def name(self) -> str:
        """What messages and headings call it."""
        if self.matrices:
            return self.id
        name = "standard input" if self.source == "-" else str(self.source)
        return f"{name} ({self.id})" if self.span else name

    def item(self, **more: Any) -> "Item":
        path = "-" if self.source == "-" else os.path.join(os.getcwd(), self.source)  # noqa: PTH109, PTH118
        own = self.span, self.track, self.command, self.matrices, self.far_end
        return Item(self.name, path, *own, **more)

    def open(self, raw: RawFormat | None = None) -> AudioFile:
        return self.item().open(raw)

    @property
    def live(self) -> bool:
        """Whether it can be read only once, or only by this process."""
        if self.source == "-" or str(self.source).startswith(("/dev/std", "/dev/fd/", "/proc/")):
            return True
        try:
            return not stat.S_ISREG(Path(self.source).stat().st_mode)
        except (OSError, ValueError):
            return False


@dataclass(frozen=True, eq=False)
class Item:
    """An input as a worker is given it, with the files that are to be made of it."""

    name: str  # as the user wrote it
    path: str  # absolute, or "-"
    span: Span | None = None
    track: int | None = None
    command: str | None = None
    matrices: tuple[Matrix, ...] = ()
    far_end: FarEndSource | None = None
    live: bool = False
    key: str = ""  # of its record
    weight: int = 0  # an estimate of the work
    audio: str | None = None  # where to write what the model makes
    shortened: str | None = None  # where to write it without its silences
    spooled: bool = False  # whether what the model makes is kept, to be cut when it ends
    clips: str | None = None  # how the paths of its clips begin
    bits: str | None = None  # of the samples that are written; None keeps the input's
    mono: bool = False  # whether its audio is that of the mix
    done: bool = False  # whether an earlier run did it, so that edits to its files stay

    @property
    def denoised(self) -> bool:
        """Whether the audio that the model makes is wanted."""
        return bool(self.audio or self.spooled)

    def record(self, rate: int, channels: int, depth: Depth) -> AbstractContextManager[Recording]:
        """Open the file for what the model makes of an input of this depth."""
        path = Path(self.audio or "")
        if path.suffix.lower() in VIDEOS:
            from voxloom.stream.videos import open_video  # late, as PyAV is slow to load

            return open_video(path, self.path, self.track, rate, channels, self.done)
        return open_recording(path, rate, channels, OutputDepth.chosen(self.bits, depth), self.done)

    def open(self, raw: RawFormat | None = None) -> AudioFile:
        """Open its audio, which starts where its span does, and has no channel of a far end."""
        return self._microphone(raw, None)

    def open_with_far_end(
        self, raw: RawFormat | None, resources: ExitStack
    ) -> tuple[AudioFile, FarEndReader | None]:
        path, channel = self.far_end or (None, None)
        far_end = FarEndReader() if self.far_end and not path else None
        audio = resources.enter_context(self._microphone(raw, far_end))
        if path:
            played = resources.enter_context(Item(path, path, self.span).open(raw))
            far_end = FarEndReader.of(played, audio.rate, channel)
        return audio, far_end

    def _microphone(self, raw: RawFormat | None, far_end: FarEndReader | None) -> AudioFile:
        path, channel = self.far_end or (None, None)
        if path or channel is None:
            return self._open(raw)
        with ExitStack() as undo:
            audio = without_channel(undo.enter_context(self._open(raw)), channel, far_end)
            undo.pop_all()
        return audio

    def _open(self, raw: RawFormat | None) -> AudioFile:
        opener = open_command if self.command else open_audio
        whole = partial(opener, self.command or self.path, raw, self.name, track=self.track)
        if not self.span:
            return whole()
        recording = self.command or os.path.normpath(self.path), stamp(self.path), raw, self.track
        span = Span(*self.span)  # JSON brings it to a worker as a list.
        return open_span(recording, self.name, whole, span, costly=bool(self.command))


@dataclass(frozen=True)
class JobSettings:
    raw: RawFormat | None = None
    channel: Channel = "mix"
    scores: bool = False  # whether they are wanted, besides the events


@dataclass(frozen=True)
class Cutting:
    """What is done with the segments that are found. Lengths are in seconds."""

    split: float | None = None  # those longer than this
    join: float | None = None  # neighbours, up to this length
    gap: float | None = None  # the longest that joining bridges
    pause: float | None = None  # what is left of each silence, if silences are cut out
    cleaned: bool = False  # whether cuts are made in a denoiser's audio, and not in the input

    def described(self) -> dict[str, object]:
        """Give the form that is stored. Later keys are left out if unused, so old jobs match."""
        unused = ["pause"] * (self.pause is None) + ["cleaned"] * (not self.cleaned)
        return {key: value for key, value in asdict(self).items() if key not in unused}

    @property
    def reshapes(self) -> bool:
        return bool(self.split or self.join)


class FrontEnds:
    """A front end alone, at one sample rate or at each input's own."""

    def __init__(self, table: dict[str, Any], rate: int | None, folder: str) -> None:
        self.table, self.rate, self.folder = table, rate, folder
        self._built: dict[int, Pipeline] = {}

    @property
    def cmvn(self) -> Path | None:
        """The file of statistics that it reads, if any."""
        name = self.table.get("cmvn")
        return Path(self.folder, expanded(name)) if isinstance(name, str) else None

    def pipeline(self, rate: int) -> Pipeline:
        rate = self.rate or rate
        if rate not in self._built:
            if not MIN_RATE <= rate <= MAX_RATE:
                raise AudioError(f"its rate is {rate} Hz, outside {MIN_RATE} to {MAX_RATE}")
            try:
                table = {"rates": rate, "frontend": self.table}
                self._built[rate] = Pipeline.from_settings(table, self.folder)
            except ManifestError as error:  # such as a band that this rate does not reach
                raise AudioError(str(error).removeprefix("settings: ")) from None
        return self._built[rate]


@dataclass(frozen=True)
class BareNetwork:
    """A model that is fed features."""

    model: Network
    inputs: tuple[str, ...]  # the first has a row for each frame
    period: int = 1  # frames for each row of the others

    @property
    def width(self) -> int:
        """The number of values in a row of its outputs, side by side."""
        return sum(map(math.prod, self.model.outputs.values()))


Model = Pipeline | FrontEnds  # what takes audio
AnyModel = Model | BareNetwork


def identity(model: AnyModel) -> object:
    """Describe what decides a model's results, in a form for JSON."""
    if isinstance(model, BareNetwork):
        return [network_identity(model.model), model.inputs, model.period]
    if isinstance(model, Pipeline):
        return [fingerprint(model.stage_list, rate).hex() for rate in model.rates]
    table = dict(model.table)
    if model.cmvn:
        table["cmvn"] = file_digest(model.cmvn)
    return [table, model.rate]


def stamp(path: str | Path) -> tuple[int, int, int] | None:
    """Return a file's size and times, which differ once it has been changed or replaced."""
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path costs more than the call)
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def stream_ids(id: str, channels: int, channel: Channel) -> list[str]:
    return [f"{id}-ch{number}" for number in range(channels)] if channel == "split" else [id]


def segment_name(id: str, start: float, end: float) -> str:
    """Name a segment by its milliseconds, padded so that names sort by time, as Kaldi needs."""
    return f"{id}-{round(start * 1000):08}-{round(end * 1000):08}"
