"""A far end, through hubs, files and snapshots, and the search for its echo's delay."""

import numpy as np
import pytest
import soundfile
from scipy.signal import fftconvolve, resample_poly

from support import data, echo
from support.commands import run
from support.echo import RATE, echoed, late
from support.pipelines import TINY, assert_same, tiny
from voxloom.stream import AudioError, ManifestError, Pipeline, StreamError
from voxloom.stream.audio.encodings import ENCODINGS, encode
from voxloom.stream.results import joined

pytestmark = pytest.mark.filterwarnings("ignore:.*keeps the band")

MICROPHONE, FAR_END = echoed(1.5, 1700)


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return echo.write(tmp_path_factory.mktemp("echo"))


@pytest.fixture(scope="module")
def pipeline(manifest):
    return Pipeline.load(manifest)


@pytest.fixture(scope="module")
def subtracting(tmp_path_factory):
    return echo.subtracting(tmp_path_factory.mktemp("subtracting"))


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("rate", [RATE, 11025])
def test_no_chunking_snapshot_or_way_of_feeding_changes_a_bit(pipeline, rate, encoding):
    random, decode = np.random.default_rng(rate), ENCODINGS[encoding].decode
    near, far = (encode(x / np.float32(32768), encoding) for x in (MICROPHONE, FAR_END))
    width, at, parts = ENCODINGS[encoding].width, 0, []
    with pipeline.hub(3) as hub:
        call = hub.open("call", rate, encoding, far_end=True)
        hub.open("mono", rate, encoding)
        while at < len(near):
            end, way = at + int(random.choice([0, 1, 3, 160, 640, 1001])), random.integers(6)
            x, y = near[at:end], far[at:end]
            if way < 2 and not (at % width or end % width):
                call.feed(x if way else decode(x), far_end=decode(y))
            elif way == 2:
                hub.feed_many(["call"], x, far_end=y)
            elif way == 3:
                parts.append(call.run(x, far_end=y))
            else:
                call.feed(x, far_end=y)
            at = end
            if way == 4 and not at % width:
                snapshot = call.snapshot()
                parts.append(call.run(b""))
                call.abort()
                call = hub.open("call", snapshot=snapshot)
        assert call.offset == 2 * len(near)
        parts.append(call.finish())
    assert_same(joined(parts), pipeline.score(decode(near), rate, far_end=decode(far)))


def test_the_reference_backend_finds_the_same_delay(pipeline):
    ours, reference = (
        pipeline.score(MICROPHONE[:5000], RATE, far_end=FAR_END[:5000], backend=backend).audio
        for backend in ("native", "reference")
    )
    np.testing.assert_allclose(ours, reference, atol=1e-5)
    assert abs(ours * 32768 - (MICROPHONE - FAR_END)[:5000]).max() > 1000


def test_many_streams_each_find_their_own_delay(pipeline):
    near, far = np.stack([echoed(0.8, 100 * n, n) for n in range(40)], axis=1)
    with pipeline.hub(40) as hub:
        calls = [hub.open(id, RATE, far_end=True) for id in range(40)]
        for x, y in zip(np.split(near, 8, axis=1), np.split(far, 8, axis=1), strict=True):
            hub.feed_many(range(40), x, far_end=y)
        for n, call in list(enumerate(calls))[::13]:
            assert_same(call.finish(), pipeline.score(near[n], RATE, far_end=far[n]))


def test_a_far_end_that_is_left_out_is_silence_and_one_never_given_is_warned_of(subtracting):
    near, far = MICROPHONE[:2000], FAR_END[:2000]
    with subtracting.hub() as hub:
        call, mono = hub.open("call", far_end=True), hub.open("mono", want=["events", "audio"])
        both = hub.open("both", far_end="interleaved")
        call.feed(near[:1000], far_end=far[:1000])
        mono.feed(near[:1000])
        hub.feed_many(["call", "mono"], np.stack([near[1000:]] * 2))
        both.feed(np.column_stack([near, far])[:500])
        both.feed(np.column_stack([near, far])[500:].tobytes())
        call, mono, both = call.finish(), mono.finish(), both.finish()
    heard = near - np.pad(far[:1000], (0, 1000))
    for result, expected in (call, heard), (mono, near), (both, near - far):
        np.testing.assert_allclose(result.audio * 32768, expected, atol=0.01)
    assert call.events == both.events == []
    assert ["no far end" in event.text for event in mono.events] == [True]


def test_later_stages_hear_the_cleaned_audio(manifest, pipeline):
    result = Pipeline.load(f"{manifest}+{TINY}").score(MICROPHONE, RATE, far_end=FAR_END)
    cleaned = pipeline.score(MICROPHONE, RATE, far_end=FAR_END).audio
    assert result.scores.tobytes() == tiny().score(cleaned, RATE).scores.tobytes()


def test_a_compiled_pipeline_keeps_its_far_end(pipeline, tmp_path):
    pipeline.save(tmp_path / "echo.vlm")
    found, expected = (
        each.score(MICROPHONE, RATE, far_end=FAR_END)
        for each in (Pipeline.load(tmp_path / "echo.vlm"), pipeline)
    )
    assert_same(found, expected)


