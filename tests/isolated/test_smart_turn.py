"""Against Pipecat's own Smart Turn analyzer."""

import numpy as np
import soundfile
from pipecat.audio.turn.smart_turn.local_smart_turn_v3 import LocalSmartTurnAnalyzerV3

from support.data import shared
from support.pipelines import place_weights
from voxloom.stream import catalogue
from voxloom.stream.utterances.base import Utterance


def test_its_scores_are_pipecats_for_whole_sentences_and_for_halves():
    place_weights("smart-turn")
    manifest = catalogue.manifest_of("smart-turn")
    settings = manifest.recipes[16000].decoder
    model = settings.load(manifest.locate, 1)
    peer = LocalSmartTurnAnalyzerV3(smart_turn_model_path=str(manifest.locate(settings.path)))
    paths = sorted(shared("audio/librispeech").glob("*.flac"))
    whole = [soundfile.read(path, dtype="float32")[0] for path in paths]
    clips = [*whole, *(clip[: len(clip) // 2] for clip in whole)]
    ours = [model(Utterance(clip, 16000), settings)[0].score for clip in clips]
    theirs = [peer._predict_endpoint(clip)["probability"] for clip in clips]
    assert min(theirs) < 0.1 < 0.9 < max(theirs)
    print(f"the largest difference is {np.abs(np.subtract(ours, theirs)).max():.2g}")
    np.testing.assert_allclose(ours, theirs, atol=0.02, rtol=0)
