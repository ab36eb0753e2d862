import json
import os
import resource
import shutil
import signal
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import soundfile

from support.commands import run, start
from support.corpus import ECHO, contents, until, write_corpus
from support.data import package
from support.pipelines import TINY, bursts, tiny
from voxloom.engine.storage import atomic_write
from voxloom.stream.corpus import pools
from voxloom.stream.corpus.job import Item
from voxloom.stream.corpus.run import Progress
from voxloom.stream.corpus.scorer import Scorer
from voxloom.stream.outputs import open_output
from voxloom.tools.output import progress

SCORE = ["score", "in", "--model", TINY]
OUTPUTS = ["--output", "out/events.jsonl", "--scores", "out/scores.npz"]


@pytest.fixture(autouse=True)
def paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("out").mkdir()
    Path("echo.toml").write_text(ECHO)
    return write_corpus("in", 30)


def written(*arguments, status=0):
    """What a run prints and leaves, which is then cleared away."""
    result = run(*arguments, status=status)
    files = contents("out")
    shutil.rmtree("out")
    Path("out").mkdir()
    return result.stdout, result.stderr, files


def add_long_files(count):
    soundfile.write("long.wav", np.resize(bursts(1), 8000 * 300), 8000)
    for number in range(count):
        Path(f"in/long{number}.wav").hardlink_to("long.wav")


def room(most):
    """For a new process: a disk that is full once a file has so many bytes."""
    return partial(resource.setrlimit, resource.RLIMIT_FSIZE, (most, most))


def children(pid):
    return package("psutil").Process(pid).children()


def has_ended(process):
    psutil = package("psutil")
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    "arguments",
    [
        [*SCORE, "--scores", "ark,scp:out/a.ark,out/a.scp", "--channel", "split"],
        ["score", "in", "--model", "echo.toml", "--audio", "out/clean"],
        ["features", "in", "--frontend", "kaldi-fbank", "--output", "out/a.npz"],
    ],
    ids=["scores", "audio", "features"],
)
def test_any_number_of_jobs_gives_the_same_bytes(arguments, paths):
    os.truncate(paths[3], paths[3].stat().st_size - 100)
    Path(os.fsdecode(b"in/caf\xe9.wav")).write_text("not audio")
    soundfile.write("in/opposed.wav", np.stack([bursts(1), -bursts(1)], axis=1), 8000)
    _, errors, files = one = written(*arguments, "--jobs", 1, status=1)
    assert errors.count("voxloom: error: in/") == 2
    assert files
    assert not any(name.startswith(".") or "/." in name for name in files)
    assert written(*arguments, "--jobs", 3, status=1) == one


def test_shards_join_up_as_the_whole():
    whole = run(*SCORE, "-f", "audacity").stdout
    assert (
        "".join(run(*SCORE, "-f", "audacity", "--shard", f"{i}/31").stdout for i in range(1, 32))
        == whole
    )


def test_the_suffix_of_an_output_chooses_its_format():
    for name, style in [("a.RTTM", "rttm"), ("a.csv", "csv"), ("a.txt", "table")]:
        assert not run(*SCORE, "-o", name).stdout
        assert Path(name).read_bytes() == run(*SCORE, "-f", style).stdout_bytes
    older = Path("a.csv").read_bytes()
    run("score", "gone.wav", "lost.wav", "-m", TINY, "-o", "a.csv", status=1)
    assert Path("a.csv").read_bytes() == older


def test_a_small_job_starts_no_process(monkeypatch):
    monkeypatch.delattr("subprocess.Popen")
    assert "speech" in run(*SCORE).stdout


