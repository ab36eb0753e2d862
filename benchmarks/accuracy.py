"""How good a recogniser's words are, and how well its confidences tell the right from the wrong."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from voxloom.tools.scoring.error_rates import Edits, edits

Heard = Sequence[tuple[str, float]]  # words, each with its confidence


class Accuracy(NamedTuple):
    wer: float
    auc: float  # the chance that a right word has a higher confidence than a wrong one
    miscalibration: float  # the expected calibration error, over ten bins of confidence


def clips(folder: Path) -> dict[Path, list[str]]:
    """Give the words of each recording. Each line of the file `text` has a name and its words."""
    lines = map(str.split, (folder / "text").read_text("utf-8").splitlines())
    files = {path.stem: path for path in folder.iterdir()}
    return {files[name]: words for name, *words in filter(None, lines)}


def accuracy(pairs: Iterable[tuple[Sequence[str], Heard]]) -> Accuracy:
    """Judge what was heard against what was said, for each of several clips."""
    total, rights, confidences = Edits(), list[bool](), list[float]()
    for said, heard in pairs:
        words = [word for word, _ in heard]
        total += edits(said, words)
        rights += are_right(said, words)
        confidences += [confidence for _, confidence in heard]
    tenths = np.minimum(np.multiply(confidences, 10).astype(int), 9)
    gaps = np.bincount(tenths, np.subtract(confidences, rights))
    return Accuracy(total.wer, auc(rights, confidences), np.abs(gaps).sum() / len(rights))


def are_right(said: Sequence[str], heard: Sequence[str]) -> list[bool]:
    """Tell for each word heard whether the alignment with the fewest edits leaves it alone."""
    wrong = {x.dest_pos for x in Levenshtein.editops(said, heard) if x.tag != "delete"}
    return [place not in wrong for place in range(len(heard))]


def auc(rights: Sequence[bool], confidences: Sequence[float]) -> float:
    """A tie counts as half. It is NaN unless there are both right and wrong words."""
    scores, is_right = np.array(confidences), np.array(rights, bool)
    right, wrong = scores[is_right], np.sort(scores[~is_right])
    wins = wrong.searchsorted(right, "left") + wrong.searchsorted(right, "right")
    return float(wins.mean() / 2 / len(wrong)) if len(right) and len(wrong) else np.nan
