"""The beam search: token passing, with Kaldi's pruning and endpoint rules.

A token is a state of the graph and one of the grammar, so their composition is never built. Its
cost includes a *look-ahead*: the grammar's cost for all the words that the graph can still reach.
That prunes as if the weights had been pushed, and it is taken back when the word is known. A
grammar backs off only right after a word, as in OpenFst's composition.

Tokens are kept in the order in which they came, and the look-ahead is a pure function. So neither
the hash table nor the cache can change a result.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.recognition.compiling import inline, kernel, prefetch
from voxloom.stream.recognition.graphs import Grammar, Graph
from voxloom.stream.recognition.trail import BEAM, MAX_STEPS, Trail, join, prune, record

MAX_TOKENS = 1 << 20  # in one frame

TOKEN = np.dtype(
    [
        ("state", "<i4"),
        ("history", "<i4"),  # the grammar's state
        ("cost", "<f4"),
        ("ahead", "<f4"),  # the look-ahead's share of the cost
        ("step", "<i4"),  # its latest in the trail, or -1
        ("silence", "<i4"),  # frames of silence just behind it
        ("voiced", "<i8"),  # Bit n is set unless the frame n before its latest is silence.
    ]
)
TRANSITION = np.dtype([("column", "<i4"), ("mark", "<i4"), ("silent", "<i4")])
ENDPOINT = np.dtype([("speech", "<i8"), ("silence", "<i8"), ("length", "<i8"), ("cost", "<f8")])
_TALLY = np.dtype(
    [
        ("tokens", "<i8"),
        ("offset", "<f8"),  # the cost that has been taken off all tokens
        ("voiced", "<i8"),  # the best token's
        ("ended", "<i8"),
        ("overflowed", "<i8"),  # whether a frame has had more paths than there is room for
        ("grammar", "<i8"),  # a number that no other grammar has
        ("fresh", "<i8"),  # the count of the next frame's tokens
        ("mask", "<i8"),  # of the hash table in use
        ("queued", "<i8"),  # fresh tokens, listed in `scratch`, with unlabelled arcs to follow
        ("budget", "<i8"),  # the moves left in this frame, which only a hostile graph uses up
    ]
)
_CACHED = np.dtype([("key", "<i8"), ("grammar", "<i4"), ("ahead", "<f4")])
_BRANCH = np.dtype([("history", "<i4"), ("step", "<i4"), ("cost", "<f4")])
_CACHE_SIZE, _MAX_BRANCHES = 1 << 17, 1 << 12
_MIX = 0x2545F4914F6CDD1D  # Multiplying by it mixes a key into the high bits, which are its hash.
_INF = np.float32(np.inf)
_NO_MARK = np.int32(0)

Record = Any  # one element of a structured array
Past = tuple[Any, Any]  # a token's `silence` and `voiced`


class Config(NamedTuple):
    transitions: Array
    endpoints: Array
    beam: float
    beam_delta: float
    max_active: int
    min_active: int
    acoustic_scale: float


class Work(NamedTuple):
    """The search of whichever stream is running. Only the pages in use take memory."""

    tally: Array
    tokens: Array
    trail: Trail
    fresh: Array  # the next frame's tokens
    buckets: Array  # a hash table of the fresh tokens
    chain: Array  # the next fresh token in the same bucket
    scratch: Array
    branches: Array  # a stack of back-off arcs that are yet to be followed
    cache: Array  # of look-aheads

    @classmethod
    def blank(cls) -> "Work":
        tokens, fresh = np.empty((2, MAX_TOKENS), TOKEN)
        buckets, chain = np.empty((2, MAX_TOKENS), np.int32)
        trail, scratch = Trail.blank(), np.empty(MAX_STEPS, np.int32)
        branches, cache = np.empty(_MAX_BRANCHES, _BRANCH), np.zeros(_CACHE_SIZE, _CACHED)
        tally = np.zeros(1, _TALLY)
        return cls(tally, tokens, trail, fresh, buckets, chain, scratch, branches, cache)


def with_aheads(graph: Graph, grammar: Grammar) -> Grammar:
    """Precompute the look-aheads of the widest state: they cost most, and all words lead there."""
    widest = int(np.diff(grammar.states["first"]).argmax())
    _weigh_all(graph, grammar, widest, aheads := np.empty(len(graph.reaches) - 1, np.float32))
    return grammar._replace(widest=widest, aheads=aheads)


@kernel
def _weigh_all(graph: Graph, grammar: Grammar, history: int, aheads: Array) -> None:
    for reach in range(len(aheads)):
        aheads[reach] = _weigh(graph, grammar, reach, history)


@kernel
def advance(graph: Graph, grammar: Grammar, config: Config, work: Work, scores: Array) -> int:
    """Search rows of scores until an utterance ends, and return how many that took."""
    tally, head = work.tally[0], work.trail.head[0]
    tally["ended"], tally["overflowed"] = 0, 0
    for row in range(-1 if head["frames"] == 0 else 0, len(scores)):
        tally["fresh"], tally["queued"] = 0, 0
        tally["budget"], tally["mask"] = MAX_STEPS, (1 << 13) - 1
        while tally["mask"] < min(4 * tally["tokens"], MAX_TOKENS - 1):
            tally["mask"] = 2 * tally["mask"] + 1
        for bucket in range(tally["mask"] + 1):
            work.buckets[bucket] = -1
        if row < 0:
            tally["tokens"], tally["offset"], limit = 0, 0.0, _INF
            head["steps"], head["misfit"], head["beam"] = 0, 0.0, BEAM
            start, history = graph.states[-1]["middle"], grammar.states[-1]["middle"]
            zero, step, past = np.float32(0), np.int32(-1), (np.int64(0), tally["voiced"])
            if len(graph.reaches):
                _back_off(graph, grammar, work, start, history, zero, step, past, limit)
            else:
                _add_token(graph, work, start, history, zero, zero, step, past)
        else:
            limit = _emit(graph, grammar, config, work, scores[row])
            head["frames"] += 1
            head["misfit"] += config.acoustic_scale * max(scores[row])
        _follow_epsilons(graph, grammar, work, limit)
        full = tally["fresh"] == MAX_TOKENS or max(head["steps"], tally["queued"]) == MAX_STEPS
        tally["overflowed"] |= full or tally["budget"] <= 0
        if not tally["fresh"]:  # Every path has died, so the last frame's are the result.
            tally["ended"] = 1
            return max(row + 1, min(len(scores), 1))
        best = _commit(work)
        if row >= 0 and _is_endpoint(graph, grammar, config, work, best):
            tally["ended"] = 1
            return row + 1
    return len(scores)


@kernel
def best_step(graph: Graph, grammar: Grammar, work: Work, final: bool) -> tuple[int, float]:
    """Give the best path's latest step, and its cost above the offset.

    If `final`, the trail is left with only the paths that end here, joined in that step.
    """
    tokens = work.tokens[: work.tally[0]["tokens"]]
    if not len(tokens):
        return -1, 0.0
    best, lowest = _best_final(graph, grammar, work) if final else (-1, _INF)
    can_end = best >= 0
    if not can_end:
        best, lowest = _best(work), np.float32(0)
    if final:
        for token in tokens:
            margin = (_final_cost(graph, grammar, token) if can_end else token["cost"]) - lowest
            tokens[best]["step"] = join(work.trail, tokens[best]["step"], token["step"], margin)
        prune(work.trail, tokens[best : best + 1])
    return int(tokens[best]["step"]), float(lowest)


# One frame


@inline
def _emit(graph: Graph, grammar: Grammar, config: Config, work: Work, scores: Array) -> Any:
    """Follow the arcs that take a frame. Returns the cost below which the new tokens count."""
    cutoff, beam = _cutoff(config, work)
    limit, best, scale = _INF, _best(work), np.float32(config.acoustic_scale)
    for t in range(work.tally[0]["tokens"]):
        # The best goes first, so that the limit is tight from the start.
        _prefetch(graph, work.tokens, t, work.tally[0]["tokens"])
        token = work.tokens[best if t == 0 else 0 if t == best else t]
        if token["cost"] > cutoff:
            continue
        state = token["state"]
        for a in range(graph.states[state]["middle"], graph.states[state + 1]["first"]):
            arc = graph.arcs[a]
            transition = config.transitions[arc["label"]]
            cost = token["cost"] + arc["weight"] - scale * scores[transition["column"]]
            if cost < limit:
                silent, mark = transition["silent"], transition["mark"]
                past = (token["silence"] + 1) * silent, token["voiced"] << 1 | 1 - silent
                cost = _follow(graph, grammar, work, token, arc, cost, mark, past, limit)
                limit = min(limit, cost + beam)
    return limit


@inline
def _prefetch(graph: Graph, tokens: Array, t: int, count: int) -> None:
    if t + 8 < count:
        prefetch(graph.states, tokens[t + 8]["state"])
        prefetch(graph.arcs, graph.states[tokens[t + 4]["state"]]["middle"])


@inline
def _follow_epsilons(graph: Graph, grammar: Grammar, work: Work, limit: Any) -> None:
    """Follow the arcs that take no frame."""
    tally, done = work.tally[0], 0
    while done < tally["queued"]:
        token = work.fresh[work.scratch[done]]
        done += 1
        state = graph.states[token["state"]]
        for a in range(state["first"], state["middle"]):
            cost = token["cost"] + graph.arcs[a]["weight"]
            tally["budget"] -= 1
            if tally["budget"] < 0:
                return
            if cost < limit:
                past = np.int64(token["silence"]), token["voiced"]
                _follow(graph, grammar, work, token, graph.arcs[a], cost, _NO_MARK, past, limit)


@inline
def _follow(
    graph: Graph,
    grammar: Grammar,
    work: Work,
    token: Record,
    arc: Record,
    cost: Any,
    mark: Any,
    past: Past,
    limit: Any,
) -> Any:
    """Take a token along an arc, adding the grammar's cost to `cost`. Returns the lowest made."""
    history, ahead, state = token["history"], token["ahead"], arc["next"]
    trail, spent = work.trail, token["cost"] - ahead
    if len(graph.reaches) and arc["word"] > 0:
        lowest, end = _INF, grammar.states[history + 1]["first"]
        a = _find_label(grammar.labels, arc["word"], grammar.states[history]["middle"], end)
        while a < end and grammar.labels[a] == arc["word"] and work.tally[0]["budget"] > 0:
            match = grammar.arcs[a]
            known, history, a = cost - ahead + match["weight"], match["next"], a + 1
            if known < limit:
                step = record(
                    trail, record(trail, token["step"], mark, spent), match["word"], spent
                )
                known = _back_off(graph, grammar, work, state, history, known, step, past, limit)
                lowest = min(lowest, known)
        return lowest
    if arc["word"] < 0:
        narrower = _look_ahead(graph, grammar, work, ~arc["word"], history)
        cost, ahead = cost + (narrower - ahead), narrower
    if cost < limit:
        step = record(trail, record(trail, token["step"], mark, spent), max(arc["word"], 0), spent)
        _add_token(graph, work, state, history, cost, ahead, step, past)
    return cost


