"""Results that wait for their owner, in batches until somebody asks for them by stream."""

from collections.abc import Hashable

from voxloom.stream.results import Batch, Result, joined


class ResultQueue:
    def __init__(self) -> None:
        self.batches: list[Batch] = []
        self.claimed: dict[Hashable, int] = {}  # rows whose results are for `finish` or `run`
        self._by_stream: dict[Hashable, list[Result]] = {}  # these came before any of `batches`

    def ready(self) -> bool:
        """Whether there is anything to poll."""
        if self.claimed:
            self._unpack()
        return bool(self.batches) or not self._by_stream.keys() <= self.claimed.keys()

    def has(self, id: Hashable) -> bool:
        self._unpack()
        return id in self._by_stream

    def take(self, id: Hashable) -> list[Result]:
        self._unpack()
        return self._by_stream.pop(id, [])

    def take_results(self) -> dict[Hashable, Result]:
        self._unpack()
        waiting = self._by_stream
        self._by_stream = {id: waiting.pop(id) for id in self.claimed if id in waiting}
        return {id: joined(parts) for id, parts in waiting.items()}

    def take_batches(self) -> list[Batch]:
        if not (self.claimed or self._by_stream):
            batches, self.batches = self.batches, []
            return batches
        by_width: dict[int, dict[Hashable, Result]] = {}
        for id, result in self.take_results().items():
            by_width.setdefault(result.scores.shape[1], {})[id] = result
        return [Batch.of(results) for results in by_width.values()]

    def _unpack(self) -> None:
        batches, self.batches = self.batches, []
        for batch in batches:
            for id, result in batch.results():
                self._by_stream.setdefault(id, []).append(result)
