"""Every byte of an input is audio, known metadata, or reported as a failure.

The oracle is each file by itself, which other tests compare with other decoders.
"""

import functools
import io
import re
import struct
import warnings

import numpy as np
import pytest
import soundfile

from support.media import RATE, VOICE, encode, pipe, read
from voxloom.stream.audio import extent
from voxloom.stream.audio.files import open_audio
from voxloom.stream.errors import AudioError

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*its channels change")

CLIP = VOICE[RATE // 2 : 5 * RATE // 4]
SOURCES = io.BytesIO, pipe
_SOUND_FILES = {
    "wav": ("WAV", "PCM_16"),
    "float.wav": ("WAVEX", "FLOAT"),
    "ima.wav": ("WAV", "IMA_ADPCM"),
    "ms.wav": ("WAV", "MS_ADPCM"),
    "gsm.wav": ("WAV", "GSM610"),
    "rf64": ("RF64", "PCM_24"),
    "w64": ("W64", "PCM_16"),
    "aiff": ("AIFF", "PCM_S8"),
    "ima.aiff": ("AIFF", "IMA_ADPCM"),
    "au": ("AU", "ULAW"),
    "caf": ("CAF", "PCM_24"),
    "alac.caf": ("CAF", "ALAC_16"),
    "sph": ("NIST", "PCM_16"),
    "flac": ("FLAC", "PCM_16"),
    "ogg": ("OGG", "VORBIS"),
}
_MEDIA = {
    "piped.wav": ("wav", "pcm_s16le", {"piped": True}),
    "mp3.wav": ("wav", "libmp3lame", {}),
    "mp3": ("mp3", "libmp3lame", {}),
    "bare.mp3": ("mp3", "libmp3lame", {"write_xing": "0", "id3v2_version": "0"}),
    "aac": ("adts", "aac", {}),
    "ac3": ("ac3", "ac3", {"rate": 44100}),
    "opus": ("opus", "libopus", {}),
    "m4a": ("ipod", "aac", {}),
    "webm": ("webm", "libopus", {}),
    "wma": ("asf", "wmav2", {}),
    "5.1.wv": ("wv", "wavpack", {"layout": "5.1"}),
    "avi": ("avi", "pcm_s16le", {"video": 1}),
    "flv": ("flv", "aac", {}),
    "ts": ("mpegts", "aac", {}),
    "mp2.ts": ("mpegts", "mp2", {}),
    "mpg": ("mpeg", "mp2", {}),
}
NAMES = [*_SOUND_FILES, *_MEDIA]


@functools.cache
def made(name):
    if name in _MEDIA:
        kind, codec, options = _MEDIA[name]
        return encode(kind, codec, [CLIP], **options)
    kind, subtype = _SOUND_FILES[name]
    soundfile.write(file := io.BytesIO(), CLIP, RATE, subtype, format=kind)
    return file.getvalue()


@functools.cache
def alone(name):
    return read(made(name))


def read_failing(source, cause):
    blocks = []
    with open_audio(source) as audio, pytest.raises(AudioError, match=cause):
        blocks.extend(audio.blocks())
    return np.concatenate(blocks)


def assert_joined(first, second, source):
    samples, rate = read(source(made(first) + made(second)))
    (one, _), (other, other_rate) = alone(first), alone(second)
    if first == second and first in ("aac", "ac3", "bare.mp3", "ts", "mp2.ts", "mpg"):
        assert len(samples) == 2 * len(one)  # One decoder goes on across the join.
    elif (rate, one.shape[1]) == (other_rate, other.shape[1]) and (first, second) != (
        "mp3",
        "bare.mp3",
    ):
        np.testing.assert_array_equal(samples, np.concatenate([one, other]), f"{first} {second}")
    else:
        seconds = len(one) / rate + len(other) / other_rate
        assert len(samples) / rate == pytest.approx(seconds, abs=0.05), (first, second)
        assert abs(samples).max() < 1.2 * max(abs(one).max(), abs(other).max())


@pytest.mark.parametrize("name", NAMES)
def test_any_file_may_be_joined_to_any_other(name):
    random = np.random.default_rng(NAMES.index(name))
    others = [(name, other) for other in (name, *random.choice(NAMES, 3))]
    for number, pair in enumerate([*others, ("piped.wav", name), ("wav", name), ("mp3", name)]):
        assert_joined(*pair, SOURCES[(number + NAMES.index(name)) % 2])


@pytest.mark.parametrize("second", ["flac", "m4a", "aac", "mp3"])
@pytest.mark.parametrize("size", [1, 7, 333])
def test_a_join_is_found_wherever_a_pipe_breaks(second, size):
    data = made("piped.wav")[:1078] + made(second)
    np.testing.assert_array_equal(read(pipe(data, size))[0], read(data)[0])
    assert len(read(data)[0]) == 500 + len(alone(second)[0])


@pytest.mark.parametrize("source", SOURCES)
def test_a_file_after_one_that_is_cut_short_is_not_taken_for_its_samples(source):
    samples = read_failing(
        source(made("wav")[:8044] + made("mp3")), r"holds 0\.250 s of the 0\.750"
    )
    np.testing.assert_array_equal(
        samples, np.concatenate([alone("wav")[0][:4000], alone("mp3")[0]])
    )


def shrunk(data, marker, offset, width, order):
    """The size at an offset from a marker, as it stood a third of the way through."""
    at = data.index(marker) + offset
    size = int.from_bytes(data[at : at + width], order) // 3
    return data[:at] + size.to_bytes(width, order) + data[at + width :]


SIZES = {
    **{name: (b"data", 4, 4, "little") for name in NAMES if "wav" in name and "piped" not in name},
    "rf64": (b"ds64", 16, 8, "little"),
    "w64": (b"data", 16, 8, "little"),
    "aiff": (b"SSND", 4, 4, "big"),
    "ima.aiff": (b"SSND", 4, 4, "big"),
    "au": (b".snd", 8, 4, "big"),
    "caf": (b"data", 4, 8, "big"),
    "flac": (b"fLaC", 22, 4, "big"),
    "mp3": (b"Info", 8, 4, "big"),
    "m4a": (b"mdhd", 20, 4, "big"),
    "webm": (b"\x18S\x80g", 5, 7, "big"),
    "wma": (b"6&\xb2u", 16, 8, "little"),
    "5.1.wv": (b"wvpk", 12, 4, "little"),
    "avi": (b"movi", -4, 4, "little"),
}


@pytest.mark.parametrize("name", [*SIZES, "sph"])
@pytest.mark.parametrize("source", SOURCES)
def test_all_is_read_of_a_file_that_announces_too_little(name, source):
    data, whole = made(name), alone(name)[0]
    stale = shrunk(data, *SIZES[name]) if name in SIZES else data.replace(b"-i 12000", b"-i 04000")
    assert stale != data
    samples = read(source(stale))[0]
    np.testing.assert_array_equal(samples[: len(whole)], whole)
    assert len(samples) - len(whole) <= 1152 * (name in ("mp3", "m4a"))  # The padding is unknown.


def wav(samples, size, tail=b""):
    return made("wav")[:40] + struct.pack("<I", size) + np.int16(samples).tobytes() + tail


@pytest.mark.parametrize("source", SOURCES)
def test_a_size_may_end_anywhere_in_speech_or_silence(source):
    samples = np.rint(np.concatenate([VOICE[: 2 * RATE], np.zeros(40_000), CLIP]) * 32768)
    for size in np.random.default_rng(0).integers(2 * len(samples), size=30):
        np.testing.assert_array_equal(read(source(wav(samples, size)))[0][:, 0] * 32768, samples)


@pytest.mark.parametrize("source", SOURCES)
def test_a_size_that_has_wrapped_is_followed_round_to_the_chunks(source, monkeypatch):
    monkeypatch.setattr(extent, "_WRAP", 4096)
    samples = np.rint(CLIP * 32768)
    data = wav(samples, 2 * len(samples) % 4096, b"cue \4\0\0\0\0\0\0\0")
    np.testing.assert_array_equal(read(source(data))[0][:, 0] * 32768, samples)


def test_a_size_that_has_wrapped_counts_silence_at_the_end(monkeypatch):
    monkeypatch.setattr(extent, "_WRAP", 4096)
    assert len(read(wav(np.pad([5] * 100, (0, 4096)), 200))[0]) == 4196


def test_a_long_silence_past_the_size_is_read_in_large_blocks():
    class Counting(io.BytesIO):
        reads = 0

        def read1(self, size):
            self.reads += 1
            return super().read1(size)

    file = Counting(wav(np.pad([5], 500_000), 200))
    assert len(read(file)[0]) == 1_000_001
    assert file.reads < 500


def test_samples_are_not_taken_for_another_file():
    """Steady tones and quiet sound in narrow samples hold the most rows of would-be frames."""
    random, times = np.random.default_rng(0), np.arange(20_000)
    sounds = [
        *(random.normal(0, level, 100_000) for level in (1e-4, 1e-3, 0.03, 0.3)),
        *(np.sin(times * 2 * np.pi / period) * random.random() for period in range(2, 50)),
    ]
    for subtype in "PCM_16", "PCM_24", "PCM_U8", "ULAW":
        soundfile.write(file := io.BytesIO(), np.concatenate(sounds), RATE, subtype, format="WAV")
        data = file.getvalue()
        np.testing.assert_array_equal(read(pipe(data, 60_001))[0], read(data)[0])
    header = wav(np.tile([-1025, 148], 5000), 0)  # Each frame reads as the header of an MP3's.
    assert len(read(header)[0]) == 10_000


@pytest.mark.parametrize("size", [0, 4 * 96 + 192])
def test_a_tone_with_the_period_of_a_transport_packet_is_samples(size):
    """That of 1 kHz in 48 kHz stereo has, and one of its samples may spell a packet's start."""
    period = np.rint(20_000 * np.sin(np.arange(96) * np.pi / 48 + 1))
    period[2] = int.from_bytes(b"G@", "little")
    samples = np.tile(period, 100)
    np.testing.assert_array_equal(read(wav(samples, size))[0][:, 0] * 32768, samples)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("chunk", [b"\xa9nam", b"ID-3"])
def test_a_chunk_that_the_riff_size_counts_may_have_any_name(chunk, source):
    data = made("wav")[8:] + chunk + struct.pack("<I", 16) + bytes(range(16))
    data = b"RIFF" + struct.pack("<I", len(data)) + data
    np.testing.assert_array_equal(read(source(data))[0], alone("wav")[0])


@pytest.mark.parametrize("source", SOURCES)
def test_the_last_box_of_an_mp4_may_have_no_size(source):
    data = made("m4a") + b"\0\0\0\0free" + b"x" * 100
    np.testing.assert_array_equal(read(source(data))[0], alone("m4a")[0])


def test_a_walk_reads_little_ahead():
    file = io.BytesIO(made("bare.mp3") * 1000)
    with open_audio(file) as audio:
        next(audio.blocks())
        assert file.tell() < len(file.getvalue()) // 4


def test_a_flac_file_cut_from_another_starts_at_once():
    data = made("flac")
    first, second = [found.start() for found in re.finditer(rb"\xff\xf8\xc5\x08", data)][:2]
    for source in SOURCES:
        samples = read_failing(source(data[:first] + data[second:]), "cut short: it holds")
        np.testing.assert_array_equal(samples, alone("flac")[0][4096:])


def ape_tag(header):
    item = struct.pack("<II", 3, 0) + b"Title\0abc"
    start, end = (b"APETAGEX" + struct.pack("<4I8x", 2000, 49, 1, x << 29) for x in (5, 4))
    return start * header + item + end


ID3V1 = b"TAG" + b"title".ljust(125, b"\0")
TAGS = [
    ID3V1,
    b"ID3\3\0\0\0\0\0\x20TIT2" + bytes(28),
    ape_tag(header=True) + b"LYRICSBEGININD0000210000021LYRICS200" + ID3V1,
]


@pytest.mark.parametrize("name", NAMES)
def test_metadata_after_a_file_is_harmless(name):
    padding = [bytes(70_000), b"\n"] * (name != "piped.wav")
    bare = [ape_tag(header=False)] * (name not in ("piped.wav", "flac"))
    for number, tail in enumerate([*TAGS, *padding, *bare]):
        source = SOURCES[(number + NAMES.index(name)) % 2](made(name) + tail)
        np.testing.assert_array_equal(read(source)[0], alone(name)[0], repr(tail[:20]))


@pytest.mark.parametrize("name", [name for name in NAMES if name != "piped.wav"])
def test_other_data_after_a_file_is_counted_and_not_played(name):
    tails = [b"These are my notes. " * 250]
    if not re.match(r"(ima|ms|gsm|mp3)\.", name):  # Those look like any other compressed data.
        tails.append(np.random.default_rng(0).bytes(5000))
    for source, tail in zip(SOURCES, tails, strict=False):
        samples = read_failing(
            source(made(name) + tail), r"(5,000|4,99\d) bytes of it were not read"
        )
        np.testing.assert_array_equal(samples, alone(name)[0])


@pytest.mark.parametrize("name", ["wav", "float.wav", "rf64", "w64", "caf"])
def test_a_little_junk_after_samples_is_not_played(name):
    random = np.random.default_rng(0)
    tails = [*map(random.bytes, (40, 301, 2000)), b"garbage!" * 9, b"x" * 9000]
    for number, tail in enumerate(tails):
        source = SOURCES[number % 2](made(name) + tail)
        samples = read_failing(source, f"{len(tail):,} bytes of it were not read")
        np.testing.assert_array_equal(samples, alone(name)[0])


def test_files_on_both_sides_of_junk_are_read():
    data = made("ogg") + b"junk " * 100 + made("wav")
    samples = read_failing(io.BytesIO(data), "500 bytes of it were not read")
    np.testing.assert_array_equal(samples, np.concatenate([alone("ogg")[0], alone("wav")[0]]))


def test_damage_never_raises_anything_else():
    random, refused = np.random.default_rng(0), 0
    for trial in range(10 * len(NAMES)):
        data = bytearray(made(NAMES[trial % len(NAMES)]) + made(random.choice(NAMES)))
        for place in *random.integers(120, size=2), *random.integers(len(data), size=2):
            data[place : place + random.integers(9)] = random.choice([b"\1", b"\xff" * 4, b"\x80"])
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                read(
                    SOURCES[trial // len(NAMES) % 2](bytes(data[: random.integers(2 * len(data))]))
                )
        except AudioError:
            refused += 1
    assert 0 < refused < 10 * len(NAMES)