@inline
def _back_off(
    graph: Graph,
    grammar: Grammar,
    work: Work,
    state: int,
    history: int,
    cost: Any,
    step: Any,
    past: Past,
    limit: Any,
) -> Any:
    """Make tokens for a history, and for all that it backs off to. Returns the lowest cost."""
    lowest, count, tally = _INF, 0, work.tally[0]
    while True:
        ahead = _look_ahead(graph, grammar, work, graph.states[state]["reach"], history)
        if cost + ahead < limit:
            _add_token(graph, work, state, history, cost + ahead, ahead, step, past)
            lowest = min(lowest, cost + ahead)
        first = grammar.states[history]["first"]
        end = min(grammar.states[history]["middle"], first + len(work.branches) - count)
        for a in range(first, end):
            arc, branch = grammar.arcs[a], work.branches[count]
            branch["history"], branch["cost"] = arc["next"], cost + arc["weight"]
            branch["step"] = record(work.trail, step, arc["word"], cost)
            count += 1
        tally["budget"] -= 1 + end - first
        if not count or tally["budget"] < 0:
            return lowest
        count -= 1
        branch = work.branches[count]
        history, cost, step = branch["history"], branch["cost"], branch["step"]


@inline
def _add_token(
    graph: Graph, work: Work, state: int, history: int, cost: Any, ahead: Any, step: Any, past: Past
) -> None:
    """Add a token to the next frame, or join its path to that of one in its place."""
    tally = work.tally[0]
    bucket = ((np.int64(state) << 31 | history) * _MIX >> 36) & tally["mask"]
    at = work.buckets[bucket]
    while at >= 0 and (work.fresh[at]["state"] != state or work.fresh[at]["history"] != history):
        at = work.chain[at]
    if at < 0:
        if tally["fresh"] == MAX_TOKENS:
            return
        at = tally["fresh"]
        tally["fresh"] += 1
        work.chain[at], work.buckets[bucket] = work.buckets[bucket], at
    else:
        other = work.fresh[at]
        if cost >= other["cost"]:
            other["step"] = join(work.trail, other["step"], step, cost - other["cost"])
            return
        step = join(work.trail, step, other["step"], other["cost"] - cost)
    token = work.fresh[at]
    token["state"], token["history"], token["step"] = state, history, step
    token["silence"], token["voiced"] = past
    token["cost"], token["ahead"] = cost, ahead
    has_more = graph.states[state]["first"] != graph.states[state]["middle"]
    if has_more and tally["queued"] < len(work.scratch):
        work.scratch[tally["queued"]] = at
        tally["queued"] += 1


