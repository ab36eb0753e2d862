"""Deepgram's protocol, through its makers' SDK."""

import hashlib
import json
import time

import av
import numpy as np
import pytest
from deepgram.core import ApiError
from deepgram.listen.v1.types import ListenV1Configure
from websockets.exceptions import InvalidStatus

from support import ctc
from support.apis import (
    BYTES,
    DOUBTFUL,
    PAUSE,
    RAW,
    SAID,
    TALK,
    deepgram_at,
    file_of,
    finalize,
    finals,
    kill_busy_worker,
    listened,
    results,
    text_of,
)
from support.gateways import Gateway, rest, say
from support.sound import wait_until
from voxloom.stream.audio.encodings import encode
from voxloom.stream.gateways.access import AccessPolicy
from voxloom.stream.gateways.opus import Packets

OTHER = ctc.spoken("......good day".ljust(len(TALK) // 800, "."))
STEREO = np.stack([TALK, OTHER], axis=1)
LISTEN = "/v1/listen?encoding=linear16&sample_rate=8000"


@pytest.fixture(scope="module")
def client(recognisers):
    return deepgram_at(recognisers)


def is_valid(message):
    """The SDK builds its types with no checks, so this asks for them."""
    return type(message).model_validate(message.model_dump())


def test_a_call_gives_scores_words_and_times(recognisers, client):
    options = {"interim_results": "true", "vad_events": "true", "utterance_end_ms": "1000"}
    *messages, last = listened(client, BYTES, lambda x: x.send_keep_alive(), **RAW, **options)
    assert all(map(is_valid, [*messages, last]))
    scored = [
        x
        for x in recognisers.events("tones", np.frombuffer(BYTES, "<i2"), 8000)
        if x["type"] == "transcript"
    ]
    first, second = results(messages)
    words = [word for x in (first, second) for word in x.channel.alternatives[0].words]
    assert [(x.punctuated_word, x.start, x.end, x.confidence) for x in words] == [
        tuple(word.values()) for each in scored for word in each["words"]
    ]
    assert (first.start, second.start) == (0, first.duration)
    assert first.speech_final
    assert "how" in map(text_of, results(messages, final=False))
    kinds = [x.type for x in messages if x.type != "Results" or x.is_final]
    assert kinds == ["SpeechStarted", "Results", "UtteranceEnd"] * 2
    assert [x.last_word_end for x in messages if x.type == "UtteranceEnd"] == [
        each["end"] for each in scored
    ]
    assert (last.type, last.duration, last.channels) == ("Metadata", len(TALK) / 8000, 1)
    assert last.sha256 == hashlib.sha256(BYTES).hexdigest()
    assert last.request_id == first.metadata.request_id


def test_only_finals_come_unless_more_is_asked_for(client):
    assert [x.type for x in listened(client, BYTES, **RAW)] == ["Results", "Results", "Metadata"]


def test_an_utterance_ends_while_the_call_goes_on(client):
    with client.listen.v1.connect(model="nova-3", **RAW, utterance_end_ms="1500") as connection:
        connection.send_media(encode(ctc.spoken(".hi" + "." * 12), "s16le"))
        assert text_of(connection.recv()) == "hi"
        connection.send_media(encode(ctc.spoken(f"you{PAUSE}"), "s16le"))
        assert (text_of(connection.recv()), connection.recv().type) == ("you", "UtteranceEnd")


@pytest.mark.parametrize(
    ("endpointing", "expected"),
    [
        *((x, ["a b", "c"]) for x in ("25", "true", "false")),
        *((x, ["a", "b", "c"]) for x in ("100", "400")),
        ("2000", ["a b c"]),
    ],
)
def test_endpointing(client, endpointing, expected):
    audio = encode(ctc.spoken(".a .....b ..........c."), "s16le")
    messages = listened(client, audio, **RAW, endpointing=endpointing)
    assert finals(messages) == expected
    assert {x.speech_final for x in results(messages)} == {endpointing != "false"}


def test_speech_that_is_cut_for_its_length_is_not_over(client):
    messages = listened(client, encode(ctc.spoken("on and " * 35), "s16le"), **RAW)
    assert [x.speech_final for x in results(messages)] == [False, True]
    assert " ".join(finals(messages)).split() == ["on", "and"] * 35


@pytest.mark.parametrize(
    ("audio", "options"),
    [
        (encode(TALK, "f32le"), {"encoding": "linear32", "sample_rate": 8000}),
        *((encode(TALK, x), {"encoding": x, "sample_rate": 8000}) for x in ("mulaw", "alaw")),
        (encode(np.repeat(TALK, 2), "s16le"), RAW | {"channels": 2}),
        (file_of(TALK, "FLAC"), {}),
        (file_of(TALK, "FLAC"), {"encoding": "flac"}),
        (file_of(TALK, "WAV", "FLOAT"), {"encoding": "linear16", "sample_rate": 16000}),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else "-".join(map(str, value.values())),
)
def test_encodings_and_containers(client, audio, options):
    assert finals(listened(client, audio, size=999, **options)) == SAID
    query = {"request_options": {"additional_query_parameters": options}}
    answer = client.listen.v1.media.transcribe_file(request=audio, **query)
    assert answer.results.channels[0].alternatives[0].transcript == " ".join(SAID)


@pytest.mark.parametrize(
    ("encoding", "frame"),
    [("amr-nb", b"\x3c" + bytes(31)), ("amr-wb", b"\x44" + bytes(60)), ("g729", bytes(range(20)))],
    ids=["amr-nb", "amr-wb", "g729"],
)
def test_a_telephones_codec_needs_no_header(client, encoding, frame):
    assert listened(client, frame * 50, size=len(frame), encoding=encoding)[-1].duration == 1


@pytest.mark.parametrize("channels", [1, 2])
def test_packets_of_opus(client, channels):
    layout, codec = ["mono", "stereo"][channels - 1], av.CodecContext.create("libopus", "w")
    codec.sample_rate, codec.layout, codec.format, codec.bit_rate = 48000, layout, "flt", 128_000
    tones = np.sin(np.arange(48000)[:, None] * [0.05, 0.13][:channels]).astype("f") / 2
    frame = av.AudioFrame.from_ndarray(tones.reshape(1, -1), "flt", layout)
    frame.sample_rate = 48000
    packets, decoder = [*map(bytes, codec.encode(frame))], Packets(channels)
    decoded = np.frombuffer(b"".join(map(decoder.decode, packets)), "<f4").reshape(-1, channels)
    np.testing.assert_allclose(decoded[5312:40312], tones[5000:40000], atol=0.05)  # after its delay
    options = {"encoding": "opus", "channels": channels, "multichannel": "true"}
    last = listened(client, *packets, **options)[-1]
    assert (last.duration, last.channels) == (len(packets) / 50, channels)


@pytest.mark.parametrize("options", [RAW | {"channels": 2}, {}], ids=["raw", "file"])
def test_each_channel_has_its_own_words(client, options):
    audio = encode(STEREO, "s16le") if options else file_of(STEREO)
    found = results(listened(client, audio, multichannel="true", **options))
    assert sorted((x.channel_index, text_of(x)) for x in found) == [
        *(([0, 2], text) for text in SAID),
        ([1, 2], "good day"),
    ]


@pytest.mark.parametrize("options", [RAW, RAW | {"channels": 2, "multichannel": "true"}, {}])
def test_finalize_gives_the_words_at_once_and_is_always_answered(client, options):
    channels = options.get("channels", 1)
    one, two = (encode(np.repeat(ctc.spoken(x), channels), "s16le") for x in (".hi", "you"))
    header = b"" if options else file_of(TALK[:0])
    with client.listen.v1.connect(model="nova-3", **options) as connection:
        for audio, expected in (b"", ""), (header + one, "hi"), (b"", ""), (two, "you"):
            if audio:
                connection.send_media(audio)
            connection.send_finalize()
            for answer in [connection.recv() for _ in range(channels)]:
                assert (text_of(answer), answer.is_final, answer.from_finalize) == (expected, 1, 1)


def test_a_container_may_be_finalized_or_closed_anywhere(client):
    audio = file_of(TALK)
    with client.listen.v1.connect(model="nova-3") as connection:
        connection.send_media(audio[:20])
        connection.send_finalize()
        assert connection.recv().from_finalize
        connection.send_media(audio[20:-1001])
        connection.send_close_stream()
        *messages, last = connection
    assert finals(messages) == SAID
    assert "cut short" in last.warnings[0]["message"]


@pytest.mark.parametrize(
    ("header", "value", "cause"),
    [("Content-Encoding", "gzip", "compressed"), ("Content-Type", "multipart/form-data", "a form")],
)
def test_a_wrapped_body_is_not_taken_for_samples(recognisers, header, value, cause):
    status, _, body = recognisers.post(LISTEN, BYTES, **{header: value})
    assert status == 400
    assert cause in body


def test_a_file(client):
    answer = client.listen.v1.media.transcribe_file(
        request=iter([file_of(STEREO)]),
        model="nova-3",
        **dict.fromkeys(["multichannel", "smart_format", "utterances", "numerals"], True),
        diarize=False,
        tag="a",
        extra="b:c:d",
    )
    assert is_valid(answer)
    left, right = (each.alternatives[0] for each in answer.results.channels)
    assert (left.transcript, right.transcript) == ("hi you how are you", "good day")
    assert left.paragraphs.transcript == "\nhi you\n\nhow are you"
    assert [(x.channel, x.transcript) for x in answer.results.utterances] == [
        *((0, "hi you"), (1, "good day"), (0, "how are you"))
    ]
    metadata = answer.metadata
    assert (metadata.channels, metadata.duration) == (2, len(TALK) / 8000)
    assert (metadata.tags, metadata.extra) == (["a"], {"b": "c:d"})
    assert [warning["parameter"] for warning in metadata.warnings] == ["numerals"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        *(({"language": tag}, "HI YOU") for tag in ("de", "de-CH")),
        ({"language": "en-US"}, "hi you"),
        ({"model": "laut"}, "HI YOU"),
    ],
)
def test_the_model_is_that_of_the_language(client, options, expected):
    first = results(listened(client, BYTES, **RAW, **options))[0]
    assert text_of(first) == expected
    assert [word.word for word in first.channel.alternatives[0].words] == ["hi", "you"]


def test_terms_are_favoured(client):
    audio = encode(DOUBTFUL, "s16le")
    for options, word in [
        *(({}, "mat"), ({"keyterm": ["bat", "big dog"]}, "bat")),
        *(({"keywords": "bat:2.5"}, "bat"), ({"keywords": "bat:-2"}, "mat")),
    ]:
        assert finals(listened(client, audio, **RAW, **options)) == [word]
    change = ListenV1Configure(keyterms=["bat"])
    messages = listened(client, audio, lambda x: x.send_configure(change), audio, **RAW)
    assert finals(messages) == ["mat", "bat"]
    assert [x.keyterms for x in messages if x.type == "ConfigureSuccess"] == [["bat"]]


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        *((f"{x}=true", f"{x} is not supported") for x in ("diarize", "profanity_filter")),
        ("redact=pci&redact=false", "redact is not supported"),
        ("diarize_model=latest", "speakers"),
        ("callback=http://127.0.0.1:9/", "never calls a URL"),
        ("language=fr", "only de, en"),
        ("language=multi", "detects the language"),
        ("detect_language=true", "detects the language"),
        ("model=whisper:smal", "whisper:smal"),
        ("model=tiny", "no model that transcribes"),
        ("encoding=mp7%0d%0aX:%20%C3%A9", "encoding cannot be"),
        ("encoding=mulaw&sample_rate=5", "rate"),
        ("channels=21", "channels: Expected `int` <= 20"),
    ],
)
def test_what_cannot_be_honoured_is_refused(recognisers, query, cause):
    status, headers, body = recognisers.post(f"/v1/listen?{query}", file_of(TALK[:800]))
    error = json.loads(body)
    assert (status, [*error]) == (400, ["err_code", "err_msg", "request_id"])
    assert cause in error["err_msg"]
    assert headers["dg-request-id"] == error["request_id"]
    with pytest.raises(InvalidStatus) as refusal:
        recognisers.websocket(f"/v1/listen?{query}").__enter__()
    assert refusal.value.response.status_code == 400
    assert cause in refusal.value.response.headers["dg-error"]


