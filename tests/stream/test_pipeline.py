import tracemalloc

import numpy as np
import onnx.parser
import pytest
import soundfile

from support import data
from support.pipelines import TINY, assert_same, bursts, from_catalogue, streamed, tiny
from voxloom.stream import AudioError, Pipeline
from voxloom.stream.audio.given import BULK


def si_sdr(estimate, clean):
    target = clean * (estimate @ clean) / (clean @ clean)
    return 10 * np.log10(np.sum(target**2) / np.sum((estimate - target) ** 2))


def pair(name):
    paths = (data.shared(f"audio/noisy/{kind}/{name}.wav") for kind in ("noisy", "clean"))
    return [soundfile.read(path, dtype="float32")[0] for path in paths]


def session(path):
    return data.package("onnxruntime").InferenceSession(path)


@pytest.mark.parametrize(("rate", "hop", "lead"), [(16000, 512, 64), (8000, 256, 32)])
def test_silero_equals_onnx_runtime(rate, hop, lead):
    clip = data.speech()[: 100_001 : 16000 // rate]
    padded, peer = np.pad(clip, (lead, hop)), session(data.silero())
    state, expected = np.zeros((2, 1, 128), np.float32), []
    for at in range(0, len(clip), hop):
        inputs = {"input": padded[None, at : at + lead + hop], "state": state, "sr": np.array(rate)}
        score, state = peer.run(None, inputs)
        expected.append(score[0])
    pipeline = from_catalogue("silero-vad")
    np.testing.assert_allclose(pipeline.score(clip, rate).scores, expected, atol=1e-4)
    assert (pipeline.rates, pipeline.latency, pipeline.makes_audio) == ((8000, 16000), 0.032, False)


def test_firered_equals_its_whole_sequence_model_on_kaldis_features():
    fbank, kaldi = data.package("kaldi_native_fbank"), data.package("kaldi_native_io")
    clip, options = data.speech()[:100_000], fbank.FbankOptions()
    options.frame_opts.dither, options.mel_opts.num_bins = 0, 80
    online = fbank.OnlineFbank(options)
    online.accept_waveform(16000, clip * 32768)
    features = np.array([online.get_frame(i) for i in range(online.num_frames_ready)])
    sums = kaldi.DoubleMatrix.read(str(data.shared("models/firered/cmvn.ark"))).numpy().copy()
    mean, square = sums[:, :-1] / sums[0, -1]
    inputs = {"feat": ((features - mean) / np.sqrt(square - mean**2))[None].astype(np.float32)}
    expected = session(data.shared("models/firered/fireredvad_stream_vad.onnx")).run(None, inputs)
    result = from_catalogue("firered-vad").score(clip, 16000)
    np.testing.assert_allclose(result.scores, expected[0][0], atol=1e-4)


@pytest.mark.parametrize(
    ("model", "name", "expected"),
    [
        ("dtln", "0119", 13.5),
        ("dtln", "0174", 3.5),
        ("gtcrn", "0119", 11.8),
        ("gtcrn", "0174", -3.0),
    ],
)
def test_denoisers_reach_their_si_sdr(model, name, expected):
    noisy, clean = pair(name)
    audio = from_catalogue(model).score(noisy, 16000).audio
    assert si_sdr(audio, clean) == pytest.approx(expected, abs=0.1)


def test_nsnet2_needs_only_a_manifest():
    frontend = {"type": "stft", "size": 320, "hop": 160, "window": "sqrt-hann"}
    network = {"path": str(data.nsnet2()), "time": {"input": 1}, "gives": "mask"}
    table = {"frontend": frontend | {"output": "log10-power"}, "network": network}
    noisy = pair("0119")[0][:32000]
    result = Pipeline.from_settings(table | {"decoder": {"type": "audio"}}).score(noisy, 16000)

    window = np.sin(np.pi * np.arange(320) / 320)
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(noisy, 160), 320)[::160]
    spectra = np.fft.rfft(frames * window)
    powers = np.log10(np.maximum(abs(spectra) ** 2, 1e-12)).astype(np.float32)
    gains = session(data.nsnet2()).run(None, {"input": powers[None]})[0][0]
    blocks = np.fft.irfft(spectra * gains) * window
    np.testing.assert_allclose(
        result.audio, (blocks[:-1, 160:] + blocks[1:, :160]).ravel(), atol=1e-4
    )


def test_a_denoiser_is_the_same_live_and_at_another_rate():
    pipeline, noisy = from_catalogue("dtln"), pair("0119")[0][:9001]
    with pipeline.hub(2) as hub:
        for rate in 8000, 16000, 44100:
            expected = pipeline.score(noisy, rate)
            assert expected.audio.shape == noisy.shape
            assert_same(streamed(hub, noisy, [1, 160, 720], rate=rate), expected)


