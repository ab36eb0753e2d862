"""Telling a file's format, and reading it."""

import importlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from voxloom.engine import cache
from voxloom.engine.errors import ModelError
from voxloom.engine.formats import custom
from voxloom.engine.formats.options import Options
from voxloom.engine.graph.nodes import Graph
from voxloom.engine.runtime.runnable import Runnable
from voxloom.engine.storage import file_digest

_HEAD = 4096  # bytes that tell a file's format
_IR = re.compile(rb"(?i)(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?\s*<(\?xml|!--|!doctype net|net\s)")
_KALDI = re.compile(rb"(\xef\xbb\xbf|\0B)?\s*<(Nnet3?>|TransitionModel>|\w+> (\x04|\d+ \d))")


class Format(NamedTuple):
    title: str
    recognises: Callable[[bytes], bool]
    importer: str  # a module with `read(path, options) -> Graph | Runnable`, imported late


def _is_ir(head: bytes) -> bool:
    return bool(_IR.match(head.replace(b"\0", b"")))  # which brings UTF-16 down to ASCII


# ONNX has no signature, but writers put its first field, the version number, first.
FORMATS = (
    Format("TFLite", lambda head: head[4:8] == b"TFL3", "voxloom.engine.formats.tflite"),
    Format("ONNX", lambda head: head[:1] == b"\x08", "voxloom.engine.formats.onnx"),
    Format(".vlm", lambda head: head.startswith(b"VOXLOOM\0"), "voxloom.engine.vlm"),
    Format("OpenVINO IR", _is_ir, "voxloom.engine.formats.openvino"),
    Format("Kaldi", lambda head: bool(_KALDI.match(head)), "voxloom.engine.formats.kaldi.networks"),
)

_LOOKALIKES = {
    b"version https://git-lfs": "it is a Git LFS pointer: fetch the model with `git lfs pull`",
    b"<!doctype html": "it is a web page: download the raw file",
    b"<html": "it is a web page: download the raw file",
    b"pk\x03\x04": "it is a zip archive: unpack it or, if it is a PyTorch model, export it to ONNX",
    b"\x1f\x8b": "it is compressed with gzip: unpack it",
}


def read_model(file: Path, options: Options) -> Runnable:
    """Import a file. A large one is imported once, and from then on mapped from the cache."""
    importer = format_of(file).importer

    def imported() -> Runnable:
        read: Graph | Runnable = importlib.import_module(importer).read(file, options)
        return read if isinstance(read, Runnable) else Runnable(read)

    def unchanged() -> Runnable:
        model = imported()
        if file_digest(file) != digest:  # or else it would be kept as the file that it replaced
            raise ModelError("it changed while it was being read")
        return model

    # A Python layer may make weights during the import, and no key holds its code.
    if file.stat().st_size >= cache.LARGE and not custom.any_offered():
        digest = file_digest(file)
        model = cache.kept((str(file), digest, options), unchanged)
        if not model.companions:  # whose content is no part of that key
            return model
    model = imported()
    return Runnable(cache.mapped(model.graph), model.ranges, model.quantization, model.companions)


def format_of(file: Path) -> Format:
    if file.exists() and not file.is_file():
        raise ModelError("it is a folder" if file.is_dir() else "it is not a regular file")
    with file.open("rb") as stream:
        head = stream.read(_HEAD)
    if not head:
        raise ModelError("the file is empty")
    for candidate in FORMATS:
        if candidate.recognises(head):
            return candidate
    for start, advice in _LOOKALIKES.items():
        if head.lstrip().lower().startswith(start):
            raise ModelError(f"not a model: {advice}")
    raise ModelError(f"not a model in a known format ({', '.join(f.title for f in FORMATS)})")
