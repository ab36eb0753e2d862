"""The proxy, which passes the workers' publications on to subscribers."""

import threading
import time

import zmq

from voxloom.stream.net.addresses import Address, Port
from voxloom.stream.net.protocol import HEARTBEAT
from voxloom.stream.net.sockets import Sockets

_CONTROL = "inproc://proxy"


class Proxy:
    def __init__(self, sockets: Sockets, server: Address) -> None:
        self._sockets = sockets
        self._inward = sockets.listen_for(
            ["workers"], zmq.XSUB, server.above(Port.PUBLISHERS), maxmsgsize=-1
        )
        self._outward = sockets.listen_for(
            *(["subscribers"], zmq.XPUB, server.above(Port.SUBSCRIBERS)),
            maxmsgsize=1024,
            sndhwm=10_000,
        )

    def run(self) -> None:
        """ZeroMQ's own loop does the work, and is interrupted only when a key has been removed."""
        context = self._inward.context
        with context.socket(zmq.PAIR) as control, context.socket(zmq.PAIR) as interrupter:
            control.bind(_CONTROL)
            interrupter.connect(_CONTROL)

            def watch() -> None:
                while not self._sockets.outdated():
                    time.sleep(HEARTBEAT)
                interrupter.send(b"TERMINATE")

            while True:
                (watcher := threading.Thread(target=watch, daemon=True)).start()
                zmq.proxy_steerable(self._inward, self._outward, None, control)
                watcher.join()
                self._sockets.disconnect_removed()
