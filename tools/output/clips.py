"""The options of `voxloom score` that cut audio, and the folder and the index of its clips."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click

from voxloom.stream import Pipeline
from voxloom.stream.corpus.entries import Clip
from voxloom.stream.corpus.job import Channel, Cutting
from voxloom.stream.errors import warn
from voxloom.stream.outputs import clean_up, open_addition, open_output
from voxloom.stream.texts import printable
from voxloom.tools.common import options
from voxloom.tools.inputs.recordings import Inputs
from voxloom.tools.output import recordings
from voxloom.tools.output.sinks import Sink, Started

_NAME = re.compile(r"(.+)-[0-9]{8,}-[0-9]{8,}\.wav", re.S)
_PAUSE = 0.5  # seconds that are left of a silence


def seconds_option(flag: str, least: float, text: str) -> Callable[[Any], Any]:
    def finite(context: click.Context, option: click.Parameter, value: float | None) -> object:
        if value is not None and not math.isfinite(value):
            raise click.BadParameter("give a number of seconds")
        return value

    return click.option(flag, type=click.FloatRange(least), metavar="S", callback=finite, help=text)


clip_options = options(
    click.option("--clips", metavar="FOLDER", help="Cut each segment out, as a WAV file."),
    seconds_option(
        "--split", 0.5, "Split segments that are longer than this, at their best pauses."
    ),
    seconds_option("--join", 0.5, "Join neighbouring segments, up to this length."),
    click.option("--cut-silence", is_flag=True, help="Save --audio without its silences."),
    seconds_option(
        "--max-gap",
        0,
        "The longest pause that --join bridges (by default any), or that --cut-silence leaves "
        f"({_PAUSE}).",
    ),
    click.option(
        "--original",
        is_flag=True,
        help="Cut clips and silences out of the input, even if the model cleans it.",
    ),
)


@dataclass(frozen=True)
class ClipFolder:
    path: Path
    index: Path

    def holds(self, file: Path) -> bool:
        """Whether a file has the place and the name of a clip."""
        return bool(_NAME.fullmatch(file.name)) and self.path.resolve() in file.resolve().parents

    def existing(self, stems: Mapping[str, Path], channel: Channel) -> dict[str, list[Path]]:
        """By id, the files that are named like its clips."""
        ids, found = {str(stem): id for id, stem in stems.items()}, defaultdict(list)
        for path in self.path.rglob("*.wav"):
            if name := _NAME.fullmatch(str(path)):
                stem = name[1].rpartition("-ch")[0] if channel == "split" else name[1]
                if stem in ids:
                    found[ids[stem]].append(path)
        return found

    def plan(self, inputs: Inputs) -> dict[str, Path]:
        """Return how the paths of each id's clips begin, and refuse a wrong call."""
        for each in inputs.found:
            if each.live:
                raise click.UsageError("--clips reads its input again, so save the pipe to a file")
            if self.holds(Path(each.source)):
                name = printable(each.name)
                raise click.UsageError(f"{name} is an input: give --clips another folder")
        return recordings.in_folder(str(self.path), inputs, "")


def take_cutting(
    values: dict[str, Any], shard: tuple[int, int] | None
) -> tuple[Cutting | None, ClipFolder | None]:
    """Take the values of `clip_options` out of a command's, and check them."""
    folder, split, join, gap = map(values.pop, ("clips", "split", "join", "max_gap"))
    shortens, original = values.pop("cut_silence"), values.pop("original")
    if gap is not None and not (join or shortens):
        raise click.UsageError("--max-gap needs --join or --cut-silence")
    if original and not (folder or shortens):
        raise click.UsageError("--original needs --clips or --cut-silence")
    pause = (_PAUSE if gap is None else gap) if shortens else None
    cutting = Cutting(split, join, gap, pause, cleaned=bool(folder or shortens) and not original)
    if folder in ("", "-"):
        raise click.UsageError("--clips needs the name of a folder")
    # Shards may share the folder, and their indexes sort in order.
    part = f"-{shard[0]:0{len(str(shard[1]))}}-of-{shard[1]}" if shard else ""
    return (
        cutting if folder or split or join or shortens else None,
        ClipFolder(Path(folder), Path(folder, f"index{part}.jsonl")) if folder else None,
    )


def fitted(cutting: Cutting, pipeline: Pipeline) -> Cutting:
    """Refuse cuts for which a pipeline finds nothing, and settle which audio they are made in."""
    name, subjects = printable(pipeline.name), {x.decoder.subject for x in pipeline.stage_list}
    if cutting.reshapes and pipeline.subject != "speech":
        raise click.UsageError(f"--split and --join need a model like silero-vad, and not {name}")
    if cutting.pause is not None and subjects.isdisjoint({"speech", "words"}):
        raise click.UsageError(f"{name} finds no speech: --cut-silence needs {name}+silero-vad")
    if not pipeline.subject:
        raise click.UsageError(f"{name} gives no events: --clips needs a model like silero-vad")
    denoisers = [stage for stage in pipeline.stage_list if stage.makes_audio]
    if cutting.cleaned and denoisers and denoisers[-1].gated:
        warn(f"{name} has a gated denoiser, whose audio lacks the input's times: the input is cut")
    return replace(cutting, cleaned=cutting.cleaned and bool(denoisers) and not denoisers[-1].gated)


@dataclass
class Indexing(Sink):
    """Writes a line for each clip, with the keys of a NeMo manifest."""

    folder: ClipFolder
    edited: Mapping[Path, set[str]]  # as for `Printing`

    def open(self, stack: ExitStack) -> None:
        index = self.folder.index
        self._written, self._ids = set[str](), set[str]()  # Clips go by their paths in the folder.
        opened = open_addition(index) if index in self.edited else open_output(index)
        self._file, self._listed = stack.enter_context(opened), self.edited.get(index, set())
        stack.push(lambda failure, *_: None if failure else self._tidy())

    def begin(self, started: Started) -> None:
        self._started = started
        self._ids.update(started.ids)

    def clip(self, clip: Clip) -> None:
        each = self._started.input
        name = Path(clip.path).relative_to(self.folder.path.absolute()).as_posix()
        offset = each.span.start if each.span else 0
        fields = {
            "audio_filepath": name,
            "duration": round(clip.end - clip.start, 6),
            "source": str(each.source),
            "source_id": self._started.ids[clip.stream],
            "start": round(offset + clip.start, 6),
            "end": round(offset + clip.end, 6),
        }
        said = {key: x for key, x in (("label", clip.label), ("text", clip.text)) if x}
        if each.id not in self._listed:
            self._file.write(json.dumps(fields | said).encode() + b"\n")
        self._written.add(name)

    def _tidy(self) -> None:
        """Clear what killed workers left, and tell of clips that other settings once made."""
        top = self.folder.path
        clean_up(top / name for name in self._written)
        found = (_NAME.fullmatch(path.relative_to(top).as_posix()) for path in top.rglob("*.wav"))
        older = [x[0] for x in found if x and x[1] in self._ids and x[0] not in self._written]
        if older:
            told = f"the index leaves out clips of an earlier run: {len(older):,}, as {min(older)}"
            warn(f"{top}: {told}")
