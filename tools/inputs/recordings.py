"""From a command's arguments to audio sources, each with an id of its own."""

import glob
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from os.path import lexists
from pathlib import Path

import click

from voxloom.engine import system
from voxloom.stream import outputs
from voxloom.stream.audio.files import SUFFIXES
from voxloom.stream.corpus.job import Input
from voxloom.stream.errors import warn
from voxloom.stream.texts import printable
from voxloom.tools.common import describe, report
from voxloom.tools.inputs import kaldi, nemo
from voxloom.tools.inputs.ids import distinct
from voxloom.tools.inputs.lists import SPECIFIERS, is_folder, list_lines, places

LIST_SUFFIXES = (".txt", ".list", ".lst")
_MOST_KINDS = 10  # of files left out of a folder, that are counted by suffix

Sift = Callable[[Path, list[Path]], list[Path]]  # which of the files in a folder are inputs


@dataclass
class Inputs:
    """What the arguments stand for. Those that stand for nothing have been reported."""

    found: list[Input] = field(default_factory=list)
    lists: list[Path] = field(default_factory=list)
    failures: int = 0
    written: set[object] = field(default_factory=set)  # the identities of outputs
    later: set[object] = field(default_factory=set)  # those of inputs that came to light later

    @property
    def replacing(self) -> bool:
        """Whether an output exists."""
        return not all(isinstance(each, Path) for each in self.written)

    def fail(self, error: object) -> None:
        report("error", printable(describe(error)))
        self.failures += 1

    def protect(self, named: Sequence[Path], derived: Sequence[Path] = ()) -> None:
        """Refuse outputs that may not be written: those that the user `named`, and the others."""
        self.claim(named, derived)
        rule = outputs.rule()
        for path in (*named, *derived):
            if not rule.allows(path):
                raise click.UsageError(printable(describe(rule.refusal(path))))

    def claim(self, named: Sequence[Path], derived: Sequence[Path] = ()) -> None:
        """Refuse only the outputs that are an input under any name, or each other."""
        if not (named or derived):
            return
        sources = [0 if item.source == "-" else Path(item.source) for item in self.found]
        read = {_identity(source) for source in [*sources, *_files(self.lists)]} | self.later
        for path in (*named, *derived):
            if path.is_char_device():
                continue
            identity = _identity(Path(os.path.realpath(path)))
            if identity in read or identity in self.written:
                role = "an input" if identity in read else "another output"
                raise click.UsageError(f"{printable(str(path))} is {role}: write somewhere else")
            self.written.add(identity)
        outputs.rule().named += map(os.path.realpath, named)

    def guard(self, *paths: Path) -> None:
        """Add inputs that have come to light later, and refuse an output that is one of them."""
        for path in _files(paths):
            self.later.add(_identity(path))
            if _identity(path) in self.written:
                raise click.UsageError(f"{printable(str(path))} is an input: write somewhere else")


def _files(paths: Iterable[Path]) -> Iterator[Path]:
    """A model's folder stands for all that it holds, apart from Voxloom's outputs."""
    for path in paths:
        if is_folder(path):
            yield from (each for each in path.rglob("*") if not outputs.rule().wrote(each))
        else:
            yield path


def _identity(file: Path | int) -> object:
    try:
        status = os.fstat(file) if isinstance(file, int) else file.stat()
    except OSError:
        return file
    if not status.st_ino and isinstance(file, Path):  # Some of Windows' drives number no files.
        return os.path.normcase(os.path.realpath(file))
    return status.st_dev, status.st_ino


def expand(
    arguments: Sequence[str],
    sift: Sift | None = None,
    track: int | None = None,
    allow_commands: bool = False,
) -> Inputs:
    """The recordings in files, folders, lists, Kaldi's and NeMo's lists, and "-", in order."""
    inputs = Inputs()
    shorts: dict[str, str] = {}  # ids that may yet be lengthened, by an absolute path that ends so
    keys: set[str] = set()  # ids that Kaldi's lists give
    found: list[tuple[Input, str]] = []
    for argument in with_matches(arguments):
        try:
            if (listed := _kaldi(argument, keys, inputs, allow_commands)) is not None:
                found += ((each, "") for each in listed)
                continue
            for each in _sources(argument, inputs, sift):
                if (place := _place(each)) in shorts:
                    warn(f"{each.name}: given again, and read once")
                    continue
                shorts[place] = each.id
                found.append((each, place))
        except OSError as error:
            inputs.fail(error)
    ids = distinct(shorts, keys)
    inputs.found = [replace(each, id=ids.get(place, each.id), track=track) for each, place in found]
    return inputs


def with_matches(arguments: Sequence[str]) -> list[str]:
    """Expand * and ?, which the shells of Windows leave to each program and no name there holds."""
    found = []
    for argument in arguments:
        is_pattern = system.WINDOWS and {"*", "?"} & {*argument}
        matches = glob.glob(argument.replace("[", "[[]")) if is_pattern else []  # noqa: PTH207
        found += sorted(matches) or [argument]
    return found


