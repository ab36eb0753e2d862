"""Comparing each stage's result with that of float, on recordings and on copies at other levels."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.engine.quantize import fidelity
from voxloom.engine.quantize.fidelity import Difference
from voxloom.stream.fixed_point.running import Waveform, run
from voxloom.stream.results import PROVISIONAL, Result
from voxloom.stream.stages.stage import INPUT, Stage

_QUIET = -35, -55  # RMS levels, in dB of full scale
_LOUD = -18  # that of speech whose peaks reach full scale, so that a click does not pass for it
_SILENT = 1e-12  # stands for the level of zeros
_PIECE, _EXCERPT, _SILENCE = 15, 30, 3  # seconds
# Of the words or labels, so many and then such a share may differ. A close call flips on any error.
_FREE_EDITS, _EDIT_SHARE = 4, 0.05
_AS_GIVEN = "as given"

Trials = dict[str, list[Waveform]]  # by a description of their level
Results = dict[tuple[int, int], list[Result]]  # by a stage's number and its rate


def excerpt(clips: Iterable[Waveform]) -> list[Waveform]:
    """Choose the pieces with the most energy, whatever the order of the clips."""
    kept: list[Waveform] = []
    for clip in clips:
        pieces = np.array_split(clip.samples, len(clip.samples) // (_PIECE * clip.rate) or 1)
        kept += (clip._replace(samples=piece) for piece in pieces)
        kept.sort(key=lambda x: -(fidelity.rms(x.samples) ** 2) * len(x.samples) / x.rate)
        ends = np.cumsum([len(each.samples) / each.rate for each in kept])
        del kept[np.searchsorted(ends, _EXCERPT) + 1 :]
    return kept


def _copies(clips: Sequence[Waveform]) -> Trials:
    """Copy the clips at other levels, and with the digital silence of a muted microphone."""

    def gain(clip: Waveform, level: int) -> float:
        return float(10 ** (level / 20) / max(fidelity.rms(clip.samples), _SILENT))

    def scaled(clip: Waveform, by: float) -> Waveform:
        return clip._replace(samples=np.clip(clip.samples * np.float32(by), -1, 1))

    def loud(clip: Waveform) -> Waveform:
        peak = np.abs(clip.samples).max(initial=_SILENT)
        return scaled(clip, max(1 / peak, gain(clip, _LOUD)))

    def between_silences(clip: Waveform) -> Waveform:
        length = _SILENCE * clip.rate
        return clip._replace(samples=np.pad(clip.samples[:length], length))

    return {
        "at full scale": [*map(loud, clips)],
        **{f"at {level} dBFS": [scaled(x, gain(x, level)) for x in clips] for level in _QUIET},
        "between silences": [*map(between_silences, clips[:1])],
    }


class Comparison:
    def __init__(self, stages: Sequence[Stage], clips: list[Waveform]) -> None:
        """Run the float stages. Gates stay open, since the clips may hold nothing to open them."""
        copies = _copies(excerpt(clips))
        truth = {level: _results(stages, own) for level, own in copies.items()}
        # A model may fail in float too, as on the logarithm of silence. That is no error of ours.
        self.copies = {level: own for level, own in copies.items() if _succeeded(truth[level])}
        self._trials = {_AS_GIVEN: clips} | self.copies
        self._truth = truth | {_AS_GIVEN: _results(stages, clips)}

    def differences(self, stages: Sequence[Stage]) -> Iterator[tuple[int, int, Difference]]:
        """Yield each way in which quantised stages differ, after a stage's number and a rate."""
        for level, clips in self._trials.items():
            loudness = fidelity.rms(np.concatenate([clip.samples for clip in clips]))
            for (number, rate), ours in _results(stages, clips).items():
                stage, truth = stages[number], self._truth[level][number, rate]
                subject = stage.name + f" ({rate} Hz)" * (len(stage.rates) > 1) + f", audio {level}"
                for each in _differences(subject, stage, ours, truth, loudness):
                    yield number, rate, each


def _results(stages: Sequence[Stage], clips: list[Waveform]) -> Results:
    results: Results = {}
    for clip in clips:
        heard = {INPUT: clip}
        for number, stage in enumerate(stages):
            for rate in stage.rates:
                result = run(stage.at(rate), heard[stage.hears])
                results.setdefault((number, rate), []).append(result)
                if result.audio is not None and stage.at(rate) is stage.at(clip.rate):
                    heard[number] = clip._replace(samples=result.audio)
    return results


def _succeeded(results: Results) -> bool:
    return not any(result.error for own in results.values() for result in own)


def _differences(
    subject: str, stage: Stage, ours: list[Result], truth: list[Result], loudness: float
) -> Iterator[Difference]:
    if stage.makes_audio:  # against the input's level, since noise alone leaves no output
        yield fidelity.of_signal(subject, _audio(ours), _audio(truth), loudness)
    elif stage.gives_scores:
        yield fidelity.of_scores(subject, _scores(ours), _scores(truth))
    if stage.decoder.subject not in (None, "speech"):
        yield _of_words(subject, ours, truth)


def _audio(results: list[Result]) -> Array:
    return np.concatenate([np.asarray(result.audio) for result in results])


def _scores(results: list[Result]) -> Array:
    return np.concatenate([result.scores for result in results])


def _of_words(subject: str, ours: list[Result], truth: list[Result]) -> Difference:
    from rapidfuzz.distance import Levenshtein  # slow to import

    def words(result: Result) -> list[str]:
        final = (x for x in result.events if x.type not in (*PROVISIONAL, "warning"))
        return [word for event in final for word in (event.label or event.text or "").split()]

    edits = sum(Levenshtein.distance(words(a), words(b)) for a, b in zip(ours, truth, strict=True))
    limit = _FREE_EDITS + _EDIT_SHARE * sum(len(words(result)) for result in truth)
    return Difference(subject, "words changed", edits, limit)