def test_a_wav_scp_gives_the_ids_and_runs_nothing(paths):
    Path("wav.scp").write_text(f"z {paths[0]}\nbad touch ran |\nZ/1 {paths[0]}\n")
    for argument in ("wav.scp", "scp:wav.scp"):
        result = run("score", argument, "-m", TINY, "--scores", "a.npz", status=1)
        assert "wav.scp, line 2: bad: commands are never run" in result.stderr
        assert list(np.load("a.npz")) == ["z", "Z/1"]
    assert not Path("ran").exists()
    Path("wav.scp").write_text(f"../up {paths[0]}\n")
    assert "../up" in run("score", "wav.scp", "-m", "echo.toml", "--audio", "out", status=2).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--shard 0/2", "from 1 to N"),
        ("--shard 3/2", "from 1 to N"),
        ("--resume", "needs a file"),
        ("--output in/000.wav", "is an input"),
        ("--output scores.npz", "use --scores"),
        ("--output ark:scores", "use --scores"),
        ("--output clean.wav", "use --audio"),
        ("--jobs 2 --scheduler inproc://none", "its own workers"),
        ("--scheduler inproc://none", "`cluster` extra"),
    ],
)
def test_wrong_calls(monkeypatch, arguments, message):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert message in run(*SCORE, *arguments.split(), status=2).stderr


def test_a_model_with_no_events_says_how_to_keep_its_results():
    assert "--audio saves" in run("score", "in/000.wav", "-m", "echo.toml").stderr


def test_a_json_suffix_gives_lines_of_json():
    run(*SCORE, "--output", "out/events.json")
    assert Path("out/events.json").read_text() == run(*SCORE, "--format", "jsonl").stdout


def stop_before_the_end(arguments, number=signal.SIGKILL):
    """Standard input holds the run open once the files have been listed. Returns its workers."""
    with start(*arguments, "-", "--rate", 8000, "--jobs", 2) as process:
        until(lambda: process.stdout.readline().startswith(b"in/029"))
        workers = children(process.pid)
        process.send_signal(number)
        process.wait()
        return workers, process.stderr.read().decode()


@pytest.fixture
def opened(monkeypatch):
    """The files that this process reads."""
    names, original = [], Item._open
    monkeypatch.setattr(Item, "_open", lambda *a: names.append(a[0].name) or original(*a))
    return names


def test_resuming_after_a_kill_redoes_only_what_has_changed(paths, opened):
    arguments = ["score", "in", "-m", "echo.toml", "--audio", "out/a", "--scores", "out/a.npz"]
    workers, _ = stop_before_the_end(arguments)
    assert len(workers) == 2
    until(lambda: all(map(has_ended, workers)))
    assert not Path("out/a.npz").exists()

    for other in (["--set", "frontend.scale=2"], ["--channel", "0"]):
        refusal = run(*arguments, "--rate", 8000, "--resume", *other, status=2)
        assert "cannot be resumed" in refusal.stderr
    shutil.copy(paths[0], paths[3])
    Path("out/a/005.wav").unlink()
    resumed = written(*arguments, "--rate", 8000, "--resume")
    assert sorted(opened) == ["in/003.wav", "in/005.wav"]
    assert resumed == written(*arguments, "--rate", 8000)


def test_a_signal_keeps_the_records_and_says_so(opened):
    arguments = [*SCORE, "--scores", "out/a.npz"]
    workers, errors = stop_before_the_end(arguments, signal.SIGTERM)
    assert all(map(has_ended, workers))
    assert "add --resume" in errors
    assert os.listdir("out") == [".a.npz.voxloom-job"]  # noqa: PTH208
    run(*arguments, "--rate", 8000, "--resume")
    assert not opened


def test_forgetting_resume_gets_a_warning(opened):
    arguments = [*SCORE, "--scores", "out/a.npz"]
    stop_before_the_end(arguments)
    assert "stop and add --resume" in run(*arguments, "--rate", 8000).stderr
    assert len(opened) == 30


def test_a_resume_that_finds_no_input_keeps_the_work(opened):
    arguments = [*SCORE, "--scores", "out/a.npz"]
    stop_before_the_end(arguments)
    Path("in").rename("unmounted")
    assert "is kept" in run(*arguments, "--rate", 8000, "--resume", status=1).stderr
    Path("unmounted").rename("in")
    opened.clear()
    run(*arguments, "--rate", 8000, "--resume")
    assert not opened
    assert len(np.load("out/a.npz")) == 30


def test_a_resume_takes_none_of_its_own_audio_for_input(opened):
    arguments = ["score", "in", "-m", "echo.toml", "--audio", "in/clean"]
    stop_before_the_end(arguments)
    run(*arguments, "--rate", 8000, "--resume")
    assert not opened
    assert len(contents("in/clean")) == 30
    run(*arguments)  # nor does the next job
    assert len(contents("in/clean")) == 30


