"""The `silero_vad` package's own code, with NumPy standing in for PyTorch.

Round ONNX Runtime it uses tensors only to hold samples, and arrays do that more quickly.
"""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np


class Tensor(np.ndarray[Any, Any]):
    def __new__(cls, values: object) -> "Tensor":
        return np.asarray(values, np.float32).view(cls)

    def dim(self) -> int:
        return self.ndim

    def unsqueeze(self, axis: int) -> Any:
        return self[(slice(None),) * axis + (None,)]

    def numpy(self) -> Any:
        return np.asarray(self)

    float = cpu = np.ndarray.copy


def _pad(x: Tensor, widths: tuple[int, int], *mode: str, **value: float) -> Tensor:
    return Tensor(np.pad(x, [(0, 0)] * (x.ndim - 1) + [widths]))


def original(folder: Path) -> SimpleNamespace:
    """The functions and classes of the package in this folder."""
    torch = SimpleNamespace(
        Tensor=Tensor,
        from_numpy=Tensor,
        device=str,
        is_tensor=lambda x: isinstance(x, Tensor),
        zeros=lambda *shape: Tensor(np.zeros(np.hstack(shape))),
        cat=lambda parts, dim=0: Tensor(np.concatenate(parts, dim)),
        no_grad=lambda: lambda function: function,
        nn=SimpleNamespace(functional=SimpleNamespace(pad=_pad)),
    )
    with mock.patch.dict(sys.modules, torch=torch):
        return SimpleNamespace(**runpy.run_path(str(folder / "utils_vad.py")))
