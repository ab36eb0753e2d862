"""What `--format dialogue` writes, also after a person has corrected it."""

import re
from collections.abc import Iterator

from voxloom.tools.inputs.annotations import Interval

_HEADING = re.compile(r"^\s*#\s*(recording|length|channel\s*\d{1,4})\s*:(.*)", re.I)


def is_dialogue(text: str) -> bool:
    return any(map(_HEADING.match, text.split("\n")))


def parse(text: str) -> Iterator[Interval]:
    """Give each recording's speakers and lines. The lines keep their names, for `Speakers`."""
    id, seen = None, set[str | None]()
    has_ids = re.search(r"^[ \t]*#[ \t]*recording[ \t]*:", text, re.I | re.M)
    for number, line in enumerate(text.split("\n"), 1):
        if not (heading := _HEADING.match(line := " ".join(line.split()))):
            is_title = has_ids and not seen
            if line and not (line.startswith("#") or is_title):
                yield Interval(id, line)
            continue
        key, value = heading[1].lower(), heading[2].strip()
        if key == "recording":
            if (id := value or None) in seen:
                raise ValueError(f"line {number}: the recording {id!r} is given again")
            seen.add(id)
            yield Interval(id)
        elif key != "length" and (name := re.split("[,\uff0c]", value)[0].strip()):
            yield Interval(id, speaker=(name, int(key.removeprefix("channel"))))
