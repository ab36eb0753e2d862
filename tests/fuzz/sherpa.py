"""Targets for what a published model says of itself, and for its archive."""

import functools
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import onnx
import pytest

from support import sherpa
from voxloom.engine import ModelError
from voxloom.stream import ManifestError, catalogue

_SCRATCH = tempfile.TemporaryDirectory()
_KINDS = "conformer", "nemo", "zipformer2-ctc"


@functools.cache
def _folder(kind):
    return sherpa.write(Path(_SCRATCH.name, kind), kind, prompts={"auto": 1, "de-DE": 2})


def _described(path):
    """Give the model's manifest, unless it is refused."""
    with suppress(ModelError, ManifestError):
        return catalogue.manifest_of(f"sherpa:{path}")


def metadata(data):
    """The first byte says whose metadata the rest is. Each line has a key and a value."""
    path = sherpa.first_network(_folder(_KINDS[sum(data[:1]) % len(_KINDS)]))
    sound, lines = path.read_bytes(), data[1:].decode(errors="replace").split("\n")
    sherpa.retag(path, **dict(line.partition(" ")[::2] for line in lines))
    try:
        return _described(path)
    finally:
        path.write_bytes(sound)


def metadata_seeds():
    for n, kind in enumerate(_KINDS):
        pairs = onnx.load(sherpa.first_network(_folder(kind))).metadata_props
        yield bytes([n]) + "\n".join(f"{x.key} {x.value}" for x in pairs).encode()


def archive(data):
    (path := Path(_SCRATCH.name, "model.tar")).write_bytes(data)  # Its content tells its format.
    with tempfile.TemporaryDirectory() as home, pytest.MonkeyPatch.context() as patch:
        patch.setenv("VOXLOOM_HOME", home)
        return _described(path)


def archive_seeds():
    for kind in "bztar", "gztar", "xztar", "zip":
        yield Path(shutil.make_archive(f"{_SCRATCH.name}/seed", kind, _folder("nemo"))).read_bytes()


TARGETS = {"metadata": (metadata, metadata_seeds), "published": (archive, archive_seeds)}
