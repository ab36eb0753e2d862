"""A soak's calls through a gateway. Each is checked by what its own protocol sends back."""

import base64
import http.client
import io
import json
import random
import select
import socket
import struct
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import numpy as np
import soundfile

from benchmarks.soak_load import LONGEST, PATIENCE, affordable, in_order
from voxloom.engine.graph.cells import Array
from voxloom.stream import Pipeline, Result
from voxloom.stream.audio.encodings import ENCODINGS, encode
from voxloom.stream.extras import needing
from voxloom.stream.gateways.settings import GatewaySettings
from voxloom.stream.net.worker.streams import offer_of
from voxloom.tools.bench.load import PERIOD, encoded

with needing("peers"):
    from websockets.sync.client import connect

_AUDIOSOCKET = {8000: 0x10, 16_000: 0x12, 48_000: 0x16}  # each rate's kind of message


@dataclass(frozen=True)
class _Call:
    id: int
    settings: GatewaySettings
    pipeline: Pipeline
    rate: int
    encoding: str
    sound: Array

    def packets(self) -> Iterator[bytes]:
        """In real time."""
        started, size = time.monotonic(), round(self.rate * PERIOD)
        for at in range(0, len(self.sound), size):
            time.sleep(max(started + at / self.rate - time.monotonic(), 0))
            yield self.sound[at : at + size].tobytes()

    def websocket(self, path: str, *messages: Iterable[object]) -> list[Any]:
        """Send these, and give all the answers. What is not bytes is JSON."""
        url = str(self.settings.http).replace("tcp", "ws", 1) + path
        with connect(url, proxy=None, open_timeout=PATIENCE, max_queue=None) as line:
            for message in chain(*messages):
                line.send(message if isinstance(message, bytes) else json.dumps(message))
            return [x if isinstance(x, bytes) else json.loads(x) for x in line]

    def post(self, path: str, kind: str, before: bytes = b"", after: bytes = b"") -> Any:
        """Post its sound as a WAV file, between these bytes, and give the answer."""
        soundfile.write(file := io.BytesIO(), self.sound, self.rate, format="WAV")
        address = self.settings.ports()["http"]
        with closing(http.client.HTTPConnection(address.host, address.port)) as line:
            line.request("POST", path, before + file.getvalue() + after, {"Content-Type": kind})
            answer = line.getresponse()
            if answer.status != http.HTTPStatus.OK:
                raise ConnectionError(answer.read())
            return json.load(answer)

    def tcp(self, protocol: str, *messages: Iterable[bytes]) -> io.BytesIO:
        address, answers = getattr(self.settings, protocol), bytearray()
        with socket.create_connection((address.host, address.port), PATIENCE) as line:
            for message in chain(*messages):
                line.sendall(message)
                if select.select([line], [], [], 0)[0]:
                    answers += line.recv(1 << 20)
            line.shutdown(socket.SHUT_WR)
            while more := line.recv(1 << 20):
                answers += more
        return io.BytesIO(answers)


# Each protocol makes a call, and returns a test of whether it was told what a file's result holds.
Check = Callable[[Result], bool]


def _stream(call: _Call) -> Check:
    start = {"type": "start", "model": call.pipeline.name, "rate": call.rate}
    opening = start | {"encoding": call.encoding, "want": ["events", "scores", "audio"]}
    answers = call.websocket("/stream", [opening], call.packets(), [{"type": "end"}])
    audio = b"".join(x for x in answers if isinstance(x, bytes))
    said = [x for x in answers if isinstance(x, dict)]

    late = offer_of(call.pipeline).utterance_stages
    events = [x for x in said if "start" in x]
    events.sort(key=lambda x: late.index(x["stage"]) if x.get("stage") in late else -1)

    def scores(stage: str) -> list[list[float]]:
        own = (x for x in said if x["type"] == "scores" and x["stage"] == stage)
        return [row for x in own for row in x["scores"]]

    return lambda result: (
        said[-1] == {"type": "end"}
        and events == [event.as_dict() for event in in_order(call.pipeline, result.events)]
        and audio == _audio(result, call.encoding)
        and all(
            scores(stage) == (own.scores.tolist() if own.scores.size else [])
            for stage, own in (result.stages or {call.pipeline.name: result}).items()
        )
    )


