"""The stages of a pipeline in their order: what each hears, and what it waits for."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from voxloom.stream import validation
from voxloom.stream.decoders.base import Audio, Settings
from voxloom.stream.decoders.words import Words
from voxloom.stream.errors import ManifestError
from voxloom.stream.stages import loaded
from voxloom.stream.stages.assembly import takes_far_end
from voxloom.stream.stages.manifest import Manifest
from voxloom.stream.utterances.base import TurnSettings, UtteranceModel, UtteranceSettings

MAX_STAGES = 16
INPUT = -1  # stands for a stage's number, where a stream's own audio is meant

When = Literal["always", "speech", "keyword"]
_PRE_ROLL = {"always": 0.0, "speech": 0.3, "keyword": 0.0}  # seconds


@dataclass(frozen=True, eq=False)
class Stage:
    """One stage at all its rates. `linked` fills in the numbers of the stages that it follows."""

    name: str
    manifest: Manifest
    when: When = "always"
    pre_roll_ms: float | None = None
    hears: int = INPUT
    speech: int = INPUT  # whose events open and close its gate
    keyword: int = INPUT
    turns: int = INPUT  # whose turn ends flush it
    revised_by: int = INPUT  # the later stage whose transcripts take the place of its own
    _models: dict[int, UtteranceModel] = field(default_factory=dict, init=False)  # by threads
    _loaded: dict[int, loaded.LoadedStage] = field(default_factory=dict, init=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False)

    @classmethod
    def of(cls, only: loaded.LoadedStage) -> "Stage":
        """Make a stage that resamples every stream to one that is loaded."""
        recipe = replace(only.manifest.recipes[only.rate], decoder=only.decoder)
        stage = cls(only.manifest.name, replace(only.manifest, recipes={only.rate: recipe}))
        stage._loaded[only.rate] = only
        return stage

    @property
    def rates(self) -> tuple[int, ...]:
        return tuple(self.manifest.recipes)

    @property
    def decoder(self) -> Settings:
        return self.manifest.recipes[self.rates[-1]].decoder

    @property
    def makes_audio(self) -> bool:
        return isinstance(self.decoder, Audio)

    @property
    def takes_far_end(self) -> bool:
        return takes_far_end(self.manifest.recipes[self.rates[-1]])

    @property
    def gives_scores(self) -> bool:
        """A decoder with networks of its own keeps their scores, which are thousands a frame."""
        return not (self.makes_audio or self.decoder.networks or self.hears_utterances)

    @property
    def hears_utterances(self) -> bool:
        return isinstance(self.decoder, UtteranceSettings)

    @property
    def ends_turns(self) -> bool:
        return isinstance(self.decoder, TurnSettings)

    @property
    def hears_history(self) -> bool:
        """Whether it may hear audio some time after that has come."""
        return self.gated or self.hears_utterances or self.turns != INPUT

    @property
    def gated(self) -> bool:
        return self.when != "always"

    @property
    def finds_speech(self) -> bool:
        """Whether it finds speech on the stream's own clock, as gates and utterances need."""
        return self.decoder.subject == "speech" and not self.gated

    @property
    def pre_roll(self) -> float:
        return _PRE_ROLL[self.when] if self.pre_roll_ms is None else self.pre_roll_ms / 1000

    def at(self, rate: int) -> loaded.LoadedStage:
        """Give what a stream at this rate runs. It is loaded by the first one."""
        native = rate if rate in self.manifest.recipes else self.rates[-1]
        with self._lock:
            if native not in self._loaded:
                self._loaded[native] = loaded.make(self.manifest, native)
            return self._loaded[native]

    def utterance_model(self, threads: int) -> UtteranceModel:
        loaded = self.at(self.rates[-1])
        assert isinstance(loaded.decoder, UtteranceSettings)
        with self._lock:
            if threads not in self._models:
                self._models[threads] = loaded.decoder.load(loaded.layout.locate, threads)
            return self._models[threads]

    def alone(self) -> "Stage":
        """Give this stage as a pipeline's only one, with no gate. What is loaded is shared."""
        alone = Stage(self.name, self.manifest)
        alone._loaded.update(self._loaded)
        return alone


