"""The thread that ZeroMQ asks whether a peer's CURVE key may connect, by its RFC 27 (ZAP).

pyzmq's own needs an event loop of a kind that Windows does not make by default.
"""

import threading
from collections.abc import Callable
from contextlib import suppress

import zmq
from zmq.utils import z85

_ENDPOINT = "inproc://zeromq.zap.01"


class Authenticator:
    """It starts with the first socket that it guards, and ends with its context."""

    def __init__(self, context: "zmq.Context[zmq.Socket[bytes]]") -> None:
        self._context = context
        self._judges: dict[bytes, Callable[[str], bool]] = {}  # by ZAP domain

    def guard(self, socket: zmq.Socket[bytes], admits: Callable[[str], bool]) -> None:
        """From its next `bind`, the socket lets in only the keys that `admits` accepts."""
        if not self._judges:
            (requests := self._context.socket(zmq.REP)).bind(_ENDPOINT)
            threading.Thread(target=self._answer, args=[requests], daemon=True).start()
        self._judges[domain := b"%d" % id(socket)] = admits
        socket.zap_domain, socket.curve_server = domain, True

    def _answer(self, requests: zmq.Socket[bytes]) -> None:
        with suppress(zmq.ContextTerminated), requests:
            while True:
                version, number, domain, _, _, mechanism, *credentials = requests.recv_multipart()
                # The mechanism is our socket's, which may since have been bound without keys.
                if not (admitted := mechanism == b"NULL"):
                    with suppress(Exception):  # If this thread ended, any key would get in.
                        admitted = self._judges[domain](z85.encode(credentials[0]).decode())
                status = b"200" if admitted else b"400"
                requests.send_multipart([version, number, status, b"", b"", b""])
