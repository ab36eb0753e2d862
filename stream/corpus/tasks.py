"""A task is a share of a job's inputs. This is what a worker does with one.

Run as a program, it is a worker process that answers a task on each line from its parent.
"""

import functools
import json
import tempfile
import time
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

import msgspec

from voxloom.engine import ModelError, load
from voxloom.engine.storage import writing_to
from voxloom.stream import outputs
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
from voxloom.stream.corpus.scorer import RoundEntries, Scorer
from voxloom.stream.errors import ManifestError, StreamError, collecting
from voxloom.stream.pipeline import Pipeline
from voxloom.stream.processes import join_parent
from voxloom.stream.resources import keep_freed_memory

AnyScorer = Scorer | Cutter | FeatureScorer
Record = tuple[Item, End, IO[bytes]]  # The file holds all of the item's entries.

_IN_MEMORY = 1 << 17  # bytes of an unfinished record; the rest waits on disk
_REPORTING = 0.25  # seconds between reports of progress


def scorer_for(
    model: AnyModel, settings: JobSettings, cutting: Cutting | None, cores: int = 1
) -> AnyScorer:
    if isinstance(model, BareNetwork):
        return FeatureScorer(model, settings.scores)
    if cutting and isinstance(model, Pipeline):
        return Cutter(model, settings, cutting, cores)
    return Scorer(model, settings, cores)


def mark(item: Item, found: Iterable[Entry]) -> int:
    """Sum the times of the item's audio files and clips, to tell them from later files."""
    clips = [entry.path for entry in found if isinstance(entry, Clip)] if item.clips else []
    stamps = map(stamp, filter(None, [item.audio, item.shortened, *clips]))
    return sum(status[1] for status in stamps if status) % (1 << 63)


def recorded(rounds: Generator[RoundEntries], folder: str | None) -> Generator[list[Record]]:
    """After each round, yield the records of the inputs that it ended. They last until the next."""
    files: dict[Item, IO[bytes]] = {}
    try:
        with closing(rounds):
            for output in rounds:
                for item, entry in output:
                    if item not in files:
                        files[item] = tempfile.SpooledTemporaryFile(_IN_MEMORY, dir=folder)  # noqa: SIM115
                    entries.write(files[item], entry)
                    if isinstance(entry, End):
                        files[item].seek(0)
                ended = [(item, end, files[item]) for item, end in output if isinstance(end, End)]
                yield ended
                for item, *_ in ended:
                    files.pop(item).close()
    finally:
        for file in files.values():
            with suppress(OSError):  # Closing writes, and a full disk has been reported.
                file.close()


def work(scorer: AnyScorer, items: Sequence[Item], pack: Pack) -> Generator[None]:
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
class JobSpec:
    """What another process needs in order to take part in a job."""

    folder: str
    model: str  # from `share_model`
    settings: JobSettings
    cutting: Cutting | None
    rule: str  # from `Rule.as_json`

    def request(self, items: Sequence[Item]) -> str:
        """Describe a task in one line, for `answer`."""
        return json.dumps([asdict(self), [vars(item) for item in items]])


def share_model(model: AnyModel, folder: Path) -> str:
    """Save a model in the job's folder if it has weights, and describe it for `_load_model`."""
    if isinstance(model, FrontEnds):
        return json.dumps({"table": model.table, "rate": model.rate, "folder": model.folder})
    if isinstance(model, Pipeline):
        model.save(path := folder / "pipeline.vlm")
        return json.dumps({"path": str(path), "stamp": stamp(path)})
    model.model.save(path := folder / "network.vlm")
    fed = model.inputs, model.period
    return json.dumps({"path": str(path), "stamp": stamp(path), "fed": fed})


@functools.lru_cache(maxsize=2)
def _load_model(description: str) -> AnyModel:
    """The description holds the file's stamp, so a later job's model is loaded anew."""
    fields = json.loads(description)
    if "fed" in fields:
        return BareNetwork(load(fields["path"]), *fields["fed"])
    with collecting([]):  # The job's own process has given the model's warnings.
        return Pipeline.load(fields["path"]) if "path" in fields else FrontEnds(**fields)


def answer(request: str) -> str:
    """Do a task. The reply is a line too: the pack's name, or an error that stops the job."""
    fields, items = json.loads(request)
    spec = msgspec.convert(fields, JobSpec)
    if not Path(spec.folder, SETTINGS).exists():
        cause = "a worker cannot see this folder; all must share the files, under the same names"
        return json.dumps({"error": f"{spec.folder}: {cause}"})
    try:
        pack = Pack(Path(spec.folder))
        scorer = scorer_for(_load_model(spec.model), spec.settings, spec.cutting)
        with outputs.following(outputs.Rule.from_json(spec.rule)):
            for _ in work(scorer, [Item(**item) for item in items], pack):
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
    """Return the name of the pack in a worker's reply, or raise its error."""
    fields = json.loads(reply)
    if "refusal" in fields:
        raise outputs.ProtectedError(*fields["refusal"])
    if "error" in fields:
        raise StreamError("worker", fields["error"])
    return str(fields["pack"])


if __name__ == "__main__":
    receive, send = join_parent()
    keep_freed_memory()
    while True:
        send(answer(receive()))
