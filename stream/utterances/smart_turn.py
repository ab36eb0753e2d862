"""Smart Turn, which hears from the end of a turn's audio whether the speaker has finished."""

from pathlib import Path

import numpy as np

from voxloom.engine import ModelError
from voxloom.stream import extras
from voxloom.stream.decoders.base import Layout
from voxloom.stream.results import Event
from voxloom.stream.utterances import log_mel
from voxloom.stream.utterances.base import Locate, TurnSettings, Utterance, UtteranceModel

_BANDS = 80


class SmartTurn(TurnSettings, frozen=True, kw_only=True):
    fixed = ("path",)

    path: str  # of its ONNX file

    def files(self, locate: Locate) -> list[Path]:
        return [locate(self.path)]

    def check(self, layout: Layout) -> None:
        log_mel.check_rate(layout.rate)

    def load(self, locate: Locate, threads: int) -> UtteranceModel:
        """It takes one thread, and so has no pool that spins beside live audio."""
        with extras.needing("turns"):
            import onnxruntime
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4  # Its errors are raised too.
        path, samples = locate(self.path), round(self.context_s * log_mel.RATE)

        def judge(utterance: Utterance, settings: object) -> list[Event]:
            audio = utterance.audio[-samples:]
            audio = np.pad(audio, (samples - len(audio), 0))
            audio = (audio - audio.mean()) / np.sqrt(audio.var() + 1e-7)
            features = log_mel.features(audio, _BANDS)[None]
            score = session.run(None, {"input_features": features})[0].item()
            return [Event("turn_end", utterance.duration, score=score)]

        try:
            session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
            judge(Utterance(np.zeros(0, np.float32), log_mel.RATE), self)
        except Exception as error:  # Its errors share no narrower base.
            cause = " ".join(str(error).split())
            raise ModelError(f"{path}: it does not run as Smart Turn 3: {cause}") from None
        return judge
