"""The hypotheses of a search over tokens, and the tokens that may extend them."""

import math
from operator import itemgetter

import msgspec
import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.decoders.base import Count
from voxloom.stream.decoders.matching import Match, Matcher, worth

NEVER = -math.inf
UNKNOWN = -1.0  # stands for a token's probability where a snapshot has none
_FEW = 3  # times the tokens that are wanted, which are quicker to sort than to choose from

Choices = list[tuple[int, float]]  # tokens and their log probabilities, the likeliest first


class Hypothesis(msgspec.Struct, array_like=True, gc=False):
    """A sequence of tokens. Snapshots hold the fields before `match`, in this order."""

    tokens: tuple[Count, ...] = ()
    spans: tuple[tuple[Count, Count], ...] = ()  # the frames of each, on its likeliest alignment
    closed: float = 0.0  # the log probability of its alignments that end in a blank,
    open: float = NEVER  # and in CTC, of those that end in its last token
    chances: tuple[float, ...] = ()  # the probability of each token
    state: bytes = b""  # of a transducer's predictor, after these tokens
    match: Match = Match()
    matched: int = 0  # characters of whole phrases

    @property
    def score(self) -> float:
        return self.closed if self.open == NEVER else either(self.closed, self.open)

    @property
    def promised(self) -> int:
        """The characters that earn a bonus during the search, when a phrase may yet be ended."""
        return self.matched + self.match.begun

    @property
    def earned(self) -> int:
        """The characters that earn one if the utterance ends here."""
        closing = self.match.closing
        return self.matched + worth(closing[0]) if closing else self.matched

    def extended(
        self, token: int, frame: int, score: float, matcher: Matcher | None
    ) -> "Hypothesis":
        """Add a token that has this log probability. The caller sets the scores of the result."""
        match = matcher.step(self.match.tail, token) if matcher else self.match
        return Hypothesis(
            (*self.tokens, token),
            (*self.spans, (frame, frame + 1)),
            NEVER,
            NEVER,
            (*self.chances, math.exp(score)),
            self.state,
            match,
            self.matched + match.gained,
        )

    def part(self, own: slice) -> "Hypothesis":
        """Keep only some of the tokens. The result is certain, and has to be matched again."""
        closed, open = self.closed - self.score, self.open - self.score
        tokens, spans, chances = self.tokens[own], self.spans[own], self.chances[own]
        if not tokens:
            closed, open = 0.0, NEVER
        return Hypothesis(tokens, spans, closed, open, chances, self.state)

    def rematch(self, matcher: Matcher | None) -> None:
        matches = [Match(), *(matcher.follow(self.tokens) if matcher else ())]
        self.match, self.matched = matches[-1], sum(match.gained for match in matches)


def merge(found: dict[tuple[int, ...], Hypothesis], new: Hypothesis) -> bool:
    """Add a hypothesis, or add its alignments to one with the same tokens. Say if it is new."""
    if (old := found.setdefault(new.tokens, new)) is new:
        return True
    if new.score > old.score:
        old.spans, old.chances = new.spans, new.chances
    old.closed, old.open = either(old.closed, new.closed), either(old.open, new.open)
    return False


def either(a: float, b: float) -> float:
    """Give the log of a sum, from the logs of its terms."""
    high, low = (a, b) if a > b else (b, a)
    return high if low == NEVER else high + math.log1p(math.exp(low - high))


def likeliest(logits: Array, counts: list[int], margins: list[float]) -> list[Choices]:
    """Give so many tokens of each row, less those that lie more than a margin below its best.

    A row of NaN has none. No row's result depends on another row.
    """
    # This runs for every frame, so it avoids NumPy's wrappers, and partitions only when unsure.
    logits = logits - np.maximum.reduce(logits, axis=1, keepdims=True)
    totals = np.log(np.add.reduce(np.exp(logits), axis=1)).tolist()
    width, most, near = logits.shape[1], max(counts), logits >= -max(margins)
    if len(places := near.ravel().nonzero()[0]) > _FEW * most * len(counts):
        places = np.flatnonzero(near & (logits >= np.partition(logits, -most)[:, -most, None]))
    scored = zip(logits.take(places).tolist(), places.tolist(), strict=True)
    found: list[Choices] = [[] for _ in counts]
    for score, place in sorted(scored, key=itemgetter(0), reverse=True):
        row, token = divmod(place, width)
        if len(choices := found[row]) < counts[row] and score >= -margins[row]:
            choices.append((token, score - totals[row]))
    return found
