"""A worker process: a task on each line of standard input, and a reply to each."""

import os
import queue
import sys
import threading

from voxloom.stream.corpus import tasks
from voxloom.stream.resources import keep_freed_memory


def main() -> None:
    requests = queue.SimpleQueue[str]()

    def listen() -> None:
        # Not `sys.stdin`, whose lock Python needs in order to exit.
        with open(sys.stdin.fileno(), closefd=False) as lines:
            for line in lines:
                if line.endswith("\n"):
                    requests.put(line)
        os._exit(0)  # The pipe closes however the parent ends.

    threading.Thread(target=listen, daemon=True).start()
    keep_freed_memory()
    while True:
        print(tasks.answer(requests.get()), flush=True)


if __name__ == "__main__":
    main()
