"""The interface of the `vosk` package. Its names are Vosk's."""

import enum
import json
import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NoReturn

from msgspec.structs import replace

from voxloom.stream import catalogue
from voxloom.stream.adapters import vosk_json
from voxloom.stream.adapters.calls import CallStream, File, Server, shared_model
from voxloom.stream.decoders.search import LONG_UTTERANCE
from voxloom.stream.decoders.words import MAX_ALTERNATIVES, MAX_UTTERANCE, Endpoint, Words
from voxloom.stream.errors import StreamError, warn
from voxloom.stream.pipeline import Pipeline
from voxloom.stream.recognition.decoder import Kaldi
from voxloom.stream.recognition.settings import ENDPOINTS
from voxloom.stream.results import Event, retimed
from voxloom.stream.stages.loaded import LoadedStage
from voxloom.stream.subtitles import cue_times

__all__ = [
    "BatchModel",
    "BatchRecognizer",
    "EndpointerMode",
    "GpuInit",
    "GpuThreadInit",
    "KaldiRecognizer",
    "Model",
    "SetLogLevel",
    "SpkModel",
    "list_languages",
    "list_models",
]

_SITE = "https://alphacephei.com/vosk/models"


class EndpointerMode(enum.Enum):
    DEFAULT, SHORT, LONG, VERY_LONG = range(4)


class Model:
    """Any model that gives words, such as a Vosk folder. With a server, a name there."""

    def __init__(
        self,
        model_path: File | None = None,
        model_name: str | None = None,
        lang: str | None = None,
        *,
        server: "Server | None" = None,
    ) -> None:
        if server is not None:
            name = os.fspath(model_path or model_name or "")
        else:
            name = _name_of(_installed(model_name, lang) if model_path is None else model_path)
        self._shared = shared_model(name, server=server, role="recogniser")
        model = self._shared.description
        self._stage: LoadedStage | None = None  # that gives the words, unless it is on a server
        if isinstance(model, Pipeline):
            *_, stage = (each for each in model.stage_list if each.decoder.subject == "words")
            self._stage, self._prefix = stage.at(stage.rates[-1]), f"{stage.name}."
        else:
            self._prefix = f"{model.recogniser}." if model.recogniser else ""

    def vosk_model_find_word(self, word: str) -> int:
        """The word's number in the model's vocabulary, or -1."""
        if not (self._stage and isinstance(self._stage.decoder, Kaldi)):
            _unsupported("list of words for this model", "it needs a Vosk model that is not served")
        vocabulary = self._stage.decoder.loaded(self._stage.layout).language.vocabulary
        place = -1 if " " in word else vocabulary.find([word])[0]
        return -1 if place < 0 else int(vocabulary.ids[place])

    def _search(self) -> Words:
        """Give the model's own rules for the end of an utterance."""
        if not (self._stage and isinstance(self._stage.decoder, Words)):
            _unsupported("rules for endpoints on a server", "set them with `voxloom serve --set`")
        return self._stage.decoder


