"""OpenAI's protocol, through its makers' SDK."""

import json
import os
import signal

import numpy as np
import openai
import pytest

from support import ctc
from support.apis import DOUBTFUL, SAID, TALK, file_of, openai_at
from support.commands import run
from support.gateways import Gateway
from support.sound import wait_until
from voxloom.stream import Event, Word
from voxloom.stream.audio.encodings import encode
from voxloom.stream.gateways.sentences import bare, passage_of, sentences

WAV, TEXT = ("talk.wav", file_of(TALK)), " ".join(SAID)


@pytest.fixture(scope="module")
def create(recognisers):
    with openai_at(recognisers) as client:
        yield lambda **options: client.audio.transcriptions.create(
            **{"model": "whisper-1", "file": WAV} | options
        )


def is_valid(answer):
    """The SDK builds its types with no checks, so this asks for them."""
    return type(answer).model_validate(answer.model_dump())


def test_json_and_text(create):
    answer = create()
    assert is_valid(answer)
    assert (answer.text, answer.usage.seconds) == (TEXT, 6)
    assert create(timestamp_granularities=["segment"]).text == TEXT  # Vercel's SDK sends this.
    assert create(response_format="text") == TEXT + "\n"
    assert create(language="de").text == create(model="laut").text == TEXT.upper()
    assert create(file=("call.ulaw", encode(TALK, "mulaw"))).text == TEXT
    assert create(file=("silence.wav", file_of(ctc.spoken("...")))).text == ""


@pytest.mark.parametrize("style", ["srt", "vtt"])
def test_subtitles_are_scores(recognisers, create, tmp_path, style):
    (path := tmp_path / "talk.wav").write_bytes(WAV[1])
    scored = run("score", path, "--model", recognisers.models["tones"], "--format", style).stdout
    assert create(response_format=style) == scored


def test_word_and_segment_times(recognisers, create):
    scored = [x for x in recognisers.events("tones", WAV[1], None) if x["type"] == "transcript"]
    both = create(response_format="verbose_json", timestamp_granularities=["word", "segment"])
    assert is_valid(both)
    assert (both.text, both.language, both.duration) == (TEXT, "english", len(TALK) / 8000)
    assert [(x.text, x.start, x.end) for x in both.segments] == [
        (" " + x["text"], x["start"], x["end"]) for x in scored
    ]
    assert [(x.word, x.start, x.end) for x in both.words] == [
        (x["text"], x["start"], x["end"]) for each in scored for x in each["words"]
    ]
    usual = create(response_format="verbose_json")
    assert (usual.segments, usual.words) == (both.segments, None)


def test_a_stream_of_deltas(create):
    *deltas, done = events = list(create(stream=True, include=["logprobs"]))
    assert all(map(is_valid, events))
    assert [x.delta for x in deltas] == ["hi you", " how are you"]
    assert (done.type, done.text) == ("transcript.text.done", TEXT)
    assert "".join(x.token for x in done.logprobs) == TEXT
    assert all(-1 < x.logprob <= 0 for x in done.logprobs)


