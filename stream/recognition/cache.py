"""Arrays that are derived from a model's files once, and then mapped by every process."""

import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from voxloom.engine import storage
from voxloom.engine.graph.cells import Array


def kept(
    kind: str, files: Mapping[str, Path], make: Callable[[], dict[str, Array]]
) -> dict[str, Array]:
    key = repr([kind, *((name, storage.file_digest(path)) for name, path in files.items())])
    folder = storage.home() / "arrays" / hashlib.sha256(key.encode()).hexdigest()[:32]
    if not (folder / "done").exists():
        folder.mkdir(parents=True, exist_ok=True)
        for name, array in make().items():
            with storage.atomic_write(folder / f"{name}.npy") as file:
                np.save(file, array)
        (folder / "done").touch()
    return {path.stem: np.asarray(np.load(path, "r")) for path in folder.glob("*.npy")}