def test_bad_files_and_urls(client):
    media = client.listen.v1.media
    for call, status, cause in [
        (lambda: media.transcribe_url(url="http://127.0.0.1:9/a.wav"), 400, "never fetches"),
        (lambda: media.transcribe_file(request=b"no audio"), 400, "not in a known audio format"),
        (lambda: media.transcribe_file(request=b""), 400, "it is empty"),
        (lambda: media.transcribe_file(request=file_of(TALK)[:-4000]), 400, "cut short"),
        (lambda: media.transcribe_file(request=bytes(8 << 20)), 413, "1 MiB"),
        (lambda: media.transcribe_file(request=iter([bytes(1 << 20)] * 8)), 413, "1 MiB"),
    ]:
        with pytest.raises(ApiError) as error:
            call()
        assert error.value.status_code == status
        assert cause in str(error.value.body)


def test_a_live_clients_mistakes(recognisers):
    with recognisers.websocket("/v1/listen") as connection:
        say(connection, "Hello")
        connection.send(b"no audio" * 20)
        say(connection, "CloseStream")
        assert [x["variant"] for x in rest(connection)] == ["SchemaError", "audio"]
    assert (connection.close_code, connection.close_reason[:9]) == (1008, "DATA-0000")
    for path, status in ("/v1/listen?encoding=linear16", 400), ("/v2/listen", 404):
        with pytest.raises(InvalidStatus, match=str(status)):
            recognisers.websocket(path).__enter__()


