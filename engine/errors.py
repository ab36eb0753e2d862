"""The engine raises these exceptions."""

from collections.abc import Iterator
from contextlib import contextmanager


class ModelError(ValueError):
    """A model cannot be read or run. The message names the file, the node and the cause."""


class BusyError(RuntimeError):
    """Another call is using one of the slots asked for."""


@contextmanager
def blame(place: object) -> Iterator[None]:
    """Say in which file, or in which part of it, a fault lies."""
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{place}: {error}") from error.__cause__
    except MemoryError:
        raise ModelError(f"{place}: the model is too large for this machine's memory") from None
    except OSError as error:
        raise ModelError(f"{place}: {error.strerror or error}") from None
