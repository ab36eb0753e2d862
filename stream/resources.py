"""What this process may use of its machine."""

import contextlib
import math
from pathlib import Path

from voxloom.engine import system


def keep_freed_memory() -> None:
    """Stop glibc from handing each round's arrays back to the system: a sixth of the time."""
    top_pad, mmap_threshold = -2, -3
    if mallopt := system.c_function("mallopt"):
        mallopt(top_pad, 64 << 20)
        mallopt(mmap_threshold, 32 << 20)


def cores() -> int:
    """How many this process may use, under an affinity mask or a container's quota."""
    count = len(system.allowed_cores())
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        count = min(count, math.ceil(quota / period))
    return count