def linked(stages: Sequence[Stage], source: str) -> tuple[Stage, ...]:
    """Tell each stage which others it follows. A ManifestError names one that cannot fit."""
    if not 1 <= len(stages) <= MAX_STAGES:
        raise ManifestError(f"{source}: it has {len(stages)} stages: give 1 to {MAX_STAGES}")
    done: list[Stage] = []
    for stage in stages:
        hears = _latest([each.makes_audio for each in done])
        speech = _latest([each.finds_speech for each in done])
        keyword = _latest([each.decoder.wakes for each in done])
        revises = stage.hears_utterances and stage.decoder.subject == "words"
        follows = (revises or isinstance(stage.decoder, Words)) and not stage.gated
        turns = _latest([each.ends_turns and follows for each in done])
        problem = None
        if any(each.name == stage.name for each in done):
            problem = "has the name of an earlier one: give each its own"
        elif done and stage.takes_far_end:
            problem = "takes a far end, so it must come first"
        elif hears != INPUT and done[hears].gated:
            problem = f"would hear {done[hears].name!r}, whose gate leaves holes in its audio"
        elif stage.when == "keyword" and keyword == INPUT:
            problem = "waits for a keyword, but no stage before it finds any"
        elif stage.gated and speech == INPUT:
            need = "waits for speech" if stage.when == "speech" else "must run until speech ends"
            problem = f"{need}, but no stage before it always listens for that: add 'silero-vad'"
        elif stage.hears_utterances and speech == INPUT:
            problem = "hears utterances, but no stage before it always listens for speech"
        elif stage.ends_turns and stage.when == "keyword":
            problem = "ends turns, so it cannot wait for a keyword"
        elif turns != INPUT and (done[turns].hears, done[turns].speech) != (hears, speech):
            problem = f"must hear the same speech as {done[turns].name!r}, which flushes it"
        elif stage.pre_roll_ms is not None and not stage.gated:
            problem = 'has a pre_roll_ms, but no when = "speech" or "keyword"'
        if problem:
            raise ManifestError(f"{source}: the stage {stage.name!r} {problem}")
        for number, each in enumerate(done):
            if revises and isinstance(each.decoder, Words) and each.revised_by == INPUT:
                done[number] = replace(each, revised_by=len(done))
        stage = replace(stage, hears=hears, speech=speech, keyword=keyword)
        done.append(replace(stage, turns=turns, revised_by=INPUT))
    return tuple(done)


def routed(stages: Sequence[Stage], settings: Mapping[str, object]) -> list[dict[str, Any]]:
    """Give each stage its own settings, with no stage's name in their keys. Raises ValueError.

    A key that names no stage is the decoder's, of the one stage whose decoder has it.
    """
    own: list[dict[str, Any]] = [{} for _ in stages]
    for key, value in settings.items():
        named = [n for n, stage in enumerate(stages) if str(key).startswith(f"{stage.name}.")]
        if named:
            number = max(named, key=lambda n: len(stages[n].name))
            numbers, rest = [number], key.removeprefix(f"{stages[number].name}.")
        else:
            numbers, rest = _owners(stages, str(key)), key
        for number in numbers:
            is_decoders = rest in stages[number].decoder.__struct_fields__
            is_whole = "." in rest or (rest in ("rates", "language") and not is_decoders)
            own[number][rest if is_whole else f"decoder.{rest}"] = value
    return own


def _owners(stages: Sequence[Stage], key: str) -> list[int]:
    keys = [list(stage.decoder.__struct_fields__) for stage in stages]
    if not any("language" in own for own in keys):
        for own, stage in zip(keys, stages, strict=True):
            own += ["language"] if stage.decoder.subject == "words" else []
    plain = key.removeprefix("decoder.")
    owners = [n for n, own in enumerate(keys) if plain in own]
    # Partials and the final text should favour the same words.
    if len(owners) > 1 and not (plain == "hotwords" and stages[owners[-1]].hears_utterances):
        forms = " or ".join(repr(f"{stages[n].name}.{plain}") for n in owners)
        raise ValueError(f"the setting {plain!r} is ambiguous: set {forms}")
    if not owners:
        known = dict.fromkeys(name for own in keys for name in own)
        fix = validation.suggestion(plain, known) if known else "they have none"
        if "." in plain:
            fix = f"begin it with the name of a stage: {', '.join(stage.name for stage in stages)}"
        raise ValueError(f"no stage has the setting {key!r}: {fix}")
    return owners


def _latest(fitting: list[bool]) -> int:
    return max((number for number, fits in enumerate(fitting) if fits), default=INPUT)
