"""Temporary folders that a later run removes, if a kill leaves one."""

import tempfile
from contextlib import AbstractContextManager
from pathlib import Path

from voxloom.engine import folders


def scratch_folder(shared: bool) -> AbstractContextManager[Path]:
    """Make a folder for the block. If `shared` with other hosts, it is in the current folder."""
    return folders.scratch(Path.cwd() if shared else Path(tempfile.gettempdir()))
