"""Whisper's encoder, decoder and alignment, which CTranslate2 runs without the GIL."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from voxloom.engine import ModelError
from voxloom.engine.graph.cells import Array
from voxloom.stream import extras
from voxloom.stream.errors import warn
from voxloom.stream.utterances import log_mel
from voxloom.stream.utterances.whisper_words import Unit

_COLUMNS = 3000  # of features, which are 30 s
_MAX_TOKENS, _TOKENS_A_SECOND = 224, 32
_BATCH = 8 * 512**2  # eight windows of a model that is 512 wide
_ALIASES = {"cmn": "zh", "fil": "tl", "in": "id", "iw": "he", "jv": "jw", "nb": "no"}


def import_runtime() -> None:
    """CTranslate2 reads this setting as it is imported.

    Without it, a third of the encoder's time goes to the page faults of its attention.
    """
    os.environ.setdefault("CT2_CPU_ALLOCATOR_CACHE_MB", "256")
    with extras.needing("whisper"):
        import faster_whisper  # noqa: F401


def language_code(tag: str) -> str | None:
    """Give Whisper's code for a tag such as "de-DE", or None for "auto"."""
    code = re.split("[-_]", tag.lower())[0]
    return None if code == "auto" else _ALIASES.get(code, code)


def language_tag(code: str) -> str:
    """Only Whisper's code for Javanese is not the standard one."""
    return "jv" if code == "jw" else code


class Encoded(NamedTuple):
    rows: Any  # as CTranslate2 holds them, on its device
    samples: int

    @property
    def max_tokens(self) -> int:
        """No speech needs more, and a loop stops here."""
        return min(_TOKENS_A_SECOND * math.ceil(self.samples / log_mel.RATE), _MAX_TOKENS)


class Draft(NamedTuple):
    tokens: list[int]
    likelihood: float  # the geometric mean of the chances of its tokens and of its end
    no_speech: float  # the chance, by the model's own account
    is_cut: bool  # whether it ran out of tokens, or nearly