@inline
def _commit(work: Work) -> int:
    """Make the fresh tokens current, with the best at cost 0, and drop the steps that none has."""
    tally, best = work.tally[0], 0
    for t in range(tally["fresh"]):
        if work.fresh[t]["cost"] < work.fresh[best]["cost"]:
            best = t
    lowest = work.fresh[best]["cost"]
    for t in range(tally["fresh"]):
        work.tokens[t] = work.fresh[t]
        work.tokens[t]["cost"] -= lowest
    prune(work.trail, work.tokens[: tally["fresh"]])
    tally["tokens"], tally["voiced"] = tally["fresh"], work.tokens[best]["voiced"]
    tally["offset"] += lowest
    work.trail.head[0]["misfit"] += lowest
    return best


# Pruning


@inline
def _cutoff(config: Config, work: Work) -> tuple[Any, Any]:
    """Give the highest cost that goes on, and the next frame's beam, as Kaldi's `GetCutoff`."""
    count, beam, inside = work.tally[0]["tokens"], np.float32(config.beam), 0
    for t in range(count):
        inside += work.tokens[t]["cost"] < beam
    if config.min_active < inside <= config.max_active:
        return beam, beam
    rank = config.max_active if inside > config.max_active else config.min_active
    if rank >= count:
        return _INF, _INF
    # Costs are not negative, so their bits are in order, and the one of a rank is found bit by bit.
    bits, found = work.scratch, 0
    for t in range(count):
        bits[t] = np.float32(work.tokens[t]["cost"]).view(np.int32)
    for bit in range(30, -1, -1):
        trial, below = np.int32(found | 1 << bit), 0
        for t in range(count):
            below += bits[t] < trial
        found = int(trial) if below <= rank else found
    cutoff = np.int32(found).view(np.float32)
    return cutoff, cutoff + np.float32(config.beam_delta)


