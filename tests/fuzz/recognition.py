"""The files of a Vosk model, and a recogniser's snapshots. The search checks no index."""

import functools
import tempfile
import warnings
import zlib
from contextlib import suppress
from pathlib import Path

from support import tones
from support.tones import CASES, RATE
from voxloom.engine import ModelError
from voxloom.stream import ManifestError, Pipeline, StreamError

_SCRATCH = tempfile.TemporaryDirectory()
AUDIO = tones.speak("eat a")[0]
GRAPHS = [
    ("composed", "graph/HCLr.fst"),
    ("composed", "graph/Gr.fst"),
    ("plain-grammar", "graph/Gr.fst"),
    ("const", "graph/HCLG.fst"),
    ("vector", "graph/HCLG.fst"),
]
OTHERS = [
    ("const", "graph/words.txt"),
    *(
        ("composed", str(path.relative_to(CASES / "model")))
        for path in sorted((CASES / "model").rglob("*.*"))
        if path.suffix != ".fst"
    ),
]


@functools.cache
def _folder(graph):
    return tones.copy(Path(_SCRATCH.name, graph), graph)


def model(files, data):
    """The first byte says which file the rest is. Returns the result, unless that is refused."""
    graph, name = files[sum(data[:1]) % len(files)]
    sound = (path := _folder(graph) / name).read_bytes()
    path.write_bytes(data[1:])
    try:
        with warnings.catch_warnings(), suppress(ModelError, ManifestError):
            warnings.simplefilter("ignore", UserWarning)
            return Pipeline.load(_folder(graph)).score(AUDIO, RATE)
    finally:
        path.write_bytes(sound)


def seeds_of(files):
    return [bytes([n]) + (_folder(x) / name).read_bytes() for n, (x, name) in enumerate(files)]


def search(data):
    with tones.pipeline().hub(slots=1) as hub, suppress(StreamError):
        stream = hub.open("a", snapshot=data + zlib.crc32(data).to_bytes(4, "little"))
        stream.feed(AUDIO[4000:])
        return stream.finish()


def search_seeds():
    for phrases in [], ["eat a", "[unk]"]:
        with tones.pipeline().hub(slots=1) as hub:
            (stream := hub.open("a", settings={"phrases": phrases})).run(AUDIO[:4000])
            yield stream.snapshot()[:-4]


TARGETS = {
    "fst": (functools.partial(model, GRAPHS), functools.partial(seeds_of, GRAPHS)),
    "recogniser": (functools.partial(model, OTHERS), functools.partial(seeds_of, OTHERS)),
    "search": (search, search_seeds),
}