def test_a_resume_scores_a_new_input_below_the_audio_folder(paths, opened):
    arguments = ["score", "in", "-m", "echo.toml", "--audio", "."]
    stop_before_the_end(arguments)
    shutil.copy(paths[0], "in/new.wav")
    run(*arguments, "--rate", 8000, "--resume")
    assert opened == ["in/new.wav"]


def test_a_resume_goes_on_from_the_share_that_was_done(paths, monkeypatch):
    arguments, shares = [*SCORE, "--scores", "out/a.npz"], []
    stop_before_the_end(arguments)
    paths[0].touch()
    monkeypatch.setattr(progress.Meter, "show", lambda _, now: shares.append(now.share))
    run(*arguments, "--rate", 8000, "--resume")
    assert 0.9 < shares[0] < shares[-1] == 1


def test_a_resume_clears_a_picture_that_was_cut_short():
    package("matplotlib")
    killed = atomic_write(Path("out/a.png"))
    with suppress(FileNotFoundError), killed:
        run("score", "in/000.wav", "-m", TINY, "-o", "a.csv", "--plot", "out/a.png", "--resume")
        assert list(contents("out")) == ["a.png"]


def split_model():
    """The tiny pipeline, with its weights in a file that the manifest does not name."""
    onnx = package("onnx")
    where = {"save_as_external_data": True, "location": "tiny.data", "size_threshold": 0}
    model = onnx.load(TINY.with_suffix(".onnx"))
    for tensor in model.graph.initializer:  # only raw bytes can be moved out
        tensor.CopyFrom(
            onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor), tensor.name)
        )
    onnx.save(model, "tiny.onnx", **where)
    return shutil.copy(TINY, "tiny.toml")


def test_a_resume_notices_other_external_weights():
    arguments = ["score", "in", "-m", split_model(), "--scores", "out/a.npz"]
    stop_before_the_end(arguments)
    weights = Path("tiny.data").read_bytes()
    Path("tiny.data").write_bytes(bytes([weights[0] ^ 1]) + weights[1:])
    assert "differs in its model" in run(*arguments, "--rate", 8000, "--resume", status=2).stderr


@pytest.mark.parametrize("name", ["tiny.toml", "tiny.onnx", "tiny.data", "in/001.wav"])
def test_no_output_replaces_what_a_pipeline_is_made_from(name):
    fixed = "--precision", "int16", "--calibrate", "in/001.wav"
    arguments = ["score", "in/000.wav", "-m", split_model(), *fixed, "--scores", f"ark:{name}"]
    before = contents(".")
    assert "is an input" in run(*arguments, status=2).stderr
    assert contents(".") == before


def test_a_shard_with_no_inputs_writes_its_files():
    run(*SCORE, *OUTPUTS, "--shard", "1/31")
    assert not Path("out/events.jsonl").read_bytes()
    assert not list(np.load("out/scores.npz"))


def test_ids_need_no_utf8_locale(paths):
    Path("wav.scp").write_bytes(f"é {paths[0]}\n".encode())
    plain = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    with start("score", "wav.scp", "-m", "echo.toml", "--audio", "out", env=plain) as process:
        assert (process.communicate()[1], process.returncode) == (b"", 0)
    assert os.listdir(b"out") == ["é.wav".encode()]  # noqa: PTH208


@pytest.mark.parametrize(
    ("most", "arguments", "name"),
    [
        (20, OUTPUTS, "job.json"),
        (500, [*OUTPUTS, "--jobs", 2], "pipeline.vlm"),
        (500, OUTPUTS, ".events.jsonl.voxloom-job"),
    ],
)
def test_a_full_disk_is_named_and_can_be_resumed(most, arguments, name):
    expected = written(*SCORE, *OUTPUTS)
    with start(*SCORE, *arguments, preexec_fn=room(most)) as process:
        errors = process.communicate()[1].decode()
    assert errors.endswith(f"{name}: File too large\n")
    assert ("is kept" in errors) == any(Path("out").glob(".*/*.pack"))
    assert written(*SCORE, *arguments, "--resume") == expected


