import tracemalloc
from collections import defaultdict

import numpy as np
import pytest
import soundfile

from support.corpus import write_corpus
from support.pipelines import bursts, from_catalogue, tiny
from voxloom.stream.corpus import reading
from voxloom.stream.corpus.entries import Begin, End, Notice, Update
from voxloom.stream.corpus.job import Item, JobSettings
from voxloom.stream.corpus.scorer import Scorer


def items(paths):
    return [Item(path.name, str(path)) for path in paths]


def scored(paths, channel="mix", pipeline=None):
    found = defaultdict(list)
    for output in Scorer(pipeline or tiny(), JobSettings(None, channel, True)).run(items(paths)):
        for item, entry in output:
            found[item.name].append(entry)
    return found


def updates(entries, stream=0):
    return [entry for entry in entries if isinstance(entry, Update) and entry.stream == stream]


@pytest.mark.parametrize("channel", ["mix", "split"])
def test_each_file_gives_what_it_gives_alone(tmp_path, channel):
    paths = write_corpus(tmp_path / "in", 2 * reading.SLOTS)
    found = scored(paths, channel)
    for path in paths:
        begin, *_, end = entries = found[path.name]
        info = soundfile.info(path)
        assert begin == Begin(
            path.name, info.samplerate, info.channels if channel == "split" else 1
        )
        assert end == End(info.duration)
        for stream in range(begin.streams):
            alone = tiny().score(path, channel=stream if channel == "split" else None)
            own = updates(entries, stream)
            assert b"".join(update.scores.tobytes() for update in own) == alone.scores.tobytes()
            events = [event for update in own for event in update.events]
            assert events == [event for event in alone.events if event.type == "speech"]


def test_the_slots_stay_full_until_the_files_run_out(tmp_path):
    paths = write_corpus(tmp_path / "in", 3 * reading.SLOTS)
    sizes = [
        len(chunks)
        for chunks in reading.rounds(items(paths), JobSettings())
        if all(chunk.source.item.name < paths[-1].name for chunk in chunks)
    ]
    assert len(sizes) > 3
    assert set(sizes[:4]) == {reading.SLOTS}


def test_a_failure_reads_the_same_in_any_company_and_frees_its_slots(tmp_path):
    samples = bursts(60) / 32768
    samples[40_000] = np.nan
    bad = [tmp_path / f"nan{number}.wav" for number in range(3 * reading.SLOTS)]
    soundfile.write(bad[0], samples, 8000, "FLOAT")
    alone = scored(bad[:1])[bad[0].name][-1]
    assert "failed at 5.000 s" in alone.error
    for path in bad[1:]:
        path.hardlink_to(bad[0])
    for name, entries in scored(bad).items():
        assert entries[-1] == End(alone.seconds, alone.error.replace("nan0.wav", name))


def test_more_channels_than_slots(tmp_path):
    paths = write_corpus(tmp_path / "in", 3)
    soundfile.write(paths[1], np.tile(bursts(1)[:, None], 200), 8000)
    entries = scored(paths, "split")[paths[1].name]
    assert sum(len(entry.events) for entry in entries if isinstance(entry, Update)) == 200


def test_saturation_is_a_notice_that_names_the_input(tmp_path):
    quiet, loud = tmp_path / "quiet.wav", tmp_path / "loud.wav"
    soundfile.write(quiet, bursts(1, 16000) // 300, 16000)
    soundfile.write(loud, bursts(1, 16000) / 1500, 16000, "FLOAT")  # far past full scale
    found = scored([quiet, loud], pipeline=from_catalogue("silero-vad").quantize("int16", [quiet]))
    (notice,) = (entry for own in found.values() for entry in own if isinstance(entry, Notice))
    assert notice.text.startswith("loud.wav: ")
    assert notice.text.endswith("calibrate on audio like this")


def test_memory_does_not_grow_with_length_or_number(tmp_path):
    def peak(count, seconds):
        soundfile.write(tmp_path / "a.wav", np.resize(bursts(1), seconds * 8000), 8000)
        scorer = Scorer(tiny(), JobSettings(scores=True))
        tracemalloc.start()
        for _ in scorer.run(items([tmp_path / "a.wav"] * count)):
            pass
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(1, 1500) < 1.5 * peak(1, 150)
    assert peak(1300, 1) < 1.5 * peak(130, 1)
