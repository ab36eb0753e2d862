"""Where the results of a job go."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import click

from voxloom.stream import outputs
from voxloom.stream.corpus.job import AnyModel, Input, JobSettings, stamp
from voxloom.stream.corpus.journal import SETTINGS
from voxloom.stream.corpus.run import Job
from voxloom.stream.texts import printable
from voxloom.tools.common import report
from voxloom.tools.inputs.recordings import Inputs
from voxloom.tools.output import recordings
from voxloom.tools.output.archives import Target
from voxloom.tools.output.clips import ClipFolder
from voxloom.tools.scoring.sharing import Sharing


@dataclass
class Outputs:
    """What a command was asked to write, and the paths that follow from that."""

    sharing: Sharing = field(default_factory=Sharing)
    scores: Target | None = None
    audio: str | None = None
    bits: str | None = None
    mono: bool = False
    events: Path | None = None  # None is standard output, unless there is a `folder`
    folder: str | None = None  # for a file of events for each input
    clips: ClipFolder | None = None
    picture: str | None = None
    keep_video: bool = False  # whether the videos in a folder of audio keep their pictures
    shortens: bool = False  # whether the audio is written without its silences
    sounds: dict[str, Path] = field(default_factory=dict)  # by id, as are the next three
    stems: dict[str, Path] = field(default_factory=dict)  # how the paths of clips begin
    documents: dict[str, Path] = field(default_factory=dict)
    pictures: dict[str, Path] = field(default_factory=dict)  # which inputs may share
    style: object = None  # what decides how events are written, in a form for JSON
    # The files that the user has edited since a job ended, and the ids that they list.
    edited: dict[Path, set[str]] = field(default_factory=dict)

    @property
    def files(self) -> list[Path]:
        """The files that the whole job has one of."""
        return [*self._named_files, *([self.clips.index] if self.clips else [])]

    @property
    def folders(self) -> list[str | Path]:
        audio = self.audio if self.audio and recordings.is_folder(self.audio) else None
        return [*filter(None, [audio, self.folder, self.clips.path if self.clips else None])]

    def of(self, id: str) -> list[Path]:
        """An input's own files, apart from its clips."""
        return [each[id] for each in (self.sounds, self.documents, self.pictures) if id in each]

    def plan(self, inputs: Inputs, suffix: str = "") -> None:
        """Name each input's files, and refuse a wrong call. `run_job` checks what they replace."""
        self.sounds = (
            {} if self.audio is None else recordings.plan(self.audio, inputs, self.keep_video)
        )
        self._check_audio(inputs)
        self.documents = recordings.in_folder(self.folder, inputs, suffix) if self.folder else {}
        inputs.protect(self._named_files)
        sounds, index = [*self.sounds.values()], [self.clips.index] if self.clips else []
        named = sounds if self.audio and not recordings.is_folder(self.audio) else []
        inputs.claim(named, [*([] if named else sounds), *self.documents.values(), *index])
        if taken := [folder for folder in self.folders if Path(folder).is_file()]:
            raise click.UsageError(f"{printable(str(taken[0]))} is a file, but a folder is needed")
        if self.sharing.resume and not self.audio and not self.job_folder:
            raise click.UsageError("--resume needs a file to write, such as --output events.jsonl")
        self.stems = self.clips.plan(inputs) if self.clips else {}

    def _check_audio(self, inputs: Inputs) -> None:
        videos = [*filter(recordings.is_video, self.sounds.values())]
        if self.keep_video and self.audio is None:
            raise click.UsageError("--keep-video needs --audio")
        if self.shortens and videos:
            raise click.UsageError(
                "silences cannot be cut out of a video without encoding its picture again, which "
                "Voxloom does not do: write a .wav, or take the times to a video editor"
            )
        if self.bits and videos and len(videos) == len(self.sounds) and not self.clips:
            raise click.UsageError("--bits is not for a video, whose sound keeps its own depth")
        if self.shortens and any(each.live for each in inputs.found):
            raise click.UsageError(
                "--cut-silence reads its input again, so save the pipe to a file"
            )

    def check_model(self, name: str, subject: str | None, audio: bool, scores: bool) -> None:
        """Refuse to ask of a model what it does not give, and say so if all it gives is lost."""
        name = printable(name)
        if self.audio is not None and not (audio or self.shortens):
            raise click.UsageError(f"{name} makes no audio: --audio needs a model like dtln")
        if self.scores and subject == "words" and not scores:
            raise click.UsageError(f"{name} gives words, and no scores")
        if not (subject or self.scores or self.audio or self.picture):
            wanted = "--audio" if audio else "--scores"
            report("note", f"{name} gives no events: {wanted} saves what it makes")

    def job(self, model: AnyModel, settings: JobSettings, inputs: Sequence[Input]) -> Job:
        """Make this shard's job. Scores are kept if the settings or the outputs want them."""
        sharing = self.sharing
        return Job(
            model,
            replace(settings, scores=settings.scores or self.scores is not None),
            sharing.share(inputs),
            {} if self.shortens else self.sounds,
            self.stems,
            self.job_folder,
            sharing.resume,
            sharing.jobs,
            sharing.scheduler,
            bits=self.bits,
            shortened=self.sounds if self.shortens else {},
            mono=self.mono,
        )

    def without_own(self, searched: Path, files: list[Path]) -> list[Path]:
        """Leave out of an input folder's files the clips and audio that this call made before."""
        if self.clips and searched.resolve() in self.clips.path.resolve().parents:
            files = [file for file in files if not self.clips.holds(file)]
        audio = Path(os.path.realpath(self.audio)) if self.audio else None
        if not (audio and audio.is_relative_to(searched.resolve())):
            return files
        below = searched / audio.relative_to(searched.resolve())
        suffix = partial(recordings.suffix_for, keep_video=self.keep_video)
        places = ((x, below / x.relative_to(searched).with_suffix(suffix(x))) for x in files)
        made = {sound for source, sound in places if sound != source}
        begun = self.sharing.resume and self.job_folder and stamp(self.job_folder / SETTINGS)

        def is_own(file: Path) -> bool:
            recent = begun and (status := stamp(file)) and status[1] >= begun[1]
            return bool(recent) or outputs.rule().wrote(file)

        return [file for file in files if not (file in made and is_own(file))]

    @property
    def job_folder(self) -> Path | None:
        """It is named after the first output and lies beside it, so the same command finds it."""
        if files := [path for path in self.files if not outputs.is_special(path)]:
            real = Path(os.path.realpath(files[0]))
            name = os.fsencode(real.name)
            short = real.name if len(name) < 200 else hashlib.sha256(name).hexdigest()
            return real.with_name(f".{short}.voxloom-job")
        if self.folders:  # which shards may share
            part, parts = self.sharing.shard or (1, 1)
            return Path(self.folders[0], f".{part}-of-{parts}.voxloom-job")
        return None

    @property
    def _named_files(self) -> list[Path]:
        return [*filter(None, [self.events]), *(self.scores.paths if self.scores else [])]
