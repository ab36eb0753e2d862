"""What a client knows of the workers, and which of them a stream should try."""

import copy
import random

from voxloom.stream import validation
from voxloom.stream.errors import StreamError
from voxloom.stream.net.client.stream_state import StreamState
from voxloom.stream.net.protocol import Directory, Listing, Offer

_GRUDGE = 10.0  # seconds for which a worker that was lost is the last choice
_FILES = 0.25  # the most that a worker's files count for, since they make way for calls


class Placement:
    def __init__(self, model: str | None) -> None:
        self.model = model
        self.workers: dict[str, Listing] = {}
        self.listed: list[Listing] = []  # the latest answer, as it came
        self.requested = self.answered = 0  # the numbers of the latest request and answer
        self.settled = False
        self._lost: dict[str, float] = {}
        self._turns: dict[str, float] = {}  # when each was last chosen: a list may not show it yet

    def update(self, directory: Directory) -> None:
        self.listed = directory.workers
        listed = {worker.address: copy.copy(worker) for worker in directory.workers}
        # A coordinator that has just started may not have heard from them all.
        self.workers = listed if directory.settled else self.workers | listed
        self.answered, self.settled = directory.request, directory.settled
        self._lost, self._turns = (
            {address: time for address, time in times.items() if address in listed}
            for times in (self._lost, self._turns)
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

    def choose(self, stream: StreamState, now: float) -> Listing | None:
        """The least loaded worker that has not yet refused."""
        offers = self.offers()
        workers = [self.workers[each] for each in offers if each not in stream.refusals]
        if stream.opened is not None:  # a crowd of snapshots must not go knocking at full workers
            live = stream.request.live
            workers = [x for x in workers if x.free > 0 and (x.has_time(self.model) or not live)]
        if not workers:
            return None

        def merit(worker: Listing) -> tuple[bool, float, int, float, float]:
            trusted = now >= self._lost.get(worker.address, -_GRUDGE) + _GRUDGE
            files = min(worker.files * offers[worker.address].cost, _FILES)
            load = worker.used + files + 1 - worker.free / max(worker.slots, 1)
            return trusted, -load, worker.free, -self._turns.get(worker.address, 0), random.random()

        best = max(workers, key=merit)
        self._turns[best.address] = now
        best.free -= 1  # until the next list says so
        if stream.request.live is False:
            best.files += 1
        else:
            best.used += offers[best.address].cost
        return best

    def overloaded(self) -> bool:
        return not any(self.workers[each].has_time(self.model) for each in self.offers())

    def obstacle(self, stream: StreamState | None = None) -> StreamError:
        """Why there is no worker to choose."""
        if stream and stream.refusals:
            return min(stream.refusals.values(), key=lambda error: error.code != "full")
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
