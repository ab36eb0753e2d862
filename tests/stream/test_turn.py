"""The compiled turn against plain NumPy, for every encoding, rate, framing and chunking."""

import subprocess
import sys

import numpy as np
import pytest

from support.data import ROOT
from support.pipelines import TINY, assert_same, tiny_table
from support.turns import NATIVE, echoing, noise, passing, run_at_random
from voxloom.engine.codegen import jit, turn
from voxloom.engine.codegen.target import Target
from voxloom.stream import Pipeline
from voxloom.stream.audio.encodings import ENCODINGS
from voxloom.stream.audio.resample import Resampler
from voxloom.stream.frontends import FRONT_ENDS
from voxloom.stream.runtime.slots import Slots

PADDING = {"zero": "constant", "mirror": "symmetric", "reflect": "reflect"}
RATES = 1000, 1234, 7999, NATIVE, 11025, 16000, 22050, 44100, 44101, 48000, 192000, 768000
BACKENDS = "native", "reference"
STFT = {"type": "stft", "size": 64, "hop": 24}


def slots_for(stage, count, backend="native", threads=1):
    return Slots(lambda _: stage, count, threads, backend)


def resampled(samples, source, target):
    if source == target:
        return samples
    one = np.zeros(1, int)
    return Resampler(source, target).push(one, samples, one + len(samples), one == 0)[0]


def clips_at(random, rates, longest):
    kinds = zip(rates, random.choice(list(ENCODINGS), len(rates)).tolist(), strict=True)
    return [(rate, name, noise(random, name, random.integers(longest))) for rate, name in kinds]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("edge", PADDING)