def _place(each: Input) -> str:
    """Tells inputs apart, by name alone."""
    if each.source == "-":
        return "/stdin"
    path = os.path.abspath(each.source)  # noqa: PTH100
    return str(Path(path).parent / (each.id + Path(path).suffix)) if each.span else path


def script_of(argument: str) -> str | None:
    """The file's name, if the argument is `scp:FILE`, with any of Kaldi's hints, or `NAME.scp`."""
    prefix, _, name = argument.partition(":")
    flags = prefix.split(",")
    if name and "scp" in flags and "ark" not in flags and not lexists(argument):
        return name
    return argument if _is_named(argument, (".scp",)) and not _is_at_file(argument) else None


def _is_named(argument: str, suffixes: tuple[str, ...]) -> bool:
    return argument.lower().endswith(suffixes) and not is_folder(argument)


def _is_at_file(argument: str) -> bool:
    return argument.startswith("@") and not lexists(argument)


def _kaldi(argument: str, keys: set[str], inputs: Inputs, commands: bool) -> list[Input] | None:
    """The inputs, if the argument is a wav.scp or a folder with one."""
    if argument and is_folder(argument) and lexists(script := Path(argument, "wav.scp")):
        segments = path if lexists(path := Path(argument, "segments")) else None
        inputs.lists += filter(None, [script, segments])
        found = kaldi.read_list(script, segments, commands, keys, inputs.fail)
        listed = {_identity(Path(source)) for source in {each.source for each in found}}
        others = (file for file in Path(argument).iterdir() if _is_audio(file.name))
        if count := sum(_identity(file) not in listed for file in others):
            note = f"{argument}: left out audio files that wav.scp omits: {count}"
            report("note", printable(note))
        return found
    if (name := script_of(argument)) is None:
        return None
    if name.strip().endswith("|"):
        inputs.fail(f"{name}: commands are never run: run it yourself, and pipe it to scp:-")
        return []
    listing = None if name == "-" else Path(name)
    inputs.lists += [listing] if listing else []
    return kaldi.read_list(listing, None, commands, keys, inputs.fail)


def _is_audio(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) and not name.startswith(".")


def _sources(argument: str, inputs: Inputs, sift: Sift | None) -> Iterator[Input]:
    if argument == "-":
        yield Input("stdin", "-")
    elif not argument:
        inputs.fail("an input's name is empty")
    elif argument.startswith(SPECIFIERS) and not lexists(argument):
        inputs.fail(f"{argument}: Kaldi archives need `voxloom score` with a model file")
    elif _is_named(argument, nemo.SUFFIXES):
        inputs.lists.append(Path(argument))
        yield from nemo.read_manifest(Path(argument), inputs.fail)
    elif _is_at_file(argument) or _is_named(argument, LIST_SUFFIXES):
        for path in _listed(Path(argument[1:] if _is_at_file(argument) else argument), inputs):
            yield from _under(path, inputs, sift)
    else:
        yield from _under(Path(argument), inputs, sift)


def _under(path: Path, inputs: Inputs, sift: Sift | None) -> list[Input]:
    """A file itself, or the recordings in a folder."""
    if not is_folder(path):
        return [Input(path.stem, path)]
    files = sift(path, _walk(path, inputs)) if sift else _walk(path, inputs)
    return [Input(file.relative_to(path).with_suffix("").as_posix(), file) for file in files]


def _walk(top: Path, inputs: Inputs) -> list[Path]:
    files: list[Path] = []
    left = Counter[str]()
    seen = set()  # links may form a loop
    for folder, folders, names in os.walk(top, onerror=inputs.fail, followlinks=True):
        if (identity := _identity(Path(folder))) in seen:
            folders.clear()
            continue
        seen.add(identity)
        left.update("hidden" for name in folders if name.startswith("."))
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if _is_audio(name):
                files.append(Path(folder, name))
            else:
                suffix = Path(name).suffix.lower() or "with no suffix"
                left["hidden" if name.startswith(".") else suffix] += 1
    if left:
        counts = [f"{count:,} {kind}" for kind, count in left.most_common(_MOST_KINDS)]
        rest = left.total() - sum(count for _, count in left.most_common(_MOST_KINDS))
        counts += [f"{rest:,} more"] if rest else []
        report("note", printable(f"{top}: left out {', '.join(counts)}"))
    if not files:
        inputs.fail(f"{top}: no audio files in this folder")
    return files


def _listed(listing: Path, inputs: Inputs) -> Iterator[Path]:
    inputs.lists.append(listing)
    empty = True
    for where, name in list(list_lines(listing)):
        found = places(name, listing)
        if not name.strip() or (not found and name.lstrip()[0] == "#"):  # which may begin a name
            continue
        empty = False
        where += f": {name.strip()}"
        if not found:
            inputs.fail(f"{where}: no such file, here or beside the list")
        elif _identity(found[0]) != _identity(found[-1]):
            inputs.fail(f"{where}: is both here and beside the list; give its full path")
        else:
            yield found[0]
    if empty:
        inputs.fail(f"{listing}: this list is empty")
