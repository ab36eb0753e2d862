"""CTC's prefix beam search, which sums over all the alignments of each sequence of labels."""

import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from msgspec import Meta
from msgspec.structs import replace

from voxloom.engine.graph.cells import Array
from voxloom.stream.decoders.base import Decoder, Layout, Milliseconds
from voxloom.stream.decoders.beams import BeamDecoder
from voxloom.stream.decoders.hypotheses import NEVER, Choices, Hypothesis, likeliest, merge
from voxloom.stream.decoders.search import Beam, Margin, TokenSearch
from voxloom.stream.decoders.utterances import StreamSearch


class CtcBeam(TokenSearch, frozen=True, kw_only=True):
    fixed = "labels", "blank", "frames"

    frames: Annotated[int, Meta(ge=1)] = 1  # of the network, in each row
    beam: Beam = 8
    margin: Margin = 10
    partial_ms: Milliseconds = 1

    def sizes(self, layout: Layout) -> tuple[int, int]:
        if layout.width % self.frames:
            raise ValueError(f"a row of {layout.width} scores is not {self.frames} equal frames")
        return self.frames, layout.width // self.frames

    def create(self, layout: Layout, slots: int) -> Decoder:
        return _PrefixSearch(self, layout)


class _PrefixSearch(BeamDecoder):
    def advance(self, streams: Sequence[StreamSearch], frames: Array) -> None:
        """Frames may hold probabilities, their logs, or logits."""
        scores = frames.astype(np.float64)
        shares = (scores.min(axis=1) >= 0) & (abs(scores.sum(axis=1) - 1) < 0.05)
        with np.errstate(divide="ignore"):
            scores[shares] = np.log(scores[shares])
        limits = [x.tried for x in streams], [x.settings.margin for x in streams]
        for stream, choices in zip(streams, likeliest(scores, *limits), strict=True):
            stream.utterance.beam = _pruned(stream, self._extended(stream, choices))

    def _extended(self, stream: StreamSearch, choices: Choices) -> list[Hypothesis]:
        found: dict[tuple[int, ...], Hypothesis] = {}
        frame, blank = stream.utterance.frames, self._lexicon.blank
        for prefix in stream.utterance.beam:
            total = prefix.score
            for token, score in choices:
                if token == blank:
                    merge(found, replace(prefix, closed=total + score, open=NEVER))
                    continue
                # The same token again is a new one only after a blank.
                if again := prefix.tokens[-1:] == (token,):
                    held = replace(prefix, closed=NEVER, open=prefix.open + score)
                    held.spans = *prefix.spans[:-1], (prefix.spans[-1][0], frame + 1)
                    held.chances = *prefix.chances[:-1], max(prefix.chances[-1], math.exp(score))
                    merge(found, held)
                longer = prefix.extended(token, frame, score, stream.matcher)
                longer.open = (prefix.closed if again else total) + score
                merge(found, longer)
        return [*found.values()]


def _pruned(stream: StreamSearch, beam: list[Hypothesis]) -> list[Hypothesis]:
    def rank(each: Hypothesis) -> float:
        return each.score + stream.bonus * each.promised

    best = sorted(beam, key=rank, reverse=True)[: stream.beam]
    return [each for each in best if rank(each) >= rank(best[0]) - stream.settings.margin]
