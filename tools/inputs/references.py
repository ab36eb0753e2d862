"""The truth that `voxloom evaluate` compares with, and which part of it belongs to which input."""

import string
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Generic, TypeVar

from voxloom.stream.audio.reader import Channel
from voxloom.stream.corpus.job import Input, stamp, stream_ids
from voxloom.stream.texts import TextError, printable
from voxloom.tools.common import report
from voxloom.tools.inputs import annotations
from voxloom.tools.inputs.annotations import Interval, read_reference
from voxloom.tools.inputs.ids import as_text, token
from voxloom.tools.inputs.recordings import Inputs

SILENCES = ("sil", "<sil>", "sp", "silence", "silent", "non-speech", "nonspeech")
_CHANNELS = (  # Numbers are taken to start from 1 unless there is a 0.
    [str(number) for number in range(1, 1025)],
    [str(number) for number in range(1024)],
    ["left", "right"],
    ["l", "r"],
    list(string.ascii_lowercase),
)

T = TypeVar("T")


class References(ABC, Generic[T]):
    """A recording is found by its id in a file with ids, or else by the name of its own file."""

    _content: str  # what a recording lacks if its file is empty

    def __init__(
        self,
        arguments: Sequence[Path],
        inputs: Inputs,
        channel: Channel,
        tiers: Collection[str],
        read: Callable[[Path], dict[str | None, list[Interval]]],
    ) -> None:
        self._tiers, self._read, self._fail = set(tiers), cache(read), inputs.fail
        self.channel, self._numbering = channel, cache(self._number_channels)
        self._by_id = defaultdict[str, dict[Path, None]](dict)  # files, by the ids in them
        self._by_name = defaultdict[str, dict[Path, None]](dict)  # files, by their own names
        self._short_ids = Counter(each.id.rpartition("/")[2] for each in inputs.found)
        self._ids = {token(each.id) for each in inputs.found}
        self._truths: dict[str, T | None] = {}
        self.files: list[Path] = []
        for top in arguments:
            if not top.is_dir():
                self._add(top, Path(top.name), [id for id in self._read(top) if id])
                continue
            for path in self._search(top):
                if not any(part.startswith(".") for part in path.relative_to(top).parts):
                    self._add(path, path.relative_to(top), self._ids_in(path))
        # One input and one file with no ids need no names to be paired.
        lone = len(inputs.found) == 1 and self.files == [*arguments][:1]
        self._lone = lone and not self._by_id

    def covers(self, each: Input) -> bool:
        """Whether an input is worth scoring. One that is missing is left for scoring to report."""
        first = stream_ids(each.id, 1, self.channel)[0]
        return not stamp(each.source) or self.truth(each, first) is not None

    def truth(self, each: Input, id: str) -> T | None:
        """The reference of one of an input's streams. If it has none, that is reported, once."""
        if id not in self._truths:
            try:
                self._truths[id] = self._meaning(*self._intervals(each, id))
            except (TextError, OSError) as error:
                self._truths[id] = None
                self._fail(error)
        return self._truths[id]

    @abstractmethod
    def _search(self, folder: Path) -> list[Path]:
        """The files in a folder that may be references."""

    @abstractmethod
    def _ids_in(self, path: Path) -> list[str]:
        """The ids in a file that was found in a folder, and so may hold any text."""

    @abstractmethod
    def _candidates(self, key: str) -> list[Path]:
        """The files that have this id, or are named after it."""

    @abstractmethod
    def _meaning(self, path: Path, intervals: list[Interval]) -> T:
        """The truth that one recording's intervals stand for."""

    def _tells_channels(self, path: Path) -> bool:
        """Whether a file can tell the channels of a recording apart."""
        return bool(self._numbering(path))

    def _add(self, path: Path, name: Path, ids: list[str]) -> None:
        self.files.append(path)
        for id in ids:
            self._by_id[id][path] = None
        if not ids or (len(ids) == 1 and ids[0] not in self._ids):
            full, stem = (token(as_text(x)) for x in (name.with_suffix("").as_posix(), name.stem))
            self._by_name[full if full in self._ids else stem][path] = None

    def _intervals(self, each: Input, id: str) -> tuple[Path, list[Interval]]:
        place, channel = self._find(each, id), self.channel
        if place is None and id != each.id:  # Its channels may be told apart under one id.
            place, channel = self._find(each, each.id), int(id.rpartition("-ch")[2])
            place = place if place and self._tells_channels(place[0]) else None
        if place is None:
            known = listed([*(self._by_id or self._by_name)][:3]) or "none"
            cause = f"no reference has the id {token(id)!r}; the first ids there are {known}"
            raise TextError(each.name, cause)
        path, key = place
        found = self._read(path)
        intervals = found[key] if key in found else next(iter(found.values()))
        if None in found and not intervals:
            told = f"{path} is empty, so {each.name} is taken to have no {self._content}"
            report("note", printable(told))
        tiers = dict.fromkeys(interval.tier for interval in intervals if interval.tier is not None)
        if self._tiers and tiers:
            if self._tiers.isdisjoint(tiers):
                raise TextError(path, f"no tier has that name: it has {listed(tiers)}")
            intervals = [interval for interval in intervals if interval.tier in self._tiers]
        if isinstance(channel, int) and (numbers := self._numbering(path)):
            intervals = [x for x in intervals if numbers.get(x.channel, channel) == channel]
        return path, intervals

    def _number_channels(self, path: Path) -> dict[str | None, int]:
        """Each channel that a file names, counted from 0. It is empty unless there are several."""
        names = {x.channel for own in self._read(path).values() for x in own if x.channel}
        if len(names) < 2:
            return {}
        for known in _CHANNELS:
            if {name.lower() for name in names} <= set(known):
                return {name: known.index(name.lower()) for name in names}
        advice = "write 0 and 1, 1 and 2, A and B, or left and right"
        raise TextError(path, f"it names the channels {listed(sorted(names)[:5])}: {advice}")

    def _find(self, each: Input, id: str) -> tuple[Path, str] | None:
        keys = [id]
        if self._short_ids[each.id.rpartition("/")[2]] == 1:  # No other input has its name.
            keys.append(id.rpartition("/")[2])
            keys += [as_text(Path(each.source).name)] if id == each.id and not each.span else []
        for key in map(token, keys):
            paths = self._candidates(key)
            if len(paths) > 1:
                raise TextError(each.name, f"both {paths[0]} and {paths[1]} have {key!r}")
            if paths:
                return paths[0], key
        return (self.files[0], id) if self._lone and id == each.id else None


