"""The gateways' protocols, each with a session layer and a hub behind it."""

import asyncio
import functools
import io
import json

import msgspec
import soundfile
from websockets.frames import Opcode

from support import pipelines
from support.gateways import TWILIO_STOP, audiosocket, pieces, twilio_media, twilio_start
from support.handlers import HubClient, converse
from support.wires import Wire, framed
from voxloom.stream import StreamError
from voxloom.stream.gateways.audiosocket import AudioSocket
from voxloom.stream.gateways.connections import Connections
from voxloom.stream.gateways.handlers import Handler
from voxloom.stream.gateways.native import Native
from voxloom.stream.gateways.requests import Request, Response
from voxloom.stream.gateways.routes import Routes
from voxloom.stream.gateways.sessions import ClientPool
from voxloom.stream.gateways.settings import GatewaySettings
from voxloom.stream.gateways.twilio import Twilio
from voxloom.stream.gateways.vosk import Vosk
from voxloom.stream.gateways.wyoming import Wyoming
from voxloom.stream.net.worker.streams import offer_of

BREAK = b"\n--\n"  # between a WebSocket's messages, of which those that begin with "{" are text
AUDIO = pipelines.bursts(0.25)[-200:]
_TEXT = functools.partial(bytes.decode, errors="replace")


def _run(protocol, talk):
    """The model claims to do everything, so that every request gets a stream."""

    def guarded(handler):
        try:
            talk(handler)
        except StreamError as error:
            handler.close(error)

    offer = msgspec.structs.replace(offer_of(pipelines.tiny()), subject="words", keywords=["a"])
    peer = converse(pipelines.tiny(), protocol, guarded, [offer], slots=4, buffer_seconds=1)
    assert peer.error is None or peer.error.code != "internal"
    return peer


def over_websocket(protocol, data):
    def talk(handler):
        for message in data.split(BREAK):
            if not handler.closing:
                handler.receive(_TEXT(message) if message.startswith(b"{") else message)

    return _run(protocol, talk)


def over_frames(protocol, data):
    """The bytes of a WebSocket, whose call takes the fast path whenever it can."""

    async def run():
        async with ClientPool(lambda *_, **__: HubClient(pipelines.tiny().hub(slots=4))) as pool:
            pool.inventory.offers = [offer_of(pipelines.tiny())]
            with Wire(functools.partial(protocol, pool)) as wire:
                for piece in pieces(data[:20_000], 83):
                    wire.send(piece)
                    await asyncio.sleep(0)
                    wire.check()
                wire.frames()
            while (handler := wire.connection.handler).sessions:
                await asyncio.sleep(0)
            assert handler.error is None or handler.error.code != "internal"
            return handler

    return asyncio.run(run())


def over_tcp(protocol, data):
    def talk(handler):
        buffer = bytearray()
        for at in range(0, len(data), 61):
            buffer += data[at : at + 61]
            while not handler.closing and (message := handler.next_message(buffer)) is not None:
                handler.receive(message)

    return _run(protocol, talk)


def over_http(method, path, headers, data):
    """The first line is the query, and the rest is a body or a WebSocket's messages."""
    query, _, rest = data.partition(b"\n")
    request = Request(method, f"{path}?{_TEXT(query)}", headers)

    def routed(pool, peer):
        outcome, _ = Routes(GatewaySettings(), pool, Connections(1, 60)).route(request)
        if not isinstance(outcome, Response):
            return outcome(peer)
        assert outcome.status < 500
        (refused := Handler(pool, peer)).close(StreamError("refused", ""))
        return refused

    def post(handler):
        for piece in *pieces(rest, 61), b"":
            if not handler.closing:
                handler.receive(piece)

    return over_websocket(routed, rest) if request.is_websocket else _run(routed, post)


def _joined(*messages):
    texts = (json.dumps(each) if isinstance(each, dict) else each for each in messages)
    return BREAK.join(each.encode() if isinstance(each, str) else each for each in texts)


def stream_seeds():
    start = {"type": "start", "id": "a", "model": "tiny", "rate": 8000, "encoding": "s16le"}
    start |= {"settings": {"threshold": 0.6}, "want": ["scores", "utterances"], "stages": ["tiny"]}
    change = {"type": "configure", "settings": {"min_speech_duration_ms": 10}}
    yield _joined(start, AUDIO.tobytes(), change, b"", {"type": "end"})
    yield _joined(_wav(), {"type": "end"})


