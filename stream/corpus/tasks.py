"""A task is a share of a job's inputs. This is what a worker does with one."""

import functools
import json
import tempfile
import time
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Protocol

from voxloom.engine import ModelError, load
from voxloom.engine.storage import writing_to
from voxloom.stream import outputs
from voxloom.stream.audio.files import RawFormat
from voxloom.stream.corpus import entries
from voxloom.stream.corpus.clips import Cutter
from voxloom.stream.corpus.entries import Clip, End, Entry
from voxloom.stream.corpus.features import FeatureScorer
from voxloom.stream.corpus.job import (
    AnyModel,
    BareNetwork,
    Cutting,
    FrontEnds,
    Item,
    JobSettings,
    stamp,
)
from voxloom.stream.corpus.journal import SETTINGS, Kind, Pack
from voxloom.stream.corpus.scorer import Scorer, StepOutput
from voxloom.stream.errors import ManifestError, StreamError
from voxloom.stream.pipeline import Pipeline

Record = tuple[Item, End, IO[bytes]]  # the last holds all of its entries

_IN_MEMORY = 1 << 17  # bytes of an unfinished record; the rest waits on disk
_REPORTING = 0.25  # seconds between words of progress


class Scoring(Protocol):
    def run(self, items: Sequence[Item]) -> Generator[StepOutput]:
        """The entries of each round."""

    def under_way(self) -> tuple[float, float]:
        """The weight and the seconds that are done, of the inputs that have not ended."""


def scoring(model: AnyModel, settings: JobSettings, cutting: Cutting | None) -> Scoring:
    if isinstance(model, BareNetwork):
        return FeatureScorer(model, settings.scores)
    if cutting and isinstance(model, Pipeline):
        return Cutter(model, settings, cutting)
    return Scorer(model, settings)


def mark(item: Item, found: Iterable[Entry]) -> int:
    """When the item's audio and the clips among its entries were written, if they were."""
    clips = [entry.path for entry in found if isinstance(entry, Clip)] if item.clips else []
    stamps = map(stamp, filter(None, [item.audio, *clips]))
    return sum(status[1] for status in stamps if status) % (1 << 63)


def recorded(rounds: Generator[StepOutput], folder: str | None) -> Generator[list[Record]]:
    """After each round, the records of the inputs that it ended. They last until the next."""
    files: dict[int, IO[bytes]] = {}  # by the item's identity
    try:
        with closing(rounds):
            for news in rounds:
                for item, entry in news:
                    if id(item) not in files:
                        files[id(item)] = tempfile.SpooledTemporaryFile(_IN_MEMORY, dir=folder)  # noqa: SIM115
                    entries.write(files[id(item)], entry)
                ended = [(item, end, files[id(item)]) for item, end in news if isinstance(end, End)]
                for *_, file in ended:
                    file.seek(0)
                yield ended
                for item, *_ in ended:
                    files.pop(id(item)).close()
    finally:
        for file in files.values():
            with suppress(OSError):  # closing writes, and a full disk has been reported
                file.close()


def work(scorer: Scoring, items: Sequence[Item], pack: Pack) -> Generator[None]:
    """Score into a pack, pausing after each round."""
    due, folder = 0.0, str(pack.path.parent)
    # With the longest first, the slots stay full until near the end.
    ordered = sorted(items, key=lambda item: -item.weight)
    with writing_to(folder), closing(recorded(scorer.run(ordered), folder)) as rounds:
        for ended in rounds:
            for item, end, record in ended:
                kind = Kind.FAILED if end.error else Kind.DONE
                written = mark(item, entries.read(record))
                pack.append(kind, item.weight, end.seconds, item.key, written, record)
            if ended or time.monotonic() >= due:
                pack.append(Kind.PROGRESS, *scorer.under_way())
                due = time.monotonic() + _REPORTING
            yield


@dataclass(frozen=True)
class Brief:
    """What another process needs in order to take part in a job."""

    folder: str
    model: str  # JSON: a saved model's path and stamp, or the arguments of `FrontEnds`
    settings: JobSettings
    cutting: Cutting | None
    rule: str  # JSON

    def request(self, items: Sequence[Item]) -> str:
        """One line, for `answer`."""
        return json.dumps({**asdict(self), "items": [vars(item) for item in items]})


def brief(
    folder: Path, model: AnyModel, settings: JobSettings, cutting: Cutting | None, ledger: Path
) -> Brief:
    folder = folder.absolute()
    described: dict[str, object]
    if isinstance(model, FrontEnds):
        described = {"table": model.table, "rate": model.rate, "folder": model.folder}
    elif isinstance(model, BareNetwork):
        model.model.save(path := folder / "network.vlm")
        described = {"path": str(path), "stamp": stamp(path), "fed": [model.inputs, model.period]}
    else:
        model.save(path := folder / "pipeline.vlm")
        described = {"path": str(path), "stamp": stamp(path)}
    return Brief(
        str(folder), json.dumps(described), settings, cutting, outputs.rule().as_json(ledger)
    )


def answer(request: str) -> str:
    """Do a task. The reply is a line too: the pack's name, or an error that stops the job."""
    fields = json.loads(request)
    folder, given = Path(fields["folder"]), fields["settings"]
    if not (folder / SETTINGS).exists():
        cause = "a worker cannot see this folder; all must share the files, under the same names"
        return json.dumps({"error": f"{folder}: {cause}"})
    settings = JobSettings(**given | {"raw": given["raw"] and RawFormat(**given["raw"])})
    try:
        pack = Pack(folder)
        cutting = fields["cutting"] and Cutting(**fields["cutting"])
        scorer = scoring(_model(fields["model"]), settings, cutting)
        with outputs.following(outputs.Rule.from_json(fields["rule"])):
            for _ in work(scorer, [Item(**item) for item in fields["items"]], pack):
                pass
    except outputs.ProtectedError as error:
        return json.dumps({"refusal": [error.errno, error.strerror, error.filename]})
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        return json.dumps({"error": cause})
    except (ManifestError, ModelError) as error:
        return json.dumps({"error": str(error)})
    return json.dumps({"pack": pack.path.name})


def pack_of(reply: str) -> str:
    fields = json.loads(reply)
    if "refusal" in fields:
        raise outputs.ProtectedError(*fields["refusal"])
    if "error" in fields:
        raise StreamError("worker", fields["error"])
    return str(fields["pack"])


@functools.lru_cache(maxsize=2)
def _model(described: str) -> AnyModel:
    fields = json.loads(described)
    if "fed" in fields:
        return BareNetwork(load(fields["path"]), *fields["fed"])
    return Pipeline.load(fields["path"]) if "path" in fields else FrontEnds(**fields)
