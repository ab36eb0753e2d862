"""T processes that trade lines of text with their parent, and never outlive it."""

import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from typing import IO, TypeVar

from voxloom.engine import system

GRACE = 10.0  # seconds from being told to stop to being killed

_arrival = threading.Condition()  # of a line from any child


class Subprocess:
    """A child process as its parent sees it. It runs a module that calls `join_parent`."""

    def __init__(self, module: str, files: Sequence[int] = (), sockets: Sequence[int] = ()) -> None:
        """The `files` and `sockets` are the descriptors that the child may be lent."""
        self._module, self._lent = module, (files, sockets)
        self.start()

    def start(self) -> None:
        self.process: subprocess.Popen[str] = subprocess.Popen(
            [sys.executable, "-P", "-m", self._module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            encoding="utf-8",
            # Ctrl-C is for the parent, which stops its children in order.
            **system.python_child({"OPENBLAS_NUM_THREADS": "1", **os.environ}, *self._lent),
        )
        assert self.process.stdin
        self._input = self.process.stdin
        self.lines = deque[str]()  # What it has sent, and then an empty string once it has ended.
        # Windows cannot wait for several pipes at once, so each has a thread.
        threading.Thread(target=_read, args=[self.process.stdout, self.lines], daemon=True).start()

    def tell(self, line: str) -> None:
        """Send the child a line, unless it has ended or has been dismissed."""
        with suppress(OSError):  # Its death shows as the end of its output.
            if not self._input.closed:
                print(line, file=self._input, flush=True)

    def terminate(self) -> None:
        """Have it sent SIGTERM, which on Windows only a process itself can do."""
        self.tell("")

    def dismiss(self) -> None:
        """Tell it to stop, without waiting."""
        with suppress(OSError):
            self._input.close()

    def reap(self, grace: float = GRACE) -> int:
        """Stop it, by force after `grace` seconds, and return its exit status."""
        self.dismiss()
        try:
            self.process.wait(grace)
        except subprocess.TimeoutExpired:
            self.process.kill()
        return self.process.wait()


T = TypeVar("T", bound=Subprocess)


def wait_for_any(children: Collection[T], seconds: float) -> list[T]:
    """Wait for at most so long, and return the children that have `lines`."""
    with _arrival:
        return _arrival.wait_for(lambda: [child for child in children if child.lines], seconds)


def _read(output: IO[str], lines: deque[str]) -> None:
    with output:
        for line in chain((whole for whole in output if whole.endswith("\n")), [""]):
            with _arrival:
                lines.append(line)
                _arrival.notify_all()


def join_parent() -> tuple[Callable[[], str], Callable[[str], None]]:
    """Return, in a child, a function that waits for the next line and one that sends a line.

    Standard input closes however the parent ends, and this process then gets SIGTERM.
    """
    heard = queue.SimpleQueue[str]()
    # On Windows, a library that is loaded would hang on a standard input that a thread is reading.
    source = os.dup(sys.stdin.fileno())
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    # Whatever else prints must not be taken for one of our lines.
    parent = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def listen() -> None:
        with os.fdopen(source, encoding="utf-8") as lines:
            for line in lines:
                if line == "\n":
                    system.terminate_self()
                elif line.endswith("\n"):
                    heard.put(line)
        system.terminate_self()
        time.sleep(GRACE)
        os._exit(1)

    def say(line: str) -> None:
        """Write with no buffer, so that any thread may, and none holds a lock at exit."""
        data = f"{line}\n".encode()
        while data:
            data = data[os.write(parent, data) :]

    threading.Thread(target=listen, daemon=True).start()
    return heard.get, say


@contextmanager
def handling_stops(handler: Callable[[int], object]) -> Iterator[None]:
    """Within the block, call `handler` with the number of each Ctrl-C or SIGTERM."""
    with ExitStack() as handlers:
        for number in signal.SIGINT, signal.SIGTERM:
            previous = signal.signal(number, lambda received, _: handler(received))
            handlers.callback(signal.signal, number, previous)
        yield
