"""What all the text files that list inputs share: their lines, and the paths and times in them."""

import errno
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from voxloom.tools.inputs.ids import as_name

MAX_LINE = 1 << 16  # characters
MAX_SECONDS = 10**8


def list_lines(listing: Path | None, longest: int = MAX_LINE) -> Iterator[str]:
    """The lines of a list of files. None is standard input."""
    source, errors = listing or sys.stdin.fileno(), "surrogateescape"
    with open(source, encoding="utf-8-sig", errors=errors, closefd=bool(listing)) as file:
        while line := file.readline(longest):
            if "\0" in line or len(line) == longest:
                fault = "not a list of paths, one a line; save it as UTF-8"
                raise OSError(errno.EILSEQ, fault, str(listing or "standard input"))
            yield as_name(line.rstrip("\n"))


def entries(listing: Path | None, longest: int = MAX_LINE) -> list[tuple[str, str]]:
    """Each line that is not blank or a comment, after its place for messages."""
    name = listing or "standard input"
    lines = enumerate(map(str.strip, list_lines(listing, longest)), 1)
    if found := [(f"{name}, line {n}", line) for n, line in lines if line and line[0] != "#"]:
        return found
    raise OSError(errno.ENODATA, "this list is empty", str(name))


def places(name: str, listing: Path | None) -> list[Path]:
    """Where a listed file is: from the current folder, and from the list's.

    Spaces, quotes and "~" may be part of a name, so it is first tried as it stands.
    """
    bare, folders = name.strip().strip("\"'"), [Path(), listing.parent] if listing else [Path()]
    for spelling in filter(None, [name, name.strip(), bare, os.path.expanduser(bare)]):  # noqa: PTH111
        if found := [each / spelling for each in folders if os.path.lexists(each / spelling)]:
            return found
    return []


def seconds(value: object, role: str) -> float:
    """Raises ValueError, in words for the user."""
    try:
        if 0 <= (number := float(str(value))) <= MAX_SECONDS:
            return number
    except ValueError:
        pass
    raise ValueError(f"its {role} is {value!r}: give seconds from 0 up, as in 12.5")
