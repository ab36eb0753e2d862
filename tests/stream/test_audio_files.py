import io
import os
import struct
import subprocess
import sys
import tracemalloc
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.io.wavfile
import soundfile

from support.data import shared
from support.sound import program
from voxloom.stream.audio.files import RawFormat, open_audio
from voxloom.stream.audio.reader import ChannelReader
from voxloom.stream.audio.sources import AudioFile
from voxloom.stream.errors import AudioError

pytestmark = pytest.mark.filterwarnings("error")

RATE = 16000
PCM = (np.random.default_rng(0).normal(size=(100_001, 2)) * 3000).astype(np.int16)
CLIP = PCM / np.float32(32768)


def read(source, raw=None):
    with open_audio(source, raw) as audio:
        blocks = [np.empty((0, audio.channels), np.float32), *audio.blocks()]
    assert all(block.dtype == np.float32 for block in blocks)
    return np.concatenate(blocks), audio.rate


def encoded(kind="WAV", subtype=None, clip=CLIP):
    file = io.BytesIO()
    soundfile.write(file, clip, RATE, subtype, format=kind)
    return file.getvalue()


def wav(samples, size, total, tail=b""):
    fmt = struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, 2, RATE, RATE * 4, 4, 16)
    head = struct.pack("<4sI4s", b"RIFF", total, b"WAVE") + fmt + struct.pack("<4sI", b"data", size)
    return head + samples.astype("<i2").tobytes() + tail


class Trickle(io.RawIOBase):
    """A pipe that gives odd numbers of bytes."""

    def __init__(self, data):
        self.data = io.BytesIO(data)

    def readable(self):
        return True

    def readinto(self, buffer):
        return self.data.readinto(memoryview(buffer)[:4097])


@pytest.fixture(params=["file", "pipe"])
def source(request, tmp_path, monkeypatch):
    def place(data):
        if request.param == "pipe":
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(Trickle(data))))
            return "-"
        (tmp_path / "CLIP.WAV").write_bytes(data)
        return tmp_path / "CLIP.WAV"

    return place


SUBTYPES = ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "ALAW", "IMA_ADPCM"]
OTHERS = ["RF64", "FLAC", "AIFF", "AU", "W64", "CAF", "NIST"]


@pytest.mark.parametrize(
    ("kind", "subtype"),
    [
        *(("WAV", subtype) for subtype in SUBTYPES),
        *((kind, None) for kind in OTHERS),
        *[("WAVEX", "PCM_24"), ("WAVEX", "FLOAT"), ("CAF", "ALAC_32"), ("AIFF", "IMA_ADPCM")],
        *(("WAV", subtype) for subtype in ("MS_ADPCM", "GSM610", "G721_32", "NMS_ADPCM_16")),
    ],
)
def test_formats_read_as_libsndfile_reads_them_whole(source, kind, subtype):
    mono = subtype in ("GSM610", "G721_32", "NMS_ADPCM_16")
    data = encoded(kind, subtype, CLIP[:, 0] if mono else CLIP)
    samples, rate = read(source(data))
    assert rate == RATE
    expected = soundfile.read(io.BytesIO(data), dtype="float32")[0]
    np.testing.assert_array_equal(samples, expected.reshape(len(expected), -1))


@pytest.mark.parametrize("kind", ["OGG", "MP3"])
def test_lossy_formats_differ_from_other_decoders_only_by_rounding(source, kind):
    data = encoded(kind)
    expected = soundfile.read(io.BytesIO(data), dtype="float32")[0]
    np.testing.assert_allclose(read(source(data))[0], expected, rtol=0, atol=2e-6)


@pytest.mark.parametrize("size", [0, 0xFFFFFFFF, 2_000_000_000, 0x7FFFF000, 0x80000000])
@pytest.mark.parametrize("header", [0, 36])
def test_a_wav_written_to_a_pipe_gives_all_its_samples(source, size, header):
    data = wav(PCM, size, min(size + header, 0xFFFFFFFF))
    np.testing.assert_array_equal(read(source(data))[0], CLIP)


@pytest.mark.parametrize("frames", [0, 1, 1000])
def test_a_trailing_chunk_is_not_audio(source, frames):
    tail = b"LIST\x10\0\0\0INFOISFT\4\0\0\0abc\0"
    data = wav(PCM[:frames], 4 * frames, 36 + 4 * frames + len(tail), tail)
    np.testing.assert_array_equal(read(source(data))[0], CLIP[:frames])


@pytest.mark.parametrize("tail", [b"", b"\0", b"LIST\4\0\0\0INFO"])
def test_joined_wavs_are_read_one_after_another(source, tail):
    short = wav(PCM[:1], 4, 40 + len(tail), tail)
    data = encoded() + tail + short * 2 + encoded("RF64", "FLOAT")
    expected = np.concatenate([CLIP, CLIP[:1], CLIP[:1], CLIP])
    np.testing.assert_array_equal(read(source(data))[0], expected)
    with open_audio(source(data)) as audio:
        assert not audio.seek  # or a span would stop at the first's end


