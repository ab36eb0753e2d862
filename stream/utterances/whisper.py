"""Whisper's settings, and the files and languages of a model that CTranslate2 can run."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, Self

import msgspec

from voxloom.engine import ModelError
from voxloom.stream import languages, validation
from voxloom.stream.decoders.base import Layout
from voxloom.stream.decoders.words import Phrases
from voxloom.stream.utterances import log_mel
from voxloom.stream.utterances.base import (
    MAX_PAD,
    MAX_SECONDS,
    Locate,
    UtteranceModel,
    UtteranceSettings,
)
from voxloom.stream.utterances.whisper_network import Network, language_code
from voxloom.stream.utterances.whisper_transcriber import Transcriber

_NARROW = 5  # A beam up to this costs little more than one of 1.
_NAMES = {  # what people write for a code
    **{name: code for code, name in languages.NAMES.items()},
    **{"cn": "zh", "jp": "ja", "kr": "ko", "cz": "cs", "dk": "da", "ua": "uk"},
}
_GPT2_TOKENS = 50_257


class Whisper(UtteranceSettings, frozen=True, kw_only=True):
    subject = "words"
    fixed = "folder", "vocabulary", "device"

    folder: str = "."  # of a model in CTranslate2's format
    vocabulary: Literal["vocabulary.json", "vocabulary.txt"] = "vocabulary.json"
    device: Annotated[str, msgspec.Meta(pattern=r"\A(auto|cpu|cuda(:[0-9]{1,2})?)\Z")] = "auto"
    pad_ms: Annotated[float, msgspec.Meta(ge=0, le=1000 * MAX_PAD)] = 400
    window_s: Annotated[float, msgspec.Meta(ge=0, le=MAX_SECONDS)] | None = None
    language: Annotated[str, msgspec.Meta(max_length=64)] = "auto"
    beam: Annotated[int, msgspec.Meta(ge=1, le=32)] = 2
    hotwords: Phrases = ()

    def files(self, locate: Locate) -> list[Path]:
        return [*self._by_name(locate).values()]

    def _by_name(self, locate: Locate) -> dict[str, Path]:
        names = "model.bin", "config.json", "tokenizer.json", self.vocabulary
        return {name: locate(f"{self.folder}/{name}") for name in names}

    def languages(self, locate: Locate) -> tuple[str, ...]:
        """List the codes of the languages that the model knows."""
        return _languages(locate(f"{self.folder}/tokenizer.json"))

    def load(self, locate: Locate, threads: int) -> UtteranceModel:
        return Transcriber(Network(self._by_name(locate), self.device, threads))

    def check(self, layout: Layout) -> None:
        log_mel.check_rate(layout.rate)
        known, code = self.languages(layout.locate), language_code(self.language)
        if code is None or code in known:
            return
        if len(known) == 1:
            raise ValueError(f"language cannot be {self.language!r}: the model knows only English")
        fix = f"give 'auto', or one of the codes {', '.join(sorted(known))}"
        # Codes are too short to be told by their likeness: "deu" is as like "eu" as "de".
        if near := _NAMES.get(code) or (len(code) == 3 and code[:2] in known and code[:2]):
            fix = f"did you mean {near!r}? Or {fix}"
        raise ValueError(f"language cannot be {self.language!r}: {fix}")

    def changed(self, keys: Mapping[str, object], layout: Layout) -> Self:
        own = super().changed(keys, layout)
        validation.check_limits(own, {"beam": max(self.beam, _NARROW)}, {})
        return own


class _Token(msgspec.Struct):
    id: int
    content: str


class _Tokenizer(msgspec.Struct):
    added_tokens: list[_Token]


@functools.lru_cache(16)
def _languages(path: Path) -> tuple[str, ...]:
    try:
        tokens = msgspec.json.decode(path.read_bytes(), type=_Tokenizer).added_tokens
    except (OSError, ValueError) as error:
        raise ModelError(f"{path}: not a tokeniser: {error}") from None
    ids = {token.content: token.id for token in tokens}
    if not {"<|en|>", "<|notimestamps|>"} <= ids.keys():
        raise ModelError(f"{path}: not Whisper's tokeniser")
    # An English model has the others' tokens too, but its text tokens are GPT-2's, one fewer.
    if ids["<|en|>"] <= _GPT2_TOKENS + 1:
        return ("en",)
    return tuple(match[1] for token in ids if (match := re.fullmatch(r"<\|([a-z]{2,3})\|>", token)))
