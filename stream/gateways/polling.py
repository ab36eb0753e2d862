"""Reading the sockets of many calls together, at a gateway's own pace.

An event loop wakes for each packet, and reaches its socket through objects that have left the cache
since the last one. With hundreds of calls, that costs more than all the work on the packets.
"""

import asyncio
import os
import select
from collections.abc import Callable

from voxloom.engine import system

POLL_SIZE = 1 << 13  # bytes: a peer that has so many waiting is no call, or is catching up


Reader = Callable[[int, bytes], None]  # takes a descriptor and its bytes, which are none at its end


class Poller:
    """Takes over the reading of transports. Whatever is unusual, it leaves to them again."""

    def __init__(self, wake: Callable[[], None]) -> None:
        """`wake` is called when there is a socket to read, and from then on `read` is due."""
        self._epoll = select.epoll() if system.LINUX else None
        self._wake = wake
        self.readers: dict[int, Reader] = {}  # by descriptor

    def add(self, transport: asyncio.Transport, reader: Reader) -> int | None:
        """Returns the socket's descriptor, or None if its bytes can be read only by the loop."""
        if self._epoll is None or transport.get_extra_info("sslcontext"):
            return None
        descriptor: int = transport.get_extra_info("socket").fileno()
        transport.pause_reading()
        self._epoll.register(descriptor, select.EPOLLIN)
        self.readers[descriptor] = reader
        self._wake()
        return descriptor

    def remove(self, transport: asyncio.Transport, descriptor: int) -> None:
        del self.readers[descriptor]
        if self._epoll:
            self._epoll.unregister(descriptor)
        if not transport.is_closing():
            transport.resume_reading()

    def read(self) -> None:
        """The system calls are all made first, since each would evict the code that follows."""
        if self._epoll and self.readers:
            ready = [descriptor for descriptor, _ in self._epoll.poll(0, len(self.readers))]
            readers, chunks = [*map(self.readers.__getitem__, ready)], [*map(read_waiting, ready)]
            for descriptor, reader, data in zip(ready, readers, chunks, strict=True):
                reader(descriptor, data)

    def close(self) -> None:
        if self._epoll:
            self._epoll.close()
            self._epoll = None


def read_waiting(descriptor: int, size: int = POLL_SIZE) -> bytes:
    try:
        return os.read(descriptor, size)
    except OSError:  # Its transport will find that it has ended.
        return b""
