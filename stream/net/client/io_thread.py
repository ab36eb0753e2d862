"""A client's I/O thread, which carries messages between the sockets and the core."""

import math
import secrets
import threading
import time
import weakref

import zmq

from voxloom.engine import system
from voxloom.stream.errors import StreamError
from voxloom.stream.net import coordinator, protocol
from voxloom.stream.net.addresses import Address
from voxloom.stream.net.client.core import ClientCore, WorkerSession
from voxloom.stream.net.logs import log
from voxloom.stream.net.sockets import Connection, Sockets, Waker, wait, waiting
from voxloom.stream.runtime.iteration import Condition

_PACE = 0.002  # seconds between messages of audio, so that each carries many streams
_IDLE = protocol.HEARTBEAT / 4  # seconds between turns when nothing happens
_FAREWELL = 0.5  # seconds for a goodbye to leave
_THREADS: "weakref.WeakSet[IoThread]" = weakref.WeakSet()


def _after_fork() -> None:
    """Asking for the process's id instead would be a system call for every packet."""
    for thread in _THREADS:
        thread.forked = True


system.after_fork(_after_fork)


class IoThread:
    """`lock` guards the core and everything here. The thread releases it only to wait."""

    def __init__(self, core: ClientCore, sockets: Sockets, server: Address) -> None:
        self.forked = False  # whether this is a child process, where the thread does not exist
        self.closed = False
        _THREADS.add(self)
        self.lock = threading.Lock()
        self.changed = Condition(self.lock)
        self._core, self._sockets, self._poller = core, sockets, zmq.Poller()
        self._coordinator = sockets.dial_server(zmq.DEALER, server, sndhwm=2)
        self._coordinator.watch(self._poller)
        self._connections: dict[WorkerSession, Connection] = {}
        self._waker = Waker(self._poller)
        self._audio_due = -math.inf  # when the next messages of audio may go
        self.awake = False  # whether it will soon look for audio without being woken
        self._thread = threading.Thread(target=self._run, name="voxloom-client", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        """Have new audio sent, at the usual pace."""
        if not self.awake:
            self._waker.wake()
            self.awake = True

    def hurry(self, audio: bool = False) -> None:
        """Have a request sent at once, and with `audio`, all the audio that came before it."""
        if audio:
            self._audio_due = -math.inf
        self._waker.wake()

    def stop(self) -> None:
        """Close the client. The caller must not hold the lock."""
        if not self.forked:
            self.closed = True
            self._waker.wake()
            if threading.current_thread() is not self._thread:  # Garbage is collected anywhere.
                self._thread.join()

    def _run(self) -> None:
        ready: dict[object, int] = {}
        try:
            while not self.closed:
                with self.lock:
                    pause = self._turn(ready, time.monotonic())
                ready = wait(self._poller, pause)
        finally:
            with self.lock:  # This follows a bug too, so that no caller waits for ever.
                self._core.close()
                self.changed.notify_all()
            for connection in self._connections.values():
                connection.send(protocol.encode(protocol.Bye()))
                connection.close(_FAREWELL)
            self._waker.close()
            self._sockets.close()

    def _turn(self, ready: dict[object, int], now: float) -> float:
        """Do what is due, and return how long to wait."""
        core = self._core
        if ready.pop(self._waker.descriptor, 0):
            self._waker.clear()
        if self._coordinator.socket in ready or self._coordinator.monitor in ready:
            self._read_coordinator()
        for session, connection in list(self._connections.items()):
            try:
                self._read_worker(session, connection, ready, now)
                core.keep_alive(session, now)
            except StreamError as error:
                self._hang_up(session, error, now)

        is_paced = now < self._audio_due + _PACE  # If so, more audio is likely to come soon.
        if core.table.unsent and now >= self._audio_due and core.send_audio():
            self._audio_due = now + _PACE
        searching = bool(core.searching)
        pause = core.search(now) if searching else _IDLE
        self._write_workers(now)
        if request := core.placement.request(bool(core.searching), now):
            self._coordinator.send(protocol.encode(request))

        if ready or searching or core.table.results.batches:
            self.changed.notify_all()
        self.awake = now < self._audio_due and (is_paced or core.table.unsent)
        return min(pause, self._audio_due - now) if self.awake else pause

    def _read_coordinator(self) -> None:
        placement = self._core.placement
        try:
            for parts in waiting(self._coordinator.socket):
                placement.update(coordinator.directory(parts))
        except StreamError as error:
            placement.broken = error
        if (failure := self._coordinator.poll_error()) and failure.code == "denied":
            placement.broken = failure

    def _read_worker(
        self, session: WorkerSession, connection: Connection, ready: dict[object, int], now: float
    ) -> None:
        """Read what a worker has sent, and then raise the reason if its session is over."""
        failure = connection.poll_error() if connection.monitor in ready else None
        if connection.socket in ready or failure or self._core.overdue(session, now):
            for parts in waiting(connection.socket, 64 if failure is None else 10_000):
                self._core.receive(session, protocol.only(parts), now)
        if failure:
            raise failure

    def _write_workers(self, now: float) -> None:
        for session in [each for each in self._core.sessions.values() if each.outbox]:
            try:
                connection = self._connections.get(session) or self._dial(session)
            except StreamError as error:
                self._core.lose(session, error, now)
                continue
            for message in session.outbox:
                connection.send(message)
            session.outbox.clear()

    def _dial(self, session: WorkerSession) -> Connection:
        # A connection that came back might have lost messages, so each has a session of its own.
        # Credit bounds what is queued, in both directions.
        options = {"routing_id": secrets.token_hex(16).encode(), "reconnect_ivl": -1, "sndhwm": 0}
        address, key = Address.parse(session.worker.address), session.worker.key
        connection = self._sockets.dial(zmq.DEALER, address, key, **options)
        connection.watch(self._poller)
        self._connections[session] = connection
        return connection

    def _hang_up(self, session: WorkerSession, error: StreamError, now: float) -> None:
        if session.streams:
            address = session.worker.address
            log("worker lost", "warning", worker=address, code=error.code, cause=str(error))
        self._core.lose(session, error, now)
        connection = self._connections.pop(session)
        connection.watch(self._poller, 0)
        connection.close()