def _twilio(call: _Call) -> Check:
    start = {"streamSid": f"twilio-{call.id}", "customParameters": {"model": call.pipeline.name}}
    media = (
        {"event": "media", "media": {"timestamp": 20 * n, "payload": base64.b64encode(x).decode()}}
        for n, x in enumerate(call.packets())
    )
    answers = call.websocket(
        "/twilio", [{"event": "start", "start": start}], media, [{"event": "stop"}]
    )
    audio = b"".join(base64.b64decode(x["media"]["payload"]) for x in answers)
    return lambda result: audio == _audio(result, "mulaw")


def _vosk(call: _Call) -> Check:
    config = {"config": {"sample_rate": call.rate, "model": call.pipeline.name}}
    answers = call.websocket("/vosk", [config], call.packets(), [{"eof": 1}])
    words = [word for x in answers for word in x.get("text", "").split()]
    return lambda result: words == _text(result).split()


def _deepgram(call: _Call) -> Check:
    options = {"model": call.pipeline.name, "encoding": "linear16", "sample_rate": call.rate}
    # Whisper would otherwise take a call to be in English.
    options |= {"language": "multi"} if offer_of(call.pipeline).languages else {}
    path = f"/v1/listen?interim_results=true&{urlencode(options)}"
    answers = call.websocket(path, call.packets(), [{"type": "CloseStream"}])
    finals = [x["channel"]["alternatives"][0] for x in answers if x.get("is_final")]
    words = [(x["start"], x["end"]) for final in finals for x in final["words"]]
    text = " ".join(final["transcript"] for final in finals)
    return lambda result: answers[-1]["type"] == "Metadata" and _says(result, text, words)


def _deepgram_post(call: _Call) -> Check:
    answer = call.post(f"/v1/listen?{urlencode({'model': call.pipeline.name})}", "audio/wav")
    said = answer["results"]["channels"][0]["alternatives"][0]
    words = [(x["start"], x["end"]) for x in said["words"]]
    return lambda result: _says(result, said["transcript"], words)


def _openai(call: _Call) -> Check:
    fields = {"model": call.pipeline.name, "response_format": "verbose_json"}
    fields["timestamp_granularities[]"] = "word"
    boundary = uuid.uuid4().hex
    part = f"--{boundary}\r\nContent-Disposition: form-data; name="
    form = "".join(f'{part}"{name}"\r\n\r\n{value}\r\n' for name, value in fields.items())
    answer = call.post(
        "/v1/audio/transcriptions",
        f"multipart/form-data; boundary={boundary}",
        f'{form}{part}"file"; filename="call.wav"\r\n\r\n'.encode(),
        f"\r\n--{boundary}--\r\n".encode(),
    )
    words = [(x["start"], x["end"]) for x in answer["words"]]
    return lambda result: _says(result, answer["text"], words)


def _audiosocket(call: _Call) -> Check:
    def message(kind: int, payload: bytes) -> bytes:
        return struct.pack(">BH", kind, len(payload)) + payload

    sound = (message(_AUDIOSOCKET[call.rate], packet) for packet in call.packets())
    hello, audio = message(1, uuid.UUID(int=call.id).bytes), bytearray()
    answers = call.tcp("audiosocket", [hello], sound, [message(0, b"")])
    while head := answers.read(3):
        audio += answers.read(int.from_bytes(head[1:]))
    return lambda result: audio == _audio(result, "s16le")


def _wyoming(call: _Call) -> Check:
    def message(type: str, payload: bytes = b"") -> bytes:
        data = {"name": call.pipeline.name, "rate": call.rate, "width": 2, "channels": 1}
        head = {"type": type, "data": data, "payload_length": len(payload)}
        return json.dumps(head).encode() + b"\n" + payload

    request = [message("transcribe")] if offer_of(call.pipeline).transcribes else []
    sound, said = (message("audio-chunk", packet) for packet in call.packets()), []
    answers = call.tcp("wyoming", request, sound, [message("audio-stop")])
    while line := answers.readline():
        head = json.loads(line)
        data = json.loads(answers.read(head["data_length"]))
        if not head["type"].startswith("transcript-"):
            said.append((head["type"], data.get("text", data.get("timestamp"))))
    if request:
        return lambda result: said == [("transcript", _text(result))]
    names = {"speech_start": "voice-started", "speech": "voice-stopped"}
    return lambda result: (
        said
        == [
            (names[x.type], round(1000 * (x.end or x.start)))
            for x in result.events
            if x.type in names
        ]
    )


