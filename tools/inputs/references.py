"""The truth that `voxloom evaluate` compares with, and which part of it belongs to which input."""

import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from voxloom.stream.corpus.job import Input
from voxloom.tools.common import printable, report
from voxloom.tools.inputs import annotations
from voxloom.tools.inputs.annotations import AnnotationError
from voxloom.tools.inputs.ids import as_text, token

SILENCES = ("sil", "<sil>", "sp", "silence", "silent", "non-speech", "nonspeech")
_SUFFIXES = (".rttm", ".textgrid", ".audacity", ".txt")


class References:
    """A recording is found by its id in an RTTM, or else by the name of a file of its own."""

    def __init__(
        self,
        arguments: Sequence[Path],
        inputs: Sequence[Input],
        tiers: Collection[str],
        ignored: Collection[str],
    ) -> None:
        self._tiers, self._ignored = set(tiers), {label.casefold() for label in ignored}
        self._read = functools.cache(annotations.read)
        self._places = defaultdict[str, dict[Path, None]](dict)  # files, by the ids in them
        self._named = defaultdict[str, dict[Path, None]](dict)  # and by their own names
        self._short = Counter(each.id.rpartition("/")[2] for each in inputs)
        self._ids = {token(each.id) for each in inputs}
        self.files: list[Path] = []
        self.left_out = Counter[str]()  # intervals, by their label
        for top in arguments:
            for path in sorted(top.rglob("*")) if top.is_dir() else [top]:
                name = path.relative_to(top) if top.is_dir() else Path(path.name)
                hidden = any(part.startswith(".") for part in name.parts)
                if path == top or (path.suffix.lower() in _SUFFIXES and not hidden):
                    self._add(path, name, now=path == top or path.suffix.lower() == ".rttm")
        # One input and one file with no ids need no names to be paired.
        self._lone = len(inputs) == 1 and self.files == [*arguments][:1] and not self._places

    def _add(self, path: Path, name: Path, now: bool) -> None:
        """A folder's other files are read when they are wanted: it may hold any text."""
        self.files.append(path)
        ids = [id for id in self._read(path) if id] if now else []
        for id in ids:
            self._places[id][path] = None
        if not ids or (len(ids) == 1 and ids[0] not in self._ids):
            full, stem = (token(as_text(x)) for x in (str(name.with_suffix("")), name.stem))
            self._named[full if full in self._ids else stem][path] = None

    def speech(self, each: Input, id: str) -> list[tuple[float, float]]:
        """Of one of an input's streams. Raises AnnotationError or OSError."""
        path, key = self._find(each, id)
        found = self._read(path)
        intervals = found[key] if key in found else next(iter(found.values()))
        if not intervals and None in found:
            report("note", printable(f"{path} is empty, so {each.name} is taken to have no speech"))
        tiers = dict.fromkeys(interval.tier for interval in intervals if interval.tier is not None)
        if self._tiers and tiers:
            if self._tiers.isdisjoint(tiers):
                listed = ", ".join(map(repr, tiers))
                raise AnnotationError(f"{path}: no tier has that name: it has {listed}")
            intervals = [interval for interval in intervals if interval.tier in self._tiers]
        self.left_out.update(x.label for x in intervals if x.label.casefold() in self._ignored)
        return [(x.start, x.end) for x in intervals if x.label.casefold() not in self._ignored]

    def _find(self, each: Input, id: str) -> tuple[Path, str]:
        keys = [id]
        if self._short[each.id.rpartition("/")[2]] == 1:  # its folders are not needed to tell it
            keys.append(id.rpartition("/")[2])
            keys += [as_text(Path(each.source).name)] if id == each.id and not each.span else []
        for key in map(token, keys):
            paths = [*(self._places.get(key) or self._named.get(key, {}))]
            # Beside a reference in another format, a .txt is likely to be a transcript.
            paths = [path for path in paths if path.suffix.lower() != ".txt"] or paths
            if len(paths) > 1:
                raise AnnotationError(f"{each.name}: both {paths[0]} and {paths[1]} have {key!r}")
            if paths:
                return paths[0], key
        if self._lone and id == each.id:
            return self.files[0], id
        known = ", ".join(map(repr, [*(self._places or self._named)][:3])) or "none"
        raise AnnotationError(
            f"{each.name}: no reference has the id {token(id)!r}; the first ids there are {known}"
        )
