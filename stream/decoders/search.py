"""What the searches over tokens share: their settings, their streams and their snapshots."""

import functools
from collections.abc import Mapping, Sequence
from typing import Annotated, Self, cast

import msgspec
from msgspec import Meta

from voxloom.engine.graph.cells import Array
from voxloom.stream import snapshots, validation
from voxloom.stream.decoders import missing
from voxloom.stream.decoders.base import Decoder, Layout, Rows, Settings
from voxloom.stream.decoders.hypotheses import UNKNOWN, Hypothesis
from voxloom.stream.decoders.matching import Matcher, Speller
from voxloom.stream.decoders.tokens import Tokens
from voxloom.stream.decoders.utterances import Listener, Utterance
from voxloom.stream.decoders.words import Phrases, Words
from voxloom.stream.errors import collecting, warn

MAX_BEAM = 128
_NARROW = 8  # A beam up to this is cheap even when it is full.
_LISTS = 16  # of phrases, whose matchers are kept for the next streams
_SAVED = Hypothesis.__struct_fields__.index("match")

Beam = Annotated[int, Meta(ge=1, le=MAX_BEAM)]
Margin = Annotated[float, Meta(gt=0, le=1000)]
Bonus = Annotated[float, Meta(ge=0, le=10)]


class Lexicon:
    """What all streams of a stage share: the tokens, and how long their frames are."""

    def __init__(self, settings: "TokenSearch", layout: Layout, frames: int, width: int) -> None:
        """Each row holds `frames` frames, and each of those gives `width` scores."""
        if not -width <= settings.blank < width:
            raise ValueError(f"blank is column {settings.blank}, but there are {width} scores")
        self.frames, self.blank = frames, settings.blank % width
        self._step, self._rate = layout.step, layout.rate * frames
        self.seconds = self.time(1)
        own = Layout(layout.rate, layout.step, width, layout.locate)
        self.vocabulary = Tokens(settings.labels, self.blank, own)
        speller = functools.cache(functools.partial(Speller, self.vocabulary))
        self.matcher = functools.lru_cache(_LISTS)(lambda phrases: Matcher(phrases, speller()))

    def time(self, frame: int) -> float:
        return frame * self._step / self._rate


class TokenSearch(Words, frozen=True, kw_only=True):
    labels: list[str] | str
    blank: int = 0  # a negative column counts from the end
    beam: Beam = 4
    margin: Margin = 6
    hotwords: Phrases = ()
    hotword_bonus: Bonus = 0.7  # to the log probability, for each character
    keywords: Phrases = ()
    keyword_bonus: Bonus = 1
    keyword_threshold: Annotated[float, Meta(ge=0, le=1)] = 0.3

    @property
    def subject(self) -> str:  # type: ignore[override]
        return "events" if self.keywords else "words"

    @property
    def wakes(self) -> bool:  # type: ignore[override]
        return bool(self.keywords)

    @property
    def phrases(self) -> tuple[str, ...]:
        return self.keywords or self.hotwords

    def sizes(self, layout: Layout) -> tuple[int, int]:
        """Count the frames in a row and the scores of a frame. Raises ValueError on a misfit."""
        raise NotImplementedError

    def lexicon(self, layout: Layout) -> Lexicon:
        if "lexicon" not in layout.shared:
            layout.shared["lexicon"] = Lexicon(self, layout, *self.sizes(layout))
        return cast(Lexicon, layout.shared["lexicon"])

    def check(self, layout: Layout) -> None:
        lexicon = self.lexicon(layout)
        if self.phrases and (words := (matcher := lexicon.matcher(self.phrases)).missing):
            if self.keywords and not matcher.labels:
                raise ValueError(f"the model can spell no keyword: {missing.named(words)}")
            warn(f"the model cannot spell {missing.named(words)}, so those phrases are left out")

    def wake_words(self, layout: Layout) -> list[str]:
        return [*self.lexicon(layout).matcher(self.keywords).labels.values()] if self.wakes else []

    def changed(self, keys: Mapping[str, object], layout: Layout) -> Self:
        """A frame costs up to the square of the beam, times the length of the utterance."""
        with collecting([]):  # A stream is told of missing words by events, and not in a log.
            own = super().changed(keys, layout)
        most = {"beam": max(self.beam, _NARROW), "max_utterance_s": max(self.max_utterance_s, 60)}
        if self.beam > _NARROW:
            most["margin"] = 1.25 * self.margin
        validation.check_limits(own, most, {})
        return own


