"""A client's I/O thread. It owns the sockets, finds each stream a worker, and fails over."""

import itertools
import math
import os
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

import zmq

from voxloom.stream.errors import StreamError
from voxloom.stream.net import protocol
from voxloom.stream.net.addresses import Address
from voxloom.stream.net.client.placement import Placement
from voxloom.stream.net.client.session import Link
from voxloom.stream.net.client.stream_state import Track
from voxloom.stream.net.logs import log
from voxloom.stream.net.protocol import END, HEARTBEAT, SNAPSHOT
from voxloom.stream.net.server import coordinator
from voxloom.stream.net.sockets import Bell, Sockets, wait, waiting

_PACE = 0.002  # seconds between messages of audio, so that each carries many streams
_RETRY = 0.1  # seconds between rounds of a search for a worker
_OPENS = 64  # in one turn, so that a crowd of them does not hold up running streams
_FAREWELL = 0.5  # seconds for a goodbye to leave
_OUR_FAULT = {"duplicate", "encoding", "id", "message"}  # any worker would say the same
_COURIERS: "weakref.WeakSet[Courier]" = weakref.WeakSet()


def _after_fork() -> None:
    """Asking for the process's id instead would be a system call for every packet."""
    for courier in _COURIERS:
        courier.forked = True


os.register_at_fork(after_in_child=_after_fork)


@dataclass(frozen=True)
class Timeouts:
    connect: float
    silence: float
    failover: float


