"""Audio, time and streams."""

from voxloom.stream.errors import AudioError, ManifestError, StreamError, WeightsError
from voxloom.stream.hub import Hub, Stream
from voxloom.stream.pipeline import Pipeline
from voxloom.stream.results import Event, Result

__all__ = [
    "AudioError",
    "Event",
    "Hub",
    "ManifestError",
    "Pipeline",
    "Result",
    "Stream",
    "StreamError",
    "WeightsError",
]
