"""Keeping secrets out of the list of processes, where every user can read a command's arguments."""

import os
from contextlib import suppress
from pathlib import Path

_ARG_START = 45  # of the fields of /proc/self/stat that follow the command's name


def hide_arguments(*secrets: str | None) -> None:
    """Overwrite the arguments that give these values. Only Linux has a way to."""
    hidden = {os.fsencode(secret) for secret in secrets if secret}
    with suppress(OSError):
        at = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[_ARG_START])
        for argument in Path("/proc/self/cmdline").read_bytes().split(b"\0"):
            value = argument.partition(b"=")[2] if argument.startswith(b"--") else argument
            at += len(argument)
            if value.strip() in hidden:
                with Path("/proc/self/mem").open("r+b", buffering=0) as memory:
                    memory.seek(at - len(value))
                    memory.write(b"*" * len(value))
            at += 1