@pytest.mark.parametrize(
    ("kind", "subtype"),
    [
        ("WAV", "IMA_ADPCM"),
        ("WAV", "MS_ADPCM"),
        *((x, None) for x in ("AIFF", "AU", "CAF", "NIST")),
    ],
)
def test_other_sound_files_are_joined_too(source, kind, subtype):
    data = encoded(kind, subtype)
    one = read(source(data))[0]
    np.testing.assert_allclose(read(source(data * 3))[0], np.tile(one, (3, 1)), rtol=0, atol=0.01)


def test_a_wav_is_opened_without_a_pass_over_its_samples():
    file, sizes = io.BytesIO(encoded()), []
    counted = SimpleNamespace(seekable=file.seekable, seek=file.seek, tell=file.tell)
    counted.read = lambda size: sizes.append(len(data := file.read(size))) or data
    with open_audio(counted) as audio:
        assert audio.length == len(CLIP)
    assert sum(sizes) < 1000


def test_a_caf_cut_short_fails(source):
    with pytest.raises(AudioError, match="cut short"):
        read(source(encoded("CAF")[:-20_000]))


def resized(data, size):
    at = data.index(b"data") + 4
    head = data[:4] + struct.pack("<I", size and at + size - 4) + data[8:at]
    return head + struct.pack("<I", size) + data[at + 4 :]


@pytest.mark.parametrize("subtype", ["IMA_ADPCM", "MS_ADPCM", "GSM610"])
def test_a_compressed_wav_whose_size_was_left_at_zero_is_read(source, subtype):
    samples = read(source(resized(encoded("WAV", subtype, CLIP[:64_000, 0]), 0)))[0]
    assert 64_000 <= len(samples) < 65_024


@pytest.mark.parametrize("subtype", ["IMA_ADPCM", "MS_ADPCM", "GSM610"])
def test_an_empty_compressed_wav_is_not_damaged(source, subtype):
    assert not len(read(source(encoded("WAV", subtype, CLIP[:0, 0])))[0])


@pytest.mark.parametrize("kind", ["WAV", "RF64", "FLAC", "OGG", "AIFF", "AU", "W64", "NIST"])
@pytest.mark.parametrize("lost", [5, 20_001])
def test_a_file_cut_short_gives_its_start_and_then_fails(source, kind, lost):
    data, blocks = encoded(kind), []
    with open_audio(source(data[:-lost])) as audio, pytest.raises(AudioError, match="cut short"):
        blocks.extend(audio.blocks())
    start = np.concatenate(blocks)
    np.testing.assert_array_equal(start, read(source(data))[0][: len(start)])


def test_large_blocks_lose_no_more_of_a_damaged_file(source):
    data, blocks = encoded("FLAC"), []
    with open_audio(source(data[:-20_001])) as audio, pytest.raises(AudioError, match=r" 5\.\d+ s"):
        blocks.extend(audio.blocks(1 << 20))
    assert sum(map(len, blocks)) > 5 * RATE


