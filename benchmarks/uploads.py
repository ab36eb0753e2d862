"""`python -m benchmarks uploads`: a server's memory while it takes ever longer files by POST."""

import http.client
import json
import re
import tempfile
import time
from itertools import chain
from pathlib import Path

import click
import numpy as np
import soundfile

from benchmarks.gateway import require_gateway
from voxloom.stream import Pipeline
from voxloom.stream.gateways.settings import GatewaySettings
from voxloom.stream.net.addresses import Address
from voxloom.stream.server.roles import CoordinatorRole, GatewayRole, ProxyRole, WorkerRole
from voxloom.stream.server.supervisor import Supervisor
from voxloom.tools.bench import trials
from voxloom.tools.output.table import print_table

_HEADINGS = (
    "API",
    "minutes",
    "file's MB",
    "seconds",
    "score's",
    "gateway's MB",
    "worker's MB",
    "same",
)
_FORM = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n', b"\r\n--b--\r\n"


@click.command()
@click.option("-m", "--model", default="whisper:tiny", show_default=True, help="A recogniser.")
@click.option("--minutes", type=float, multiple=True, default=[1, 10, 60], show_default=True)
@trials.speech_option
def command(model: str, minutes: tuple[float, ...], speech: Path) -> None:
    """Send WAV files to Deepgram's and OpenAI's paths, and compare their words with `score`'s.

    The sizes are each process's peak so far, which only Linux tells.
    """
    require_gateway()
    server, port = (Address.parse("127.0.0.1:0").with_free_ports() for _ in range(2))
    (samples, rate), pipeline, rows = (
        soundfile.read(speech, dtype="int16"),
        Pipeline.load(model),
        [],
    )
    with Supervisor() as supervisor, tempfile.TemporaryDirectory() as folder:
        for role in (
            CoordinatorRole(server=server, log_level="error"),
            ProxyRole(server=server),
            WorkerRole(server=server, bind=Address.parse("127.0.0.1:0"), models=[model]),
            GatewayRole(server=server, settings=GatewaySettings(http=port), log_level="error"),
        ):
            supervisor.start([role])
        for length in sorted(minutes):
            path = Path(folder, "talk.wav")
            soundfile.write(path, np.resize(samples, round(60 * length * rate)), rate)
            began = time.perf_counter()
            words = [x.text for x in pipeline.score(path).events if x.type == "transcript"]
            expected, alone = " ".join(filter(None, words)), time.perf_counter() - began
            for api in "Deepgram", "OpenAI":
                began, same = time.perf_counter(), _transcript(port, api, path) == expected
                figures = path.stat().st_size / 1e6, time.perf_counter() - began, alone
                peaks = [_peak(child.process.pid) for child in supervisor.children[:1:-1]]
                sizes = (f"{each:,.1f}" for each in (*figures, *peaks))
                rows.append([api, f"{length:g}", *sizes, "yes" if same else "NO"])
    print_table([_HEADINGS, *rows], "<>")
    if any(row[-1] == "NO" for row in rows):
        raise click.ClickException("a transcript differs from that of `score`")


def _transcript(port: Address, api: str, path: Path) -> str:
    connection = http.client.HTTPConnection(port.host, port.port)
    with path.open("rb") as file:
        pieces = iter(lambda: file.read(1 << 16), b"")
        if api == "OpenAI":
            headers = {"Content-Type": "multipart/form-data; boundary=b"}
            body = chain(_FORM[:1], pieces, _FORM[1:])
            connection.request("POST", "/v1/audio/transcriptions", body, headers)
        else:
            connection.request("POST", "/v1/listen", pieces)
    with connection.getresponse() as response:
        answer = json.load(response)
    connection.close()
    if response.status != 200:
        raise click.ClickException(f"{api}'s path answered {answer}")
    if api == "OpenAI":
        return str(answer["text"])
    return str(answer["results"]["channels"][0]["alternatives"][0]["transcript"])


def _peak(pid: int) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1000
