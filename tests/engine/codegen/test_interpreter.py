import importlib
from types import SimpleNamespace

import pytest

from voxloom.engine import ModelError, codegen
from voxloom.engine.codegen import python


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("sys.implementation.name", "pypy", "under pypy 3.*needs CPython"),
        ("sys.byteorder", "big", "little-endian"),
        ("sys._is_gil_enabled", lambda: False, "set PYTHON_GIL=1"),
        ("ctypes.pythonapi", SimpleNamespace(), "C API"),
        (f"{python.__name__}._HEADER", object.__basicsize__ + 8, "laid out in a new way"),
        (f"{python.__name__}._ARRAY", SimpleNamespace(size=4096), "laid out in a new way"),
    ],
)
def test_an_interpreter_that_cannot_be_served_is_refused(monkeypatch, name, value, cause):
    importlib.reload(codegen)
    monkeypatch.setattr(name, value, raising=False)
    with pytest.raises(ModelError, match=cause):
        importlib.reload(codegen)
