import io
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from voxloom.stream import Event, StreamError
from voxloom.stream.corpus import entries
from voxloom.stream.corpus.entries import Begin, End, Notice, Update
from voxloom.stream.corpus.journal import Journal, Kind, Pack, open_journal

VERSION_1 = Path(__file__).with_name("version1")
MADE_WITH = {"model": "tiny"}
EVENTS = [Event("speech", 0.1, 1 / 3), Event("keyword", 1.0, 2.0, "声", 0.5)]
SCORES = np.float32([[0.25, -1], [1e-9, 3]])
RECORD = [Begin("caf\udce9.wav", 8000, 1), Update(0, EVENTS, SCORES), Notice("odd"), End(2.5)]


def append(pack, key, kind=Kind.DONE):
    record = io.BytesIO()
    for entry in RECORD:
        entries.write(record, entry)
    pack.append(kind, 100, 2.5, key, 7, record)


def assert_whole(journal, key):
    begin, update, *rest = journal.take(key)
    assert [begin, *rest] == [RECORD[0], *RECORD[2:]]
    assert (update.stream, update.events, update.scores.tolist()) == (0, EVENTS, SCORES.tolist())


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "job")


def test_version_1_is_resumed_and_its_failures_are_tried_again(folder):
    with open_journal(folder, MADE_WITH, resume=True) as journal:
        assert [journal.key(name) in journal for name in ("a", "failed", "b")] == [
            True,
            False,
            True,
        ]
        assert_whole(journal, journal.key("a"))
        assert_whole(journal, journal.key("b"))
    assert not folder.exists()


def test_a_pack_that_is_cut_or_damaged_anywhere_gives_only_whole_records(folder):
    (path,) = folder.glob("*.pack")
    data = path.read_bytes()
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 0x40]) + data[at + 1 :]):
            path.write_bytes(damaged)
            journal = Journal(folder, durable=True)
            assert journal.key("b") not in journal
            if at > len(data) // 2:
                assert_whole(journal, journal.key("a"))


def test_records_are_found_as_they_appear_and_count_once(folder):
    journal = Journal(folder, durable=False)
    packs, key = [Pack(folder), Pack(folder)], journal.key("c")
    packs[0].append(Kind.PROGRESS, 10, 1)
    journal.refresh()
    assert (key in journal, journal.progress()) == (False, (10, 1))
    for pack in packs:
        append(pack, key)
        journal.close(pack.path.name)
    assert (journal.count, journal.progress()) == (1, (100, 2.5))
    assert_whole(journal, key)
    assert not any(pack.path.exists() for pack in packs)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('{"version": 2, "model": "tiny"}', "differs in its version"),
        ('{"version": 1, "model": "huge"}', "differs in its model"),
        ("[1", "damaged"),
    ],
)
def test_another_job_is_refused_and_kept(folder, settings, message):
    (folder / "job.json").write_text(settings)
    with pytest.raises(StreamError, match=message), open_journal(folder, MADE_WITH, resume=True):
        pass
    assert any(folder.glob("*.pack"))


@pytest.mark.filterwarnings("ignore:a stopped run")
def test_a_run_without_resume_can_be_stopped_and_the_earlier_one_resumed(folder):
    with suppress(KeyboardInterrupt), open_journal(folder, MADE_WITH, resume=False) as journal:
        journal.refresh()
        assert journal.key("a") not in journal
        raise KeyboardInterrupt
    with open_journal(folder, MADE_WITH, resume=True) as journal:
        assert_whole(journal, journal.key("a"))


def test_another_job_drops_the_records_and_stops_their_writers(folder, recwarn):
    stale = Pack(folder)
    with open_journal(folder, {"model": "huge"}, resume=False) as journal:
        assert "dropped: it differs in its model" in str(recwarn.pop().message)
        assert not any(folder.glob("*.pack"))
        with pytest.raises(FileNotFoundError):
            append(stale, journal.key("c"))
        with pytest.raises(StreamError, match="another run"), open_journal(folder, MADE_WITH, True):
            pass
