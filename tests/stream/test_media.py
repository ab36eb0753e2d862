"""Containers and compressed audio. The oracle is the speech that went into them."""

import io
import socket
import subprocess
import sys
import tracemalloc
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

from support.media import RATE, SECONDS, VOICE, encode, pipe, place_of, read, usual, vorbis
from support.sound import program
from voxloom.stream.audio.files import RawFormat, open_audio
from voxloom.stream.errors import AudioError

pytestmark = pytest.mark.filterwarnings("error")

GAPLESS = ["a.mp3", "a.m4a", "a.mp4", "a.ogg", "a.opus", "a.flac", "a.oga", "a.webm"]
STREAMED = ["a.mp3", "a.aac", "a.ogg", "a.opus", "a.flac", "a.ts", "browser.webm", "browser.mp4"]
EVERY = sorted({*GAPLESS, *STREAMED, "a.wma", "a.mkv", "g726.wav", "mp3.wav"})


def tag(body):
    """An ID3v2 tag."""
    size = bytes(len(body) + 4 >> 7 * place & 127 for place in (3, 2, 1, 0))
    return b"ID3\3\0\0" + size + b"APIC" + body


def read_damaged(source):
    """The seconds that come before the error."""
    with open_audio(source) as audio:
        blocks = []
        with warnings.catch_warnings(action="ignore"), pytest.raises(AudioError, match="cut short"):
            blocks.extend(audio.blocks())
    return np.concatenate(blocks), audio.rate


@pytest.mark.parametrize("name", GAPLESS)
def test_encoder_delay_and_padding_are_removed(name):
    samples, rate = read(usual(name))
    assert rate == RATE
    assert len(samples) / rate == pytest.approx(SECONDS, abs=0.001)
    assert place_of(VOICE, samples, rate) == pytest.approx(0, abs=1 / RATE)


@pytest.mark.parametrize("name", EVERY)
def test_a_file_its_bytes_and_a_pipe_give_the_same_samples(tmp_path, name):
    (tmp_path / name).write_bytes(usual(name))
    expected = read(tmp_path / name)[0]
    behind = io.BytesIO(b"other data" + usual(name))
    behind.seek(10)
    for source in (usual(name), behind, pipe(usual(name)), pipe(usual(name), 61)):
        np.testing.assert_array_equal(read(source)[0], expected)
    assert not behind.closed


@pytest.mark.parametrize("name", [*STREAMED, "mp3.wav"])
def test_a_pipe_is_decoded_as_it_arrives(name):
    source = pipe(data := usual(name), 500)
    with open_audio(source) as audio:
        count, blocks = 0, audio.blocks()
        while count < 6 * audio.rate:
            count += len(next(blocks))
    assert source.given() < 0.85 * len(data)


@pytest.mark.parametrize("name", ["a.mp3", "a.m4a", "a.ogg", "a.opus", "a.flac", "a.webm"])
def test_joined_files_are_read_one_after_another(tmp_path, name):
    (tmp_path / name).write_bytes(usual(name) * 3)
    one, resampled = read(usual(name))[0], name in ("a.opus", "a.webm")
    for source in (tmp_path / name, pipe(usual(name) * 3, 61)):
        samples = read(source)[0]
        assert len(samples) == 3 * len(one)
        np.testing.assert_allclose(samples, np.tile(one, (3, 1)), rtol=0, atol=1e-4 * resampled)


@pytest.mark.parametrize(
    ("kind", "codec", "options"),
    [
        ("mp4", "aac", {"piped": True, "movflags": "empty_moov", "frag_duration": "500000"}),
        ("mp4", "aac", {"video": 11, "frag_duration": "5000000"}),
        ("wav", "libmp3lame", {}),
        ("flv", "aac", {}),
        ("tta", "tta", {}),
        ("wv", "wavpack", {"layout": "stereo"}),
    ],
)
def test_fragmented_and_rarer_files_are_joined_too(tmp_path, kind, codec, options):
    data = encode(kind, codec, **options)
    (path := tmp_path / f"a.{kind}").write_bytes(data * 2)
    one, rate = read(data)
    assert len(one) / rate == pytest.approx(SECONDS, abs=0.11)
    for source in (path, pipe(data * 2)):
        np.testing.assert_array_equal(read(source)[0], np.tile(one, (2, 1)))


