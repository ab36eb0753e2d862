"""The words that `voxloom evaluate` compares with, and which of them belong to which channel."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

from voxloom.stream.audio.reader import Channel
from voxloom.stream.corpus.job import Input
from voxloom.stream.texts import TextError, printable
from voxloom.tools.common import describe, report
from voxloom.tools.inputs import transcripts
from voxloom.tools.inputs.annotations import Interval, read_reference
from voxloom.tools.inputs.ids import as_text, token
from voxloom.tools.inputs.recordings import Inputs
from voxloom.tools.inputs.references import References, listed
from voxloom.tools.inputs.speakers import Said, Speakers, key, likest, possible_names

_PAUSES = ("sil", "<sil>", "sp", "<eps>")  # as aligners put them among a TextGrid's words


class Transcript(NamedTuple):
    path: Path
    turns: list[Said]
    channels: dict[str, int]  # of the speakers whose channels are stated, by `key`


class Transcripts(References[Transcript]):
    """What is said."""

    _content = "words"

    def __init__(
        self,
        arguments: Sequence[Path],
        inputs: Inputs,
        channel: Channel,
        tiers: Collection[str],
        speakers: Sequence[str],
    ) -> None:
        """`speakers` names the channels of every recording, whatever a heading says."""
        read = partial(read_reference, parse=transcripts.TranscriptParser(inputs.found))
        super().__init__(arguments, inputs, channel, tiers, read)
        self._given, self._speakers = speakers, cache(self._find_speakers)
        self.names_left_out, self.names_counted = Counter[str](), Counter[str]()
        self.guessed: list[str] = []  # says which speakers were put on a channel by their words

    def state_channels(self, inputs: Sequence[Input]) -> bool:
        """Whether all the inputs' references have a heading that gives their speakers' channels."""
        stated = []
        for each in inputs:
            with suppress(TextError, OSError):  # It is reported when its input's turn comes.
                stated.append(any(x.speaker for x in self._intervals(each, each.id)[1]))
        return bool(stated) and all(stated)

    def said(self, each: Input, id: str, stream: int, heard: Sequence[str]) -> Said | None:
        """What is said in one of an input's streams. `heard` has the model's text of each."""
        if not (truth := self.truth(each, id)):
            return None
        turns, names = truth.turns, None
        split = self.channel == "split" and len(heard) > 1 and not self._find(each, id)
        picked = isinstance(self.channel, int) and truth.channels
        if (split or picked) and not self._numbering(truth.path):
            try:
                channels = self._channels(each, truth, heard)
            except TextError as error:
                if not stream:
                    self._fail(error)
                return None
            own = stream if split else self.channel
            turns = [x for x in turns if channels.get(key(x.speaker or "")) == own]
            names = ", ".join({key(x.speaker or ""): x.speaker or "" for x in turns[::-1]}.values())
        return Said(names or None, "\n".join(turn.text for turn in turns))

    def _channels(self, each: Input, truth: Transcript, heard: Sequence[str]) -> dict[str, int]:
        """Give each speaker's channel: the stated one, or else where their words were heard."""
        texts, names, channels = defaultdict[str, str](str), dict[str, str](), dict(truth.channels)
        for speaker, text in truth.turns:
            if text.strip():
                names.setdefault(key(speaker or ""), speaker or "")
                texts[key(speaker or "")] += f"{text}\n"
        if "" in texts:
            raise TextError(truth.path, f"it names no speakers for the channels of {each.name}")
        for own, text in texts.items():
            name = names[own]
            if own not in channels:
                if self.channel != "split" or (found := likest(text, heard)) is None:
                    advice = "name each channel's speaker with --speakers"
                    raise TextError(truth.path, f"the channel of {name!r} is not known: {advice}")
                channels[own] = found
                self.guessed.append(f"{name} on channel {found} of {each.id}")
            elif self.channel == "split" and channels[own] >= len(heard):
                lack = f"{each.name} has {len(heard)} channels"
                raise TextError(truth.path, f"{name!r} is on channel {channels[own]}, but {lack}")
        return channels

    def _tells_channels(self, path: Path) -> bool:
        stated = (x.speaker for own in self._read(path).values() for x in own)
        return super()._tells_channels(path) or self._speakers(path).is_dialogue or any(stated)

    def _find_speakers(self, path: Path) -> Speakers:
        lines = [x for own in self._read(path).values() for x in own]
        known = {*self._given, *(x.speaker[0] for x in lines if x.speaker)}
        return Speakers((x.label for x in lines), known)

    def _search(self, folder: Path) -> list[Path]:
        if (folder / "wav.scp").exists() and (folder / "text").is_file():
            return [folder / "text"]  # Kaldi keeps copies of it in the folders below
        return [
            path
            for path in sorted(folder.rglob("*"))
            if path.suffix.lower() in transcripts.SUFFIXES or path.name in transcripts.NAMES
            if path.is_file()
        ]

    def _ids_in(self, path: Path) -> list[str]:
        try:
            return [id for id in self._read(path) if id]
        except (TextError, OSError) as error:
            if token(as_text(path.stem)) not in self._short_ids:  # else it is that input's error
                report("note", printable(f"left out {describe(error)}"))
            return []

    def _candidates(self, key: str) -> list[Path]:
        """None is preferred: it might be what a model wrote, and would show no errors."""
        return [*(self._by_id.get(key, {}) | self._by_name.get(key, {}))]

    def _meaning(self, path: Path, intervals: list[Interval]) -> Transcript:
        tiers = [*dict.fromkeys(x.tier for x in intervals if x.label and x.tier is not None)]
        if len(tiers) > 1 and not self._tiers:
            if not (chosen := [tier for tier in tiers if re.search(r"\bwords?$", tier, re.I)]):
                raise TextError(path, f"say with --tier which of {listed(tiers)} has the words")
            intervals = [interval for interval in intervals if interval.tier in chosen]
        intervals = sorted(intervals, key=lambda interval: interval.start)
        text = "\n".join(x.label for x in intervals if x.tier is None or x.label not in _PAUSES)
        speakers = self._speakers(path)
        turns = speakers.turns(text) if speakers.is_dialogue else [Said(None, text)]
        stated = [*(x.speaker for x in intervals if x.speaker), *zip(self._given, count())]
        channels = {key(name): channel for name, channel in stated}
        self.names_left_out.update(
            x.speaker for x in turns if x.speaker and key(x.speaker) not in channels
        )
        self.names_counted.update(possible_names("\n".join(turn.text for turn in turns)))
        return Transcript(path, turns, channels)