@pytest.mark.parametrize("name", ["a.wav", "a.flac"])
@pytest.mark.parametrize("missing", [10, 10_000])
def test_audio_that_does_not_fit_on_the_disk_is_an_error(name, missing):
    arguments = ["score", "in/000.wav", "-m", "echo.toml", "--audio", f"out/{name}"]
    with start(*arguments, preexec_fn=room(len(written(*arguments)[2][name]) - missing)) as process:
        assert process.communicate()[1].decode().endswith(f"out/{name}: File too large\n")
    assert (process.returncode, contents("out")) == (1, {})


def test_a_failed_write_names_its_own_file():
    with (
        open_output(Path("/dev/full")) as full,
        pytest.raises(OSError, match="/dev/full"),
        open_output(Path("out/other")),
    ):
        full.write(bytes(1 << 20))


def test_an_output_that_cannot_be_opened_is_named_as_it_was_given():
    error = run("score", "in/000.wav", "-m", TINY, "-o", "gone/a.csv", status=1).stderr
    assert error == "voxloom: error: gone/a.csv: cannot be written: No such file or directory\n"


def test_a_kill_in_mid_task_ends_the_workers_and_is_resumed():
    add_long_files(12)
    expected = written(*SCORE, *OUTPUTS)
    with start(*SCORE, *OUTPUTS, "--jobs", 2) as process:
        until(lambda: any(pack.stat().st_size > 999 for pack in Path("out").glob(".*/*.pack")))
        workers = children(process.pid)
        process.kill()
    until(lambda: all(map(has_ended, workers)))
    assert written(*SCORE, *OUTPUTS, "--resume") == expected


def test_a_killed_worker_is_replaced():
    expected = written(*SCORE, *OUTPUTS)[2]
    with start(*SCORE, *OUTPUTS, "--jobs", 2) as process:
        until(lambda: children(process.pid))[0].kill()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
    assert contents("out") == expected


def test_a_file_that_kills_its_worker_fails_alone(monkeypatch):
    class Fragile(pools.Inline):
        def __init__(self, spec, size):
            super().__init__(Scorer(tiny(), spec.settings), Path(spec.folder))

        def wait(self, seconds):
            if self._task and any(item.name == "in/004.wav" for item in self._task[0]):
                (items, *_), self._task = self._task, None
                return [(items, None)]
            return super().wait(seconds)

    lines = run(*SCORE, "-f", "jsonl").stdout.splitlines()
    monkeypatch.setattr(pools, "Processes", Fragile)
    result = run(*SCORE, "-f", "jsonl", "--jobs", 2, status=1)
    assert result.stderr == "voxloom: error: in/004.wav: the process that read it died, twice\n"
    assert result.stdout.splitlines() == [x for x in lines if json.loads(x)["id"] != "004"]


def test_a_cluster_that_loses_a_worker_gives_the_same_bytes(tmp_path):
    distributed = package("distributed")
    add_long_files(24)
    expected = written(*SCORE, *OUTPUTS)[2]
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    options |= {"scheduler_kwargs": {"dashboard": False}, "local_directory": tmp_path / "dask"}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        client.run(os.chdir, tmp_path / "dask")  # a worker's folder is not the command's
        pids = client.run(os.getpid)
        with start(*SCORE, *OUTPUTS, "--scheduler", cluster.scheduler_address) as process:
            until(lambda: len(list(Path("out").glob(".*/*.pack"))) == 2)
            busy = next(worker for worker, tasks in client.processing().items() if tasks)
            os.kill(pids[busy], signal.SIGKILL)
            assert (process.stderr.read(), process.wait()) == (b"", 0)
    assert contents("out") == expected


def test_a_log_gets_progress_with_speed_and_time_left(monkeypatch, capsys):
    times = iter([0, 0, 10, 40])
    monkeypatch.setattr(progress.time, "monotonic", lambda: next(times, 40))
    meter = progress.Meter(2000)
    meter.show(Progress(100, 600, 0.125))
    meter.show(Progress(1000, 36_600, 0.5))
    line = "voxloom: progress: 50%  1,000/2,000 files  10:10:00 audio  1,200x  0:40 left\n"
    assert capsys.readouterr().err == line
