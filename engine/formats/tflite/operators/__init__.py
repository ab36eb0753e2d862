"""The translation of each TFLite operator. Importing this fills `TRANSLATIONS`."""

from voxloom.engine.formats.tflite.operators import arithmetic, movement, networks
from voxloom.engine.formats.tflite.translation import TRANSLATIONS

__all__ = ["TRANSLATIONS", "arithmetic", "movement", "networks"]
