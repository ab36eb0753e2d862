"""The gateway processes of a server: one at first, and more behind its ports as the load needs."""

import math
import tempfile
import time
from contextlib import ExitStack

import msgspec

from voxloom.engine import system
from voxloom.stream.gateways.listeners import bind
from voxloom.stream.gateways.scoreboard import ROW, Scoreboard, State
from voxloom.stream.net.logs import log
from voxloom.stream.resources import cores
from voxloom.stream.server.roles import GatewayRole
from voxloom.stream.server.supervisor import Supervisor

POLL = 0.2  # seconds between looks at the load
_GROW_AFTER = 0.3  # seconds for which all must have been busy
_SHRINK_AFTER = 60.0  # seconds for which the last must not have been needed


class Gateways:
    """The supervisor keeps the listening sockets, so peers wait while a gateway is replaced."""

    def __init__(self, supervisor: Supervisor, role: GatewayRole, most: int | None = None) -> None:
        # A gateway takes about twice the time for a call that the cheapest model's worker does.
        self._supervisor, self._most = supervisor, most or math.ceil(cores() * 2 / 3)
        if system.WINDOWS:  # Of several processes that accept there, the losers may block.
            self._most = 1
        self._had_room = self._needed = time.monotonic()
        with ExitStack() as stack:
            listeners = {
                name: [stack.enter_context(each).fileno() for each in bind(address)]
                for name, address in role.settings.ports().items()
            }
            file = stack.enter_context(tempfile.TemporaryFile())
            file.truncate(self._most * ROW.itemsize)
            supervisor.shared.push(stack.pop_all())
        self._board = Scoreboard(file.fileno())
        self._role = msgspec.structs.replace(role, listeners=listeners, scoreboard=file.fileno())
        supervisor.start([self._role])

    def supervise(self) -> None:
        """Supervise the whole server for a moment, and start or stop a gateway if that is due."""
        supervisor, board = self._supervisor, self._board
        for child in supervisor.supervise(POLL):
            if isinstance(child.role, GatewayRole):
                board.clear(child.role.number)
        children = [x for x in supervisor.children if isinstance(x.role, GatewayRole)]
        count, now, states = len(children), time.monotonic(), board.states()
        is_starting = not all(child.ready for child in children)
        is_failing = any(child.streak > 1 and not child.ready for child in children)
        board.growing = (is_starting or count < self._most) and not is_failing
        if is_starting or State.LIGHT in states:
            self._had_room = now
        if board.connections()[count - 1] or State.LIGHT not in states[: count - 1]:
            self._needed = now
        if count < self._most and now > self._had_room + _GROW_AFTER:
            supervisor.add(msgspec.structs.replace(self._role, number=count))
        elif now > self._needed + _SHRINK_AFTER:
            log("process retired", process="gateway", child=children[-1].process.pid)
            supervisor.remove(children[-1])
            board.clear(count - 1)
            self._needed = now
