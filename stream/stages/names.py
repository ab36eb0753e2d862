"""Lists in a model's name, as in "gtcrn+vosk:c++/model", where a path may hold the separator."""

import os
from collections.abc import Callable
from pathlib import Path

from voxloom.engine.storage import expanded


def split(text: str, separator: str, exists: Callable[[str], bool]) -> list[str]:
    """Each item is the longest run of pieces that names something.

    Pieces that name nothing stay together, so that a mistyped path is reported whole.
    """
    pieces, items, stray = text.split(separator), list[str](), False
    while pieces:
        runs = range(len(pieces), 0, -1)
        count = next((n for n in runs if exists(separator.join(pieces[:n]).strip())), 0)
        item, pieces = separator.join(pieces[: count or 1]), pieces[count or 1 :]
        items.append(separator.join([items.pop(), item]) if stray and not count else item)
        stray = not count
    return [item.strip() for item in items]


def anchored(text: str, folder: Path) -> str:
    """Make a path start from `folder`. A bare word that names no file is a name, and stays."""
    is_name = text == Path(text).stem and not is_path(text, folder) and not is_path(text)
    return text if is_name else str(folder / expanded(text))


def is_path(text: str, folder: Path = Path()) -> bool:
    """`Path.exists` would raise for a run of pieces that is too long to be a name."""
    return bool(text) and os.path.exists(folder / expanded(text))  # noqa: PTH110
