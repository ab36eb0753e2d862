"""Results that wait for their owner, in batches until somebody asks for them by stream."""

from collections.abc import Hashable

from voxloom.stream.results import Batch, Result, joined


class ResultQueue:
    def __init__(self) -> None:
        self.batches: list[Batch] = []
        self.claimed: dict[Hashable, int] = {}  # rows whose results are for `finish` or `run`
        # These came before any of `batches`. Few streams have more than one, and need a list.
        self._first: dict[Hashable, Result] = {}
        self._later: dict[Hashable, list[Result]] = {}

    def ready(self) -> bool:
        """Whether there is anything to poll."""
        if self.claimed:
            self._unpack()
        return bool(self.batches) or not self._first.keys() <= self.claimed.keys()

    def has(self, id: Hashable) -> bool:
        self._unpack()
        return id in self._first

    def take(self, id: Hashable) -> list[Result]:
        return [self._first.pop(id), *self._later.pop(id, ())] if self.has(id) else []

    def take_results(self) -> dict[Hashable, Result]:
        self._unpack()
        results = self._first
        self._first = {id: results.pop(id) for id in self.claimed if id in results}
        for id in self._later.keys() - self._first.keys():
            results[id] = joined([results[id], *self._later.pop(id)])
        return results

    def take_batches(self) -> list[Batch]:
        if not (self.claimed or self._first):
            batches, self.batches = self.batches, []
            return batches
        by_width: dict[int, dict[Hashable, Result]] = {}
        for id, result in self.take_results().items():
            by_width.setdefault(result.scores.shape[1], {})[id] = result
        return [Batch.of(results) for results in by_width.values()]

    def _unpack(self) -> None:
        batches, self.batches = self.batches, []
        for results in map(Batch.by_id, batches):
            if self._first:
                for id in results.keys() & self._first.keys():
                    self._later.setdefault(id, []).append(results.pop(id))
                self._first |= results
            else:
                self._first = results
