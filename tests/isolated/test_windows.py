"""The main jobs on Windows, and what is peculiar to it. `make test-windows` uses Wine."""

import asyncio
import ctypes
import io
import json
import mmap
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest
import soundfile

from support import media, stages, tones
from support.commands import SPEECH, run, start
from support.data import ROOT
from support.gateways import Served, rest, say
from support.manual import blocks
from support.network import PATIENCE, Server
from support.pipelines import TINY, assert_same, bursts, streamed, tiny
from support.sound import StereoOnly, pretend_portaudio, wait_until
from voxloom.engine import cache, folders, load
from voxloom.engine.codegen import jit
from voxloom.engine.codegen.target import host
from voxloom.stream import AsyncClient
from voxloom.stream.adapters import silero, vosk
from voxloom.stream.corpus import journal, pools
from voxloom.stream.stages import archives

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")

VOSK = tones.CASES / "model"
STARTS = [0.578, 2.626, 6.018, 8.706]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The current folder, whose name no one code page can spell."""
    (here := tmp_path / "Zoë's 録音").mkdir()
    monkeypatch.chdir(here)
    return here


def found(*arguments, key="start"):
    lines = run("score", *arguments, "--format", "jsonl").stdout.splitlines()
    return [json.loads(line)[key] for line in lines]


def write_corpus(count):
    Path("in/deep").mkdir(parents=True)
    for number in range(count):
        soundfile.write(f"in/deep/{number}.wav", bursts(2, seed=number), 8000)


def test_the_readmes_commands_print_what_it_shows():
    program, shown = Path(sys.executable).with_name("voxloom"), blocks(ROOT / "README.md", "text")
    lines = re.findall(r"^voxloom (.*)", "".join(blocks(ROOT / "README.md", "sh")), re.M)
    for line, expected in zip(lines[:2], shown, strict=True):
        done = subprocess.run([program, *line.split()], cwd=ROOT, capture_output=True)
        assert done.returncode == 0, done.stderr
        assert done.stdout.decode().replace("\r", "").replace("\\", "/") == expected


def test_a_pipe_gets_utf8_and_gives_bytes_untouched():
    shutil.copy(SPEECH, "録音.flac")
    printed, _ = start("score", "録音.flac").communicate()
    assert printed.decode().startswith("録音.flac")
    printed, _ = start("score", "-", "-f", "jsonl").communicate(SPEECH.read_bytes())
    assert [json.loads(line)["start"] for line in printed.splitlines()] == STARTS


def test_a_closed_pipe_ends_a_command_quietly():
    with start("score", SPEECH) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_only_inputs_are_expanded():
    for name in "a [1].flac", "a 1.flac", "b.wav":
        shutil.copy(SPEECH, name)
    for pattern, ids in ("*.flac", {"a [1]", "a 1"}), ("a [1].flac", {"a [1]"}):
        printed, _ = start("score", pattern, "-f", "jsonl").communicate()
        assert {json.loads(line)["id"] for line in printed.splitlines()} == ids


def test_a_corpus_with_two_jobs_outlives_a_worker_and_resumes(monkeypatch):
    write_corpus(6)
    call = "score", "in", "-m", TINY, "--clips", "clips\\", "--scores", "s.npz", "--output"
    run(*call, "one.csv", "--jobs", 1)
    children, begin = [], pools.Processes.start

    def kill_the_first(pool, items):
        begin(pool, items)
        children[:] = pool._children
        if len(children) == 1:
            children[0].process.kill()

    monkeypatch.setattr(pools.Processes, "start", kill_the_first)
    run(*call, "two.csv", "--jobs", 2)
    assert len(children) > 2
    assert Path("two.csv").read_bytes() == Path("one.csv").read_bytes()
    soundfile.write("in/new.wav", bursts(2), 8000)
    run(*call, "two.csv", "--jobs", 2, "--resume")
    ids = {line.split(",")[0] for line in Path("two.csv").read_text().splitlines()}
    assert ids == {"id", "new", *(f"deep/{number}" for number in range(6))}
    assert set(np.load("s.npz")) == ids - {"id"}
    assert '"audio_filepath": "deep/0-' in Path("clips/index.jsonl").read_text()
    assert sorted(os.listdir()) == ["clips", "in", "one.csv", "s.npz", "two.csv"]  # noqa: PTH208


def test_an_output_that_is_open_elsewhere_is_kept_and_its_job_resumes():
    write_corpus(3)
    Path("out.csv").write_text("old")
    call = "score", "in", "-m", TINY, "--output", "out.csv", "--resume"
    with Path("out.csv").open() as held:
        assert "out.csv: it is read-only, or open in another" in run(*call, status=1).stderr
        assert held.read() == "old"
    assert list(Path().glob(".*.voxloom-job/*.pack"))
    run(*call)
    assert len(Path("out.csv").read_text().splitlines()) == 7


def test_a_job_is_locked_against_a_second_run(folder):
    write_corpus(2)
    with journal.open_journal(folder / ".out.csv.voxloom-job", None, False):
        assert "another run" in run("score", "in", "-m", TINY, "-o", "out.csv", status=1).stderr


def test_paths_with_drives_and_backslashes(folder):
    samples, words = tones.speak("eat a kite")
    soundfile.write(path := folder / "a.wav", samples, tones.RATE)
    Path("list.txt").write_text(f'"{path}"\r\n', "utf-8-sig")
    Path("wav.scp").write_text(f"x {path}\n", "utf-8")
    Path("commands.scp").write_text(f"x {sys.executable} cat.py a.wav |\n", "utf-8")
    Path("cat.py").write_text("import sys; sys.stdout.buffer.write(open(sys.argv[1], 'rb').read())")
    model = "-m", f"vosk:{VOSK}", "--allow-commands"
    for given in path, "list.txt", f"scp:{folder / 'wav.scp'}", "commands.scp":
        assert found(given, *model, key="text") == [" ".join(word for word, *_ in words)]
    both = f"ark,scp:{folder / 'f.ark'},{folder / 'f.scp'}"
    run("features", path, "--frontend", "mfcc", "--output", both)
    assert Path("f.scp").read_text("utf-8") == f"a {folder / 'f.ark'}:2\n"


def test_equal_names_on_two_drives_get_ids_of_their_own():
    shutil.copy(SPEECH, "speech.flac")
    assert len(set(found("speech.flac", SPEECH, key="id"))) == 2


@pytest.mark.parametrize("id", ["..\\x", "C:x", "a:b", "NUL"])
def test_no_id_names_a_file_outside_its_folder(id):
    Path("wav.scp").write_text(f"{id} {SPEECH}\n")
    assert "cannot name a file" in run("score", "wav.scp", "-o", "out\\", status=2).stderr


def test_no_member_of_an_archive_leaves_its_folder(folder):
    with tarfile.open("a.tar", "w") as archive:
        for name in "..\\..\\x/a", f"{folder.drive}/b", f"{folder}\\c/d":
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
    assert archives.untarred_files(folder / "a.tar", bool)[1] == [("a",), ("b",), ("d",)]


def test_a_list_in_the_ansi_code_page_is_refused_clearly():
    Path("list.txt").write_bytes("café.wav\n".encode("cp1252"))
    assert "save it as UTF-8" in run("score", "list.txt", status=1).stderr


def test_a_video_and_a_flac_file_are_written():
    Path("a.mp4").write_bytes(media.encode("mp4", "aac", video=10))
    stages.write(Path())
    for name in "clean.mp4", "clean.flac":
        run("score", "a.mp4", "-m", "filter.toml", "--audio", name)
        assert found(name) == pytest.approx(found("a.mp4"), abs=0.1)


def test_evaluate_compile_and_inspect():
    for name in "in/a.flac", "in/deep/a.flac":
        Path(name).parent.mkdir()
        shutil.copy(SPEECH, name)
    run("score", "in", "-f", "audacity", "-o", "truth\\")
    run("compile", "silero-vad", "-o", "vad.vlm")
    assert "is 0.00% at" in run("evaluate", "in", "-m", "vad.vlm", "--reference", "truth").stdout
    costs = load(TINY.with_suffix(".onnx"), states={"level": "next"}).profile(1)
    assert 0 < sum(cost.seconds for cost in costs) < 1


def test_listen(monkeypatch):
    pretend_portaudio(monkeypatch)
    begin = StereoOnly.start

    def speak(stream):
        begin(stream)
        stream.capture(110, sound=bursts(3, 48000) / 32768)

    monkeypatch.setattr(StereoOnly, "start", speak)
    lines = run("listen", "-m", TINY, "--duration", 2).stdout.splitlines()
    assert [json.loads(line)["type"] for line in lines].count("speech") == 2


def test_generated_code_grows_its_stack_in_order():
    source = """define i64 @deep(i64 %x) {
        %frame = alloca [40000 x i64]
        %far = getelementptr i64, ptr %frame, i64 %x
        store volatile i64 %x, ptr %far
        %y = load volatile i64, ptr %far
        ret i64 %y
    }"""
    library, results = jit.Library(source, host()), []
    deep = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(library.address("deep"))
    (thread := threading.Thread(target=lambda: results.append(deep(7)))).start()  # a new stack
    thread.join()
    assert "__chkstk" in jit.assembly(source, host())
    assert results == [7]


def test_a_mapped_entry_survives_a_second_writer_and_eviction(folder, monkeypatch):
    monkeypatch.setenv("VOXLOOM_HOME", str(folder))
    first = cache.kept(1, lambda: np.arange(9))
    assert isinstance(first.base, mmap.mmap)
    (path,) = (x for x in (folder / "mapped").iterdir() if not x.suffix)
    with folders.writing(path, path.parent) as file:
        file.write(path.read_bytes())
    monkeypatch.setattr(cache, "MAX_BYTES", 0)
    assert cache.kept(2, lambda: np.ones(3)).sum() + first.sum() == 39


def test_a_hub_a_search_and_the_drop_ins(folder):
    with tiny().hub(2) as hub:
        assert_same(streamed(hub, bursts(2), [160, 7], rate=8000), tiny().score(bursts(2), 8000))
    audio = soundfile.read(SPEECH, dtype="float32")[0]
    assert len(silero.get_speech_timestamps(audio, silero.load_silero_vad())) == 4
    recogniser = vosk.KaldiRecognizer(vosk.Model(str(VOSK)), tones.RATE)
    recogniser.AcceptWaveform(tones.speak("ten tea")[0].tobytes())
    assert json.loads(recogniser.FinalResult())["text"] == "ten tea"


def test_an_asynchronous_client_with_keys():
    async def call(address):
        async with AsyncClient(address, keys="keys/me", connect_timeout=PATIENCE) as client:
            await (stream := await client.open("a", rate=8000)).feed(bursts(2))
            return await stream.finish()

    run("keys", "keys", "--client", "me")
    Path("serve.toml").write_text("workers = 1\nkeys = 'keys\\server'\n")
    with Server("--config", "serve.toml") as server:
        assert_same(asyncio.run(call(server.address)), tiny().score(bursts(2), 8000))
        assert "refused" in run("status", "--server", server.address, status=1).stderr


class ServedUnderWine(Served):
    def errors(self):
        """Wine fails a send while another thread sends, and Python reports that for a signal."""
        return re.sub(r"(signal wakeup fd:\n(?:\{.*\n)*)Traceback", r"\1", super().errors())


def test_calls_through_serve_outlive_their_worker():
    audio = bursts(4)
    with (
        ServedUnderWine({"tiny": TINY}, "--token=secret") as served,
        served.client() as client,
        served.websocket("/stream?token=secret") as peer,
    ):
        call = client.open("direct", rate=8000)
        say(peer, "start", rate=8000)
        for half, kills in (audio[:15_000], True), (audio[15_000:], False):
            call.feed(half)
            peer.send(half.tobytes())
            if kills:
                wait_until(lambda: served.streams() == 2)
                os.kill(*served.children("worker"), signal.SIGTERM)  # Here that is a plain kill.
        say(peer, "finish")
        assert_same(call.finish(), tiny().score(audio, 8000))
        assert rest(peer)[1:-1] == served.events("tiny", audio, 8000)
        assert len(served.children("worker")) == 2
        served.process.kill()
        wait_until(lambda: len(served.logs("draining")) == 2)  # The children stop in order.