def test_frames_are_slices_of_the_padded_stream(edge, backend):
    random = np.random.default_rng(1)
    for _ in range(60):
        size, hop = int(random.choice([1, 2, 5, 13])), int(random.integers(1, 16))
        lead, clips = int(random.integers(size)), clips_at(random, [NATIVE] * 6, 60)
        slots = slots_for(echoing(size, hop, lead, edge), 6, backend)
        for (_, name, data), result in zip(clips, run_at_random(random, slots, clips), strict=True):
            clip = ENCODINGS[name].decode(data)
            whole = max((len(clip) + lead - size) // hop + 1, 0) if len(clip) else 0
            begins = np.arange(max(-(-len(clip) // hop), whole)) * hop - lead
            padded = np.pad(clip, 40, PADDING[edge]) if len(clip) else clip
            frames = np.reshape([padded[40 + at :][:size] for at in begins], (-1, size))
            np.testing.assert_array_equal(result.scores[:, :-1], frames)
            np.testing.assert_array_equal(
                result.scores[:, -1], np.clip(len(clip) - begins, 0, size)
            )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("seed", range(3))
def test_audio_at_any_rate_goes_in_and_comes_back_as_numpy_has_it(seed, backend):
    random = np.random.default_rng(seed)
    clips, stage = clips_at(random, RATES, 3000), passing(13, lead=5 * seed)
    results = run_at_random(random, slots_for(stage, len(clips), backend), clips)
    for (rate, name, data), result in zip(clips, results, strict=True):
        clip = ENCODINGS[name].decode(data)
        expected = resampled(resampled(clip, rate, NATIVE), NATIVE, rate)[: len(clip)]
        np.testing.assert_allclose(result.audio, expected, atol=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_far_end_is_framed_like_a_stream_of_its_own_and_a_missing_one_is_silent(backend):
    random = np.random.default_rng(3)
    clips, channels = [], []
    for rate, name, near in clips_at(random, [NATIVE, NATIVE, 1234, 16000, 44101] * 4, 900):
        kind, has_far_end = f"u{ENCODINGS[name].width}", len(clips) % 3 > 0
        far = noise(random, name, len(near) // ENCODINGS[name].width)
        both = np.stack([np.frombuffer(x, kind) for x in (near, far)], axis=1).tobytes()
        clips.append((rate, name, both if has_far_end else near, has_far_end))
        channels += (rate, name, near), (rate, name, far)
    found = run_at_random(random, slots_for(echoing(13, 5, 4, channels=2), 20, backend), clips)
    apart = run_at_random(random, slots_for(echoing(13, 5, 4), 40, backend), channels)
    for clip, result, near, far in zip(clips, found, apart[::2], apart[1::2], strict=True):
        np.testing.assert_array_equal(result.scores[:, ::2], near.scores)
        np.testing.assert_array_equal(result.scores[:, 1::2], far.scores[:, :-1] * clip[3])


@pytest.mark.parametrize("stage", [lambda: passing(13), lambda: echoing(13, 5, 4, "reflect")])
def test_neither_chunking_nor_neighbours_nor_threads_change_a_bit(stage):
    random = np.random.default_rng(7)
    clips = clips_at(random, RATES * 7, 2000)
    first, *others = (
        run_at_random(random, slots_for(stage(), len(clips), threads=n), clips) for n in (1, 1, 3)
    )
    for other in others:
        for result, expected in zip(other, first, strict=True):
            assert_same(result, expected)


TABLES = {kind: {"frontend": {"type": kind}} for kind in FRONT_ENDS} | {
    "window": tiny_table(),
    "stft": {"frontend": STFT | {"splice": [0, 2]}, "decoder": {"type": "audio"}},
    "look-ahead": {"frontend": STFT | {"center": True, "edge": "reflect", "deltas": 1, "stack": 3}},
    "mel": {"frontend": STFT | {"type": "mel", "bins": 8}},
    "mirrored": {"frontend": {"type": "kaldi-fbank", "snip_edges": False}},
}


@pytest.mark.parametrize("name", TABLES)
def test_every_front_end_agrees_with_the_reference(name):
    pipeline = Pipeline.from_settings({"rates": [NATIVE]} | TABLES[name], TINY.parent)
    random = np.random.default_rng(len(name))
    clips = clips_at(random, [NATIVE] * 4, 3000) + clips_at(random, [NATIVE] * 3, 200)
    found, expected = (
        run_at_random(random, Slots(pipeline.stage_at, len(clips), 1, x), clips) for x in BACKENDS
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.events, ours.error) == (theirs.events, None)
        np.testing.assert_allclose(ours.scores, theirs.scores, rtol=1e-4, atol=2e-3)
        if pipeline.makes_audio:
            np.testing.assert_allclose(ours.audio, theirs.audio, atol=1e-5)


@pytest.mark.parametrize("rate", [NATIVE, 1234, 44100, 44101])
@pytest.mark.parametrize("value", [np.nan, -np.inf, 2e30])
def test_a_bad_value_fails_its_own_stream_on_the_same_frame(rate, value):
    random = np.random.default_rng(rate)
    clean = random.uniform(-1, 1, 3000).astype("<f4")
    spoilt = clean.copy()
    spoilt[2000] = value
    clips = [(rate, "f32le", x.tobytes()) for x in (clean, spoilt, clean)]
    stage = echoing(5, 5)
    found, expected = (run_at_random(random, slots_for(stage, 3, x), clips) for x in BACKENDS)
    assert [result.error for result in found] == [result.error for result in expected]
    assert [bool(result.error) for result in found] == [False, True, False]
    assert 0 < len(found[1].scores) == len(expected[1].scores) < len(found[0].scores)
    assert found[1].scores.tobytes() == found[0].scores[: len(found[1].scores)].tobytes()


def test_a_closed_streams_audio_never_reaches_the_next_in_its_slot():
    slots = slots_for(passing(13), 1)
    slots.feed([slots.take(NATIVE)], b"\1" * 9000, [9000])
    slots.step(100)  # leaves a backlog
    slots.feed([0], b"\1" * 99, [99])
    slots.close(0)
    (result,) = run_at_random(np.random.default_rng(0), slots, [(NATIVE, "s16le", bytes(500))])
    assert result.audio.tolist() == [0] * 250


@pytest.mark.parametrize(
    "target",
    [
        Target("x86_64-unknown-linux-gnu", "x86-64", "+sse2"),
        Target("x86_64-unknown-linux-gnu", "haswell", "+avx,+avx2,+fma"),
        Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
    ],
)
def test_it_compiles_for_other_processors(target):
    assert "resample" in jit.assembly(turn.source(target), target)


@pytest.mark.parametrize("side", ["before", "after"])
def test_it_stays_within_its_memory(side):
    """A step outside is a crash, so this runs in a process of its own."""
    path = str(ROOT / "tests")
    code = (
        f"import sys; sys.path[:0] = {[path]}; from support import guarded; guarded.run({side!r})"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "no fault\n"), done.stderr