def test_mistakes_are_named_and_take_no_audio(manifest, pipeline):
    with pytest.raises(StreamError, match="no use for a far end"):
        tiny().hub().open("call", far_end=True)
    with pytest.raises(AudioError, match="no use for a far end"):
        tiny().score(MICROPHONE, RATE, far_end=FAR_END)
    with pytest.raises(ManifestError, match="takes a far end, so it must come first"):
        Pipeline.load(f"{TINY}+{manifest}")
    with pytest.raises(ManifestError, match="no far end to calibrate"):
        pipeline.quantize("int16", [(MICROPHONE, RATE)])
    with pipeline.hub(buffer_seconds=0.1) as hub:
        call, mono = hub.open("call", far_end=True), hub.open("mono")
        with pytest.raises(TypeError, match="goes to feed"):
            hub.open("other", far_end=FAR_END)
        with pytest.raises(StreamError, match="its stream has no far end"):
            hub.open("other", snapshot=mono.snapshot(), far_end=True)
        with pytest.raises(AudioError, match="not open with far_end=True"):
            mono.feed(MICROPHONE, far_end=FAR_END)
        with pytest.raises(AudioError, match="an Ogg file"):
            call.feed(bytes(20), far_end=b"OggS\0\2".ljust(20))
        with pytest.raises(AudioError, match="10 samples of the microphone and 9 of the far end"):
            call.feed(MICROPHONE[:10], far_end=FAR_END[:9])
        call.feed(bytes(1000))
        with pytest.raises(StreamError, match="audio waiting"):
            call.feed(bytes(1001), timeout=0)
        call.feed(bytes(3))
        assert (call.offset, mono.offset) == (2004, 0)
        assert "middle of a sample" in call.finish().events[-1].text


@pytest.mark.parametrize("extra", [-4000, 4000])
def test_a_far_ends_file_may_differ_in_rate_and_length(subtracting, tmp_path, extra):
    tone = np.sin(np.arange(2 * len(MICROPHONE) + extra) / 9) / 4
    soundfile.write(tmp_path / "far.wav", tone, 2 * RATE, "FLOAT")
    found = subtracting.score(MICROPHONE, RATE, far_end=tmp_path / "far.wav").audio
    played = np.pad(resample_poly(tone, 1, 2), (0, 2000))[: len(MICROPHONE)]
    assert np.percentile(abs(found - (MICROPHONE / 32768 - played)), 98) < 1e-3


def test_the_command_takes_a_far_end_from_a_file_or_a_channel(manifest, pipeline, tmp_path):
    near, far, both, out = (tmp_path / f"{x}.wav" for x in ("near", "far", "both", "out"))
    soundfile.write(near, MICROPHONE, RATE)
    soundfile.write(far, FAR_END, RATE)
    soundfile.write(both, np.column_stack([FAR_END, MICROPHONE]), RATE)
    expected = pipeline.score(near, far_end=far).audio
    options = "--model", manifest, "--audio", out
    for given in (
        (near, "--far-end", far),
        (both, "--far-end-channel", 0),
        (both, "--far-end-channel", 0, "--channel", 1),
        (near, "--far-end", both, "--far-end-channel", 0),
    ):
        assert "warning" not in run("score", *given, *options).stderr
        np.testing.assert_allclose(soundfile.read(out)[0], expected, atol=1 / 32768)
    assert "no far end" in run("score", near, *options).stderr
    for arguments, status, cause in (
        ((near, "--far-end", far, "--model", TINY), 2, "no use for a far end"),
        ((near, both, "--far-end", far, "--model", manifest), 2, "goes with one input"),
        ((near, "--far-end", far, "--model", manifest, "--audio", far), 2, "far.wav"),
        ((near, "--far-end", tmp_path / "none.wav", *options), 2, "none.wav"),
        ((near, "--far-end", manifest, *options), 1, "echo.toml"),
        ((near, "--far-end-channel", 0, *options), 1, "near.wav: it has only one channel"),
        ((both, "--far-end-channel", 1, "--channel", 1, *options), 2, "both"),
    ):
        assert cause in run("score", *arguments, status=status).stderr


@pytest.fixture(scope="module")
def leads(tmp_path_factory):
    """Gives, for each second, the milliseconds by which the lined-up far end precedes its echo."""
    showing = Pipeline.load(echo.write(tmp_path_factory.mktemp("showing"), 16000, keep=0.0))
    far_end, random = data.speech()[: 12 * 16000], np.random.default_rng(0)
    room = random.normal(0, 0.02, 2000) * np.exp(-np.arange(2000) / 500)
    heard = fftconvolve(far_end, np.append(0.5, room))[: len(far_end)]

    def measure(first, second, talk=0.0, gain=1.0, pause=slice(0)):
        """The echo's delay changes after six seconds. The far end is silent in the `pause`."""
        played, sound = far_end.copy(), heard.copy()
        played[pause] = sound[pause] = 0
        echoes = np.append(late(sound, first)[:96000], late(sound, second)[96000:])
        near = talk * data.speech()[-len(far_end) :] + random.normal(0, 3e-4, len(far_end))
        lined_up = -showing.score(gain * (echoes + near), 16000, far_end=gain * played).audio
        for end in range(16000, len(played) + 1, 16000):
            if (last := lined_up[end - 1000 : end]).any():
                shifts = [x for x in range(0, 8193, 128) if x <= end - 1000]
                errors = [abs(played[end - 1000 - x : end - x] - last / gain).max() for x in shifts]
                yield ((first if end <= 96000 else second) - shifts[np.argmin(errors)]) / 16

    return lambda *delays, **options: [*measure(*delays, **options)]


@pytest.mark.parametrize(("first", "second"), [(8000, 1777), (2001, 6403), (5000, 500)])
@pytest.mark.parametrize("options", [{}, {"talk": 0.5}, {"gain": 0.1}], ids=str)
def test_a_delay_is_found_and_followed(leads, first, second, options):
    found = leads(first, second, **options)
    assert all(10 <= lead <= 100 for lead in found[1:6] + found[8:]), found


def test_a_short_delay_is_left_alone_and_a_found_one_outlasts_a_silent_far_end(leads):
    assert {*leads(640, 640, talk=0.5)} == {40}
    found = leads(4000, 4000, talk=1, pause=slice(48000, 144000))
    assert all(10 <= lead <= 100 for lead in found[1:]), found
