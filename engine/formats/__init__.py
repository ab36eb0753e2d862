"""Model files. Each format has one importer, which knows only the builder and the layers."""

from voxloom.engine.model import Model


def load(path: str) -> Model:
    raise NotImplementedError
