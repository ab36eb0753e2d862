"""Widening layers until the final result, of a model or of a whole pipeline, is that of float."""

import functools
import hashlib
import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

from voxloom.engine.errors import ModelError
from voxloom.engine.quantize import fidelity
from voxloom.engine.quantize.calibration import Utterance
from voxloom.engine.quantize.choice import Choice
from voxloom.engine.quantize.fidelity import Difference
from voxloom.engine.quantize.quantize import M, Quantizer

T = TypeVar("T")
Group = tuple[Quantizer, ...]  # the networks that one result rests on
Verdicts = list[tuple[Difference, Group]]
Step = dict[Quantizer, set[Choice]]  # layers that were widened together

_AIM = 0.625  # of a limit, which leaves the rest for data that calibration has not seen
_FRAMES = 6000  # on which a lone model is judged


def search(
    quantizers: Sequence[Quantizer], build: Callable[[bool], T], judge: Callable[[T], Verdicts]
) -> T:
    """What `build` gives once `judge` finds it near enough to float.

    `build` is told whether to pin the user's own choices. That comes last, so that no layer is
    widened in vain to make up for them.
    """

    def poor(result: T) -> dict[Group, Difference]:
        return {own: x for x, own in judge(result) if x.share > _AIM}

    steps: list[tuple[Group, Step]] = []
    while faults := poor(result := build(False)):
        for own, step in [(own, _coarsest(own, fault)) for own, fault in faults.items()]:
            _widen(step)
            steps.append((own, step))
    # A layer's own error only hints at its harm, so an earlier step may have been needless.
    for at, (own, step) in enumerate(steps):
        if any(later == own for later, _ in steps[at + 1 :]):
            for each, choices in step.items():
                each.chooser.harmful -= choices
            if poor(narrower := build(False)):
                _widen(step)
            else:
                result = narrower
    if any(each.overridden for each in quantizers):
        result = build(True)
        worst = max((difference for difference, _ in judge(result)), key=lambda x: x.share)
        if worst.share > 1:
            cause = "the layers or activations that were asked for make the result worse than float"
            warnings.warn(f"{cause}: {worst}", stacklevel=3)
    return result


def _coarsest(group: Group, fault: Difference) -> Step:
    """The layers whose own errors are at least half of the largest."""
    errors = {each: each.chooser.errors() for each in group}
    if not any(errors.values()):
        raise ModelError(f"no choice of layers gives the result of float: {fault}")
    least = max(error for own in errors.values() for error in own.values()) / 2
    return {each: {x for x, error in own.items() if error >= least} for each, own in errors.items()}


def _widen(step: Step) -> None:
    for each, choices in step.items():
        each.chooser.harmful |= choices


def for_model(model: M, quantizer: Quantizer) -> M:
    """The search for a model that is judged on its own outputs."""
    trial = _sample(quantizer.utterances)
    truth = fidelity.outputs(model, trial)

    def judge(result: M) -> Verdicts:
        ours = fidelity.outputs(result, trial)
        return [(each, (quantizer,)) for each in fidelity.of_outputs(ours, truth)]

    return search([quantizer], functools.partial(quantizer.build, type(model)), judge)


def _sample(utterances: list[Utterance]) -> list[Utterance]:
    """Whole utterances, which are chosen by content so that their order does not matter."""

    def digest(utterance: Utterance) -> bytes:
        return hashlib.sha256(b"".join(x.tobytes() for x in utterance.values())).digest()

    chosen, frames = [], 0
    for utterance in sorted(utterances, key=digest):
        if frames < _FRAMES:
            chosen.append(utterance)
            frames += len(next(iter(utterance.values())))
    return chosen
