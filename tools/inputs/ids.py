"""The ids that name inputs in every output."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path


def token(text: str) -> str:
    """`text` as one word, for formats whose fields end at a space. Stray bytes are kept."""
    return "".join(
        c if (c.isprintable() and not c.isspace()) or "\udc80" <= c <= "\udcff" else "_"
        for c in text
    )


def as_text(name: str) -> str:
    """A file's name, with escapes for bytes that are not UTF-8."""
    return os.fsencode(name).decode("utf-8", "backslashreplace")


def as_name(text: str) -> str:
    """Text as a file's name. To the system that is bytes, which the locale may spell otherwise."""
    return os.fsdecode(text.encode("utf-8", "surrogateescape"))


def distinct(shorts: dict[str, str], fixed: Iterable[str]) -> dict[str, str]:
    """Ids by path. They differ even as tokens, and as file names where case does not count."""

    def fold(name: str) -> str:
        return token(as_text(name)).casefold()

    rivals = defaultdict(list)
    for path, short in shorts.items():
        rivals[fold(short)].append(path)
    wanted = dict(shorts)
    for paths in (paths for paths in rivals.values() if len(paths) > 1):
        # A drive counts as a folder, as in C/talks/a.
        whole = [Path(path.drive.strip(":\\/"), *path.parts[1:]) for path in map(Path, paths)]
        common = os.path.commonpath([path.parent for path in whole])
        names = [path.relative_to(common) for path in whole]
        for spelt in [name.with_suffix("") for name in names], names:
            longer = [name.as_posix() for name in spelt]
            if len(set(longer)) == len(paths):
                wanted.update(zip(paths, longer, strict=True))
                break

    reserved = {fold(name) for name in wanted.values()}
    ids, taken = {}, {fold(as_name(id)) for id in fixed}
    for path, name in wanted.items():
        candidate, number = name, 1
        while fold(candidate) in taken or (number > 1 and fold(candidate) in reserved):
            number += 1
            candidate = f"{name}-{number}"
        taken.add(fold(candidate))
        ids[path] = as_text(candidate)
    return ids
