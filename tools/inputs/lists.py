"""What all the text files that list inputs share: their lines, and the paths and times in them."""

import errno
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from voxloom.tools.inputs.ids import as_name

MAX_LINE = 1 << 16  # characters
MAX_SECONDS = 10**8
SPECIFIERS = ("ark:", "ark,", "scp:", "scp,")  # how Kaldi's names of tables begin

Fail = Callable[[object], None]  # It reports a line that cannot be used.


def list_lines(listing: Path | None, longest: int = MAX_LINE) -> Iterator[tuple[str, str]]:
    """Each line of a list, after its place for messages. None is standard input."""
    source, name = listing or sys.stdin.fileno(), str(listing or "standard input")
    errors = "surrogateescape"  # A file's name may hold any bytes.
    with open(source, encoding="utf-8-sig", errors=errors, closefd=bool(listing)) as file:
        for number, line in enumerate(iter(lambda: file.readline(longest), ""), 1):
            if "\0" in line or len(line) == longest:
                fault = "not a list of paths, one a line; save it as UTF-8"
                raise OSError(errno.EILSEQ, fault, name)
            try:
                listed = as_name(line.rstrip("\n"))
            except UnicodeDecodeError:  # A file's name on Windows cannot hold stray bytes.
                raise OSError(errno.EILSEQ, "not UTF-8 text: save it as UTF-8", name) from None
            yield f"{name}, line {number}", listed


def entries(listing: Path | None, longest: int = MAX_LINE) -> list[tuple[str, str]]:
    """The lines that are not blank or a comment, stripped. There is at least one."""
    lines = ((where, line.strip()) for where, line in list_lines(listing, longest))
    if found := [(where, line) for where, line in lines if line and line[0] != "#"]:
        return found
    raise OSError(errno.ENODATA, "this list is empty", str(listing or "standard input"))


def is_folder(path: str | Path) -> bool:
    return path != "-" and os.path.isdir(path)  # noqa: PTH112 (Path raises on a long name)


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
    """A time in a list. Raises ValueError, in words for the user."""
    with suppress(ValueError):
        if 0 <= (number := float(str(value))) <= MAX_SECONDS:
            return number
    raise ValueError(f"its {role} is {value!r}: give seconds from 0 up, as in 12.5")
