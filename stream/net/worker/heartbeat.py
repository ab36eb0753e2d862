"""Signs of life from a worker whose loop is at a long piece of work, such as a slow search."""

import os
import threading
import time
from collections.abc import Callable

from voxloom.stream.net.logs import log
from voxloom.stream.net.protocol import HEARTBEAT

STUCK = 60.0  # seconds of one piece of work, after which it is taken never to end
_PERIOD = HEARTBEAT / 4


class Heartbeat:
    """Within a `with`, the loop lends its sockets to a thread that calls `beat` now and then."""

    def __init__(self, beat: Callable[[], None]) -> None:
        self._beat, self._since = beat, 0.0
        self._sockets, self._stopped = threading.Lock(), threading.Event()
        self._sockets.acquire()
        threading.Thread(target=self._run, name="voxloom-heartbeat", daemon=True).start()

    def __enter__(self) -> None:
        self._since = time.monotonic()
        self._sockets.release()

    def __exit__(self, *error: object) -> None:
        self._sockets.acquire()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        work, beats = 0.0, 0  # Beats are counted, since a clock would include a suspended machine.
        while not self._stopped.wait(_PERIOD):
            if self._sockets.acquire(blocking=False):
                try:
                    work, beats = self._since, beats + 1 if work == self._since else 0
                    if beats * _PERIOD >= STUCK:
                        log("worker stuck", "error", seconds=STUCK)
                        os._exit(1)  # Its streams then move at once, and it is started again.
                    self._beat()
                finally:
                    self._sockets.release()
