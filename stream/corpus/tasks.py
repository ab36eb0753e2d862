"""A task is a share of a job's inputs. This is what a worker does with one."""

import functools
import json
import tempfile
import time
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

from voxloom.engine import ModelError
from voxloom.engine.storage import writing_to
from voxloom.stream.audio.files import RawFormat
from voxloom.stream.corpus import entries
from voxloom.stream.corpus.job import FrontEnds, Item, Model, Settings, stamp
from voxloom.stream.corpus.journal import SETTINGS, Kind, Pack
from voxloom.stream.corpus.scorer import Scorer
from voxloom.stream.errors import ManifestError, StreamError
from voxloom.stream.pipeline import Pipeline

_IN_MEMORY = 1 << 17  # bytes of an unfinished record; the rest waits on disk
_REPORTING = 0.25  # seconds between words of progress


def mark(item: Item) -> int:
    """When the item's audio was written, if it was."""
    status = stamp(item.audio) if item.audio else None
    return status[1] if status else 0


def work(scorer: Scorer, items: Sequence[Item], pack: Pack) -> Generator[None]:
    """Score into a pack, pausing after each round."""
    records: dict[str, IO[bytes]] = {}
    due = 0.0
    # With the longest first, the slots stay full until near the end.
    ordered = sorted(items, key=lambda item: -item.weight)
    try:
        with writing_to(pack.path.parent), closing(scorer.run(ordered)) as rounds:
            for news in rounds:
                for item, entry in news:
                    if item.key not in records:
                        folder = str(pack.path.parent)
                        records[item.key] = tempfile.SpooledTemporaryFile(_IN_MEMORY, dir=folder)  # noqa: SIM115
                    entries.write(records[item.key], entry)
                    if isinstance(entry, entries.End):
                        kind, due = Kind.FAILED if entry.error else Kind.DONE, 0
                        with records.pop(item.key) as record:
                            pack.append(
                                kind, item.weight, entry.seconds, item.key, mark(item), record
                            )
                if time.monotonic() >= due:
                    pack.append(Kind.PROGRESS, *scorer.under_way())
                    due = time.monotonic() + _REPORTING
                yield
    finally:
        for record in records.values():
            with suppress(OSError):  # closing writes, and a full disk has been reported
                record.close()


@dataclass(frozen=True)
class Brief:
    """What another process needs in order to take part in a job."""

    folder: str
    model: str  # JSON: a saved pipeline's path and stamp, or the arguments of `FrontEnds`
    settings: Settings

    def request(self, items: Sequence[Item]) -> str:
        """One line, for `answer`."""
        return json.dumps({**asdict(self), "items": [vars(item) for item in items]})


def brief(folder: Path, model: Model, settings: Settings) -> Brief:
    folder = folder.absolute()
    described: dict[str, object]
    if isinstance(model, FrontEnds):
        described = {"table": model.table, "rate": model.rate, "folder": model.folder}
    else:
        model.save(path := folder / "pipeline.vlm")
        described = {"path": str(path), "stamp": stamp(path)}
    return Brief(str(folder), json.dumps(described), settings)


def answer(request: str) -> str:
    """Do a task. The reply is a line too: the pack's name, or an error that stops the job."""
    fields = json.loads(request)
    folder, given = Path(fields["folder"]), fields["settings"]
    if not (folder / SETTINGS).exists():
        cause = "a worker cannot see this folder; all must share the files, under the same names"
        return json.dumps({"error": f"{folder}: {cause}"})
    settings = Settings(**given | {"raw": given["raw"] and RawFormat(**given["raw"])})
    try:
        pack = Pack(folder)
        scorer = Scorer(_model(fields["model"]), settings)
        for _ in work(scorer, [Item(**item) for item in fields["items"]], pack):
            pass
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        return json.dumps({"error": cause})
    except (ManifestError, ModelError) as error:
        return json.dumps({"error": str(error)})
    return json.dumps({"pack": pack.path.name})


def pack_of(reply: str) -> str:
    fields = json.loads(reply)
    if "error" in fields:
        raise StreamError("worker", fields["error"])
    return str(fields["pack"])


@functools.lru_cache(maxsize=2)
def _model(described: str) -> Model:
    fields = json.loads(described)
    return Pipeline.load(fields["path"]) if "path" in fields else FrontEnds(**fields)