def test_tags_round_and_between_mp3s_are_not_audio():
    picture = np.random.default_rng(0).bytes(200_000) + usual("a.mp3")[:2000]
    tagged = tag(picture) + usual("a.mp3") + b"TAG" + b"title".ljust(125, b"\0")
    np.testing.assert_array_equal(read(tagged * 2 + tag(b"x"))[0], read(usual("a.mp3") * 2)[0])


@pytest.mark.parametrize("genre", [b"\0", b"\xff"])
def test_mp3s_with_no_header_join_across_their_last_tags(genre):
    bare = encode("mp3", "libmp3lame", write_xing="0", id3v2_version="0")
    samples = read((bare + b"TAG" + b"title".ljust(124, b"\0") + genre) * 2)[0]
    assert len(samples) == 2 * len(read(bare)[0])


def test_a_blank_sector_in_an_mp3_is_damage():
    data = bytearray(encode("mp3", "libmp3lame", write_xing="0"))
    data[20_480:24_576] = bytes(4096)
    read_damaged(io.BytesIO(data))


def test_a_recording_of_no_length_is_not_damaged():
    with open_audio(io.BytesIO(vorbis(VOICE[:0]))) as audio:
        assert (audio.rate, list(audio.blocks())) == (RATE, [])


@pytest.mark.parametrize("kind", ["mp3", "adts", "mpegts", "ogg"])
def test_a_change_of_rate_and_channels_keeps_the_times(kind):
    codec = {"mp3": "libmp3lame", "ogg": "libopus"}.get(kind, "aac")
    wide = encode(kind, codec, rate=48000, layout="stereo")
    narrow = vorbis() if kind == "ogg" else encode(kind, codec)
    slack = 0.3 if codec == "aac" else 0.001  # there it records no encoder delay
    samples, rate = read(wide + narrow)
    assert (rate, samples.shape[1]) == (48000, 2)
    assert place_of(VOICE, samples, rate, SECONDS) == pytest.approx(SECONDS, abs=slack)
    with pytest.warns(UserWarning, match="channels change from 1 to 2"):
        samples, rate = read(narrow + wide)
    assert (rate, samples.shape[1]) == (RATE, 1)
    assert place_of(VOICE, samples, rate, SECONDS) == pytest.approx(SECONDS, abs=slack)


@pytest.mark.parametrize("kind", ["mp4", "matroska"])
def test_times_are_on_the_clock_of_the_video(kind):
    samples, rate = read(encode(kind, "aac", start=2, video=13))
    assert place_of(VOICE, samples, rate, 2) == pytest.approx(2, abs=0.002)


def test_a_capture_whose_clock_starts_late_begins_at_zero():
    samples, rate = read(encode("webm", "libopus", start=5000))
    assert place_of(VOICE, samples, rate) == pytest.approx(0, abs=0.002)


def test_a_gap_in_the_timestamps_becomes_silence():
    with pytest.warns(UserWarning, match=r"no audio for 2\.0\d\d s, in 1 gap"):
        samples, rate = read(encode("webm", "libopus", hole=(2, 4)))
    assert not samples[round(2.1 * rate) : round(3.9 * rate)].any()
    assert place_of(VOICE[5 * RATE :], samples, rate, 5) == pytest.approx(5, abs=0.002)


def test_a_broadcast_clock_that_jumps_adds_no_silence():
    with pytest.warns(UserWarning, match="clock jumps by 49. s"):
        samples, rate = read(usual("a.ts") + encode("mpegts", "aac", start=505))
    assert len(samples) / rate == pytest.approx(2 * SECONDS, abs=0.3)


def test_a_gap_too_long_to_fill_is_a_failure(monkeypatch):
    monkeypatch.setattr("voxloom.stream.audio.tracks.MAX_GAP", 1)
    with pytest.raises(AudioError, match="clock jumps by 2 s"):
        read(encode("webm", "libopus", hole=(2, 4)))


def test_a_track_can_be_chosen():
    tracks = VOICE, VOICE[::-1]
    data = encode("matroska", "flac", tracks, default=1)
    for number, expected in enumerate(tracks):
        np.testing.assert_allclose(read(data, track=number)[0][:, 0], expected, atol=1e-7)
    for source, has in (data, 2), (usual("a.flac"), 1):
        with pytest.raises(AudioError, match=f"no audio track 2: it has {has}"):
            read(source, track=2)


