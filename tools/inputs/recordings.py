"""From a command's arguments to audio sources, each with an id of its own."""

import errno
import os
import re
import shlex
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import click

from voxloom.stream.audio.encodings import ENCODINGS
from voxloom.stream.audio.files import RawFormat
from voxloom.stream.audio.wav import MAX_CHANNELS
from voxloom.stream.corpus.job import Channel, Input
from voxloom.tools.common import describe, options, printable, report
from voxloom.tools.inputs.ids import as_name, as_text, distinct, token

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

Skip = Callable[[Path, Path], bool]  # whether the search of a folder is to pass over a file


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

    def guard(self, *paths: Path) -> None:
        """The same for inputs that come to light later."""
        for path in paths:
            if _identity(path) in self.written:
                raise click.UsageError(f"{printable(str(path))} is an input: write somewhere else")


def _identity(file: Path | int) -> object:
    try:
        status = os.fstat(file) if isinstance(file, int) else file.stat()
    except OSError:
        return file
    return status.st_dev, status.st_ino


def expand(
    arguments: Sequence[str],
    skip: Skip | None = None,
    track: int | None = None,
    allow_commands: bool = False,
) -> Inputs:
    """The recordings in files, folders, lists, wav.scp files and "-", in order."""
    inputs = Inputs()
    shorts: dict[str, str] = {}  # ids that may yet be lengthened, by absolute path
    keys: set[str] = set()  # ids that a wav.scp gives
    places: list[str | None] = []
    for argument in arguments:
        if (script := script_of(argument)) is not None:
            found = list(_scripted(script, keys, inputs, allow_commands))
            inputs.found += found
            places += [None] * len(found)
            continue
        for source, short in _sources(argument, inputs, skip):
            place = "/stdin" if source == "-" else os.path.abspath(source)  # noqa: PTH100
            if place in shorts:
                warnings.warn(f"{source}: given again, and read once", stacklevel=2)
                continue
            shorts[place] = short
            inputs.found.append(Input(short, source))
            places.append(place)
    ids = distinct(shorts, keys)
    for number, (item, own) in enumerate(zip(inputs.found, places, strict=True)):
        if own and ids[own] != item.id:
            inputs.found[number] = Input(ids[own], item.source)
    if track is not None:
        inputs.found = [replace(item, track=track) for item in inputs.found]
    return inputs


def script_of(argument: str) -> str | None:
    """The file's name, if the argument is `scp:FILE`, with any of Kaldi's hints, or `NAME.scp`."""
    prefix, _, name = argument.partition(":")
    flags = prefix.split(",")
    if name and "scp" in flags and "ark" not in flags and not _exists(argument):
        return name
    named = argument.lower().endswith(".scp") and not _is_folder(argument)
    return argument if named and not _is_at_file(argument) else None


def _is_at_file(argument: str) -> bool:
    return argument.startswith("@") and not _exists(argument)


def _scripted(name: str, keys: set[str], inputs: Inputs, allow_commands: bool) -> Iterator[Input]:
    """The lines of a wav.scp: an id, and a path from the current folder or else from its own."""
    if name.strip().endswith("|"):
        inputs.fail(f"{name}: commands are never run: run it yourself, and pipe it to scp:-")
        return
    script = None if name == "-" else Path(name)
    inputs.lists += [script] if script else []
    try:
        lines = [line.split(maxsplit=1) for line in list_lines(script)]
    except OSError as error:
        inputs.fail(error)
        return
    entries = [(n, line) for n, line in enumerate(lines, 1) if line and line[0][0] != "#"]
    for number, (key, *rest) in entries:
        id, place = as_text(key), "".join(rest).strip()
        spellings = _spellings(place)
        folders = [Path(), script.parent] if script else [Path()]
        paths = [folder / spelling for spelling in spellings for folder in folders]
        path = next(filter(_exists, paths), None)
        piped = not path and place.endswith("|")
        if not place:
            fault = "expected an id and then a path; give a list of paths alone as @FILE"
        elif piped and not allow_commands:
            fault = "commands are never run without --allow-commands"
        elif not path and re.search(r":[0-9]+(\[.*\])?$", place):
            fault = "a place in an archive is not read as audio; features need a model file"
        elif token(id) in keys:
            fault = "this id is given again; only the first is used"
        else:
            keys.add(token(id))
            line = f"cd {shlex.quote(str(Path.cwd()))} && {place[:-1]}"
            yield Input(id, place, command=line) if piped else Input(id, path or paths[0])
            continue
        inputs.fail(f"{script or 'standard input'}, line {number}: {id}: {fault}")
    if not entries:
        inputs.fail(f"{script or 'standard input'}: this list is empty")


def _spellings(name: str) -> list[str]:
    """Spaces, quotes and "~" may be part of a name, so it comes first as it stands."""
    bare = name.strip().strip("\"'")
    return [*dict.fromkeys([name, name.strip(), bare, os.path.expanduser(bare)])]  # noqa: PTH111


def _is_folder(path: str | Path) -> bool:
    return path != "-" and os.path.isdir(path)  # noqa: PTH112 (Path raises on a long name)


def _exists(path: str | Path) -> bool:
    return os.path.lexists(path)


def _sources(argument: str, inputs: Inputs, skip: Skip | None) -> Iterator[tuple[str | Path, str]]:
    if argument == "-":
        yield "-", "stdin"
    elif not argument:
        inputs.fail("an input's name is empty")
    elif argument.startswith(("ark:", "ark,", "scp:", "scp,")) and not _exists(argument):
        inputs.fail(f"{argument}: Kaldi archives need `voxloom score` with a model file")
    else:
        paths: Iterable[Path] = [Path(argument)]
        if _is_at_file(argument):
            paths = _listed(Path(argument[1:]), inputs)
        elif argument.lower().endswith(LIST_SUFFIXES) and not _is_folder(argument):
            paths = _listed(Path(argument), inputs)
        for path in paths:
            if _is_folder(path):
                for file in _walk(path, inputs):
                    if not (skip and skip(path, file)):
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
            yield as_name(line.rstrip("\n"))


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
        for spelling in _spellings(name):
            places = [Path(spelling), listing.parent / spelling] if spelling else []
            if places := [place for place in places if _exists(place)]:
                break
        if not places and name.lstrip().startswith("#"):  # which may also begin a name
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
        "--track",
        type=click.IntRange(0),
        metavar="N",
        help="Of a file with several audio tracks, take track N (from 0).  [default: its own]",
    ),
    click.option(
        "--allow-commands",
        is_flag=True,
        help="Run the commands in a wav.scp, which can do anything that you can.",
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
