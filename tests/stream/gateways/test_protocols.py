"""Each protocol, through a real server, gives what the same audio gives as a file."""

import base64
import io
import json
import os
import signal
import uuid
from contextlib import ExitStack
from functools import partial

import msgspec
import numpy as np
import pytest
import soundfile
from wyoming.asr import Transcribe
from wyoming.audio import AudioChunk, AudioStart, AudioStop
from wyoming.error import Error
from wyoming.info import Describe, Info
from wyoming.ping import Ping, Pong
from wyoming.vad import VoiceStarted, VoiceStopped
from wyoming.wake import Detect, Detection, NotDetected

from support import ctc, media, stages
from support.gateways import (
    TWILIO_STOP,
    Gateway,
    WyomingPeer,
    audiosocket,
    audiosocket_rest,
    pieces,
    rest,
    say,
    twilio_media,
    twilio_start,
)
from support.handlers import converse
from support.network import PATIENCE
from support.pipelines import bursts
from support.sound import wait_until
from voxloom.stream import Stream
from voxloom.stream.audio.encodings import ENCODINGS, as_int16, encode
from voxloom.stream.gateways.twilio import Twilio
from voxloom.stream.gateways.vosk import Vosk
from voxloom.stream.gateways.wyoming import Wyoming
from voxloom.stream.net.worker.streams import offer_of

AUDIO = bursts(5)
MULAW = encode(AUDIO / 32768, "mulaw")
DECODED = ENCODINGS["mulaw"].decode(MULAW)
WORDS = as_int16(ctc.spoken("..hello there" + "." * 30 + "bye now.."))
WHISTLES = as_int16(stages.scene(8000, ("-", 0.5), ("w", 0.3), ("-", 2), ("w", 0.3), ("-", 0.3)))


def streamed(served, data, size, **start):
    with served.websocket("/stream") as connection:
        if start:
            say(connection, "start", **start)
        for piece in pieces(data, size):
            connection.send(piece)
        say(connection, "end")
        return rest(connection)


@pytest.mark.parametrize("encoding", ["mulaw", "alaw"])
def test_companding_picks_the_nearest_level(encoding):
    samples = np.arange(-32768, 32768, 7) / 32768
    decode = ENCODINGS[encoding].decode
    nearest = abs(samples[:, None] - decode(bytes(range(256)))).min(axis=1)
    assert (abs(decode(encode(samples, encoding)) - samples) == nearest).all()


def test_a_stream_gives_scores_audio_events_and_utterances(served):
    start = {"id": "<a>", "model": "list", "rate": 8000, "want": stages.EVERYTHING}
    ready, *messages, end = streamed(served, AUDIO.tobytes(), 999, **start)
    expected = served.pipelines["list"].score(AUDIO, 8000)
    assert ready == {
        "type": "ready",
        "id": "<a>",
        "model": "list",
        "rate": 8000,
        "encoding": "s16le",
    }
    assert end == {"type": "end"}
    audio = b"".join(each for each in messages if isinstance(each, bytes))
    assert audio == as_int16(expected.audio).tobytes()
    texts, scores = [each for each in messages if isinstance(each, dict)], []
    for each in texts:
        if each["type"] == "scores":
            assert (each["stage"], each["first"]) == ("vad", len(scores))
            scores += each["scores"]
    assert scores == expected.scores.tolist()
    events = [each for each in texts if each["type"] != "scores"]
    sounds = [base64.b64decode(each.pop("audio")) for each in events if each["type"] == "speech"]
    assert events == [event.as_dict() for event in expected.events]
    assert len(sounds) == 5
    assert all(sound in audio for sound in sounds)


def test_a_stream_has_settings_of_its_own(served):
    with served.websocket("/stream") as connection:
        say(connection, "start", rate=8000, settings={"min_speech_duration_ms": 5000})
        connection.send(AUDIO[:16000].tobytes())
        say(connection, "configure", settings={"treshold": 0.1})
        say(connection, "configure", settings={"min_speech_duration_ms": 100})
        connection.send(AUDIO[16000:].tobytes())
        say(connection, "end")
        _, refused, taken, *events, _ = rest(connection)
    assert "threshold" in refused["refusal"]
    assert taken == {"type": "configured", "refusal": None}
    assert [int(event["start"]) for event in events if event["type"] == "speech"] == [2, 3, 4]


