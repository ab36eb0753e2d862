"""A denoiser on a stream at another rate: its limit on attenuation, and the band that it keeps."""

import math

import msgspec
import numpy as np
import pytest

from support.pipelines import assert_same, streamed
from support.stages import EVERYTHING, ON_SPEECH, TALK, listed, scene
from voxloom.stream import Pipeline, snapshots
from voxloom.stream.results import joined

pytestmark = pytest.mark.filterwarnings("ignore:.*the denoiser runs at")


def denoiser(**limit):
    frontend = {"type": "stft", "size": 64, "hop": 24, "splice": [0, 2]}
    return Pipeline.from_settings({"frontend": frontend, "decoder": {"type": "audio", **limit}})


def noise(rate):
    return np.random.default_rng(rate).uniform(-1, 1, rate // 4).astype(np.float32)


def warned(result):
    return [event.text for event in result.events if event.type == "warning"]


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("rate", [8000, 44100, 48000, 44101])
def test_the_limit_mixes_in_the_whole_band_of_the_input(rate, backend):
    def audio(**limit):
        return denoiser(**limit).score(noise(rate), rate, backend=backend).audio

    np.testing.assert_array_equal(audio(attenuation_limit_db=0), noise(rate))
    np.testing.assert_array_equal(audio(attenuation_limit_db=math.inf), audio())
    mixed = 0.9 * audio() + 0.1 * noise(rate)
    np.testing.assert_allclose(audio(attenuation_limit_db=20), mixed, atol=1e-6)


def test_the_band_is_stated_where_the_input_has_more():
    (told,) = warned(denoiser().score(noise(48000), 48000))
    assert "keeps the band up to 8 kHz, and what the input has above that is removed" in told
    (told,) = warned(denoiser(attenuation_limit_db=12).score(noise(44100), 44100))
    assert told.endswith("is 12 dB quieter")
    assert not warned(denoiser(attenuation_limit_db=0).score(noise(48000), 48000))
    assert not any(warned(denoiser().score(noise(rate), rate)) for rate in (8000, 16000))
    with denoiser(attenuation_limit_db=12).hub() as hub:
        for options in {"want": "events"}, {"settings": {"attenuation_limit_db": 0}}:
            assert not warned(streamed(hub, noise(48000), [960], rate=48000, **options))


@pytest.mark.parametrize("stages", [["filter"], ["filter", "vad"], ["vad", ("filter", ON_SPEECH)]])
def test_any_chunks_and_snapshots_give_the_same_audio_and_one_warning(tmp_path, stages):
    pipeline, audio = listed(tmp_path, *stages), scene(48000, *TALK)
    want = EVERYTHING if len(stages) > 1 else None
    with pipeline.hub() as hub:
        expected = streamed(hub, audio, [len(audio)], rate=48000, want=want)
        stream, results = hub.open("a", 48000, want=want), []
        for part in np.split(audio, [0, 1, 50, 30_000, 30_001, 77_777]):
            results.append(stream.run(part))
            saved = stream.snapshot()
            stream.abort()
            stream = hub.open("a", snapshot=saved, want=want)
        assert_same(joined([*results, stream.finish()]), expected)
    assert len(warned(expected)) == 1


def test_a_limit_that_is_set_in_mid_stream_holds_from_the_next_sample():
    audio = noise(48000)
    with denoiser(attenuation_limit_db=math.inf).hub() as hub:
        stream = hub.open("a", 48000)
        stream.feed(audio[:5000])
        stream.configure({"attenuation_limit_db": 0})
        stream.feed(audio[5000:])
        made = stream.finish().audio
    np.testing.assert_array_equal(made[:5000], denoiser().score(audio, 48000).audio[:5000])
    np.testing.assert_array_equal(made[5000:], audio[5000:])


def test_a_snapshot_with_no_dry_signal_goes_on():
    audio = noise(48000)
    with denoiser(attenuation_limit_db=0).hub() as hub:
        stream = hub.open("a", 48000)
        given = len(stream.run(audio[:5000]).audio)
        saved = msgspec.structs.replace(snapshots.decode(stream.snapshot()), dry=b"")
        stream = hub.open("b", snapshot=snapshots.encode(saved))
        stream.feed(audio[5000:])
        np.testing.assert_array_equal(stream.finish().audio[5000 - given :], audio[5000:])