def _says(result: Result, text: str, words: list[tuple[float, float]]) -> bool:
    """Whether it has this text, and words with these starts and ends."""
    spoken = [x for x in result.events if x.type == "transcript" and x.text]
    times = [(word.start, word.end) for event in spoken for word in event.words or [event]]
    # Chinese and Japanese transcripts are joined with no space.
    return (text.replace(" ", ""), words) == (_text(result).replace(" ", ""), times)


def _text(result: Result) -> str:
    return " ".join(x.text for x in result.events if x.type == "transcript" and x.text)


def _audio(result: Result, encoding: str) -> bytes:
    return b"" if result.audio is None else encode(result.audio, encoding)


class Callers:
    """They use each protocol for which one of the pipelines gives something to check."""

    def __init__(
        self,
        settings: GatewaySettings,
        pipelines: Mapping[Pipeline, Pipeline],
        speech: Path,
        calls: int,
        seed: int,
    ) -> None:
        """Each pipeline that checks a call is mapped to the one that checks a POST."""
        self._for_files = pipelines
        self.counts = Counter[str]()
        self.faults: list[str] = []
        self.calls: dict[Future[Check], tuple[str, _Call, float]] = {}  # and when each must be over
        self._settings, self._random, self._most, self._made = (
            settings,
            random.Random(seed),
            calls,
            0,
        )
        self._threads = ThreadPoolExecutor(calls)
        # AudioSocket cannot name a pipeline, and Wyoming only one that transcribes.
        usual = [each for each in pipelines if each.name == settings.model]
        offers = {each: offer_of(each) for each in pipelines}
        worded = [each for each in pipelines if offers[each].transcribes]
        plain = [each for each in usual if each not in worded and not offers[each].keywords]
        able = {
            _stream: list(pipelines),
            _twilio: [each for each in pipelines if each.makes_audio],
            **dict.fromkeys((_vosk, _deepgram, _deepgram_post, _openai), worded),
            _audiosocket: [each for each in usual if each.makes_audio],
            _wyoming: plain + worded,
        }
        self._protocols = [(protocol, each) for protocol, each in able.items() if each]
        self._sounds = {(rate, "s16le"): encoded(speech, rate, "s16le") for rate in _AUDIOSOCKET}
        self._sounds[8000, "mulaw"] = encoded(speech, 8000, "mulaw")

    def advance(self, longest: float) -> None:
        """Check the calls that have ended, and begin others that last up to so many seconds."""
        now = time.monotonic()
        for future, (name, call, deadline) in list(self.calls.items()):
            if future.done() or now > deadline:
                del self.calls[future]
                self.counts[name] += 1
                if fault := _judge(future, call):
                    self.faults.append(f"{name} call {call.id} ({call.pipeline.name}) {fault}")
        while longest > 0 and len(self.calls) < self._most:
            chance, self._made = self._random, self._made + 1
            protocol, pipelines = self._protocols[self._made % len(self._protocols)]
            kind = (
                (8000, "mulaw")
                if protocol is _twilio
                else (chance.choice([*_AUDIOSOCKET]), "s16le")
            )
            places = np.arange(chance.randint(1, max(round(min(longest, LONGEST) * kind[0]), 1)))
            sound = self._sounds[kind].take(places + chance.randrange(1 << 20), mode="wrap")
            running = {call.pipeline for _, call, _ in self.calls.values()}
            pipeline = chance.choice(affordable(pipelines, running))
            if protocol in (_deepgram_post, _openai):
                pipeline = self._for_files[pipeline]
            call = _Call(self._made, self._settings, pipeline, *kind, sound)
            deadline = time.monotonic() + LONGEST + PATIENCE  # Checking may have taken long.
            self.calls[self._threads.submit(protocol, call)] = protocol.__name__[1:], call, deadline

    def close(self) -> None:
        self._threads.shutdown(wait=False)


def _judge(future: Future[Check], call: _Call) -> str | None:
    if not future.done():
        return "stalled"
    if error := future.exception():
        return f"failed: {error!r}"
    samples = ENCODINGS[call.encoding].decode(call.sound.tobytes())
    return None if future.result()(call.pipeline.score(samples, call.rate)) else "differs"
