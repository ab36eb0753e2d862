"""Reading the weights of a Transformers checkpoint, without PyTorch."""

import io
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes  # It also teaches NumPy bfloat16, for safetensors.
import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream import extras

Readers = dict[str, Callable[[], Array]]

_STORAGES = {"Float": np.float32, "Half": np.float16, "BFloat16": ml_dtypes.bfloat16}


class Tensors:
    """The tensors of some shards, each of which is read when it is asked for.

    All that is wrong with them raises ValueError.
    """

    def __init__(self, shards: Sequence[Path]) -> None:
        with extras.needing("whisper"):
            import safetensors
        self._readers: Readers = {}
        for path in shards:
            try:
                if path.suffix == ".safetensors":
                    shard: Any = safetensors.safe_open(path, "numpy")
                    own: Readers = {x: partial(shard.get_tensor, x) for x in shard.keys()}  # noqa: SIM118
                else:
                    own = _Unpickler(zipfile.ZipFile(path)).load()
                self._readers |= {name.removeprefix("model."): x for name, x in own.items()}
            except Exception as error:  # A damaged pickle can raise anything.
                raise ValueError(f"cannot read {path.name}: {error}") from None

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    def __getitem__(self, name: str) -> Array:
        if name not in self:
            raise ValueError(f"its weights lack {name}")
        try:
            tensor = np.asarray(self._readers[name]())
        except Exception as error:
            raise ValueError(f"cannot read {name}: {error}") from None
        if tensor.dtype not in _STORAGES.values():
            raise ValueError(f"{name} is {tensor.dtype}: give a checkpoint that is not quantised")
        if not np.isfinite(tensor).all():
            raise ValueError(f"{name} holds values that are not finite")
        return tensor if tensor.dtype == np.float16 else tensor.astype(np.float32)


class _Unpickler(pickle.Unpickler):
    """Reads what `torch.save` writes of a state dict. It imports nothing that a file names."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        [name] = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        super().__init__(io.BytesIO(archive.read(name)))
        self._archive, self._folder = archive, name.removesuffix(".pkl")

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: lambda: self._tensor(*arguments[:4])
        if module == "torch" and (kind := name.removesuffix("Storage")) in _STORAGES:
            return kind
        raise pickle.UnpicklingError(f"it holds a {module}.{name}, which is no tensor of floats")

    def persistent_load(self, stored: Any) -> Any:
        _, kind, key, *_ = stored
        return kind, key

    def _tensor(
        self, storage: tuple[str, str], offset: int, shape: Sequence[int], steps: Sequence[int]
    ) -> Array:
        kind, key = storage
        content, dtype = self._archive.read(f"{self._folder}/{key}"), np.dtype(_STORAGES[kind])
        strides = [step * dtype.itemsize for step in steps]
        tensor = np.ndarray(shape, dtype, content, offset * dtype.itemsize, strides)
        if tensor.nbytes > len(content):
            raise ValueError("it is larger than its storage")
        return tensor.copy()
