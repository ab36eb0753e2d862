"""What a client knows of the workers, and which of them a stream should try."""

import copy
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field

from voxloom.stream import validation
from voxloom.stream.errors import StreamError
from voxloom.stream.net.protocol import HEARTBEAT, Directory, List, Listing, Offer

RETRY = 0.1  # seconds between rounds of a search for a worker
_MAKING_WAY = 1.0  # seconds for finished streams to leave a worker that has no time
_DISTRUST = 10.0  # seconds for which a worker that was lost is the last choice
_FILES = 0.25  # the most that a worker's files count for, since they make way for calls


@dataclass(slots=True)
class WorkerSearch:
    """One stream's search for a worker. In each round it asks every worker once."""

    began: float
    deadline: float
    patience: float = 0.0  # until when a new stream waits for a slot
    stale: int = -1  # the number of the last list that was requested before it began
    cause: StreamError | None = None  # why the stream lost its worker, unless it is new
    mismatch: StreamError | None = None  # the refusal of a worker that runs another pipeline
    refusals: dict[str, StreamError] = field(default_factory=dict)  # in this round, by worker
    retry: float = 0.0  # when the next round begins


class Placement:
    def __init__(self, model: str | None, silence: Callable[[], StreamError]) -> None:
        """`silence` makes the error for a coordinator that does not answer."""
        self.model, self.silence = model, silence
        self.workers: dict[str, Listing] = {}
        self.listed: list[Listing] = []  # the latest answer, as it came
        self.requested = self.answered = 0  # the numbers of the latest request and answer
        self.settled = False
        self.broken: StreamError | None = None  # why no new stream can open
        self._requested_at, self._wants_loads = -math.inf, False
        self._lost: dict[str, float] = {}  # when each worker was last lost
        self._chosen: dict[str, float] = {}  # when each was last chosen: a list may not show it yet

    def request(self, searching: bool, now: float) -> List | None:
        """The next request for the coordinator, if one is due."""
        if now < self._requested_at + (RETRY if searching else HEARTBEAT):
            return None
        self.requested, self._requested_at = self.requested + 1, now
        return List(self.requested, self._wants_loads)

    def ask_for_loads(self) -> int:
        """Ask for the workers' counters. Returns the number of the first list with them."""
        self._requested_at, self._wants_loads = -math.inf, True
        return self.requested + 1

    def update(self, directory: Directory) -> None:
        self.listed, self.broken = directory.workers, None
        listed = {worker.address: copy.copy(worker) for worker in directory.workers}
        # A coordinator that has just started may not have heard from them all.
        self.workers = listed if directory.settled else self.workers | listed
        self.answered, self.settled = directory.request, directory.settled
        self._lost, self._chosen = (
            {address: time for address, time in times.items() if address in listed}
            for times in (self._lost, self._chosen)
        )

    def lose(self, address: str, now: float) -> None:
        self._lost[address] = now

    def offers(self) -> dict[str, Offer]:
        """The workers that run our model. With none named, it is the first that they all list."""
        if self.model is None and len(firsts := self._firsts()) == 1:
            self.model = firsts[0]
        return {
            worker.address: offer
            for worker in self.workers.values()
            for offer in worker.models
            if offer.name == self.model
        }

    def choose(self, search: WorkerSearch, live: bool | None, now: float) -> Listing | None:
        """The least loaded worker that has not yet refused."""
        offers = self.offers()
        workers = [self.workers[each] for each in offers if each not in search.refusals]
        if search.cause:  # A crowd of snapshots must not be sent to workers that are full.
            workers = [x for x in workers if x.free > 0 and (x.has_time(self.model) or not live)]
        if not workers:
            return None

        def merit(worker: Listing) -> tuple[bool, float, int, float, float]:
            trusted = now >= self._lost.get(worker.address, -math.inf) + _DISTRUST
            files = min(worker.files * offers[worker.address].cost, _FILES)
            load = worker.used + files + 1 - worker.free / max(worker.slots, 1)
            chosen = self._chosen.get(worker.address, 0)
            return trusted, -load, worker.free, -chosen, random.random()

        best = max(workers, key=merit)
        self._chosen[best.address] = now
        best.free -= 1  # These guesses stand until the next list comes.
        if live is False:
            best.files += 1
        else:
            best.used += offers[best.address].cost
        return best

    def refusal(
        self, search: WorkerSearch, freeing: Callable[[], bool], now: float
    ) -> StreamError | None:
        """The error for a new stream that has no worker left to try, or None if it may wait.

        `freeing` says whether a stream that has finished is about to give up its slot.
        """
        if self.broken:
            return self.broken
        obstacle, informed = self.obstacle(search), self.answered > search.stale
        # As in a hub, a stream that has finished makes way. But a file frees no time for a call.
        has_time = (self.workers[each].has_time(self.model) for each in self.offers())
        hopeful = now < search.began + _MAKING_WAY or any(has_time)
        if obstacle.code == "full" and (now < search.patience or (hopeful and freeing())):
            return None
        if now > search.deadline:
            return obstacle if informed or search.refusals else self.silence()
        if obstacle.code in ("unavailable", "unreachable", "draining", "expired"):
            return None  # A worker may be starting.
        return obstacle if informed and self.settled else None

    def postpone(self, search: WorkerSearch, now: float) -> None:
        """Make a search that has no worker left to try wait for a new list, or its next round."""
        if self.answered <= search.stale and now < search.began + RETRY:
            # A refusal needs a new list, and a bridge holds up its calls while it waits.
            if self.requested == search.stale:
                self._requested_at = -math.inf
        elif self.answered:
            search.refusals, search.retry = {}, now + RETRY

    def obstacle(self, search: WorkerSearch | None = None) -> StreamError:
        """Why there is no worker to choose."""
        if search and search.refusals:
            return min(search.refusals.values(), key=lambda error: error.code != "full")
        if self.offers():
            return StreamError("full", "every worker is full")
        if not self.workers:
            return StreamError("unavailable", "the server has no workers")
        if self.model is None:
            return StreamError("model", f"name a model: the server has {', '.join(self._firsts())}")
        names = {offer.name for worker in self.workers.values() for offer in worker.models}
        return unknown_model(self.model, sorted(names))

    def _firsts(self) -> list[str]:
        return sorted({worker.models[0].name for worker in self.workers.values()})


def unknown_model(name: str, known: list[str]) -> StreamError:
    return StreamError(
        "model", f"the server has no model {name!r}: {validation.suggestion(name, known)}"
    )
