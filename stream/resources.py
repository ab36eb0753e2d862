"""What this process may use of its machine."""

import contextlib
import ctypes
import math
import os
import resource
import sys
from pathlib import Path


def keep_freed_memory() -> None:
    """Stop glibc from handing each round's arrays back to the system: a sixth of the time."""
    top_pad, mmap_threshold = -2, -3
    with contextlib.suppress(AttributeError, OSError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(top_pad, 64 << 20)
        mallopt(mmap_threshold, 32 << 20)


def cores() -> int:
    """How many this process may use, under an affinity mask or a container's quota."""
    count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        count = min(count, math.ceil(quota / period))
    return count


def open_files(wanted: int) -> int:
    """Raise the limit of open files towards `wanted`, and return how many of those there may be."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):  # macOS grants less than it says
            granted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (granted, hard))
            soft = granted
        return soft
    return wanted