@inline
def _look_ahead(graph: Graph, grammar: Grammar, work: Work, reach: int, history: int) -> Any:
    """Give the cost, after a history, of all the words of a reach: infinity if it has none."""
    if history == grammar.widest:
        return grammar.aheads[reach]
    key = np.int64(reach) << 31 | history
    cached = work.cache[((history * _MIX >> 36) + reach) & (_CACHE_SIZE - 1)]
    if cached["key"] != key or cached["grammar"] != work.tally[0]["grammar"]:
        cached["key"], cached["grammar"] = key, work.tally[0]["grammar"]
        cached["ahead"] = _weigh(graph, grammar, reach, history)
    return cached["ahead"]


@inline
def _weigh(graph: Graph, grammar: Grammar, reach: int, history: int) -> float:
    """Compute a look-ahead. Ranges and arcs are sorted, and each skips what the other lacks."""
    r, ranges = np.int64(graph.reaches[reach]["first"]), graph.reaches[reach + 1]["first"]
    a, arcs = np.int64(grammar.states[history]["middle"]), grammar.states[history + 1]["first"]
    final = grammar.states[history]["final"]
    some = graph.reaches[reach]["can_end"] != 0 and final < _INF
    mass = math.exp(-max(final, -2.0)) if some else 0.0
    while r < ranges:
        a = _find(grammar.labels, graph.ranges[r, 0], a, arcs)
        if a == arcs:
            break
        if grammar.labels[a] < graph.ranges[r, 1]:
            end = _find(grammar.labels, graph.ranges[r, 1], a, arcs)
            mass += grammar.mass[end] - grammar.mass[a]
            some, a, r = True, end, r + 1
        else:
            r = _find(graph.ranges[:, 1], grammar.labels[a] + 1, r + 1, ranges)
    return -math.log(max(mass, 1e-11)) if some else math.inf