class BeamDecoder(Decoder):
    """Takes all streams through their frames in step. A subclass extends their beams."""

    def __init__(self, settings: TokenSearch, layout: Layout) -> None:
        self._layout, self._lexicon = layout, settings.lexicon(layout)
        self._defaults, self._settings = settings, dict[int, TokenSearch]()
        self._streams: dict[int, Listener] = {}
        self._start = b""  # the `state` of a hypothesis at the start of a stream

    def advance(self, streams: Sequence[Listener], frames: Array) -> None:
        """Extend each stream's beam by its frame. It is left empty if a network gives NaN."""
        raise NotImplementedError

    def adopt(self, slot: int, settings: Settings) -> bool:
        own = self._settings[slot] = cast(TokenSearch, settings)
        if slot in self._streams:
            self._streams[slot].change(own)
        return True

    def open(self, slot: int, saved: bytes | None) -> None:
        own = self._settings.get(slot, self._defaults)
        if saved is None:
            utterance = Utterance([Hypothesis(state=self._start)], spotting=own.wakes)
        else:
            utterance = self._restored(saved)
        stream = self._streams[slot] = Listener(own, self._lexicon, utterance)
        # The pipeline's own phrases were reported when it was loaded.
        if saved is None and stream.matcher and own.phrases != self._defaults.phrases:
            utterance.unknown = stream.matcher.missing

    def close(self, slot: int) -> None:
        self._settings.pop(slot, None)
        self._streams.pop(slot, None)

    def save(self, slot: int) -> bytes:
        utterance = self._streams[slot].utterance
        beam = [msgspec.structs.astuple(each)[:_SAVED] for each in utterance.beam]
        return msgspec.msgpack.encode(msgspec.structs.replace(utterance, beam=beam))

    def decode(self, rows: Rows) -> None:
        each = self._lexicon.frames
        frames = rows.scores.reshape(-1, self._layout.width // each)
        live = rows.streams[rows.counts > 0].tolist()
        for slot, _, first, length, _ in live:
            stream = self._streams[slot]
            stream.length, stream.utterance.frames = length / self._layout.rate, first * each
            rows.emit(slot, *stream.start(), row=first)
        done = 0
        while live := [x for x in live if done < x[1] * each and x[0] not in rows.errors]:
            streams = [self._streams[slot] for slot, *_ in live]
            beams = [stream.utterance.beam for stream in streams]
            self.advance(streams, frames[[at * each + done for *_, at in live]])
            for (slot, _, first, _, _), stream, beam in zip(live, streams, beams, strict=True):
                if not stream.utterance.beam:
                    stream.utterance.beam = beam
                    rows.errors[slot] = "the stream failed: its search met NaN or infinity"
                elif events := stream.listen(ends_row=done % each == each - 1):
                    rows.emit(slot, *events, row=first + done // each)
            done += 1

    def finish(self, rows: Rows, slot: int, count: int, length: int) -> None:
        stream = self._streams[slot]
        stream.length = length / self._layout.rate
        rows.emit(slot, *stream.finish())

    def _restored(self, saved: bytes) -> Utterance:
        """Check a saved state, which may come from a peer."""

        def is_sound(each: Hypothesis) -> bool:
            known = max(each.tokens, default=0) < len(self._lexicon.vocabulary.tokens)
            scores = each.closed < 1e30 and each.open < 1e30 and each.score > -1e30
            chances = all(UNKNOWN <= chance <= 1 for chance in each.chances)
            fits = len(each.tokens) == len(each.spans) == len(each.chances)
            return known and scores and chances and fits and len(each.state) == len(self._start)

        utterance = snapshots.unpack(saved, Utterance)
        for each in utterance.beam:
            each.chances = each.chances or (UNKNOWN,) * len(each.tokens)
        if not (0 < len(utterance.beam) <= MAX_BEAM and all(map(is_sound, utterance.beam))):
            raise snapshots.refusal("it is damaged")
        return utterance
