"""Listening sockets, which several processes may share, and the loop that accepts from them."""

import asyncio
import math
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress

from voxloom.engine import system
from voxloom.stream.errors import StreamError
from voxloom.stream.gateways.connections import Connections
from voxloom.stream.gateways.sessions import as_stream_error
from voxloom.stream.net.addresses import Address

_BACKLOG = 65_535  # The system lowers this to its own limit.
_PAUSE = 0.005  # seconds between groups of connections, in which calls go first
_WAIT = 0.025  # seconds between looks at connections that are left waiting
_USUAL_DELAY, _LONGEST_BACK_OFF = 0.01, 0.05  # seconds

Adopt = Callable[[socket.socket], Awaitable[object]]  # gives a new connection its protocol


def bind(address: Address) -> list[socket.socket]:
    """Listen at each of the addresses that the host's name stands for."""
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
        with ExitStack() as stack:
            listeners = [
                stack.enter_context(socket.create_server(place, family=family, backlog=_BACKLOG))
                for family, *_, place in dict.fromkeys(found)
            ]
            stack.pop_all()
        return listeners
    except OSError as error:
        cause = str(error.strerror or error).partition(" (while")[0]  # The rest is the address.
        place = f"{address.host}:{address.port}"
        raise StreamError("address", f"cannot listen on {place}: {cause}") from None


async def accept(listener: socket.socket, connections: Connections, adopt: Adopt) -> None:
    """Take connections at the pace that the gateway can bear. Cancelling this closes the socket."""
    listener.setblocking(False)
    with listener:
        async with asyncio.TaskGroup() as handshakes:
            while True:
                await _readable(listener)
                async with connections.accepting:
                    pace, taken = connections.pace(), 0
                    # Another process may have been first, or there may be no descriptor left.
                    with suppress(OSError):
                        while taken < math.ceil(pace * _PAUSE):
                            handshakes.create_task(_shake_hands(listener.accept()[0], adopt))
                            taken += 1
                    await _pause(taken / pace if taken else _PAUSE if pace else _WAIT)


async def _pause(seconds: float) -> None:
    """Wait longer if the loop is late. A handshake takes calls' time, even for a refusal."""
    due = time.monotonic() + seconds + _USUAL_DELAY
    await asyncio.sleep(seconds)
    if (delay := time.monotonic() - due) > 0:
        await asyncio.sleep(min(2 * delay, _LONGEST_BACK_OFF))


async def _readable(listener: socket.socket) -> None:
    if system.WINDOWS:  # Its loop waits only for sockets that no other process shares.
        return await asyncio.sleep(_PAUSE)
    loop, event = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(listener, event.set)
    try:
        await event.wait()
    finally:
        loop.remove_reader(listener)


async def _shake_hands(peer: socket.socket, adopt: Adopt) -> None:
    try:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        await adopt(peer)
    except OSError:  # The peer has gone, or does not speak TLS.
        pass
    except Exception as error:  # If it left this task, it would end every call.
        as_stream_error(error)