class KaldiRecognizer:
    def __init__(self, model: Model, sample_rate: float, grammar: str | None = None) -> None:
        if not isinstance(model, Model):
            raise TypeError("give a Model from this module, and not from the vosk package")
        self._model = model
        self._stream = CallStream(model._shared, round(sample_rate), want=["events"])
        self._timed = self._partial_timed = self._nlsml = self._running = False
        self._alternatives = 0
        self._final: list[Event] = []  # of the utterances that have ended since the last result
        self._partial: list[Event] = []  # the latest, if it has words
        self._at_endpoint = False
        self._fed = self._began = 0  # bytes: in all, and before the stream that is open
        self._answered = 0  # bytes before the last result
        self._max_silence = ENDPOINTS[0].silence  # seconds with no word that end an utterance
        with suppress(NotImplementedError):
            self._max_silence = _max_silence(model._search().endpoints or ENDPOINTS)
        self._stream.warm_up()
        if grammar is not None:
            self.SetGrammar(grammar)

    def AcceptWaveform(self, data: bytes) -> int:
        """Take 16-bit samples. Returns 1 if they end at the end of an utterance."""
        audio = bytes(memoryview(data))
        events = self._stream.run(audio).events
        self._fed, self._running = self._fed + len(audio), True
        self._take(events)
        # An utterance with no words ends with no event.
        waited = self._stream.format.seconds(self._fed - self._answered, self._stream.rate)
        self._at_endpoint |= not self._partial and waited >= self._max_silence
        return int(self._at_endpoint)

    def PartialResult(self) -> str:
        if not self._running:
            return vosk_json.nothing(self._alternatives, self._nlsml)
        utterances = [*self._final, *self._partial]
        return vosk_json.dumps(vosk_json.partial_result(utterances, self._partial_timed))

    def Result(self) -> str:
        """All the words since the last result. Within an utterance, it ends that."""
        if self._running and not self._at_endpoint:
            self._flush()
        if not self._running:
            result = vosk_json.nothing(self._alternatives, self._nlsml)
        elif self._alternatives and self._nlsml:
            result = vosk_json.nlsml(self._final, self._alternatives)
        else:
            result = vosk_json.dumps(vosk_json.result(self._final, self._timed, self._alternatives))
        self._next_utterance()
        return result

    def FinalResult(self) -> str:
        self._flush()
        self._running |= any(each.words for each in self._final)
        return self.Result()

    def Reset(self) -> None:
        """Forget the words since the last result. The clock goes on."""
        self._stream.reset()
        self._partial, self._began = [], self._fed
        self._next_utterance()

    def SrtResult(self, stream: BinaryIO, words_per_line: int = 7) -> str:
        """Subtitles for all the samples in a file. As with Vosk, it needs `SetWords(True)`."""
        results = []
        while data := stream.read(4000):
            results += [self.Result()] if self.AcceptWaveform(data) else []
        cues: list[str] = []
        for result in [*results, self.FinalResult()]:
            words = json.loads(result).get("result", [])
            for at in range(0, len(words), words_per_line):
                line = words[at : at + words_per_line]
                times = cue_times(line[0]["start"], line[-1]["end"])
                cues.append(f"{len(cues) + 1}\n{times}\n{' '.join(x['word'] for x in line)}\n\n")
        return "".join(cues)

    def SetWords(self, enable_words: bool) -> None:
        self._timed = bool(enable_words)

    def SetPartialWords(self, enable_partial_words: bool) -> None:
        self._partial_timed = bool(enable_partial_words)

    def SetGrammar(self, grammar: str) -> None:
        """A JSON list of phrases. An empty one gives back the model's own grammar."""
        try:
            phrases = json.loads(grammar)
        except ValueError:
            phrases = None
        if not isinstance(phrases, list) or not all(isinstance(each, str) for each in phrases):
            raise ValueError('a grammar is a JSON list of phrases, as in ["yes", "no", "[unk]"]')
        try:
            self._configure(phrases=phrases)
        except StreamError as error:
            if error.code != "settings":
                raise
            if phrases:  # A model that takes no grammar has its own already.
                cause = f"the model cannot keep to the grammar: {error}"
                raise StreamError("settings", cause) from None

    def SetEndpointerMode(self, mode: EndpointerMode) -> None:
        scale, own = (1, 0.75, 1.5, 4)[mode.value], self._model._search()
        rules = [replace(x, silence=x.silence * scale) if x.speech else x for x in own.endpoints]
        self._set_rules(rules, own.endpoint_ms and own.endpoint_ms * scale, own.max_utterance_s)

    def SetEndpointerDelays(self, t_start_max: float, t_end: float, t_max: float) -> None:
        if isinstance(own := self._model._search(), Kaldi):
            silences = t_start_max, t_end, t_end + 0.5, t_end + 1
            rules = [replace(x, silence=t) for x, t in zip(own.endpoints, silences, strict=False)]
            longest = MAX_UTTERANCE
        else:  # Only Kaldi's search knows how well a sentence could end here.
            rules = [Endpoint(speech=False, silence=t_start_max), Endpoint(silence=t_end)]
            longest = max(own.max_utterance_s, LONG_UTTERANCE)
        self._set_rules([*rules, Endpoint(speech=False, length=t_max)], None, longest)

    def SetMaxAlternatives(self, max_alternatives: int) -> None:
        count = min(max_alternatives, MAX_ALTERNATIVES)
        if count != self._alternatives:
            self._configure(alternatives=count)
            self._alternatives = count

    def SetNLSML(self, enable_nlsml: bool) -> None:
        """As with Vosk, it takes effect only with `SetMaxAlternatives`."""
        self._nlsml = bool(enable_nlsml)

    def SetSpkModel(self, spk_model: object) -> None:
        SpkModel()

    def _configure(self, **settings: object) -> None:
        self._stream.configure({self._model._prefix + key: x for key, x in settings.items()})

    def _set_rules(self, rules: list[Endpoint], endpoint_ms: float | None, longest: float) -> None:
        self._configure(endpoints=rules, endpoint_ms=endpoint_ms, max_utterance_s=longest)
        self._max_silence = _max_silence(rules or ENDPOINTS)

    def _next_utterance(self) -> None:
        self._final, self._answered = [], self._fed
        self._running = self._at_endpoint = False

    def _flush(self) -> None:
        self._take(self._stream.finish())
        self._partial, self._at_endpoint, self._began = [], True, self._fed

    def _take(self, events: list[Event]) -> None:
        offset = self._stream.format.seconds(self._began, self._stream.rate)
        for event in events:
            event = retimed(event, lambda time: time + offset)
            if event.type == "transcript":
                self._final.append(event)
                self._partial, self._at_endpoint = [], True
            elif event.type == "partial":
                self._partial = [event] if event.words else []
                self._at_endpoint &= not event.words
            elif event.type == "unknown_word":
                warn(f"the model lacks {event.label!r}, so the grammar goes without it")
            elif event.type == "warning":
                warn(event.text or "")