class Network:
    def __init__(self, files: Mapping[str, Path], device: str, threads: int) -> None:
        import_runtime()
        import ctranslate2
        import tokenizers
        from faster_whisper.tokenizer import Tokenizer

        self._storage = ctranslate2.StorageView.from_array
        try:
            self._vocabulary: Any = tokenizers.Tokenizer.from_file(str(files["tokenizer.json"]))
            self._tokenizer = own = Tokenizer(self._vocabulary, multilingual=False)
            # The first stands for the checkpoint's list, which many fine-tunes leave empty.
            self._suppressed = [-1, *range(own.sot, own.timestamp_begin)]
            self._load(files, device, threads)
        except Exception as error:  # Neither library raises anything narrower.
            where = "" if device == "auto" else f" on {device}"
            folder = files["model.bin"].parent
            raise ModelError(f"{folder}: cannot run it as Whisper{where}: {error}") from None

    def _load(self, files: Mapping[str, Path], device: str, threads: int) -> None:
        import ctranslate2

        folder = files["model.bin"].parent
        # The files of a compiled pipeline have lost their names.
        is_folder = all(path == folder / name for name, path in files.items())
        contents = None if is_folder else {name: path.read_bytes() for name, path in files.items()}

        def start(kind: str, index: int = 0) -> None:
            precision = "int8" if kind == "cpu" else "auto"
            self._model = ctranslate2.models.Whisper(
                str(folder),
                kind,
                device_index=index,
                compute_type=precision,
                intra_threads=threads,
                files=contents,
            )
            if kind != "cpu":  # CUDA's libraries are looked for only when they are first needed.
                encoded = self.encode(np.zeros(log_mel.RATE, np.float32))
                self.align(encoded, "en", self.decode([encoded], ["en"], 1)[0].tokens or [0])

        if device != "auto":
            kind, _, index = device.partition(":")
            return start(kind, int(index or 0))
        if ctranslate2.get_cuda_device_count():
            try:
                return start("cuda")
            except (RuntimeError, ValueError) as error:
                warn(f"Whisper runs on the CPU, since the GPU failed: {error}")
        return start("cpu")

    def encode(self, audio: Array) -> Encoded:
        """Padding the features, and not the audio, makes `no_speech` much surer of noise."""
        features = log_mel.features(audio, self._model.n_mels)[:, :_COLUMNS]
        padded = np.zeros((1, len(features), _COLUMNS), np.float32)
        padded[0, :, : features.shape[1]] = features
        return Encoded(self._model.encode(self._storage(padded)), len(audio))

    def languages(self, encoded: Encoded) -> dict[str, float]:
        """Give the chance of each language."""
        if not self._model.is_multilingual:
            return {"en": 1.0}
        [found] = self._model.detect_language(encoded.rows)
        return {token.strip("<|>"): chance for token, chance in found}

    def decode(
        self,
        windows: Sequence[Encoded],
        languages: Sequence[str],
        beam: int,
        context: Sequence[int] = (),
    ) -> list[Draft]:
        """On a CPU, windows share each weight that is read, and get the same bits as alone."""
        before = [self._tokenizer.sot_prev, *context] if context else []
        batches: dict[object, list[int]] = {}
        for number, window in enumerate(windows):
            # Each window's keys and values take memory, by about the square of the model's width.
            size = (
                max(_BATCH // window.rows.shape[-1] ** 2, 2) if self._model.device == "cpu" else 1
            )
            batches.setdefault((window.max_tokens, number // size), []).append(number)
        drafts = {}
        for numbers in batches.values():
            rows, limit = windows[numbers[0]].rows, windows[numbers[0]].max_tokens
            if len(numbers) > 1:
                rows = self._storage(np.concatenate([windows[n].rows for n in numbers]))
            starts = (self._start(languages[n]) for n in numbers)
            results = self._model.generate(
                rows,
                [[*before, *start, self._tokenizer.no_timestamps] for start in starts],
                beam_size=beam,
                max_length=2 * _MAX_TOKENS if before else 2 * limit,  # It gives half of this.
                suppress_tokens=self._suppressed,
                return_scores=True,
                return_no_speech_prob=True,
            )
            for number, result in zip(numbers, results, strict=True):
                count = len(tokens := result.sequences_ids[0])
                drafts[number] = Draft(
                    [token for token in tokens if token < self._tokenizer.eot],
                    math.exp(result.scores[0] * count / (count + 1)) if count else 0.0,
                    result.no_speech_prob,
                    count >= 0.9 * limit,  # A beam may end a loop just before that.
                )
        return [drafts[number] for number in range(len(windows))]

    def align(self, encoded: Encoded, language: str, tokens: list[int]) -> list[Unit]:
        """Give the text of these tokens, with the frames that the decoder attends to for each."""
        columns = min(encoded.samples // log_mel.HOP, _COLUMNS)
        [found] = self._model.align(
            encoded.rows, self._start(language), [tokens], columns, median_filter_width=3
        )
        rows, frames = np.array(found.alignments).T
        starts = np.maximum(frames[rows.searchsorted(np.arange(len(tokens) + 1))], 0).tolist()
        units, first, chances = [], 0, found.text_token_probs
        for last in range(1, len(tokens) + 1):
            text = self.text(tokens[first:last])
            if not text.endswith("\ufffd"):  # or else a character goes on in the next token
                if text := text.replace("\ufffd", ""):
                    units.append(Unit(text, starts[first], starts[last], chances[first:last]))
                first = last
        return units

    def text(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens))

    def tokens(self, text: str) -> list[int]:
        """A user's text cannot bring in the tokens that steer the model."""
        return [token for token in self._tokenizer.encode(text) if token < self._tokenizer.eot]

    def _start(self, language: str) -> list[int]:
        own = self._tokenizer
        if not self._model.is_multilingual:
            return [own.sot]
        return [own.sot, self._vocabulary.token_to_id(f"<|{language}|>"), own.transcribe]
