"""Tables of transcripts, as corpora publish them and spreadsheets save them."""

import csv
import re
from collections.abc import Iterator

from voxloom.tools.inputs.annotations import Interval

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


def read(text: str, quoted: bool) -> Iterator[Interval] | None:
    """The rows, or None if no line near the top names a column of ids and one of words.

    Unless the table is `quoted`, a quote never carries a cell past a tab or the end of its line.
    """
    lines = text.split("\n")
    for number, line in enumerate(lines[: MAX_TITLE + 1], 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:4096]], delimiter=delimiter), [])
            names = [re.sub("[^a-z]", "", cell.lower()) for cell in cells]
            if {"id", "text"} <= _columns(names).keys():
                return _rows(lines, number, names, delimiter, quoted)
    return None


def _columns(names: list[str]) -> dict[str, int]:
    found = {key: [x for x in known.split() if x in names] for key, known in _COLUMNS.items()}
    return {key: names.index(own[0]) for key, own in found.items() if own}


def _rows(
    lines: list[str], heading: int, names: list[str], delimiter: str, quoted: bool
) -> Iterator[Interval]:
    columns, quote = _columns(names), '"' if quoted else None
    least = max(columns["id"], columns["text"]) + 1
    # `voxloom score` lists events of all types, and puts an apostrophe before a risky cell.
    ours = "type" in columns and names[columns["text"]] == "label"
    body = (line.rstrip(" ") + "\n" for line in lines[heading:])
    rows = csv.reader(
        body, delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=True
    )
    try:
        for row in filter(lambda row: "".join(row).strip(), rows):
            if len(row) < least or "".join(row[len(names) :]).strip():
                raise ValueError(f"expected {len(names)} columns")
            cells = [(x if quoted else _unquoted(x)).strip().removeprefix("'" * ours) for x in row]
            own = {key: cells[at] for key, at in columns.items() if at < len(cells)}
            words = "" if ours and own.get("type") != "transcript" else own["text"]
            # A start that is no number of seconds leaves the rows in their order.
            timed = re.fullmatch(r"[0-9]+([.,][0-9]+)?", own.get("start", ""))
            start = float(timed[0].replace(",", ".")) if timed else 0
            yield Interval(own["id"], words, start, channel=own.get("channel") or None)
    except (ValueError, csv.Error) as error:
        raise ValueError(f"line {heading + rows.line_num}: {error}") from None


def _unquoted(cell: str) -> str:
    whole = re.fullmatch(r'"((?:[^"]|"")*+)"', cell)
    return whole[1].replace('""', '"') if whole else cell
