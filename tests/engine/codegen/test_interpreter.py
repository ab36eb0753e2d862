import importlib
import struct
from types import SimpleNamespace

import pytest

from voxloom.engine import ModelError, codegen
from voxloom.engine.codegen import interpreter


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("sys.implementation.name", "pypy", "under pypy 3.*needs CPython"),
        ("sys.byteorder", "big", "little-endian"),
        ("sys._is_gil_enabled", lambda: False, "set PYTHON_GIL=1"),
        ("ctypes.pythonapi", SimpleNamespace(), "C API"),
        (f"{interpreter.__name__}._ARRAY", struct.Struct("8xPiPP"), "laid out in a new way"),
        (f"{interpreter.__name__}._ARRAY", struct.Struct("PiPP4096x"), "laid out in a new way"),
    ],
)
def test_an_interpreter_that_cannot_be_served_is_refused(monkeypatch, name, value, cause):
    importlib.reload(codegen)
    monkeypatch.setattr(name, value, raising=False)
    with pytest.raises(ModelError, match=cause):
        importlib.reload(codegen)
