"""Tables of transcripts, as corpora publish them and spreadsheets save them."""

import csv
import re
from collections.abc import Iterator
from typing import NamedTuple

MAX_TITLE = 20  # lines above the heading

# The names that a column goes by, in lower case and with letters alone, the best first.
_COLUMNS = {
    "id": "id filename path audiofilepath wavfilename file audio filepath audiopath wavpath "
    "audiofile audiofilename wav uttid utteranceid recordingid callid recording name",
    "text": "text sentence transcription transcript label transcripttext reference words",
    "channel": "channel",
    "start": "start",
    "type": "type",
}


class Row(NamedTuple):
    id: str
    text: str
    channel: str | None
    start: str | None


def read(text: str, quoted: bool) -> list[Row] | None:
    """None if no line near the top names a column of ids and one of words.

    Unless the table is `quoted`, a quote never carries a cell past a tab or the end of its line.
    """
    for number, line in enumerate(text.split("\n", MAX_TITLE + 1)[: MAX_TITLE + 1]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:4096]], delimiter=delimiter), [])
            names = [re.sub("[^a-z]", "", cell.lower()) for cell in cells]
            if {"id", "text"} <= _columns(names).keys():
                return list(_rows(text, number, names, delimiter, quoted))
    return None


def _columns(names: list[str]) -> dict[str, int]:
    found = {key: [x for x in known.split() if x in names] for key, known in _COLUMNS.items()}
    return {key: names.index(own[0]) for key, own in found.items() if own}


def _rows(text: str, title: int, names: list[str], delimiter: str, quoted: bool) -> Iterator[Row]:
    columns, body = _columns(names), "".join(text.split("\n", title + 1)[title + 1 :])
    # `voxloom score` lists events of all types, and puts an apostrophe before a risky cell.
    ours = "type" in columns and names[columns["text"]] == "label"
    lines = (line.rstrip(" ") + "\n" for line in body.split("\n"))
    reader = csv.reader(
        lines,
        delimiter=delimiter,
        quotechar='"' if quoted else None,
        skipinitialspace=True,
        strict=True,
    )
    try:
        for row in filter(lambda row: "".join(row).strip(), reader):
            if (
                len(row) <= max(columns["id"], columns["text"])
                or "".join(row[len(names) :]).strip()
            ):
                raise ValueError(f"expected {len(names)} columns")
            cells = [(x if quoted else _unquoted(x)).strip().removeprefix("'" * ours) for x in row]
            own = {key: cells[at] for key, at in columns.items() if at < len(cells)}
            words = "" if ours and own.get("type") != "transcript" else own["text"]
            yield Row(own["id"], words, own.get("channel") or None, own.get("start"))
    except (ValueError, csv.Error) as error:
        raise ValueError(f"line {title + 1 + reader.line_num}: {error}") from None


def _unquoted(cell: str) -> str:
    whole = re.fullmatch(r'"((?:[^"]|"")*+)"', cell)
    return whole[1].replace('""', '"') if whole else cell