@inline
def _find_label(labels: Array, wanted: int, begin: Any, end: Any) -> Any:
    """Do as `_find` does, but a state that has nearly every word needs little search."""
    if end - begin > 64:
        low = max(end - 1 - (labels[end - 1] - wanted), begin + 1)
        high = min(begin + (wanted - labels[begin]), end - 1)
        if low <= high and labels[low - 1] < wanted <= labels[high]:
            begin, end = low, high
    return _find(labels, wanted, begin, end)


@inline
def _find(values: Array, wanted: int, begin: Any, end: Any) -> Any:
    """Find the first place from `begin` with `wanted` or more, or else give `end`."""
    at, count = np.int64(begin), np.int64(end - begin)
    while count > 0:
        half = count >> 1
        at += (count - half) * (values[at + half] < wanted)
        count = half
    return at


# The end of an utterance


@inline
def _is_endpoint(graph: Graph, grammar: Grammar, config: Config, work: Work, best: int) -> bool:
    frames, silence = work.trail.head[0]["frames"], work.tokens[best]["silence"]
    for r in range(len(config.endpoints)):
        rule = config.endpoints[r]
        due = silence >= rule["silence"] and frames >= rule["length"]
        heard = frames > silence or not rule["speech"]
        if due and heard and _best_final(graph, grammar, work)[1] <= rule["cost"]:
            return True
    return False


@inline
def _best(work: Work) -> int:
    for t in range(work.tally[0]["tokens"]):
        if work.tokens[t]["cost"] == 0:
            return t
    return 0


@inline
def _best_final(graph: Graph, grammar: Grammar, work: Work) -> tuple[int, Any]:
    """Find the token that is best if the utterance ends here, or else -1, and its cost."""
    best, lowest = -1, _INF
    for t in range(work.tally[0]["tokens"]):
        cost = _final_cost(graph, grammar, work.tokens[t])
        if cost < lowest:
            best, lowest = t, cost
    return best, lowest


@inline
def _final_cost(graph: Graph, grammar: Grammar, token: Record) -> Any:
    cost = token["cost"] - token["ahead"] + graph.states[token["state"]]["final"]
    if len(graph.reaches) and cost < _INF:
        cost += grammar.states[token["history"]]["final"]
    return cost