@pytest.mark.parametrize("kind", ["MP3", "VOC", "AVR", "MAT5", "SVX", "SDS"])
def test_other_formats_cut_short_fail_too(kind):
    data = encoded(kind, clip=CLIP[:, 0])
    with pytest.raises(AudioError, match="cut short"):
        read(io.BytesIO(data[: len(data) // 2]))


@pytest.mark.parametrize("subtype", ["PCM_16", None])
@pytest.mark.parametrize("kind", ["MAT4", "SDS"])
def test_a_join_that_libsndfile_would_pass_over_is_reported(kind, subtype):
    data = encoded(kind, subtype, CLIP[:, 0])
    assert len(read(io.BytesIO(data))[0]) == len(CLIP)
    with pytest.raises(AudioError, match=f"{len(data):,} bytes of it were not read"):
        read(io.BytesIO(data + data))


@pytest.mark.parametrize("kind", ["flac", "au", "aiff", "wav"])
def test_what_sox_writes_to_a_pipe(source, kind):
    command = [program("sox"), *f"-V1 -t s16 -r {RATE} -c 2 - -t {kind} -".split()]
    data = subprocess.run(command, input=PCM.tobytes(), capture_output=True, check=True).stdout
    np.testing.assert_array_equal(read(source(data))[0], CLIP)


def test_every_odd_wav_is_read_as_scipy_or_sox_reads_it_or_refused():
    paths = sorted(shared("audio/wav-formats").glob("*.wav"))
    assert len(paths) > 20
    for path in paths:
        if "early-eof" in path.name or "incomplete" in path.name:
            with pytest.raises(AudioError, match=f"{path.name}: cut short"):
                read(path)
            continue
        if "ulaw" in path.name:
            command = [program("sox"), path, "-t", "s16", "-"]
            rate, expected = 8000, np.frombuffer(subprocess.check_output(command), np.int16)
        else:
            with warnings.catch_warnings(action="ignore"):
                rate, expected = scipy.io.wavfile.read(str(path).replace("-inconsistent", ""))
        if expected.dtype.kind == "u":
            expected = (expected - 128.0) / 128
        elif expected.dtype.kind == "i":
            expected = expected / 2.0 ** (8 * expected.itemsize - 1)
        samples, found = read(path)
        assert found == rate
        expected = expected.astype(np.float32).reshape(len(expected), -1)
        np.testing.assert_array_equal(samples, expected, err_msg=path.name)


def test_a_damaged_header_never_raises_anything_else(source):
    random = np.random.default_rng(1)
    originals = [encoded(kind, clip=CLIP[:50]) for kind in ("WAV", "WAVEX", "RF64", "FLAC")]
    refused = 0
    for trial in range(400):
        data = bytearray(originals[trial % 4])
        for place in random.integers(100, size=3):
            data[place] = random.choice([0, 1, 3, 255, random.integers(256)])
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                read(source(bytes(data)))
        except AudioError:
            refused += 1
    assert 0 < refused < 400


@pytest.mark.parametrize(("data", "cause"), [(b"", "empty"), (b"words " * 99, "known audio")])
def test_what_is_not_audio_is_refused(source, data, cause):
    with pytest.raises(AudioError, match=cause):
        open_audio(source(data))


def test_a_missing_file_or_a_folder_is_named(tmp_path):
    with pytest.raises(AudioError, match=r"gone\.wav: No such file"):
        open_audio(tmp_path / "gone.wav")
    with pytest.raises(AudioError, match="Is a directory"):
        open_audio(tmp_path)


def test_raw_samples(source):
    samples, rate = read(source(PCM.tobytes()), RawFormat(8000, "s16le", 2))
    assert rate == 8000
    np.testing.assert_array_equal(samples, CLIP)
    with pytest.raises(AudioError, match="middle of a sample"):
        read(source(b"\1\2\3"), RawFormat(8000))
    assert read(source(encoded()), RawFormat(8000))[1] == RATE  # a header knows better


def test_a_pipe_is_read_as_it_arrives(monkeypatch):
    reading, writing = os.pipe()
    with os.fdopen(reading) as stdin, os.fdopen(writing, "wb", 0) as pipe:
        monkeypatch.setattr(sys, "stdin", stdin)
        pipe.write(wav(PCM[:160], 0, 0))
        with open_audio("-") as audio:
            np.testing.assert_array_equal(next(audio.blocks()), CLIP[:160])


@pytest.mark.parametrize("name", ["long.wav", "long.flac"])
def test_a_long_file_is_never_held_whole(tmp_path, name):
    soundfile.write(tmp_path / name, np.zeros(5_000_000, np.int16), RATE)
    tracemalloc.start()
    with open_audio(tmp_path / name) as audio:
        count = sum(map(len, audio.blocks()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 5_000_000
    assert peak < 4_000_000


def mono(blocks, name, channel=None):
    audio = AudioFile(name, RATE, blocks[0].shape[1], lambda _: blocks)
    return (samples for (samples,) in ChannelReader(audio, channel).chunks(5000))


def test_channels_are_mixed_or_picked():
    def joined(pieces, channel=None):
        return np.concatenate(list(mono(np.array_split(CLIP, pieces), "clip", channel)))

    np.testing.assert_array_equal(joined(1), CLIP.mean(axis=1))
    np.testing.assert_array_equal(joined(37), joined(1))
    np.testing.assert_array_equal(joined(3, 1), CLIP[:, 1])
    with pytest.raises(AudioError, match="clip: no channel 2"):
        joined(1, 2)


@pytest.mark.parametrize(
    ("kind", "subtype", "expected"),
    [
        *((kind, "PCM_24", ("integer", 24)) for kind in ("WAV", "FLAC", "AIFF", "W64")),
        *((kind, "PCM_16", ("integer", 16)) for kind in ("WAV", "FLAC", "AU")),
        *((kind, "FLOAT", ("float", 32)) for kind in ("WAV", "AU")),
        *((kind, "ULAW", ("lossy", 16)) for kind in ("WAV", "AU")),
        ("CAF", "ALAC_24", ("integer", 24)),
        ("OGG", None, ("lossy", 16)),
    ],
)
def test_the_sample_format_is_known(source, kind, subtype, expected):
    with open_audio(source(encoded(kind, subtype, CLIP[:9000]))) as audio:
        assert audio.depth == expected


@pytest.mark.parametrize("kind", ["WAV", "W64", "AIFF", "CAF"])
@pytest.mark.parametrize("subtype", ["PCM_32", "DOUBLE"])
def test_wide_samples_can_be_read_exactly(source, kind, subtype):
    data = encoded(kind, subtype, np.random.default_rng(0).uniform(-1, 1, (500, 2)))
    with open_audio(source(data)) as audio:
        found = np.concatenate(list(audio.blocks(exact=True)))
    np.testing.assert_array_equal(found, soundfile.read(io.BytesIO(data))[0])
