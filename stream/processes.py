"""Child processes that trade lines of text with their parent, and never outlive it."""

import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

GRACE = 10.0  # seconds from being told to stop to being killed


class Subprocess:
    """A child process as its parent sees it. It runs a module that calls `join_parent`."""

    def __init__(self, module: str, descriptors: Sequence[int] = ()) -> None:
        """The child inherits the `descriptors`, under the same numbers."""
        self._module, self._descriptors = module, descriptors
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", self._module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            encoding="utf-8",
            env={"OPENBLAS_NUM_THREADS": "1", **os.environ},
            pass_fds=self._descriptors,
            process_group=0,  # Ctrl-C is for the parent, which stops its children in order.
        )
        assert self.process.stdin
        assert self.process.stdout
        self._input, self.output = self.process.stdin, self.process.stdout

    def tell(self, line: str) -> None:
        """Send the child a line, unless it has ended or has been dismissed."""
        with suppress(BrokenPipeError):  # Its death shows as the end of its output.
            if not self._input.closed:
                print(line, file=self._input, flush=True)

    def dismiss(self) -> None:
        """Tell it to stop, without waiting."""
        with suppress(BrokenPipeError):
            self._input.close()

    def reap(self, grace: float = GRACE) -> int:
        """Stop it, by force after `grace` seconds, and return its exit status."""
        self.dismiss()
        try:
            self.process.wait(grace)
        except subprocess.TimeoutExpired:
            self.process.kill()
        self.output.close()
        return self.process.wait()


def join_parent() -> tuple[Callable[[], str], Callable[[str], None]]:
    """Return, in a child, a function that waits for the next line and one that sends a line.

    Standard input closes however the parent ends, and this process then gets SIGTERM.
    """
    heard = queue.SimpleQueue[str]()

    def listen() -> None:
        # This avoids `sys.stdin`, whose lock Python needs in order to exit.
        with open(sys.stdin.fileno(), encoding="utf-8", closefd=False) as lines:
            for line in lines:
                if line.endswith("\n"):
                    heard.put(line)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(GRACE)
        os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    # Whatever else prints must not be taken for one of our lines.
    parent = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def say(line: str) -> None:
        """Write with no buffer, so that any thread may, and none holds a lock at exit."""
        data = f"{line}\n".encode()
        while data:
            data = data[os.write(parent, data) :]

    return heard.get, say
