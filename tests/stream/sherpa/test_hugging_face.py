"""`sherpa:OWNER/NAME`, against a mock of the hub on loopback.

Its library reads the environment when it is imported, so each use is a process of its own.
"""

import hashlib
import http.server
import json
import os
import sys
import termios
import threading
from contextlib import suppress
from subprocess import PIPE, Popen

import pytest

from support import sherpa

COMMIT = "c0" * 20
PROGRAM = """
import sys
from voxloom.stream import ManifestError, WeightsError, catalogue

for model in sys.argv[1:]:
    try:
        read = catalogue.manifest_of(f"sherpa:{model}")
        paths = [read.locate(network.path) for network in read.recipes[16000].networks]
        print(read.name, *(path.stat().st_size for path in paths))
    except (ManifestError, WeightsError) as error:
        print(error)
"""


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = self.server.files, self.path.partition("?")[0]
        name = path.removeprefix(f"/owner/model/resolve/{COMMIT}/")
        self.server.asked.append(name)
        if path == "/api/models/owner/model":
            about = {"id": "owner/model", "sha": COMMIT}
            self.answer(
                json.dumps(about | {"siblings": [{"rfilename": x} for x in files]}).encode()
            )
        elif name in files:
            self.answer(files[name])
        else:
            self.answer(b"", 401, "GatedRepo" if "gated" in path else "RepoNotFound")

    do_HEAD = do_GET

    def answer(self, body, status=200, error=""):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        folder = sherpa.write(tmp_path / "published", "lstm")
        server.files, server.asked = {x.name: x.read_bytes() for x in folder.iterdir()}, []
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        monkeypatch.setenv("VOXLOOM_HOME", str(tmp_path / "home"))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def load(*models):
    """Give a line about each model, and what a terminal shows meanwhile."""
    terminal, stderr = os.openpty()
    termios.tcsetwinsize(stderr, (24, 120))
    with Popen([sys.executable, "-c", PROGRAM, *models], stdout=PIPE, stderr=stderr) as process:
        os.close(stderr)
        shown = b""
        with suppress(OSError), os.fdopen(terminal, "rb", 0) as screen:
            while more := screen.read(4096):
                shown += more
        lines = process.stdout.read().decode().splitlines()
    assert process.returncode == 0, shown.decode()
    return lines, shown.decode()


def test_only_what_is_needed_is_fetched_and_then_no_network_is(hub):
    needed, roles = {*hub.files}, ["encoder", "decoder", "joiner"]
    sizes = " ".join(str(len(hub.files[f"{role}-epoch-9-avg-1.onnx"])) for role in roles)
    unused = "README.md", "test_wavs/0.wav", *(f"{role}-epoch-3-avg-1.onnx" for role in roles)
    hub.files |= dict.fromkeys(unused, b"unused")

    (first, missing, gated), shown = load("owner/model", "owner/other", "owner/gated")
    assert first == f"sherpa:owner/model {sizes}"
    assert {*hub.asked} & {*hub.files} == needed
    assert "encoder-epoch-9-avg-1.onnx" in shown
    assert "100%" in shown
    assert "cannot fetch owner/other from Hugging Face: there is no such folder" in missing
    assert "cannot fetch owner/gated from Hugging Face: it is gated" in gated

    hub.asked.clear()
    assert load("owner/model") == ([first], "")
    assert not hub.asked


def test_offline_another_programs_copy_runs_only_if_it_is_whole(hub, tmp_path):
    (repository := tmp_path / "hub/hub/models--owner--model/refs").mkdir(parents=True)
    (repository / "main").write_text(commit := "a" * 40)
    copy = sherpa.write(repository.parent / "snapshots" / commit, "lstm")
    hub.shutdown()
    hub.server_close()
    assert load("owner/model")[0][0].startswith("sherpa:owner/model ")
    next(copy.glob("joiner*")).unlink()
    assert "If you are offline" in load("owner/model")[0][0]


def test_offline_the_error_says_what_to_do(hub):
    hub.shutdown()
    hub.server_close()
    (said,), shown = load("owner/model")
    assert said.startswith("cannot fetch owner/model from Hugging Face: ")
    assert said.endswith("If you are offline, download it elsewhere and give its folder")
    assert not shown
