"""A worker's sockets and its loop: read, run a batch, write."""

import gc
import time  # Before Python 3.13, `monotonic` ticks every 16 ms on Windows, so it is not used.
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import zmq

from voxloom.stream.errors import StreamError
from voxloom.stream.net import protocol
from voxloom.stream.net.addresses import Address, Port, advertised
from voxloom.stream.net.logs import log
from voxloom.stream.net.protocol import HEARTBEAT, Announce
from voxloom.stream.net.sockets import Sockets, Waker, wait, waiting
from voxloom.stream.net.worker.heartbeat import Heartbeat
from voxloom.stream.net.worker.service import Limits, Service
from voxloom.stream.pipeline import Pipeline

# What a client may leave unread. ZeroMQ counts messages, and we count the bytes of large ones.
MAX_UNREAD_MESSAGES, MAX_UNREAD_BYTES = 4096, 64 << 20
_LARGE = 1 << 15  # bytes
_INBOUND = 64  # messages from one client, beyond which TCP holds it back
_READING = 0.01  # seconds that a flood of messages can put a step off by
_ANNOUNCING = 0.05  # seconds between announcements while the number of streams changes
_HANDOVER = 3.0  # seconds for large snapshots, after which a client replays from an older one
_LINGER = 5.0  # seconds for the last snapshots to leave
# A step's own objects must be too few to start a collection, which would age them until a full one.
_YOUNG = 20_000
_MORE, _NO_WAIT = int(zmq.SNDMORE | zmq.DONTWAIT), int(zmq.DONTWAIT)