class SpeechTimes(References[list[tuple[float, float]]]):
    """When somebody speaks."""

    _content = "speech"

    def __init__(
        self,
        arguments: Sequence[Path],
        inputs: Inputs,
        channel: Channel,
        tiers: Collection[str],
        ignored: Collection[str],
    ) -> None:
        # Labels are only compared with those to ignore, so their encoding need not be right.
        read = partial(read_reference, parse=annotations.parse, errors="backslashreplace")
        super().__init__(arguments, inputs, channel, tiers, read)
        self._ignored = ignored
        self.left_out = Counter[str]()  # intervals, by their label

    def _search(self, folder: Path) -> list[Path]:
        suffixes = ".rttm", ".textgrid", ".audacity", ".txt"
        return [path for path in sorted(folder.rglob("*")) if path.suffix.lower() in suffixes]

    def _ids_in(self, path: Path) -> list[str]:
        return [id for id in self._read(path) if id] if path.suffix.lower() == ".rttm" else []

    def _candidates(self, key: str) -> list[Path]:
        paths = [*(self._by_id.get(key) or self._by_name.get(key, {}))]
        # Beside a reference in another format, a .txt is likely to be a transcript.
        return [path for path in paths if path.suffix.lower() != ".txt"] or paths

    def _meaning(self, path: Path, intervals: list[Interval]) -> list[tuple[float, float]]:
        self.left_out.update(x.label for x in intervals if x.label.casefold() in self._ignored)
        return [(x.start, x.end) for x in intervals if x.label.casefold() not in self._ignored]


def listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))