def test_a_flush_ends_the_speech_at_its_sample(served):
    with served.websocket("/stream") as connection:
        say(connection, "start", rate=8000)
        connection.send(AUDIO[:4000].tobytes())
        say(connection, "flush")
        _, _, speech, flushed = (json.loads(connection.recv(60)) for _ in range(4))
    assert (speech["type"], speech["end"]) == ("speech", 0.5)
    assert flushed == {"type": "flushed", "start": 0.5}
    with served.websocket("/stream") as connection:
        say(connection, "start")
        say(connection, "flush")
        assert "a flush needs a start with a rate" in rest(connection)[-1]["message"]


def test_a_long_file_sent_at_once_is_held_back_and_not_lost(served):
    audio = bursts(200)
    events = streamed(served, audio.tobytes(), 1 << 20, rate=8000, want=["events"])[1:-1]
    assert events == served.events("tiny", audio, 8000)


@pytest.mark.parametrize("kind", ["webm", "wav"])
def test_a_file_needs_no_start(served, kind):
    if kind == "wav":
        soundfile.write(file := io.BytesIO(), np.c_[AUDIO, AUDIO], 8000, "PCM_24", format="WAV")
        data = file.getvalue()
    else:
        data = media.encode("webm", "libopus", [bursts(3, 16000) / 32768], rate=48000, piped=True)
    ready, *events, end = streamed(served, data, 700)
    assert (ready["type"], end["type"]) == ("ready", "end")
    assert events == served.events("tiny", data, None) != []


def test_twilio_has_two_tracks_with_gaps_jitter_and_repeats(served):
    inbound, outbound = twilio_media(MULAW, jitter=7), twilio_media(MULAW[4000:], "outbound")
    inbound = [*inbound[:30], inbound[12], *inbound[30:60], *twilio_media(MULAW)[110:]]
    heard = DECODED.copy()
    heard[60 * 160 : 110 * 160] = 0
    others = [json.dumps({"event": kind, kind: {}, "streamSid": "MZ"}) for kind in ("dtmf", "mark")]
    with served.following("CA1", "CA1/outbound") as published, served.websocket("/twilio") as call:
        start = twilio_start("CA1", ["inbound", "outbound"], other="x")
        for message in *start, *outbound, *others, *inbound, TWILIO_STOP:
            call.send(message)
        assert (rest(call), call.close_code) == ([], 1000)
        assert published() == {
            "CA1": served.events("tiny", heard, 8000),
            "CA1/outbound": served.events("tiny", DECODED[4000:], 8000),
        }


def test_twilio_gets_cleaned_audio_if_it_asks(served):
    with served.websocket("/twilio") as call:
        start = twilio_start("CA2", model="list", return_audio="true")
        for message in *start, *twilio_media(MULAW), TWILIO_STOP:
            call.send(message)
        messages = rest(call)
    assert {(each["event"], each["streamSid"]) for each in messages} == {("media", "MZ-CA2")}
    cleaned = b"".join(base64.b64decode(each["media"]["payload"]) for each in messages)
    assert cleaned == encode(served.pipelines["list"].score(DECODED, 8000).audio, "mulaw")


@pytest.mark.parametrize("tracks", [["inbound"], ["inbound", "outbound"]])
def test_twilio_gets_no_audio_on_a_one_way_stream(served, tracks):
    messages = *twilio_start("CA", tracks), *twilio_media(MULAW[:1600])
    peer = converse(
        pipeline := served.pipelines["list"],
        partial(Twilio, return_audio=True),
        lambda handler: [*map(handler.receive, messages)],
        [offer_of(pipeline)],
        slots=1,
    )
    assert (bool(peer.sent), peer.error) == (tracks == ["inbound"], None)


def test_two_streams_of_one_twilio_call_both_run(served):
    with (
        served.following("CA5", "CA5/MZb") as published,
        served.websocket("/twilio") as first,
        served.websocket("/twilio") as second,
    ):
        for call, stream in (first, "MZa"), (second, "MZb"):
            for message in *twilio_start("CA5", stream=stream), *twilio_media(MULAW):
                call.send(message)
            assert call.ping().wait(PATIENCE)
        for call in first, second:
            call.send(TWILIO_STOP)
            assert (rest(call), call.close_code) == ([], 1000)
        events = served.events("tiny", DECODED, 8000)
        assert published() == {"CA5": events, "CA5/MZb": events}


def test_speech_that_is_going_on_when_a_call_drops_is_published(served):
    with served.following("CA3") as published:
        with served.websocket("/twilio") as call:
            for message in *twilio_start("CA3"), *twilio_media(MULAW[:4800]):
                call.send(message)
        assert published()["CA3"] == served.events("tiny", DECODED[:4800], 8000) != []


