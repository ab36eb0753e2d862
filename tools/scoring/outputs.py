"""Where the results of a job go."""

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path

import click

from voxloom.stream import outputs
from voxloom.stream.corpus.job import stamp
from voxloom.stream.corpus.journal import SETTINGS
from voxloom.tools.common import printable
from voxloom.tools.inputs.recordings import Inputs, Sift
from voxloom.tools.output import recordings
from voxloom.tools.output.archives import Target
from voxloom.tools.output.clips import ClipFolder
from voxloom.tools.scoring.sharing import Sharing


@dataclass
class Outputs:
    events: Path | None = None  # None is standard output, unless there is a `folder`
    scores: Target | None = None
    audio: str | None = None
    folder: str | None = None  # for a file of events for each input
    clips: ClipFolder | None = None
    picture: str | None = None
    sounds: dict[str, Path] = field(default_factory=dict)  # by id, as are the next two
    documents: dict[str, Path] = field(default_factory=dict)
    pictures: dict[str, Path] = field(default_factory=dict)  # which inputs may share
    style: object = None  # what decides how events are written, in a form for JSON
    # The files that the user has edited since a job ended, and the ids that they list.
    edited: dict[Path, set[str]] = field(default_factory=dict)

    @property
    def files(self) -> list[Path]:
        """Those that the whole job has one of."""
        return [*self._named_files, *([self.clips.index] if self.clips else [])]

    @property
    def folders(self) -> list[str | Path]:
        audio = self.audio if self.audio and recordings.is_folder(self.audio) else None
        return [*filter(None, [audio, self.folder, self.clips.path if self.clips else None])]

    def of(self, id: str) -> list[Path]:
        """An input's own files, apart from its clips."""
        return [each[id] for each in (self.sounds, self.documents, self.pictures) if id in each]

    def check(self, inputs: Inputs, sharing: Sharing, suffix: str = "") -> None:
        """Refuse a wrong call. `replacing` then looks at the files whose names were not given."""
        self.sounds = {} if self.audio is None else recordings.plan(self.audio, inputs)
        self.documents = recordings.in_folder(self.folder, inputs, suffix) if self.folder else {}
        inputs.protect(self._named_files)
        sounds, index = [*self.sounds.values()], [self.clips.index] if self.clips else []
        named = sounds if self.audio and not recordings.is_folder(self.audio) else []
        inputs.claim(named, [*([] if named else sounds), *self.documents.values(), *index])
        if taken := [folder for folder in self.folders if Path(folder).is_file()]:
            raise click.UsageError(f"{printable(str(taken[0]))} is a file, but a folder is needed")
        if sharing.resume and not self.audio and not self.job_folder(sharing):
            raise click.UsageError("--resume needs a file to write, such as --output events.jsonl")

    def without_own(self, sharing: Sharing) -> Sift:
        """Leaves out of an input folder the clips and the audio that this call made before."""
        folder = self.job_folder(sharing)
        begun = stamp(folder / SETTINGS) if folder and sharing.resume else None

        def is_own(file: Path) -> bool:
            recent = begun and (status := stamp(file)) and status[1] >= begun[1]
            return bool(recent) or outputs.rule().wrote(file)

        def sift(searched: Path, files: list[Path]) -> list[Path]:
            if self.clips and searched.resolve() in self.clips.path.resolve().parents:
                files = [file for file in files if not self.clips.holds(file)]
            audio = Path(os.path.realpath(self.audio)) if self.audio else None
            if not (audio and audio.is_relative_to(searched.resolve())):
                return files
            below = searched / audio.relative_to(searched.resolve())
            places = ((x, below / x.relative_to(searched).with_suffix(".wav")) for x in files)
            made = {sound for source, sound in places if sound != source}
            return [file for file in files if not (file in made and is_own(file))]

        return sift

    def job_folder(self, sharing: Sharing) -> Path | None:
        """Beside the first output, and named after it, so that the same command finds it again."""
        if files := [path for path in self.files if not outputs.is_special(path)]:
            real = Path(os.path.realpath(files[0]))
            name = os.fsencode(real.name)
            short = real.name if len(name) < 200 else hashlib.sha256(name).hexdigest()
            return real.with_name(f".{short}.voxloom-job")
        if self.folders:  # which shards may share
            return Path(self.folders[0], ".{}-of-{}.voxloom-job".format(*sharing.shard or (1, 1)))
        return None

    @property
    def _named_files(self) -> list[Path]:
        return [*filter(None, [self.events]), *(self.scores.paths if self.scores else [])]