class Worker:
    def __init__(
        self,
        sockets: Sockets,
        pipelines: Sequence[Pipeline],
        limits: Limits,
        server: Address,
        bind: Address,
        advertise: str | None = None,
    ) -> None:
        public = advertised(bind, advertise, server)
        self._allowed_keys: set[str] = set()  # The coordinator keeps the list.
        self._joined = self._stopping = self._behind = False
        self._listener = sockets.listen(
            *(zmq.ROUTER, bind, lambda: self._allowed_keys),
            router_mandatory=True,
            sndhwm=MAX_UNREAD_MESSAGES,
            rcvhwm=_INBOUND,
            backlog=1024,
        )
        self._clients = self._listener.socket
        self.address = replace(public, port=self._listener.address.port)
        self._service = Service(pipelines, limits, str(self.address))
        self._service.warm_up()
        self._coordinator = sockets.dial_server(zmq.DEALER, server.above(Port.WORKERS), sndhwm=2)
        self._proxy = sockets.dial_server(zmq.XPUB, server.above(Port.PUBLISHERS), sndhwm=10_000)
        self._poller = zmq.Poller()
        self._coordinator.watch(self._poller)
        self._proxy.watch(self._poller)
        self._waker = Waker(self._poller)
        self._service.on_answer(self._waker.wake)
        self._unread: dict[bytes, deque[tuple[zmq.MessageTracker, int]]] = {}
        self._written = time.perf_counter()
        self._announced = self._stepped = self._swept = self._heard = self._written - HEARTBEAT
        self._listing = self._service.listing()  # as it was last announced
        self._announcement = protocol.encode(Announce(self._listing, False))
        self._ready: Callable[[], None] | None = None

    def stop(self) -> None:
        """Make `run` drain and return. A signal handler or another thread may call this."""
        self._stopping = True
        self._waker.wake()

    def run(self, ready: Callable[[], None]) -> None:
        """Serve. `ready` is called once the coordinator lists this worker."""
        gc.freeze()  # Otherwise a full collection would walk the models and stall every stream.
        gc.set_threshold(_YOUNG)
        # Having freed a block this large, glibc keeps a step's arrays instead of mapping them anew.
        np.empty(30 << 20, np.uint8)
        self._ready, service, self._heartbeat = ready, self._service, Heartbeat(self._beat)
        try:
            while not self._stopping:
                self._round()
            self._announce(False)
            service.begin_drain(now := time.perf_counter())
            self._write()
            while service.transfers.leaving and time.perf_counter() < now + _HANDOVER:
                self._round()
        finally:
            self._heartbeat.stop()
            self._waker.close()
        self._drain()

    def _round(self) -> None:
        """Wait for messages or for the next duty, and do whatever is then due."""
        events = wait(self._poller, 0 if self._behind else self._next_duty() - time.perf_counter())
        if events.pop(self._clients, None):
            self._read()
        if events.pop(self._waker.descriptor, None):
            self._waker.clear()
        if events:
            self._read_server()
        now = time.perf_counter()
        if self._behind or now >= self._next_step():
            self._stepped = now
            with self._heartbeat:
                self._service.step()
        with self._heartbeat:
            self._service.attend()
        self._behind = self._service.behind
        if now >= self._swept + HEARTBEAT:
            self._sweep(now)
        self._write()
        if now >= self._next_announcement():
            self._announce(self._joined and self._matches_server())

    def _next_step(self) -> float:
        """Steps are spaced, so batches grow with the load and a lone stream never waits."""
        if self._service.waiting_since is None:
            return float("inf")
        return self._stepped + self._service.limits.max_wait

    def _next_announcement(self) -> float:
        changed = self._listing.free != self._service.free
        return self._announced + (_ANNOUNCING if changed else HEARTBEAT)

    def _next_duty(self) -> float:
        return min(self._next_step(), self._next_announcement(), self._service.requests.due)

    def _read(self) -> None:
        started = time.perf_counter()
        for token, *parts in waiting(self._clients, 10_000):
            with self._heartbeat:
                self._service.receive(token, parts, now := time.perf_counter())
            if now > started + _READING:
                break
        # Requests yield to calls, so their time must not count against the room for calls.
        self._service.overhead += time.perf_counter() - started - self._service.requests.spent

    def _beat(self) -> None:
        """Show that the worker lives. The heartbeat's thread calls this during long work."""
        if time.perf_counter() > self._written + HEARTBEAT / 4:
            pong = protocol.encode(protocol.Pong(self._service.limits.idle_timeout))
            for token in self._service.tokens:
                with suppress(zmq.ZMQError):  # The loop will find out.
                    self._clients.send_multipart([token, pong], _NO_WAIT)
            self._coordinator.send(self._announcement)

    def _read_server(self) -> None:
        self._service.publisher.subscribe(parts[0] for parts in waiting(self._proxy.socket))
        for connection in (self._coordinator, self._proxy):
            if (failure := connection.poll_error()) and failure.code == "denied":
                self._drain()
                raise failure
        for parts in waiting(self._coordinator.socket):
            message, _ = protocol.decode(protocol.only(parts), protocol.FROM_COORDINATOR)
            if not isinstance(message, protocol.Admit):
                cause = getattr(message, "message", "it is no coordinator")
                raise StreamError("address", f"{self._coordinator.address} refused: {cause}")
            self._allowed_keys, self._heard = set(message.clients), time.perf_counter()
            if not self._coordinator.accepted:  # This answers an earlier connection.
                continue
            if self._listener.outdated or not self._matches_server():
                self._rebind()
            if not self._joined:  # Only now can clients get in.
                self._joined = True
                self._poller.register(self._clients, zmq.POLLIN)
                self._announce(True)
            elif self._ready:
                self._ready()
                self._ready = None

    def _matches_server(self) -> bool:
        """Whether we listen with the keys that we give the server, which may change with it."""
        return self._listener.keys == self._coordinator.keys

    def _rebind(self) -> None:
        """Close every session. The clients that are still allowed come back, as in a failover."""
        self._listener.rebind(self._coordinator.keys)
        self._joined = False
        for token in self._service.tokens:
            self._service.dismiss(token, None)

    def _sweep(self, now: float) -> None:
        """Deal with the peers that have fallen silent."""
        # After a stall of our own, what clients sent meanwhile has not all been read yet.
        if now - self._swept < 3 * HEARTBEAT:
            self._service.expire(now)
        if self._swept <= self._heard + 5 * HEARTBEAT < now:
            log("coordinator silent", "warning", address=str(self._coordinator.address))
        self._swept = now
        for token in list(self._unread):
            if not self._unread_bytes(token):
                del self._unread[token]

    def _write(self) -> None:
        service, failed, started = self._service, set(), time.perf_counter()
        while service.outbox:
            outbox, service.outbox = service.outbox, []
            for token, message in outbox:
                # After one message is lost, a later one that got through would hide the loss.
                if token not in failed and (cause := self._send(token, message)):
                    failed.add(token)
                    service.evict(token, cause)
        for message in service.publisher.outbox:
            self._proxy.send(message)
        service.publisher.outbox.clear()
        self._written = time.perf_counter()
        service.overhead += self._written - started

    def _send(self, token: bytes, message: bytes) -> str | None:
        """Send a client a message. If that cannot be done, returns why."""
        large = len(message) >= _LARGE
        if large and self._unread_bytes(token) > MAX_UNREAD_BYTES:
            return "the client does not read its results"
        try:
            self._clients.send(token, _MORE)
        except zmq.Again:
            return "the client does not read its results"
        except zmq.ZMQError:
            return "the client has disconnected"
        if large:
            frame = zmq.Frame(message, track=True, copy=False)
            assert frame.tracker is not None
            self._unread.setdefault(token, deque()).append((frame.tracker, len(message)))
            self._clients.send(frame, _NO_WAIT, copy=False)
        else:
            self._clients.send(message, _NO_WAIT)
        return None

    def _unread_bytes(self, token: bytes) -> int:
        unread = self._unread.get(token, deque())
        while unread and unread[0][0].done:
            unread.popleft()
        return sum(size for _, size in unread)

    def _announce(self, serving: bool) -> None:
        keys = self._listener.keys
        self._listing = self._service.listing(keys.public if keys else None)
        serving &= not self._stopping
        self._announcement = protocol.encode(Announce(self._listing, serving))
        self._coordinator.send(self._announcement)
        self._announced = time.perf_counter()

    def _drain(self) -> None:
        log("draining", streams=self._listing.slots - self._service.free)
        self._announce(False)
        self._service.drain()
        self._write()
        self._clients.close(round(_LINGER * 1000))
        self._coordinator.close(0.2)
        self._proxy.close(0.2)