SHORT = VOICE[: 3 * RATE]
HISS = np.random.default_rng(0).normal(0, 0.002, len(SHORT))
TONE = 0.3 * np.sin(np.arange(len(SHORT)) / 8)


@pytest.mark.parametrize("default", [0 * SHORT, HISS, TONE, SHORT[::-1]])
@pytest.mark.parametrize("kind", ["mp4", "matroska", "mpegts"])
def test_sound_that_only_another_track_has_is_a_failure(kind, default):
    data = encode(kind, "aac", (default, SHORT), video=3)
    for source in data, pipe(data):
        with pytest.raises(AudioError, match=r"track 1 .* track 0, the default.* --track"):
            read(source)
    assert len(read(data, track=0)[0]) >= len(SHORT)


@pytest.mark.parametrize("other", [0 * SHORT, HISS, SHORT, SHORT / 4 + HISS])
def test_a_track_that_adds_nothing_is_passed_over(other):
    samples = read(encode("matroska", "flac", (other, SHORT), default=1))[0]
    np.testing.assert_allclose(samples[:, 0], SHORT, atol=1e-7)


@pytest.mark.parametrize("kind", ["mp4", "matroska"])
def test_the_sources_of_a_mix_are_passed_over(kind):
    sources = SHORT, SHORT[::-1] / 2
    data = encode(kind, "aac", (sum(sources), *sources), rate=48000)
    np.testing.assert_array_equal(read(data)[0], read(data, track=0)[0])


def test_a_track_with_like_levels_may_still_add_sound():
    voice = np.concatenate([VOICE, np.zeros(2 * RATE)])
    word = np.concatenate([np.zeros(len(VOICE) + RATE), VOICE[:RATE] / 2])
    for tracks in (voice, voice + word), (voice / 3000, voice):
        with pytest.raises(AudioError, match="--track"):
            read(encode("matroska", "flac", tracks))


def test_a_translation_is_passed_over_unless_the_default_is_silent():
    with pytest.warns(UserWarning, match="only the default, track 0, was read"):
        read(encode("matroska", "aac", (SHORT, SHORT[::-1]), languages=("eng", "deu")))
    with pytest.raises(AudioError, match="--track"):
        read(encode("matroska", "aac", (HISS, SHORT), languages=("eng", "deu")))


def test_the_pauses_of_an_amr_recording_keep_their_length():
    spoken = np.concatenate([np.zeros(3 * RATE, np.float32), VOICE])
    command = [program("sox"), *f"-V1 -t f32 -r {RATE} - -r 8000 -t amr-nb -".split()]
    data = subprocess.run(command, input=spoken.tobytes(), capture_output=True, check=True).stdout
    samples, rate = read(data)
    assert len(samples) / rate == pytest.approx(3 + SECONDS, abs=0.02)