@pytest.mark.parametrize(
    "frontend",
    [
        {"type": "stft", "size": 64},
        {"type": "stft", "size": 50, "hop": 20, "fft_size": 64, "center": True, "edge": "reflect"},
        {"type": "stft", "size": 64, "hop": 32, "window": "sqrt-hann", "splice": [1, 3]},
        {"type": "window", "size": 40, "scale": 32768},
    ],
)
def test_audio_is_aligned_with_its_input_and_as_long(frontend):
    pipeline = Pipeline.from_settings({"frontend": frontend, "decoder": {"type": "audio"}})
    for length in 0, 1, 39, 40, 41, 1001:
        clip = np.random.default_rng(length).uniform(-1, 1, length)
        np.testing.assert_allclose(pipeline.score(clip, 16000).audio, clip, atol=1e-5)
        for rate in 8000, 44100:
            assert pipeline.score(clip, rate).audio.shape == (length,)
    for rate in 8000, 44100, 48000:
        tone = np.sin(2 * np.pi * 440 * np.arange(rate // 4) / rate) * np.hanning(rate // 4)
        np.testing.assert_allclose(pipeline.score(tone, rate).audio, tone, atol=1e-4)


def network(folder, ports, body, **settings):
    header = '<ir_version: 8, opset_import: ["" : 13]>'
    onnx.save(onnx.parser.parse_model(f"{header} network {ports} {body}"), folder / "network.onnx")
    return {"path": folder / "network.onnx", **settings}


def test_a_complex_mask_that_looks_ahead_meets_its_own_frame(tmp_path):
    """The mask is the frame's own spectrum, through a convolution over three frames."""
    ports = "(float[1, 1, T, 18] x) => (float[1, 1, T, 18] y)"
    body = "<float[1, 1, 3, 1] w = {0, 1, 0}> { y = Conv <pads = [1, 0, 1, 0]> (x, w) }"
    frontend = {"type": "stft", "size": 16, "hop": 16, "window": "rectangular", "output": "complex"}
    table = {
        "frontend": frontend,
        "network": network(tmp_path, ports, body, time={"x": 2}, gives="mask"),
        "decoder": {"type": "audio"},
    }
    pipeline, clip = Pipeline.from_settings(table), np.random.default_rng(0).uniform(-1, 1, (9, 16))
    expected = np.fft.irfft(np.fft.rfft(clip) ** 2).ravel()
    np.testing.assert_allclose(pipeline.score(clip.ravel(), 16000).audio, expected, atol=1e-4)
    assert pipeline.latency == 32 / 16000


def test_a_networks_own_delay_is_taken_out(tmp_path):
    ports = "(float[24] x) => (float[16] y)"
    body = "<int64[1] first = {3}, int64[1] last = {19}> { y = Slice(x, first, last) }"
    table = {
        "frontend": {"type": "window", "size": 24, "hop": 16, "lead": 8},
        "network": network(tmp_path, ports, body, gives="samples"),
        "decoder": {"type": "audio", "delay": 5},
    }
    clip = np.linspace(-1, 1, 94, dtype=np.float32)
    np.testing.assert_array_equal(Pipeline.from_settings(table).score(clip, 16000).audio, clip)


def test_look_ahead_is_in_the_latency_and_is_flushed():
    frontend = {"type": "window", "size": 160, "splice": [0, 3]}
    pipeline = Pipeline.from_settings({"frontend": frontend})
    assert pipeline.latency == 0.04
    with pipeline.hub(1) as hub:
        stream = hub.open("a")
        stream.feed(np.ones(639))
        assert hub.poll() == {}
        stream.feed(np.ones(1))
        assert len(hub.poll()["a"].scores) == 1
        assert len(stream.finish().scores) == 3


def test_event_times_are_on_the_inputs_clock():
    for rate in 8000, 22050, 48000:
        time = np.arange(3 * rate) / rate
        events = tiny().score(np.sin(2 * np.pi * 440 * time) * (abs(time - 1.5) < 0.5), rate).events
        assert (events[1].start, events[1].end) == (0.97, 2.12)


def test_files_channels_and_wrong_calls(tmp_path):
    clip = bursts(1)
    stereo, path = np.stack([clip * 0, clip], axis=1), tmp_path / "stereo.wav"
    soundfile.write(path, stereo, 8000)
    assert_same(tiny().score(path, channel=1), tiny().score(clip, 8000))
    assert_same(tiny().score(str(path)), tiny().score(stereo, 8000))
    assert tiny().score(clip[:0], 8000).scores.shape == (0, 1)
    with pytest.raises(TypeError, match="rate="):
        tiny().score(clip)
    for audio, rate in (stereo[None], 8000), (clip.astype(int), 8000), (clip, 8), (path, 16000):
        with pytest.raises(AudioError):
            tiny().score(audio, rate)


def test_score_works_in_constant_memory():
    def peak(clip):
        tracemalloc.start()
        kept = tiny().score(clip, 8000).scores.nbytes
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most - 2 * kept

    tiny().stage_at(8000).model.frame_groups.build()  # as it would in the longer run alone
    assert peak(np.zeros(10 * BULK, np.int16)) < 1.1 * peak(np.zeros(2 * BULK, np.int16))


def test_reset_when_quiet_restarts_the_network_on_audio_time():
    hum = np.full(8000, 0.02)
    plain = tiny().score(hum, 8000).scores[:, 0]
    assert (np.diff(plain) >= 0).all()  # it is off by default
    pipeline = Pipeline.load(TINY, {"reset_when_quiet.seconds": 0.2})
    result = pipeline.score(hum, 8000)
    assert np.flatnonzero(np.diff(result.scores[:, 0]) < 0).tolist() == [19, 39, 59, 79]
    with pipeline.hub(1) as hub:
        assert_same(streamed(hub, hum, [77]), result)
    assert_same(pipeline.score(hum * 20, 8000), tiny().score(hum * 20, 8000))
