"""A transducer's beam search. With a beam of 1 it is the greedy search."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from operator import itemgetter
from typing import Annotated

import numpy as np
from msgspec import Meta
from msgspec.structs import replace

from voxloom.engine.graph.cells import Array
from voxloom.engine.runtime.functions import Function
from voxloom.stream.decoders.base import Decoder, Layout, Rows
from voxloom.stream.decoders.beams import BeamDecoder
from voxloom.stream.decoders.hypotheses import Choices, Hypothesis, likeliest, merge
from voxloom.stream.decoders.networks import Ports
from voxloom.stream.decoders.search import Bonus, Delay, TokenSearch
from voxloom.stream.decoders.utterances import StreamSearch

PREDICTOR, JOINER = "predictor", "joiner"
_BATCH = 256  # rows that a network takes at once
_REMEMBERED = 1024  # results of the predictor

Network = Callable[..., list[Array]]


class Transducer(TokenSearch, frozen=True, kw_only=True):
    networks = PREDICTOR, JOINER
    fixed = "labels", "blank", "skip", "symbols"

    delay_ms: Delay = 200
    # Each token lowers the probability, so the likeliest text drops words.
    token_bonus: Bonus = 0.5
    symbols: Annotated[int, Meta(ge=1, le=100)] = 1  # the most tokens on one frame
    skip: tuple[str, ...] = ()  # labels that count as the blank

    def sizes(self, layout: Layout) -> tuple[int, int]:
        for name in self.networks:
            if layout.networks[name].states:
                raise ValueError(f"the search holds the {name}'s state: give it states = {{}}")
        joined, scores = _sizes(layout, JOINER)
        taken, given = _sizes(layout, PREDICTOR)
        if len(joined) != 2 or len(scores) != 1:
            raise ValueError("the joiner must take a frame and a prediction, and give one output")
        if layout.width % joined[0]:
            told = f"the joiner takes frames of {joined[0]} values"
            raise ValueError(f"{told}, but the encoder gives {layout.width}")
        if given[0] != joined[1]:
            told = f"the joiner takes a prediction of {joined[1]} values"
            raise ValueError(f"{told}, but the predictor gives {given[0]}")
        if taken[1:] != given[1:]:
            raise ValueError(
                f"the predictor takes a state of {taken[1:]} values, but gives {given[1:]}"
            )
        return layout.width // joined[0], scores[0]

    def create(self, layout: Layout, slots: int) -> Decoder:
        return _Search(self, layout, self._started(layout, min(slots * self.beam, _BATCH)))

    def network_inputs(self, layout: Layout, name: str, rows: Array) -> Ports:
        networks, calls = self._started(layout, self.beam), []

        def recorded(*inputs: Array) -> list[Array]:
            calls.append(inputs)
            return networks[name](*inputs)

        search = _Search(self, layout, networks | {name: recorded})
        search.open(0, None)
        search.decode(Rows.of(0, 0, len(rows) * layout.step, rows))
        shapes = layout.networks[name].inputs.items()
        return {
            port: np.array([row for call in calls for row in call[n]]).reshape(-1, *shape)
            for n, (port, shape) in enumerate(shapes)
        }

    def _started(self, layout: Layout, batch: int) -> dict[str, Network]:
        return {x: Function(layout.networks[x], batch, layout.backend) for x in self.networks}


class _Search(BeamDecoder):
    """A hypothesis's `state` is its prediction, and then the predictor's next inputs."""

    def __init__(
        self, settings: Transducer, layout: Layout, networks: Mapping[str, Network]
    ) -> None:
        super().__init__(settings, layout)
        self._predictor, self._joiner = networks[PREDICTOR], networks[JOINER]
        self._predicted: dict[tuple[bytes, int], bytes] = {}  # by a state and its next token
        self._symbols, blank = settings.symbols, self._lexicon.blank
        skipped, tokens = {name.encode() for name in settings.skip}, self._lexicon.vocabulary.tokens
        self._blanks = {blank, *(n for n, token in enumerate(tokens) if token.data in skipped)}
        taken, given = _sizes(layout, PREDICTOR)
        self._edges = np.cumsum([given[0], *taken]).tolist()
        state = np.zeros(self._edges[-1], np.float32)
        state[self._edges[0] : self._edges[1]] = -1  # No token has come before the first blank.
        first = Hypothesis((blank,), state=state.tobytes())
        self._predict([first])
        self._start = first.state

    def advance(self, streams: Sequence[StreamSearch], frames: Array) -> None:
        """A hypothesis leaves a frame by a blank, or when it has had its most tokens there."""
        staying = [stream.utterance.beam for stream in streams]
        left: list[list[Hypothesis]] = [[] for _ in streams]
        for symbol in range(self._symbols):
            new, is_last = list[Hypothesis](), symbol == self._symbols - 1
            for n, choices in enumerate(self._join(streams, staying, frames)):
                if beam := staying[n]:
                    left[n], staying[n] = self._extend(
                        streams[n], beam, choices, left[n], is_last, new
                    )
            self._predict(new)
            if not any(staying):
                break
        for stream, beam in zip(streams, left, strict=True):
            stream.utterance.beam = beam

    def _extend(
        self,
        stream: StreamSearch,
        beam: list[Hypothesis],
        choices: Mapping[bytes, Choices],
        left: list[Hypothesis],
        is_last: bool,
        new: list[Hypothesis],
    ) -> tuple[list[Hypothesis], list[Hypothesis]]:
        """Keep the best, and give those that leave the frame and those that stay on it.

        Hypotheses that have gained a token are also added to `new`.
        """
        blanks, matcher, bonus = self._blanks, stream.matcher, stream.bonus
        candidates = [(x.closed + bonus * x.promised, x, self._lexicon.blank, 0.0) for x in left]
        for each in beam:
            for token, score in choices[each.state]:
                rank = each.closed + score
                if matcher and token in blanks:
                    rank += bonus * each.promised
                elif matcher:
                    match = matcher.step(each.match.tail, token)
                    rank += bonus * (each.matched + match.gained + match.begun)
                candidates.append((rank, each, token, score))
        candidates.sort(key=itemgetter(0), reverse=True)
        if matcher and candidates:
            # A bonus given ahead draws a token early and unsure, so the plain best must go on too.
            plain = max(candidates, key=lambda x: x[1].closed + x[3] + bonus * x[1].matched)
            candidates = [
                (candidates[0][0], *plain[1:]),
                *(x for x in candidates if x is not plain),
            ]
        leaving: dict[tuple[int, ...], Hypothesis] = {}
        staying = leaving if is_last else {}
        room, frame = stream.beam, stream.utterance.frames
        floor = candidates[0][0] - stream.settings.margin if candidates else 0
        for rank, each, token, score in candidates:
            if not room or rank < floor:
                break
            if token in blanks:
                room -= merge(leaving, replace(each, closed=each.closed + score))
                continue
            longer = each.extended(token, frame, score, matcher)
            longer.closed = each.closed + score
            if merge(staying, longer):
                room -= 1
                new.append(longer)
        return [*leaving.values()], [] if is_last else [*staying.values()]

    def _join(
        self, streams: Sequence[StreamSearch], beams: list[list[Hypothesis]], frames: Array
    ) -> list[dict[bytes, Choices]]:
        """Give the likely tokens after each state in each beam. Most hypotheses share theirs."""
        states = [dict.fromkeys([each.state for each in beam]) for beam in beams]
        owners = [n for n, own in enumerate(states) for _ in own]
        predictions = _stacked([state for own in states for state in own])[:, : self._edges[0]]
        (logits,) = self._joiner(frames.take(owners, axis=0), predictions)
        limits = [streams[n].tried for n in owners], [streams[n].settings.margin for n in owners]
        choices = iter(likeliest(logits, *limits))
        return [dict(zip(own, choices, strict=False)) for own in states]

    def _predict(self, hypotheses: list[Hypothesis]) -> None:
        """Bring the states of these up to their last tokens. A token is tried frame after frame."""
        known = self._predicted
        if len(known) > _REMEMBERED:
            known.clear()
        steps = [(each.state, each.tokens[-1]) for each in hypotheses]
        if new := [*dict.fromkeys([step for step in steps if step not in known])]:
            states, last = zip(*new, strict=True)
            rows = _stacked(states)
            context, *memories = (rows[:, a:b] for a, b in pairwise(self._edges))
            context = np.concatenate([context[:, 1:], np.array(last, np.float32)[:, None]], axis=1)
            prediction, *memories = self._predictor(context, *memories)
            rows = np.concatenate([prediction, context, *memories], axis=1)
            known.update(zip(new, map(np.ndarray.tobytes, rows), strict=True))
        for each, step in zip(hypotheses, steps, strict=True):
            each.state = known[step]


def _sizes(layout: Layout, name: str) -> tuple[list[int], list[int]]:
    """Count the values of each of a network's inputs, and of each output."""
    model = layout.networks[name]
    return [*map(math.prod, model.inputs.values())], [*map(math.prod, model.outputs.values())]


def _stacked(states: Sequence[bytes]) -> Array:
    return np.frombuffer(b"".join(states), np.float32).reshape(len(states), -1)