class Courier:
    """Everything here is guarded by `lock`, which the thread releases only to wait."""

    def __init__(
        self, sockets: Sockets, address: Address, model: str | None, timeouts: Timeouts
    ) -> None:
        self.forked = False  # whether this is a child process, where the thread does not exist
        _COURIERS.add(self)
        self.lock = threading.Lock()
        self.changed = threading.Condition(self.lock)
        self.listeners: set[Callable[[], None]] = set()  # told once, of the next change
        self.placement = Placement(model)
        self.timeouts = timeouts
        self.news: dict[Track, None] = {}
        self.broken: StreamError | None = None  # why no new stream can open
        self.links: dict[str, Link] = {}
        self._sockets = sockets
        self._homeless: dict[Track, None] = {}
        self._epochs = itertools.count(1)
        self._abandoned: list[tuple[Link, int]] = []
        self._poller = zmq.Poller()
        self._front = sockets.dial(zmq.DEALER, address, sndhwm=2)
        self._front.watch(self._poller)
        self._bell = Bell(self._poller)
        self._listed = self._flushed = -HEARTBEAT  # when we last asked for workers, and sent audio
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="voxloom-client", daemon=True)
        self._thread.start()

    # For callers, who hold the lock.

    def add(self, track: Track) -> None:
        track.asked, track.since = self.placement.requested, time.monotonic()
        self._homeless[track] = None
        self._bell.ring()

    def touch(self, track: Track) -> None:
        """The stream has something to send."""
        if track.worker is not None:
            self.links[track.worker].post(track)

    def abandon(self, track: Track) -> None:
        if track.worker is not None:
            self._abandoned.append((self.links[track.worker], track.epoch))
            self._bell.ring()
        self._detach(track)

    def conclude(self, track: Track, saturations: int = 0) -> None:
        track.conclude(saturations)
        self.news[track] = None

    def announce(self) -> None:
        self.changed.notify_all()
        while self.listeners:
            self.listeners.pop()()

    def silence(self) -> StreamError:
        return coordinator.silence(self._front.address, self.timeouts.connect)

    def stop(self) -> None:
        """Without the lock."""
        if not self.forked:
            self._stopping = True
            self._bell.ring()
            if threading.current_thread() is not self._thread:  # garbage is collected anywhere
                self._thread.join()

    # The thread.

    def _run(self) -> None:
        ready: dict[object, int] = {}
        try:
            while not self._stopping:
                with self.lock:
                    pause = self._turn(ready, time.monotonic())
                ready = wait(self._poller, pause)
        finally:
            with self.lock:  # after a bug too, so that no caller waits for ever
                self.broken = StreamError("closed", "the client is closed")
                placed = [track for link in self.links.values() for track in link.tracks.values()]
                for track in [*placed, *self._homeless]:
                    self._fail(track, self.broken)
                self.announce()
            for link in self.links.values():
                link.send(protocol.Bye())
                link.line.close(_FAREWELL)
            self._bell.close()
            self._sockets.close()

    def _turn(self, ready: dict[object, int], now: float) -> float:
        """Do what is due, and return how long to wait."""
        rung = ready.pop(self._bell.descriptor, 0)
        if rung:
            self._bell.clear()
        if self._front.socket in ready or self._front.monitor in ready:
            self._read_front()
        for link, epoch in self._abandoned:
            if self.links.get(link.worker) is link:
                link.flush()
                link.send(protocol.Close(epoch))
        self._abandoned.clear()
        for link in list(self.links.values()):
            try:
                self._tend(link, ready, now)
            except StreamError as error:
                self._lose(link, error, now)

        searching = bool(self._homeless)
        pause = self._place(now) if searching else HEARTBEAT / 4
        if now >= self._listed + (_RETRY if self._homeless else HEARTBEAT):
            self.placement.requested += 1
            self._front.send(protocol.encode(protocol.List(self.placement.requested)))
            self._listed = now
        unsent = [link for link in self.links.values() if link.unsent]
        if unsent and now >= self._flushed + _PACE:
            for link in unsent:
                link.flush()
            unsent, self._flushed = [], now
        if ready or searching or self.news:
            self.announce()
        return min(pause, self._flushed + _PACE - now) if unsent else pause

    def _read_front(self) -> None:
        try:
            for parts in waiting(self._front.socket):
                self.placement.update(coordinator.directory(parts))
                self.broken = None
        except StreamError as error:
            self.broken = error
        if (trouble := self._front.trouble()) and trouble.code == "denied":
            self.broken = trouble

    def _tend(self, link: Link, ready: dict[object, int], now: float) -> None:
        """Raises the reason, if the session is over."""
        trouble = link.line.trouble() if link.line.monitor in ready else None
        # Counted from a ping, so that a stall of our own is not held against the worker.
        late = link.unanswered is not None and now > link.unanswered + self.timeouts.silence
        if link.line.socket in ready or trouble or late:
            for parts in waiting(link.line.socket, 64 if trouble is None else 10_000):
                link.unanswered, late = None, False
                self._handle(link, protocol.only(parts), now)
        if trouble:
            raise trouble
        if late:
            cause = f"no answer from {link.worker} in {self.timeouts.silence:g} s"
            raise StreamError("unreachable", cause)
        if now >= link.pinged + HEARTBEAT / 2:
            link.pinged, link.unanswered = now, link.unanswered or now
            link.send(protocol.Ping())
            link.catch_up()

    def _handle(self, link: Link, data: bytes, now: float) -> None:
        message, body = protocol.decode(data, protocol.FROM_WORKER)
        match message:
            case protocol.Results():
                self.news.update(dict.fromkeys(link.receive(message, body)))
                for track in [link.tracks[each] for each in message.ended if each in link.tracks]:
                    self._detach(track)
                    self.conclude(track, message.saturations.get(track.epoch, 0))
            case protocol.Opened(epoch=epoch) if epoch in link.tracks:
                track = link.tracks[epoch]
                if track.opened is None:
                    track.deadline = None
                track.start(message)
                track.since = now
                track.flags = END * track.finished | SNAPSHOT * (track.wanted > track.saved)
                if track.claimed:
                    track.flags |= track.barrier
                link.post(track)
            case protocol.Error(epoch=None):
                raise StreamError(message.code, message.message)
            case protocol.Error(epoch=int(epoch)) if epoch in link.tracks:
                track, error = link.tracks[epoch], StreamError(message.code, message.message)
                if error.code in _OUR_FAULT or track.slot is not None:
                    self._fail(track, error)
                else:
                    self._dislodge(track, error, now)

    def _lose(self, link: Link, error: StreamError, now: float) -> None:
        if link.tracks:
            log("worker lost", "warning", worker=link.worker, code=error.code, cause=str(error))
        for track in list(link.tracks.values()):
            self._dislodge(track, error, now)
        del self.links[link.worker]
        self.placement.lose(link.worker, now)
        link.line.watch(self._poller, 0)
        link.line.close()

    def _dislodge(self, track: Track, error: StreamError, now: float) -> None:
        """Its worker has refused it, or has been lost."""
        assert track.worker is not None
        if track.slot is not None:
            # One that every worker soon loses, with no progress, keeps its deadline.
            if track.deadline is None or now > track.since + 2 * self.timeouts.silence:
                track.deadline = now + self.timeouts.failover
            track.refusals, track.cause, track.misfit = {}, error, None
        elif error.code == "snapshot":
            track.misfit = error
        track.refusals[track.worker] = error
        self._detach(track)
        self._homeless[track] = None

    def _detach(self, track: Track) -> None:
        if track.worker is not None:
            del self.links[track.worker].tracks[track.epoch]
        self._homeless.pop(track, None)
        track.worker = track.slot = None
        track.credit = 0

    def _fail(self, track: Track, error: StreamError) -> None:
        self._detach(track)
        track.error = error
        if track.opened is not None:
            self.conclude(track)

    def _place(self, now: float) -> float:
        """Returns how soon to come back."""
        due = list(islice((track for track in self._homeless if track.retry <= now), _OPENS))
        for track in due:
            late = track.deadline is not None and now > track.deadline
            if late and track.opened is not None:
                why = f"{track.cause}, and no worker took it over in {self.timeouts.failover:g} s"
                obstacle = track.misfit or self.placement.obstacle(track)
                self._fail(
                    track, StreamError("failover", f"the stream is lost: {why} ({obstacle})")
                )
            elif worker := self.placement.choose(track, now):
                self._open(track, worker, now)
            elif track.opened is None and (refusal := self._refusal(track, late, now)):
                self._fail(track, refusal)
            elif self.placement.answered <= track.asked and now < track.since + _RETRY:
                # A refusal needs a new list, and a bridge holds up its calls while it waits.
                if self.placement.requested == track.asked:
                    self._listed = -math.inf
            elif self.placement.answered:
                track.refusals, track.retry = {}, now + _RETRY
        return 0 if len(due) == _OPENS and self.placement.answered else _RETRY / 2

    def _refusal(self, track: Track, late: bool, now: float) -> StreamError | None:
        """A new stream has no worker left to try: its owner's error, unless it may wait."""
        if self.broken:
            return self.broken
        obstacle = self.placement.obstacle(track)
        informed = self.placement.answered > track.asked
        if obstacle.code == "full":
            # As in a hub, a stream that has finished makes way.
            placed = (each for link in self.links.values() for each in link.tracks.values())
            if now < track.patience or any(each.finished for each in placed):
                return None
        if late:
            return obstacle if informed or track.refusals else self.silence()
        if obstacle.code in ("unavailable", "unreachable", "draining", "expired"):
            return None  # a worker may be starting
        return obstacle if informed and self.placement.settled else None

    def _open(self, track: Track, worker: protocol.Listing, now: float) -> None:
        if worker.address not in self.links:
            try:
                self.links[worker.address] = Link(self._sockets, worker, now, self._bell.ring)
            except StreamError as error:
                track.refusals[worker.address] = error
                return
            self.links[worker.address].line.watch(self._poller)
        link = self.links[worker.address]
        request = track.reopening(next(self._epochs) % (1 << 32))
        request.model = self.placement.model
        message = protocol.encode(request, track.snapshot)
        if len(message) > protocol.MAX_MESSAGE:
            self._fail(track, StreamError("snapshot", "the snapshot is too large for a message"))
            return
        del self._homeless[track]
        track.worker, link.tracks[track.epoch] = link.worker, track
        link.line.send(message)