def SetLogLevel(level: int) -> None:
    """There is no log to quieten. What goes wrong is raised, or is a Python warning."""


class SpkModel:
    def __init__(self, *_: object) -> None:
        _unsupported("speaker models", "use the vosk package for those")


class BatchModel:
    def __init__(self, *_: object) -> None:
        _unsupported("GPU batches", "a hub runs many streams at once on the CPU")


class BatchRecognizer(BatchModel):
    pass


def GpuInit() -> None:
    """Does nothing, as in Vosk's own builds for the CPU."""


def GpuThreadInit() -> None:
    """Does nothing, since there is no GPU to prepare for a thread."""


def list_models() -> None:
    _unsupported("a list of models to download", f"see {_SITE}")


def list_languages() -> None:
    list_models()


def _max_silence(rules: Sequence[Endpoint]) -> float:
    """The seconds of silence after which one of these rules holds."""
    waits = (max(rule.silence, rule.length) for rule in rules if not rule.speech)
    return float(min(waits, default=math.inf))


def _unsupported(feature: str, advice: str) -> NoReturn:
    raise NotImplementedError(f"Voxloom has no {feature}: {advice}")


def _name_of(model: File) -> str:
    """Give what `Pipeline.load` takes. A folder of no known kind is refused as a Vosk model."""
    path = Path(model).resolve()
    if isinstance(model, str) and not path.exists() and catalogue.has(model.partition("+")[0]):
        return model
    if path.suffix in (".toml", ".vlm"):
        return str(path)
    return f"{catalogue.prefix_of(path) or 'vosk:'}{path}"


def _installed(name: str | None, lang: str | None) -> Path:
    """A model in one of the folders where Vosk keeps those that it has downloaded."""
    if name is None and lang is None:
        raise TypeError("give a model_path, a model_name or a lang")
    own, home = os.environ.get("VOSK_MODEL_PATH"), Path.home()
    folders = [Path(own)] if own else []
    folders += [Path("/usr/share/vosk"), home / "AppData/Local/vosk", home / ".cache/vosk"]
    pattern = re.escape(name) if name else f"vosk-model(-small)?-{re.escape(lang or '')}(-.*)?"
    for path in (path for folder in folders for path in sorted(folder.glob("*"))):
        if re.fullmatch(pattern, path.name):
            return path
    raise FileNotFoundError(
        f"no model for {name or lang!r} is installed, and Voxloom downloads none: "
        f"get one from {_SITE}, and unpack it in {folders[-1]}"
    )