def frames_seeds():
    """The packets end where the pieces do, as the fast path needs."""
    start = framed(json.dumps({"type": "start", "rate": 8000}).ljust(77))
    fragments = framed(b"..", final=False) + framed(b"", Opcode.PING) + framed(b"..", Opcode.CONT)
    yield start + framed(bytes(77)) * 8 + fragments + framed(bytes(300)) + framed(b"", Opcode.CLOSE)


def twilio_seeds():
    start = twilio_start("CA", model="tiny", settings='{"threshold": 0.6}', return_audio="true")
    media = twilio_media(bytes(480))[::2] + twilio_media(bytes(8), "outbound")
    yield _joined(*start, *media, TWILIO_STOP)


def vosk_seeds():
    config = {
        "sample_rate": 8000,
        "words": 1,
        "max_alternatives": 2,
        "phrase_list": [],
        "model": "",
    }
    yield _joined({"config": config}, AUDIO.tobytes(), {"reset": 1}, b"..", {"eof": 1})


def wyoming_seeds():
    def message(type, payload=b"", **data):
        head = {"type": type, "data": data, "data_length": 2, "payload_length": len(payload)}
        return json.dumps(head).encode() + b"\n{}" + payload

    for request, width in (message("detect", names=["a"]), 2), (message("transcribe"), 4):
        format = {"rate": 8000, "width": width, "channels": width // 2, "timestamp": 5}
        audio = message("audio-start", **format) + message("audio-chunk", AUDIO.tobytes(), **format)
        yield message("describe") + message("ping") + request + audio + message("audio-stop")


def audiosocket_seeds():
    for end in audiosocket(0), audiosocket(0xFF, b"\1"):
        yield (
            audiosocket(1, bytes(16))
            + audiosocket(0x12, AUDIO.tobytes())
            + audiosocket(3, b"1")
            + end
        )


def deepgram_seeds():
    query = b"encoding=linear16&sample_rate=8000&utterance_end_ms=1000&keywords=a:2&channels="
    controls = [{"type": "Finalize"}, {"type": "Configure", "keyterms": ["a"]}]
    for channels in b"1\n", b"2&multichannel=true&extra=a:b\n":
        yield query + channels + _joined(AUDIO.tobytes(), *controls, {"type": "CloseStream"})
    yield b"encoding=opus\n" + _joined(b"\xf8\xff\xfe", controls[0], b"\xf8\xff\xfe")


def deepgram_file_seeds():
    yield b"utterances=true&utt_split=1&paragraphs=true&language=en&tag=a\n" + _wav()


def openai_seeds():
    part = b'--b\r\nContent-Disposition: form-data; name="%s"; filename="a.wav"\r\n\r\n%s\r\n'
    verbose = (b"response_format", b"verbose_json"), (b"timestamp_granularities[]", b"word")
    for fields in verbose, ((b"stream", b"true"), (b"languages[]", b"en")):
        yield b"\n" + b"".join(part % x for x in (*fields, (b"file", _wav()))) + b"--b--\r\n"


def _wav():
    soundfile.write(file := io.BytesIO(), AUDIO, 8000, format="WAV")
    return file.getvalue()


def _target(over, protocol, **options):
    return functools.partial(over, functools.partial(protocol, **options))


_FORM = {"content-type": "multipart/form-data; boundary=b"}
TARGETS = {
    "deepgram": (
        functools.partial(over_http, "GET", "/v1/listen", {"upgrade": "websocket"}),
        deepgram_seeds,
    ),
    "deepgram-file": (functools.partial(over_http, "POST", "/v1/listen", {}), deepgram_file_seeds),
    "openai": (
        functools.partial(over_http, "POST", "/v1/audio/transcriptions", _FORM),
        openai_seeds,
    ),
    "stream": (_target(over_websocket, Native), stream_seeds),
    "frames": (_target(over_frames, Native), frames_seeds),
    "twilio": (_target(over_websocket, Twilio, return_audio=False), twilio_seeds),
    "vosk": (_target(over_websocket, Vosk, rate=8000), vosk_seeds),
    "wyoming": (_target(over_tcp, Wyoming, languages=["en"]), wyoming_seeds),
    "audiosocket": (_target(over_tcp, AudioSocket, return_audio=True), audiosocket_seeds),
}
