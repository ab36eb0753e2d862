"""The models of utterance stages, by the `type` that a manifest gives them."""

from voxloom.stream.utterances.base import UtteranceSettings
from voxloom.stream.utterances.smart_turn import SmartTurn
from voxloom.stream.utterances.whisper import Whisper

UTTERANCE_MODELS: dict[str, type[UtteranceSettings]] = {"smart-turn": SmartTurn, "whisper": Whisper}
