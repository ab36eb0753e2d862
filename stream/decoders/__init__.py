"""Decoders, by the `type` that a manifest gives them."""

from voxloom.stream.decoders.base import Audio, Scores, Settings
from voxloom.stream.decoders.ctc import CtcBeam
from voxloom.stream.decoders.keywords import Keywords
from voxloom.stream.decoders.labels import Ctc, Labels
from voxloom.stream.decoders.speech import Speech
from voxloom.stream.decoders.transducer import Transducer

DECODERS: dict[str, type[Settings]] = {
    "scores": Scores,
    "speech": Speech,
    "keywords": Keywords,
    "ctc": Ctc,
    "ctc-beam": CtcBeam,
    "transducer": Transducer,
    "labels": Labels,
    "audio": Audio,
}
