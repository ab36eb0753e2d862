"""The exceptions and warnings of pipelines and streams."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_collected = ContextVar[list[str] | None]("collected", default=None)


class ManifestError(ValueError):
    """A manifest cannot be used. The message names the file, the key and the likely fix."""


class AudioError(ValueError):
    """Audio cannot be read or used. The message names its source and the cause."""


class WeightsError(OSError):
    """A model's files cannot be fetched. The message says where to put them by hand."""


class StreamError(RuntimeError):
    """A hub refuses a request. `code` is a fixed word, such as "full", for programs to test."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code

    def __str__(self) -> str:
        return str(self.args[1])


def warn(text: str) -> None:
    if (texts := _collected.get()) is None:
        warnings.warn(text, stacklevel=3)
    else:
        texts.append(text)


@contextmanager
def collecting(texts: list[str]) -> Iterator[None]:
    """Keep this thread's warnings, which `warnings.catch_warnings` cannot tell from others'."""
    token = _collected.set(texts)
    try:
        yield
    finally:
        _collected.reset(token)