def test_audiosocket_at_every_rate_with_cleaned_audio(served):
    rates = 8000, 12000, 16000, 24000, 32000, 44100, 48000, 96000, 192000
    with Gateway(served.address, "--model=list", "--return-audio") as gateway:
        for kind, rate in enumerate(rates, 0x10):
            id, audio = uuid.uuid4(), as_int16(stages.scene(rate, ("-", 0.2), ("t", 0.41)))
            packets = [audiosocket(kind, x) for x in pieces(audio.tobytes(), rate // 50 * 2)]
            with served.following(str(id)) as published, gateway.tcp("audiosocket") as call:
                call.sendall(audiosocket(1, id.bytes) + audiosocket(3, b"5") + b"".join(packets))
                call.sendall(audiosocket(0))
                *cleaned, hangup = audiosocket_rest(call)
                assert published()[str(id)] == served.events("list", audio, rate) != []
            expected = as_int16(served.pipelines["list"].score(audio, rate).audio).tobytes()
            assert cleaned == [(kind, x) for x in pieces(expected, rate // 50 * 2)]
            assert hangup == (0, b"")


def vosk_answers(connection, audio):
    """As the clients of vosk-server do it: each message waits for its answer."""
    for piece in pieces(audio.tobytes(), 3200):
        connection.send(piece)
        yield json.loads(connection.recv(PATIENCE))


def transcripts(served, audio=WORDS):
    return [each for each in served.events("tones", audio, 8000) if each["type"] == "transcript"]


@pytest.mark.parametrize("path", ["", "/vosk", "/asr/en/"])
def test_vosk_answers_each_message_once(served, path):
    with served.websocket(path) as connection:
        connection.send('{ "config" : { "sample_rate" : 8000.0 } }')
        answers = list(vosk_answers(connection, WORDS))
        connection.send('{"eof" : 1}')
        (last,) = rest(connection)
    assert connection.close_code == 1000
    assert {"partial": "hello"} in answers
    finals = [each for each in (*answers, last) if "text" in each]
    assert [each["text"] for each in finals] == ["hello there", "bye now"]
    words = [x for each in finals for x in each["result"]]
    assert [(x["word"], x["start"], x["end"], x["conf"]) for x in words] == [
        (x["text"], x["start"], x["end"], round(x["confidence"], 6))
        for each in transcripts(served)
        for x in each["words"]
    ]


def test_vosk_packets_that_wait_share_a_trip_to_the_server(served, monkeypatch):
    packets, trips, run = pieces(WORDS.tobytes(), 320), [], Stream.run
    monkeypatch.setattr(Stream, "run", lambda self, audio: trips.append(audio) or run(self, audio))
    peer = converse(
        pipeline := served.pipelines["tones"],
        partial(Vosk, rate=8000),
        lambda handler: [*map(handler.receive, [*packets, '{"eof" : 1}'])],
        [offer_of(pipeline)],
        slots=1,
    )
    answers = [*map(json.loads, peer.sent)]
    assert len(answers) - 1 == len(packets) > 10 * len(trips) > 0
    assert [each["text"] for each in answers if "text" in each] == ["hello there", "bye now"]


def test_vosk_resets_and_has_other_forms_of_result(served):
    audio = as_int16(ctc.spoken(".hi."))
    with served.websocket("/") as connection:
        for config in {}, {"max_alternatives": 3}, {"max_alternatives": 0, "words": 0}:
            connection.send(json.dumps({"config": config}))
            list(vosk_answers(connection, audio))
            connection.send('{"reset" : 1}')
            final = json.loads(connection.recv(PATIENCE))
            if not config:
                start = final["result"][0]["start"]
            elif config["max_alternatives"]:
                best, *others = final["alternatives"]
                assert len(others) == 2
                assert all(x["confidence"] < best["confidence"] for x in others)
                assert (best["text"], best["result"][0]["start"]) == ("hi", start + 0.4)
        assert final == {"text": "hi"}
        connection.send('{"eof" : 1}')
        assert rest(connection) == [{"text": ""}]


def chunks(audio, width=2, channels=1):
    return [AudioChunk(8000, width, channels, x) for x in pieces(audio.tobytes(), 2048)]


def test_wyoming_describes_the_models(served):
    with WyomingPeer(served) as peer:
        peer.send(Describe(), Ping("x"))
        info = peer.expect(Info)
        assert peer.expect(Pong).text == "x"
    assert [(x.name, x.languages, x.installed) for x in info.asr[0].models] == [
        ("tones", ["en"], 1)
    ]
    assert [model.name for model in info.wake[0].models] == ["hum", "<b>whistle"]


def test_wyoming_serves_one_request_after_another(served):
    start, stereo = AudioStart(8000, 2, 1, timestamp=1000), np.c_[WORDS, WORDS].astype("<i4") << 16
    with WyomingPeer(served) as peer:
        peer.send(start, *chunks(AUDIO[:8000]), AudioStop())
        begun, speech = served.events("tiny", AUDIO[:8000], 8000)
        assert peer.expect(VoiceStarted).timestamp == round(1000 + 1000 * begun["start"])
        assert peer.expect(VoiceStopped).timestamp == round(1000 + 1000 * speech["end"])
        peer.send(Detect(["hum"]), start, *chunks(WHISTLES), AudioStop())
        peer.expect(NotDetected)
        peer.send(Detect(), start, *chunks(WHISTLES))
        for event in served.events("wake", WHISTLES, 8000):
            assert peer.expect(Detection) == Detection(
                "<b>whistle", round(1000 + 1000 * event["end"])
            )
        peer.send(AudioStop(), Transcribe(language="en"), *chunks(stereo, 4, 2), AudioStop())
        assert peer.transcript().text == "hello there bye now"
        peer.send(start, AudioStop())
        assert peer.transcript().text == ""
        peer.send(Detect(["r2d2"]), *chunks(AUDIO[:100]))
        assert peer.expect(Error).code == "settings"


@pytest.mark.parametrize(
    ("names", "audio", "answers"),
    [
        (["10", "20"], WHISTLES[:8000], ["detection"]),
        (None, WHISTLES[:8000], ["detection"]),
        (None, WHISTLES[:800], ["not-detected"]),
    ],
)
def test_wyoming_listens_for_the_words_of_several_models(names, audio, answers):
    """Each word is heard once, though two models have it."""
    pipelines = {
        name: stages.alone("whistle", ignore=[str(n) for n in range(81) if n not in columns])
        for name, columns in {"a": [10], "b": [20], "c": [20, 30]}.items()
    }
    offers = [msgspec.structs.replace(offer_of(x), name=name) for name, x in pipelines.items()]
    events = [each.event() for each in (Detect(names), *chunks(audio), AudioStop())]
    peer = converse(
        pipelines,
        partial(Wyoming, languages=["en"]),
        lambda handler: [handler.receive((x.type, x.data, x.payload)) for x in events],
        offers,
        slots=1,
    )
    assert [json.loads(each.split(b"\n")[0])["type"] for each in peer.sent] == answers


def test_a_call_through_each_gateway_outlives_its_worker(served):
    """The first half of each is sent, the only worker is killed, and the rest follows."""
    id, half = uuid.uuid4(), 26_000
    media = twilio_media(MULAW)
    with ExitStack() as stack:
        published = stack.enter_context(served.following("CA4", str(id)))
        ours, twilio, vosk = (
            stack.enter_context(served.websocket(path)) for path in ("/stream", "/twilio", "/vosk")
        )
        asterisk = stack.enter_context(served.tcp("audiosocket"))
        wake, words = (stack.enter_context(WyomingPeer(served)) for _ in range(2))
        say(ours, "start", rate=8000)
        for message in twilio_start("CA4"):
            twilio.send(message)
        asterisk.sendall(audiosocket(1, id.bytes))
        wake.send(Detect())
        words.send(Transcribe())

        def talk(part, messages):
            ours.send(AUDIO[part].tobytes())
            for message in messages:
                twilio.send(message)
            asterisk.sendall(audiosocket(0x10, AUDIO[part].tobytes()))
            wake.send(*chunks(np.tile(WHISTLES, 2)[part]))
            words.send(*chunks(WORDS[part]))

        talk(slice(half), media[: half // 160])
        answers = list(vosk_answers(vosk, WORDS[:half]))
        wait_until(lambda: served.streams() == 6)
        (worker,) = served.workers().values()
        os.kill(worker.load.pid, signal.SIGKILL)
        talk(slice(half, None), media[half // 160 : -1])
        answers += vosk_answers(vosk, WORDS[half:])

        twilio.send(media[-1])
        twilio.send(TWILIO_STOP)
        asterisk.sendall(audiosocket(0))
        say(ours, "end")
        vosk.send('{"eof" : 1}')
        words.send(AudioStop())
        assert rest(ours)[1:-1] == served.events("tiny", AUDIO, 8000)
        finals = [each["text"] for each in answers + rest(vosk) if "text" in each]
        assert finals == [each["text"] for each in transcripts(served)]
        assert words.transcript().text == " ".join(finals)
        for event in served.events("wake", np.tile(WHISTLES, 2), 8000):
            assert wake.expect(Detection).timestamp == round(1000 * event["end"])
        assert published() == {
            "CA4": served.events("tiny", DECODED, 8000),
            str(id): served.events("tiny", AUDIO, 8000),
        }
