"""The models of utterance stages, by the `type` that a manifest gives them."""

from voxloom.stream.utterances.base import UtteranceSettings

UTTERANCE_MODELS: dict[str, type[UtteranceSettings]] = {}
