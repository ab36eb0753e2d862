"""Large values that take long to make are kept on disk and mapped, so that processes share them.

An entry is any value with its arrays taken out, and is read without copying them:

    arrays, each on a cache line | the rest, pickled | where that starts, its length, a checksum

An array that already lies in another entry is only referred to. Like the machine code beside them,
entries are this user's own work and are trusted; one that is damaged or missing is made again.
"""

import functools
import hashlib
import io
import mmap
import os
import pickle
import struct
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np

from voxloom.engine import folders, system
from voxloom.engine.graph.nodes import Graph, Host, weight_bytes
from voxloom.engine.storage import lock

T = TypeVar("T")

LARGE = 8 << 20  # bytes of weights. Fewer are quick to prepare, and quicker to run on huge pages.
MAX_BYTES = 16 << 30  # Past this, the entries that were used longest ago go.
_LINE = 64
_END = struct.Struct("<3Q")


class _Entry(mmap.mmap):
    name: str
    checksum: int
    address: int


_mapped = weakref.WeakValueDictionary[str, _Entry]()


def kept(key: object, make: Callable[[], T]) -> T:
    """Return what `make` gives. It is made once for all processes, and its arrays are read-only.

    `key` is anything that pickles, and holds all that the value depends on apart from the engine's
    own source. Where the cache cannot be used, the value is simply made.
    """
    with ExitStack() as stack:
        stack.callback(_release_memory)
        try:
            path = folders.folder("mapped") / digest((_engine_version(), key))
            with suppress(OSError):
                return _read(path)  # type: ignore[no-any-return]
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock(stack.enter_context(path.with_suffix(".lock").open("ab")), wait=True)
            with suppress(OSError):  # the process that we waited for has made it
                return _read(path)  # type: ignore[no-any-return]
        except (OSError, pickle.PicklingError):
            return make()
        value = make()
        with suppress(OSError, pickle.PicklingError):
            _write(path, value)
            value = _read(path)
            _evict(path.parent)
        return value


def mapped(graph: Graph) -> Graph:
    """Give the graph with its weights shared between processes, if they are large."""
    return kept(graph, lambda: graph) if is_large(graph) else graph


def derived(make: Callable[..., T], graph: Graph, *more: object) -> T:
    """Return `make(graph, *more)`, which is kept if the graph is large."""
    call = functools.partial(make, graph, *more)
    return kept(call, call) if is_large(graph) else call()


def is_large(graph: Graph) -> bool:
    return weight_bytes(graph.nodes) >= LARGE


def digest(value: object) -> str:
    """Give a hash that is the same in every process. Mapped arrays are not read."""

    def hashed(array: np.ndarray) -> object:
        return hashlib.sha256(np.ascontiguousarray(array).data).digest()

    pickler = _Pickler(text := io.BytesIO(), hashed)
    pickler.fast = True  # or else it would matter which equal strings are one object
    pickler.dump(value)
    return hashlib.sha256(text.getbuffer()).hexdigest()[:40]


@functools.cache
def _engine_version() -> object:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return np.__version__, hashlib.sha256(b"".join(map(Path.read_bytes, sources))).digest()


class _Pickler(pickle.Pickler):
    """In place of an array's content it writes where that is mapped, or what `put` says of it."""

    def __init__(self, file: BinaryIO, put: Callable[[np.ndarray], object]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._put = put
        self._seen: dict[object, tuple[object, np.ndarray]] = {}  # kept alive: addresses recur

    def persistent_id(self, array: Any) -> object:
        if isinstance(array, Host):
            raise pickle.PicklingError("what a Python layer does is not in its graph")
        if type(array) is not np.ndarray or array.dtype.hasobject:
            return None
        owner, form = array, (array.shape, array.dtype)
        while (base := getattr(owner, "base", None)) is not None:
            owner = base
        if isinstance(owner, _Entry):
            place = array.ctypes.data - owner.address
            return owner.name, owner.checksum, *form, place, array.strides
        if (same := (array.ctypes.data, array.strides, form)) not in self._seen:
            self._seen[same] = self._put(array), array
        return "", 0, *form, self._seen[same][0], None


class _Unpickler(pickle.Unpickler):
    def __init__(self, entry: _Entry, folder: Path) -> None:
        start, length, _ = _END.unpack(entry[-_END.size :])
        super().__init__(io.BytesIO(entry[start : start + length]))
        self._folder, self._entries = folder, {"": entry}

    def persistent_load(self, stored: Any) -> np.ndarray:
        name, checksum, shape, dtype, place, strides = stored
        if name not in self._entries:
            self._entries[name] = _opened(self._folder / name)
            if self._entries[name].checksum != checksum:
                raise FileNotFoundError(name)
        return np.ndarray(shape, dtype, self._entries[name], place, strides)


def _write(path: Path, value: object) -> None:
    with folders.writing(path, path.parent) as file:
        total = _seed(path)

        def put(array: np.ndarray) -> int:
            nonlocal total
            place, content = file.tell(), np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            whole = len(content) - len(content) % _LINE
            for part in content[:whole], np.pad(content[whole:], (0, -len(content) % _LINE)):
                file.write(part.data)
                total += _sum(part.data)
            return place

        _Pickler(rest := io.BytesIO(), put).dump(value)
        start, length = put(np.frombuffer(rest.getvalue(), np.uint8)), rest.tell()
        file.write(_END.pack(start, length, (total + start + length) % 2**64))
    _mapped.pop(str(path), None)


def _read(path: Path) -> Any:
    """Load an entry. Raise OSError unless it and those that it refers to are whole."""
    return _Unpickler(_opened(path), path.parent).load()


def _opened(path: Path) -> _Entry:
    if (entry := _mapped.get(str(path))) is not None:
        return entry
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size % _LINE != _END.size:
            raise FileNotFoundError(path)
        entry = _Entry(file.fileno(), 0, access=mmap.ACCESS_READ)
    start, length, entry.checksum = _END.unpack(entry[-_END.size :])
    entry.name, size = path.name, start + length + -length % _LINE + _END.size
    entry.address = np.frombuffer(entry, np.uint8).ctypes.data
    total = (_seed(path) + _sum(memoryview(entry)[:-8])) % 2**64
    if not length or size != len(entry) or total != entry.checksum:
        raise FileNotFoundError(path)
    system.release(entry, 0, size)  # Only what is read from now on counts as our memory.
    with suppress(OSError):
        os.utime(path)
    return _mapped.setdefault(str(path), entry)


def _seed(path: Path) -> int:
    """A checksum starts from the key, so that no entry passes for another."""
    return int(path.name[:16], 16)


def _sum(data: memoryview) -> int:
    """Add up the words. A hash would take most of the time of a start from the cache."""
    return int(np.frombuffer(data, np.uint64).sum())


def _release_memory() -> None:
    """Give the system back the memory that it took to make an entry or its key."""
    for entry in list(_mapped.values()):
        system.release(entry, 0, len(entry))
    if trim := system.c_function("malloc_trim"):
        trim(0)


def _evict(folder: Path) -> None:
    """Keep the folder within its limit."""
    entries = [(path.stat(), path) for path in folder.glob("[0-9a-f]" * 40)]
    room = MAX_BYTES
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        if (room := room - status.st_size) < 0:
            with suppress(PermissionError):  # Windows keeps a file that is mapped.
                path.unlink()
                path.with_suffix(".lock").unlink(missing_ok=True)