def test_keywords_are_favoured_and_a_prompt_is_not_dropped_silently(create):
    doubtful = file_of(DOUBTFUL)
    assert create(file=("a.wav", doubtful), keywords=["bat"]).text == "bat"
    answer = create(file=("a.wav", doubtful), prompt="bat", temperature=0.2)
    assert (answer.text, len(answer.warnings)) == ("mat", 1)
    assert "as keywords" in answer.warnings[0]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        ({"response_format": "diarized_json"}, 400, "speakers"),
        ({"known_speaker_names": ["agent"]}, 400, "speakers"),
        ({"response_format": "xml"}, 400, "response_format"),
        ({"timestamp_granularities": ["word"]}, 400, "verbose_json"),
        ({"language": "fr"}, 400, "only de, en"),
        ({"languages": ["en", "de"]}, 400, "detects the language among en, de"),
        ({"file": ("notes.wav", b"no audio")}, 400, "notes.wav: not in a known audio format"),
        ({"file": ("a.wav", bytes(3 << 19))}, 413, "1 MiB"),
        ({"file": ("a.wav", bytes(8 << 20))}, 413, "1 MiB"),
        ({"prompt": "a" * (3 << 19)}, 413, "beside its file"),
    ],
)
def test_errors(create, stream, options, status, cause):
    with pytest.raises(openai.APIStatusError) as error:
        create(stream=stream, **options)
    assert (error.value.status_code, error.value.type) == (status, "invalid_request_error")
    assert cause in error.value.body["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_file_that_is_cut_short_is_no_success(create, stream):
    long = file_of(ctc.spoken(("hi" + "." * 10) * 30))[:-4000]
    with pytest.raises(openai.APIError, match=r"long\.wav: cut short"):
        list(create(file=("long.wav", long), stream=stream))


def test_a_worker_is_killed_in_the_middle_of_a_file(recognisers, create):
    wait_until(recognisers.workers)
    (worker,) = recognisers.workers().values()
    events = create(file=("a.flac", file_of(np.tile(TALK, 20), "FLAC")), stream=True)
    first = next(events)
    os.kill(worker.load.pid, signal.SIGKILL)
    *deltas, done = first, *events
    assert "".join(x.delta for x in deltas) == done.text == " ".join(SAID * 20)


def test_a_forms_fields_may_follow_its_file(recognisers):
    def post(*parts, end=b"--b--\r\n"):
        head = b'--b\r\nContent-Disposition: form-data; name="%s"\r\n\r\n%s\r\n'
        body, kind = (
            b"".join(head % part for part in parts) + end,
            "multipart/form-data; boundary=b",
        )
        return recognisers.post("/v1/audio/transcriptions", body, **{"Content-Type": kind})[::2]

    file, fields = (b"file", WAV[1]), [(b"language", b"de"), (b"response_format", b"text")]
    assert post(file, *fields) == (200, TEXT.upper() + "\n")
    for (status, body), cause in [
        *((post(*fields), "the form has none"), (post(file, file), "only one")),
        (post(file, end=b""), "malformed"),
        (recognisers.post("/v1/audio/transcriptions", b"{}")[::2], "multipart/form-data"),
    ]:
        assert status == 400
        assert cause in json.loads(body)["error"]["message"]


def test_models_and_the_token(recognisers):
    with Gateway(recognisers.address, "--token=hush") as gateway:
        client = openai_at(gateway, "hush")
        assert [is_valid(model).id for model in client.models.list()] == ["tones", "laut"]
        assert [client.models.retrieve(x).id for x in ("laut", "whisper-1")] == ["laut", "tones"]
        with pytest.raises(openai.NotFoundError, match="no model 'whisper:huge'"):
            client.models.retrieve("whisper:huge")
        with pytest.raises(openai.NotFoundError, match="/v1/audio/transcriptions"):
            client.audio.translations.create(model="whisper-1", file=WAV)
        with pytest.raises(openai.AuthenticationError, match="the token is missing or wrong"):
            openai_at(gateway, "rush").audio.transcriptions.create(model="whisper-1", file=WAV)


def test_sentences_and_words_keep_each_scripts_spacing():
    def transcript(text, *texts):
        words = tuple(Word(x, n / 10, n / 10 + 0.1) for n, x in enumerate(texts or text.split()))
        return Event("transcript", 0, 1, text=text, words=words)

    said = [transcript('Dr. Lee said "no". It\'s 5%!'), transcript("你好。", "你", "好。")]
    said.append(transcript("再见", "再", "见"))
    assert [x.text for x in sentences(said)] == ['Dr. Lee said "no".', "It's 5%!", "你好。", "再见"]
    assert passage_of(said).text == 'Dr. Lee said "no". It\'s 5%! 你好。再见'
    assert [*map(bare, passage_of(said).words)][3:8] == ["no", "It's", "5%", "你", "好"]
