"""A bound on memory that, unlike `tracemalloc`, does not slow the code inside it."""

import contextlib
import re
import resource
from pathlib import Path

import pytest


@contextlib.contextmanager
def memory_limit(more):
    """Taking over `more` bytes raises MemoryError."""
    status = Path("/proc/self/status")
    if not status.exists():
        pytest.skip("needs Linux")
    held = int(re.search(r"VmData:\s*(\d+) kB", status.read_text())[1]) << 10
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (held + more, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def resident(pid="self"):
    """The bytes of a process that are in memory."""
    status = Path(f"/proc/{pid}/status")
    if not status.exists():
        pytest.skip("needs Linux")
    return int(re.search(r"VmRSS:\s*(\d+) kB", status.read_text())[1]) << 10