@pytest.mark.parametrize(
    "name", ["a.aac", "a.opus", "a.oga", "a.wma", "a.webm", "a.mkv", "mp3.wav"]
)
@pytest.mark.parametrize("source", [io.BytesIO, pipe])
def test_a_file_cut_short_gives_its_start_and_then_fails(name, source):
    samples, rate = read_damaged(source(usual(name)[: len(usual(name)) * 2 // 3]))
    assert 4 < len(samples) / rate < 9
    np.testing.assert_array_equal(samples[: 4 * rate], read(usual(name))[0][: 4 * rate])


def test_an_mp4_without_its_index_is_refused():
    with pytest.raises(AudioError, match="cut short"):
        read(usual("a.m4a")[:20_000])


@pytest.mark.parametrize("name", ["a.mp3", "a.m4a", "a.opus", "a.oga", "a.aac"])
def test_damage_is_reported_and_what_follows_it_is_read(name):
    data = bytearray(usual(name))
    data[len(data) // 3 : len(data) // 3 + 3000] = np.random.default_rng(0).bytes(3000)
    samples, rate = read_damaged(io.BytesIO(data))
    slack = 0.7 if name in ("a.mp3", "a.aac") else 0.002  # these have no timestamps
    assert place_of(VOICE[7 * RATE :], samples, rate, 7) == pytest.approx(7, abs=slack)


@pytest.mark.parametrize("name", ["a.flac", "a.webm", "browser.webm", "a.mkv", "a.opus", "a.ogg"])
@pytest.mark.parametrize("source", [io.BytesIO, pipe])
def test_zeroed_bytes_are_reported_and_later_times_are_right(name, source):
    data = bytearray(usual(name))
    size = 200 if name == "a.flac" else 1000
    data[len(data) // 3 : len(data) // 3 + size] = bytes(size)
    samples, rate = read_damaged(source(bytes(data)))
    whole = read(usual(name))[0]
    assert len(samples) == pytest.approx(len(whole), abs=0.01 * rate)
    np.testing.assert_array_equal(samples[: 2 * rate], whole[: 2 * rate])
    expected = place_of(VOICE[7 * RATE :], whole, rate, 7)
    assert place_of(VOICE[7 * RATE :], samples, rate, 7) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("place", [0.02, 0.5, 0.9])
def test_one_short_frame_lost_from_a_flac_shifts_nothing(tmp_path, place):
    soundfile.write(path := tmp_path / "a.flac", VOICE, 96_000)
    data = bytearray(path.read_bytes())
    data[round(place * len(data)) : round(place * len(data)) + 200] = bytes(200)
    path.write_bytes(data)
    for source in path, pipe(bytes(data)):
        samples = read_damaged(source)[0][:, 0]
        assert len(samples) == len(VOICE)
        assert not samples[samples != VOICE].any()
        assert np.count_nonzero(samples != VOICE) <= 2 * 4096


def test_a_stream_may_be_joined_in_the_middle_of_a_frame():
    for name in "a.mp3", "a.aac":
        samples, rate = read(pipe(usual(name)[1001:]))
        assert len(samples) / rate == pytest.approx(SECONDS, abs=0.2)


def test_damage_at_the_very_start_is_reported():
    data = bytearray(usual("a.m4a"))
    data[100:5000] = np.random.default_rng(0).bytes(4900)
    read_damaged(io.BytesIO(data))


def test_damage_never_raises_anything_else():
    random, refused = np.random.default_rng(0), 0
    for trial in range(96):
        data = bytearray(usual(EVERY[trial % len(EVERY)]))
        for place in random.integers(-1500, 1500, size=6):
            data[place] = random.choice([0, 255, random.integers(256)])
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                read(pipe(data) if trial % 3 else bytes(data))
        except AudioError:
            refused += 1
    assert 0 < refused < 96


@pytest.mark.parametrize("name", ["list.m3u8", "list.ffconcat", "list.mp3", "list.mp4"])
def test_a_playlist_is_never_followed(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.ts").write_bytes(usual("a.ts"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        for place in "a.ts", f"http://127.0.0.1:{server.getsockname()[1]}/a.ts":
            for text in (
                f"#EXTM3U\n#EXT-X-TARGETDURATION:11\n#EXTINF:11,\n{place}\n#EXT-X-ENDLIST\n",
                f"ffconcat version 1.0\nfile {place}\n",
            ):
                (tmp_path / name).write_text(text)
                with pytest.raises(AudioError, match="a playlist is never followed"):
                    read(name)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(5, "Input/output error")])
@pytest.mark.parametrize("after", [1000, 20_000])
def test_what_interrupts_a_read_is_not_taken_for_the_end(error, after):
    source = pipe(usual("a.mp3"), 500)

    def failing(size):
        if source.given() > after:
            raise error
        return source.read(size)

    with pytest.raises(AudioError if isinstance(error, OSError) else KeyboardInterrupt):
        read(SimpleNamespace(read=failing))


def test_a_rate_for_raw_samples_does_not_apply_to_what_has_a_header():
    for name in ("a.mp3", "a.m4a", "a.webm", "a.wma"):
        assert read(usual(name), raw=RawFormat(8000))[1] == RATE


def test_a_long_pipe_is_never_held_whole():
    source = pipe(usual("a.aac") * 60, 1 << 16)
    tracemalloc.start()
    with open_audio(source) as audio:
        count = sum(map(len, audio.blocks()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count > 60 * len(VOICE)
    assert peak < 2_000_000


@pytest.mark.parametrize("suffix", ["wav", "flac"])
def test_pyav_is_imported_only_when_it_is_needed(tmp_path, suffix):
    soundfile.write(path := tmp_path / f"a.{suffix}", VOICE, RATE)
    code = "import sys, voxloom.tools.commands.score, voxloom.stream.audio.files as files;"
    code += "files.open_audio(sys.argv[1]); sys.exit('av' in sys.modules)"
    assert not subprocess.call([sys.executable, "-c", code, path])
