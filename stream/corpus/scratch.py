"""Temporary folders that a later run removes, if a kill leaves one."""

import fcntl
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_SUFFIX = ".voxloom-scratch"


@contextmanager
def scratch_folder(shared: bool) -> Iterator[Path]:
    """Make a folder for the block. If `shared` with other hosts, it is in the current folder."""
    parent = Path.cwd() if shared else Path(tempfile.gettempdir())
    for other in parent.glob(f".*{_SUFFIX}"):
        with suppress(OSError), (other / "lock").open("r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if lock.read(1):
                shutil.rmtree(other)
    with (
        tempfile.TemporaryDirectory(_SUFFIX, ".", parent, ignore_cleanup_errors=True) as folder,
        Path(folder, "lock").open("wb", buffering=0) as lock,
    ):
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
            lock.write(b"1")  # Only from now on does a free lock show that its owner has gone.
        yield Path(folder)
