"""From a command's arguments to audio sources, each with an id of its own."""

import errno
import os
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import click

from voxloom.stream.audio.encodings import ENCODINGS
from voxloom.stream.audio.files import AudioFile, RawFormat, mono
from voxloom.stream.audio.wav import MAX_CHANNELS, Samples
from voxloom.tools.common import describe, options, printable, report

Channel = int | Literal["mix", "split"]

LIST_SUFFIXES = (".txt", ".list", ".lst")
# What a folder is searched for. The second row has no header, and the third needs converting:
# they are here to be reported, not passed over in silence.
AUDIO_SUFFIXES = (
    *(".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".aifc", ".au"),
    *(".snd", ".caf", ".w64", ".rf64", ".bwf", ".sph", ".nist", ".voc"),
    *(".raw", ".pcm", ".ulaw", ".mulaw", ".alaw", ".ul", ".al"),
    *(".m4a", ".aac", ".wma", ".amr", ".webm"),
)
MAX_LINE = 1 << 16  # characters in a line of a list


@dataclass(frozen=True)
class Input:
    id: str
    source: str | Path  # "-" is standard input


@dataclass
class Inputs:
    """What the arguments stand for. Those that stand for nothing have been reported."""

    found: list[Input] = field(default_factory=list)
    lists: list[Path] = field(default_factory=list)
    failures: int = 0
    written: set[object] = field(default_factory=set)

    def fail(self, error: object) -> None:
        report("error", printable(describe(error)))
        self.failures += 1

    def protect(self, outputs: Iterable[Path]) -> None:
        """Refuse outputs that are an input under any name, or each other."""
        sources = [0 if item.source == "-" else Path(item.source) for item in self.found]
        read = {_identity(source) for source in [*sources, *self.lists]}
        written = self.written
        for path in outputs:
            if path.is_char_device():
                continue
            identity = _identity(Path(os.path.realpath(path)))
            if identity in read or identity in written:
                role = "an input" if identity in read else "another output"
                raise click.UsageError(f"{printable(str(path))} is {role}: write somewhere else")
            written.add(identity)

    def guard(self, path: Path) -> None:
        """The same for an input that comes to light later."""
        if _identity(path) in self.written:
            raise click.UsageError(f"{printable(str(path))} is an input: write somewhere else")


def _identity(file: Path | int) -> object:
    try:
        status = os.fstat(file) if isinstance(file, int) else file.stat()
    except OSError:
        return file
    return status.st_dev, status.st_ino


def expand(arguments: Sequence[str]) -> Inputs:
    """The recordings in files, folders, lists and "-", in order."""
    inputs = Inputs()
    named: dict[str, tuple[str | Path, str]] = {}  # by absolute path: the source and its short id
    for argument in arguments:
        for source, short in _sources(argument, inputs):
            key = "/stdin" if source == "-" else os.path.abspath(source)  # noqa: PTH100
            if key in named:
                warnings.warn(f"{source}: given again, and read once", stacklevel=2)
            named.setdefault(key, (source, short))
    ids = _distinct({key: short for key, (_, short) in named.items()})
    inputs.found = [Input(ids[key], source) for key, (source, _) in named.items()]
    return inputs


def _is_folder(path: str | Path) -> bool:
    return path != "-" and os.path.isdir(path)  # noqa: PTH112 (Path raises on a long name)


def _exists(path: str | Path) -> bool:
    return os.path.lexists(path)


def _sources(argument: str, inputs: Inputs) -> Iterator[tuple[str | Path, str]]:
    if argument == "-":
        yield "-", "stdin"
    elif not argument:
        inputs.fail("an input's name is empty")
    elif argument.startswith(("ark:", "ark,", "scp:", "scp,")) and not _exists(argument):
        inputs.fail(f"{argument}: Kaldi archives need `voxloom score` with a model file")
    else:
        paths: Iterable[Path] = [Path(argument)]
        if argument.startswith("@") and not _exists(argument):
            paths = _listed(Path(argument[1:]), inputs)
        elif argument.lower().endswith(LIST_SUFFIXES) and not _is_folder(argument):
            paths = _listed(Path(argument), inputs)
        for path in paths:
            if _is_folder(path):
                for file in _walk(path, inputs):
                    yield file, str(file.relative_to(path).with_suffix(""))
            else:
                yield path, path.stem


def _walk(top: Path, inputs: Inputs) -> list[Path]:
    files: list[Path] = []
    seen = set()  # links may form a loop
    for folder, folders, names in os.walk(top, onerror=inputs.fail, followlinks=True):
        if (identity := _identity(Path(folder))) in seen:
            folders.clear()
            continue
        seen.add(identity)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        files += (
            Path(folder, name)
            for name in sorted(names)
            if name.lower().endswith(AUDIO_SUFFIXES) and not name.startswith(".")
        )
    if not files:
        inputs.fail(f"{top}: no audio files in this folder")
    return files


def list_lines(listing: Path | None) -> Iterator[str]:
    """The lines of a list of files. None is standard input."""
    source, errors = listing or sys.stdin.fileno(), "surrogateescape"
    with open(source, encoding="utf-8-sig", errors=errors, closefd=bool(listing)) as file:
        while line := file.readline(MAX_LINE):
            if "\0" in line or len(line) == MAX_LINE:
                fault = "not a list of paths, one a line; save it as UTF-8"
                raise OSError(errno.EILSEQ, fault, str(listing or "standard input"))
            # To the system a name is bytes, which the locale may spell otherwise.
            yield os.fsdecode(line.rstrip("\n").encode("utf-8", errors))


def _listed(listing: Path, inputs: Inputs) -> Iterator[Path]:
    inputs.lists.append(listing)
    try:
        names = list(list_lines(listing))
    except OSError as error:
        inputs.fail(error)
        return
    empty = True
    for number, name in enumerate(names, 1):
        if not name.strip():
            continue
        # Spaces, quotes and "#" may be part of a name, so the line as it stands comes first.
        for spelling in (name, name.strip(), name.strip().strip("\"'")):
            places = [Path(spelling), listing.parent / spelling] if spelling else []
            if places := [place for place in places if _exists(place)]:
                break
        if not places and name.lstrip().startswith("#"):
            continue
        empty = False
        where = f"{listing}, line {number}: {name.strip()}"
        if not places:
            inputs.fail(f"{where}: no such file, here or beside the list")
        elif _identity(places[0]) != _identity(places[-1]):
            inputs.fail(f"{where}: is both here and beside the list; give its full path")
        else:
            yield places[0]
    if empty:
        inputs.fail(f"{listing}: this list is empty")


def token(text: str) -> str:
    """`text` as one word, for formats whose fields end at a space. Stray bytes are kept."""
    return "".join(
        c if (c.isprintable() and not c.isspace()) or "\udc80" <= c <= "\udcff" else "_"
        for c in text
    )


def _distinct(shorts: dict[str, str]) -> dict[str, str]:
    """Ids by path. They differ even as tokens, and as file names where case does not count."""

    def text(name: str) -> str:
        return os.fsencode(name).decode("utf-8", "backslashreplace")

    def fold(name: str) -> str:
        return token(text(name)).casefold()

    rivals = defaultdict(list)
    for path, short in shorts.items():
        rivals[fold(short)].append(path)
    wanted = dict(shorts)
    for paths in (paths for paths in rivals.values() if len(paths) > 1):
        common = os.path.commonpath([Path(path).parent for path in paths])
        names = [Path(path).relative_to(common) for path in paths]
        for longer in ([str(name.with_suffix("")) for name in names], list(map(str, names))):
            if len(set(longer)) == len(paths):
                wanted.update(zip(paths, longer, strict=True))
                break

    reserved = {fold(name) for name in wanted.values()}
    ids, taken = {}, set()
    for path, name in wanted.items():
        candidate, number = name, 1
        while fold(candidate) in taken or (number > 1 and fold(candidate) in reserved):
            number += 1
            candidate = f"{name}-{number}"
        taken.add(fold(candidate))
        ids[path] = text(candidate)
    return ids


def streams(
    item: Input, audio: AudioFile, channel: Channel
) -> tuple[list[str], Iterator[Sequence[Samples]]]:
    """The ids of an input's streams, and its blocks as one array of samples for each."""
    if channel == "split":
        ids = [f"{item.id}-ch{number}" for number in range(audio.channels)]
        return ids, (list(block.T.copy()) for block in audio.blocks())
    blocks = mono(audio.blocks(), audio.name, None if channel == "mix" else channel)
    return [item.id], ([block] for block in blocks)


def raw_format(rate: int | None, encoding: str | None, channels: int | None) -> RawFormat | None:
    """What the options of `audio_options` say about audio with no header."""
    if rate is not None:
        return RawFormat(rate, encoding or "s16le", channels or 1)
    if encoding or channels:
        raise click.UsageError("raw audio needs --rate too")
    return None


def _parse_channel(context: click.Context, parameter: click.Parameter, text: str) -> Channel:
    if text == "mix":
        return "mix"
    if text == "split":
        return "split"
    if not text.isdecimal() or len(text) > 4:
        raise click.BadParameter("give mix, split, or a channel's number counted from 0")
    return int(text)


audio_options = options(
    click.option(
        "--channel",
        metavar="mix|split|N",
        default="mix",
        show_default=True,
        callback=_parse_channel,
        help="Mix the channels, make a stream of each, or take channel N (from 0).",
    ),
    click.option(
        "--rate", type=click.IntRange(1), metavar="HZ", help="Sample rate of audio with no header."
    ),
    click.option(
        "--encoding", type=click.Choice(list(ENCODINGS)), help="Its encoding.  [default: s16le]"
    ),
    click.option(
        "--raw-channels",
        type=click.IntRange(1, MAX_CHANNELS),
        metavar="N",
        help="Its interleaved channels.  [default: 1]",
    ),
)
