"""Recurrent networks, compiled for this CPU and run over many slots."""

from voxloom.engine.errors import BusyError, ModelError
from voxloom.engine.formats.custom import register_layer
from voxloom.engine.model import Model, load
from voxloom.engine.runtime.engine import Engine

__all__ = ["BusyError", "Engine", "Model", "ModelError", "load", "register_layer"]
