import struct

import numpy as np
import pytest

from support.data import package, shared
from support.features import assert_close, features, frontend, kaldi_features, noise, recordings
from voxloom.stream.errors import ManifestError
from voxloom.stream.frontends import FRONT_ENDS

STATISTICS = np.array([[10.0, -20, 10], [50, 130, 0]])  # means 1 and -2, deviations 2 and 3
TEXT = " [\n  10 -20 10 \n  50 130 0 ]\n"
BINARY = b"\0BDM " + struct.pack("<bibi", 4, 2, 4, 3) + STATISTICS.astype("<f8").tobytes()


def gathered(x, offsets, step=1):
    at = np.arange(0, len(x), step)[:, None] + offsets
    return x[at.clip(0, len(x) - 1)].reshape(len(at), -1)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"splice": [3, 2]}, lambda x: gathered(x, np.arange(-3, 3))),
        ({"stack": 3}, lambda x: gathered(x, np.arange(3), 3)),
        ({"stack": 4, "subsample": 3}, lambda x: gathered(x, np.arange(4), 3)),
        ({"subsample": 2}, lambda x: x[::2]),
        ({"splice": [3, 3], "subsample": 6}, lambda x: gathered(x, np.arange(-3, 4), 6)),
        ({"splice": [0, 1], "stack": 2}, lambda x: gathered(gathered(x, [0, 1]), [0, 1], 2)),
    ],
)
def test_splicing_stacking_and_subsampling(settings, expected):
    pipeline = frontend("window", size=2, **settings)
    for count in range(1, 15):
        x = noise(2 * count)
        assert_close(pipeline.score(x, rate=16000).scores, expected(x.reshape(-1, 2) / 32768), 0)


def test_look_ahead_is_part_of_the_latency():
    later = frontend("mfcc", deltas=2, splice=[5, 3]).latency - frontend("mfcc").latency
    assert later == pytest.approx(0.07)


@pytest.mark.parametrize("width", [1, 13, 26, 78])
def test_global_cmvn_applies_where_its_width_fits(width):
    mean, std = np.linspace(-3, 3, width), np.linspace(2, 4, width)
    settings = {"deltas": 1, "splice": [1, 1]}
    x = features("mfcc", noise(3000), **settings)
    actual = features(
        "mfcc", noise(3000), cmvn={"mean": mean.tolist(), "std": std.tolist()}, **settings
    )
    if width <= 13:  # a constant offset has no slope
        mean = np.concatenate([np.resize(mean, 13), np.zeros(13)])
    assert_close(actual, (x - np.resize(mean, 78)) / np.resize(std, 78), 1e-5)


@pytest.mark.parametrize(
    "content",
    [
        BINARY,
        b"global " + BINARY,
        BINARY[:15].replace(b"DM", b"FM") + STATISTICS.astype("<f4").tobytes(),
        TEXT.encode(),
        b"global " + TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    ],
    ids=["binary", "keyed", "float", "text", "keyed text", "BOM and CRLF"],
)
def test_kaldi_statistics(content, tmp_path):
    path = tmp_path / "cmvn |"
    path.write_bytes(content)
    centred = noise(20).reshape(-1, 2) / 32768 - [1, -2]
    assert_close(features("window", noise(20), size=2, cmvn=str(path)), centred / [2, 3], 1e-6)
    actual = features("window", noise(20), size=2, cmvn=str(path), norm_vars=False)
    assert_close(actual, centred, 1e-6)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "expected one matrix"),
        (BINARY[:-1], "cut short"),
        (BINARY * 2, "not alone"),
        (b"\0BDM \4\xff\xff\xff\x7f\4\xff\xff\xff\x7f", "the limit is"),
        (b"\0BCM " + bytes(16), "expected 2 rows"),
        (TEXT.encode("utf-16"), "UTF-8"),
        (b"[ 1 2 3 ]", "expected 2 rows"),
        (b"[ 1 2 3\n 4 5 ]", "differ in length"),
        (b"[ 1,5 2\n 4 0 ]", "1,5"),
        (b"[ nan 2\n 4 0 ]", "NaN"),
        (b"[ 1 0\n 4 0 ]", "count of frames is 0"),
        (b"[ 1 1 1 2\n 4 4 4 0 ]", "is for 3 features, but the front end makes 2"),
    ],
)
def test_bad_statistics_name_the_file_and_the_cause(content, cause, tmp_path):
    (tmp_path / "stats.ark").write_bytes(content)
    with pytest.raises(ManifestError, match=f"stats.ark.*{cause}"):
        features("window", noise(20), size=2, cmvn=str(tmp_path / "stats.ark"))


