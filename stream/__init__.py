"""Audio, time and streams."""

import importlib
from typing import TYPE_CHECKING

from voxloom.stream.errors import AudioError, ManifestError, StreamError, WeightsError
from voxloom.stream.pipeline import Pipeline
from voxloom.stream.results import Alternative, Batch, Event, Result, Word
from voxloom.stream.runtime.hub import Hub, Stream
from voxloom.stream.runtime.interface import HubLike, StreamLike
from voxloom.stream.utterances.base import Utterance

if TYPE_CHECKING:
    from voxloom.stream.net.client.asynchronous import AsyncClient
    from voxloom.stream.net.client.blocking import Client

    _ALIKE: tuple[type[HubLike], ...] = Hub, Client  # for the type checker to prove
else:

    def __getattr__(name):
        """The clients are imported on first use, so that local work never loads ZeroMQ."""
        if module := {"AsyncClient": "asynchronous", "Client": "blocking"}.get(name):
            return getattr(importlib.import_module(f"{__name__}.net.client.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "Alternative",
    "AsyncClient",
    "AudioError",
    "Batch",
    "Client",
    "Event",
    "Hub",
    "HubLike",
    "ManifestError",
    "Pipeline",
    "Result",
    "Stream",
    "StreamError",
    "StreamLike",
    "Utterance",
    "WeightsError",
    "Word",
]