def test_an_empty_message_ends_a_call_only_if_nothing_follows(recognisers):
    with recognisers.websocket(LISTEN) as connection:
        for message in BYTES[:4000], b"", BYTES[4000:], b"":
            connection.send(message)
        assert [x["type"] for x in rest(connection)] == ["Results", "Results", "Metadata"]


def test_the_ways_of_giving_a_token(recognisers):
    with Gateway(recognisers.address, "--token=hush", "--peer-timeout=0.5") as gateway:
        owner = deepgram_at(gateway, api_key="hush")
        granted = owner.auth.v1.tokens.grant(ttl_seconds=600).access_token
        guest = deepgram_at(gateway, access_token=granted)
        for client in owner, guest:
            assert finals(listened(client, BYTES, **RAW)) == SAID
        for scheme, token in ("token", "hush"), ("bearer", granted):
            with gateway.websocket(LISTEN, subprotocols=[scheme, token]) as connection:
                assert connection.subprotocol == scheme
        with gateway.websocket(f"{LISTEN}&token=hush") as connection:
            rest(connection)
        assert (connection.close_code, connection.close_reason[:8]) == (1011, "NET-0001")

        stranger = deepgram_at(gateway, api_key="rush")
        for refused in guest.auth.v1.tokens.grant, lambda: listened(stranger, **RAW):
            with pytest.raises((ApiError, InvalidStatus), match="401"):
                refused()
        assert gateway.get("/status", Authorization=f"Bearer {granted}")[0] == 401
        assert json.loads(gateway.post("/v1/listen", b"")[2])["err_code"] == "INVALID_AUTH"
        assert "hush" not in gateway.errors()


def test_a_granted_token_expires_and_cannot_be_extended(monkeypatch):
    access = AccessPolicy("hush")
    token, now = access.grant(30), time.time()
    assert access.granted(token)
    assert not any(map(access.granted, ["9" + token, "", ".", AccessPolicy("rush").grant(30)]))
    monkeypatch.setattr(time, "time", lambda: now + 31)
    assert not access.granted(token)


def test_a_worker_is_killed_in_the_middle_of_a_call(recognisers, client):
    wait_until(lambda: not recognisers.streams())
    steps = BYTES[:48_000], lambda _: kill_busy_worker(recognisers), BYTES[48_000:], finalize
    messages = listened(client, *steps, **RAW, utterance_end_ms="1000")
    assert finals(messages) == SAID
    assert [x.type for x in messages].count("UtteranceEnd") == 2
    assert results(messages)[-1].from_finalize
