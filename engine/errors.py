"""The engine's exceptions."""


class ModelError(ValueError):
    """A model cannot be read or run. The message names the file, the node and the cause."""


class BusyError(RuntimeError):
    """Another call is using one of the slots asked for."""