def test_firereds_front_end():
    path, samples = str(shared("models/firered/cmvn.ark")), recordings()[0]
    sums = np.array(package("kaldi_native_io").DoubleMatrix.read(path).numpy())
    mean, square = sums[:, :-1] / sums[0, -1]
    centred = kaldi_features("kaldi-fbank", samples, num_mel_bins=80) - mean
    actual = features("kaldi-fbank", samples, num_mel_bins=80, cmvn=path)
    assert_close(actual, centred / np.sqrt(square - mean**2))


@pytest.mark.parametrize("norm_vars", [True, False])
def test_running_cmvn_weighs_frames_equally_at_first_then_forgets(norm_vars):
    x, expected, weights = features("mfcc", noise(16000)).astype(float), [], np.zeros(0)
    for t in range(len(x)):
        share = 1 / min(t + 1, 30)
        weights = np.append(weights * (1 - share), share)
        mean = weights @ x[: t + 1]
        variance = (weights @ (x[: t + 1] - mean) ** 2).clip(1e-4) if norm_vars else 1
        expected.append((x[t] - mean) / np.sqrt(variance))
    actual = features("mfcc", noise(16000), running_cmvn=30, norm_vars=norm_vars)
    assert_close(actual, np.array(expected))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *((kind, {}) for kind in FRONT_ENDS),
        ("mel", {"size": 400, "hop": 160, "center": True, "edge": "reflect"}),
        ("mfcc", {"running_cmvn": 20, "deltas": 2, "splice": [2, 1], "stack": 3}),
        ("kaldi-mfcc", {"snip_edges": False, "deltas": 2, "subsample": 3}),
    ],
    ids=str,
)
def test_any_chunking_gives_the_same_bits(kind, settings):
    pipeline, samples = frontend(kind, **settings), noise(22_001)
    whole, data = pipeline.score(samples, rate=16000).scores, samples.astype("<i2").tobytes()
    random = np.random.default_rng(1)
    with pipeline.hub(slots=2) as hub:
        other = hub.open("other", rate=16000, encoding="s16le")
        for sizes in [320], [1440], [41_610], [0, 1, 2, 333, 801]:
            stream, parts, at = hub.open("call", rate=16000, encoding="s16le"), [], 0
            while at < len(data):
                size = random.choice(sizes)
                stream.feed(data[at : at + size])
                other.feed(data[:size])
                at += size
                parts += [r.scores for id, r in hub.poll(timeout=0).items() if id == "call"]
            assert np.concatenate([*parts, stream.finish().scores]).tobytes() == whole.tobytes()


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("mfcc", {"numceps": 12}, "did you mean 'numcep'"),
        ("mfcc", {"winlen": 25}, "winlen comes to 400,000 samples"),
        ("mfcc", {"winstep": float("nan")}, "winstep"),
        ("mfcc", {"numcep": 40}, "cannot exceed nfilt"),
        ("fbank", {"highfreq": 9000}, "half the sample rate"),
        ("kaldi-fbank", {"frame_length": 0.025}, "frame_length comes to 0 samples"),
        ("kaldi-fbank", {"snip_edges": False, "frame_shift": 30}, "cannot exceed frame_length"),
        ("kaldi-mfcc", {"num_ceps": 40}, "cannot exceed num_mel_bins"),
        ("stft", {"fft_size": 256}, "at least size"),
        ("stft", {"center": True, "lead": 3}, "leave out lead"),
        ("window", {"lead": 512}, "less than size"),
        ("mel", {"low_freq": 8000}, "not a band"),
        ("mel", {"running_cmvn": 1}, "number of frames"),
        ("mel", {"cmvn": {"mean": [1, 2], "std": [1, 2, 3]}}, "mean has 2 numbers and std has 3"),
        ("mel", {"cmvn": {"std": [1, 0]}}, "cmvn.std"),
    ],
)
def test_bad_settings(kind, settings, message):
    with pytest.raises(ManifestError, match=message):
        features(kind, noise(1000), **settings)
