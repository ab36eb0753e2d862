"""What the command line would say of an input reaches a gateway's user, as do the right words."""

import json
from functools import partial

import msgspec
import numpy as np
import pytest
from wyoming.asr import Transcribe
from wyoming.audio import AudioChunk, AudioStop
from wyoming.info import Describe
from wyoming.wake import Detect

from support import ctc, media, tones, whisper
from support.gateways import pieces
from support.handlers import converse
from support.pipelines import bursts, tiny
from voxloom.stream import AudioError, Pipeline, StreamError
from voxloom.stream.audio.encodings import as_int16
from voxloom.stream.audio.files import open_audio
from voxloom.stream.audio.reader import ChannelReader
from voxloom.stream.errors import collecting
from voxloom.stream.gateways.native import Native
from voxloom.stream.gateways.vosk import Vosk
from voxloom.stream.gateways.wyoming import Wyoming
from voxloom.stream.net.worker.streams import offer_of

HI = as_int16(ctc.spoken(".hi.")).tobytes()


def exchange(pipeline, protocol, messages, offers=None):
    def talk(handler):
        try:
            for each in messages:
                handler.receive(json.dumps(each) if isinstance(each, dict) else each)
        except StreamError as error:
            handler.close(error)

    return converse(pipeline, protocol, talk, offers or [offer_of(pipeline)], slots=1)


def zeroed(data):
    middle = len(data) // 2
    return data[:middle] + bytes(3000) + data[middle + 3000 :]


FILES = {
    "zeroed": lambda: zeroed(media.encode("webm", "libopus")),
    "half": lambda: (data := media.encode("mp3", "libmp3lame"))[: len(data) // 2],
    "muted": lambda: media.encode("webm", "libopus", hole=(3, 5), piped=True),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gets_the_readers_warnings_and_error(name, tmp_path):
    (path := tmp_path / "file").write_bytes(data := FILES[name]())
    warnings, last = [], {"type": "end"}
    try:
        with collecting(warnings), open_audio(path, name="the audio") as audio:
            list(ChannelReader(audio, "mix").chunks(1 << 14))
    except AudioError as error:
        last = {"type": "error", "code": "audio", "message": str(error)}
    assert warnings or last["type"] == "error"
    ready, *events, end = map(json.loads, exchange(tiny(), Native, pieces(data, 999)).sent)
    assert (ready["type"], end) == ("ready", last)
    assert [each["text"] for each in events if each["type"] == "warning"] == warnings
    assert all("start" in each for each in events)


def test_a_files_track_can_be_chosen():
    sound = bursts(3, media.RATE) / 32768
    data = media.encode("matroska", "flac", [0 * sound, sound])
    _, *events, end = map(
        json.loads, exchange(tiny(), Native, [{"type": "start", "track": 1}, data]).sent
    )
    assert ([each["type"] for each in events], end) == (
        ["speech_start", "speech"] * 3,
        {"type": "end"},
    )


def test_a_streams_own_warning_is_passed_on():
    *_, warning, end = exchange(tiny(), Native, [{"type": "start", "rate": 8000}, bytes(801)]).sent
    text = "the audio ends in the middle of a sample"
    assert json.loads(warning) == {"type": "warning", "start": 0.05, "text": text}
    assert json.loads(end) == {"type": "end"}


@pytest.fixture
def recogniser():
    return tones.pipeline()


def vosk(pipeline, *messages, offers=None, rate=8000, **options):
    peer = exchange(pipeline, partial(Vosk, rate=rate, **options), [*messages, {"eof": 1}], offers)
    return [*map(json.loads, peer.sent)], peer.error


def wyoming(pipeline, *messages, offers=None, languages=("en",)):
    events = [(x.type, x.data, x.payload) for x in (each.event() for each in messages)]
    peer = exchange(pipeline, partial(Wyoming, languages=languages), events, offers)
    answers = [each.split(b"\n") for each in peer.sent]
    return [json.loads(data) for head, data in answers if b'"transcript-' not in head]


@pytest.mark.parametrize("stop", [[AudioStop()], []])
def test_wyoming_hears_all_of_stereo_with_a_channel_inverted(stop):
    mono = bursts(2)[:12_100]
    chunks = [AudioChunk(8000, 2, 2, x) for x in pieces(np.c_[mono, -mono].tobytes(), 2000)]
    times = [event.end or event.start for event in tiny().score(mono, 8000).events]
    assert times[-1] == len(mono) / 8000
    assert wyoming(tiny(), *chunks, *stop) == [{"timestamp": round(1000 * x)} for x in times]


def test_a_warning_is_no_transcript(served, caplog):
    pipeline, text = served.pipelines["tones"], "the audio ends in the middle of a sample"
    (*_, final), _ = vosk(pipeline, HI + b".")
    assert (final["text"], final["warnings"]) == ("hi", [text])
    chunk = AudioChunk(8000, 2, 1, HI + b".")
    assert wyoming(pipeline, Transcribe(), chunk, AudioStop()) == [{"text": "hi"}]
    assert [record.fields["text"] for record in caplog.records] == [text, text]


def test_wyoming_favours_the_names_and_terms_of_a_request(served, caplog):
    # The tones of "k" are a little louder than those of "c".
    doubtful = 0.49 * ctc.spoken(".cat.") + 0.51 * ctc.spoken(".kat.")
    audio = AudioChunk(8000, 2, 1, as_int16(doubtful).tobytes()), AudioStop()
    requests = (
        Transcribe(transcript_names=["Cat", "Lamp 2"]),
        Transcribe(),
        Transcribe(transcript_terms=["cat"]),
    )
    answers = wyoming(served.pipelines["tones"], *(x for one in requests for x in (one, *audio)))
    assert [each["text"] == "cat" for each in answers] == [True, False, True]
    assert [record.fields["text"][-3:] for record in caplog.records] == ["'2'"]


@pytest.mark.parametrize("listed", [[], ["hey nova"]])
def test_wyoming_detects_any_name_that_can_be_spelt(tmp_path, listed):
    pipeline = Pipeline.load(ctc.write_model(tmp_path, keywords=listed))
    audio = AudioChunk(8000, 2, 1, as_int16(ctc.spoken("hey nova ok go.")).tobytes()), AudioStop()
    requests = Detect(["hey nova", "OK_go"]), Detect(["stop"]), Detect(["c3po"])
    *found, missed, error = wyoming(pipeline, *(x for one in requests for x in (one, *audio)))
    assert ([each["name"] for each in found], missed) == (["hey nova", "OK_go"], {})
    assert "can spell no keyword: 'c3po'" in error["text"]
    (error,) = wyoming(tiny(), Detect(["alexa"]), *audio)
    assert error == {"text": "the server has no model that detects alexa", "code": "model"}


@pytest.mark.parametrize("late", [False, True])
def test_vosk_uses_the_longest_list_of_phrases_and_names_the_words_it_lacks(recogniser, late):
    phrases = ["nee", *(f"unknown{number}" for number in range(9_999))]
    audio = pieces(tones.speak("né")[0].tobytes(), 3200)
    config = {"config": {"phrase_list": phrases}}
    answers, error = vosk(recogniser, *[b""] * late, config, *audio, rate=tones.RATE)
    assert (error, len(answers)) == (None, late + len(audio) + 1)
    assert "".join(each.get("text", "") for each in answers) == "nee"
    named, counted = [text for each in answers for text in each.get("warnings", [])]
    assert named.endswith("'unknown19' and 980 more")
    assert counted == "the model lacks 8,999 words of the phrases beyond those 1,000"


@pytest.mark.parametrize("late", [False, True])
def test_vosk_fails_if_its_phrases_cannot_be_used(served, recogniser, late):
    for pipeline, phrases in (served.pipelines["tones"], ["hi"]), (recogniser, ["a"] * 10_001):
        answers, error = vosk(pipeline, *[b""] * late, {"config": {"phrase_list": phrases}}, HI)
        assert answers == [{"partial": ""}] * late
        assert error.code == "settings"
        assert "phrases" in str(error)


@pytest.mark.parametrize("late", [False, True])
def test_vosk_gives_words_that_sound_alike_as_alternatives(recogniser, late):
    config = {"config": {"max_alternatives": 2, "phrase_list": ["né", "nee"]}}
    audio = pieces(tones.speak("né")[0].tobytes(), 3200)
    answers, _ = vosk(recogniser, *[b""] * late, config, *audio, rate=tones.RATE)
    found = {x["text"]: x["confidence"] for one in answers for x in one.get("alternatives", [])}
    assert found.keys() - {""} == {"né", "nee"}
    assert found["né"] == pytest.approx(found["nee"], abs=0.05)


def test_vosk_gives_an_empty_result_for_each_five_seconds_of_silence(served):
    answers, _ = vosk(served.pipelines["tones"], *[as_int16(ctc.spoken("." * 5)).tobytes()] * 21)
    assert answers == ([{"partial": ""}] * 9 + [{"text": ""}]) * 2 + [{"partial": ""}, {"text": ""}]


def test_vosks_rate_changes_only_at_a_reset(served):
    config = {"config": {"sample_rate": 16000}}
    assert vosk(served.pipelines["tones"], HI, config, {"reset": 1}, HI)[1] is None
    assert "8000 to 16000" in str(vosk(served.pipelines["tones"], HI, config, HI)[1])


class Used(dict):
    """One pipeline under every name, of which it notes those that are run."""

    def __init__(self, pipeline, **languages):
        self.pipeline, own = pipeline, offer_of(pipeline)
        self.offers = [
            msgspec.structs.replace(own, name=name, language=code)
            for name, code in languages.items()
        ]

    def __missing__(self, name):
        return self.setdefault(name, self.pipeline)


@pytest.fixture
def models(served):
    return Used(served.pipelines["tones"], plain=None, us="en-US", gb="en-gb", german="de")


@pytest.mark.parametrize(
    ("request_", "model"),
    [
        *((Transcribe(language=code), "german") for code in ("de", "de-DE", "de_DE", "DE")),
        *((Transcribe(language="en"), "us"), (Transcribe(language="en_GB"), "gb")),
        *((Transcribe(language="nl"), "plain"), (Transcribe(), "plain")),
        *((Transcribe("gb", "en-US"), "gb"), (Transcribe("gb", "de"), None)),
        *((Transcribe(language="fr"), None), (Transcribe(language="d"), None)),
    ],
)
def test_wyoming_chooses_a_model_by_its_language(models, request_, model):
    messages = Describe(), request_, AudioChunk(8000, 2, 1, HI), AudioStop()
    info, answer = wyoming(models, *messages, offers=models.offers, languages=["en", "nl"])
    listed = [each["languages"] for each in info["asr"][0]["models"]]
    assert listed == [["en", "nl"], ["en-US"], ["en-gb"], ["de"]]
    assert list(models) == ([model] if model else [])
    assert answer["text"] == "hi" if model else answer["code"] == "model"
    stated = {"us": "en-US", "gb": "en-gb", "german": "de", "plain": request_.language}
    assert answer.get("language") == stated.get(model)


@pytest.mark.parametrize(
    ("path", "name", "model"),
    [
        *(("/asr/de", None, "german"), ("/asr/xx", None, "plain"), ("/gb", None, "gb")),
        *(("/asr/de", "/opt/us", "us"), ("", "/opt/other", None)),
    ],
)
def test_vosk_chooses_a_model_by_its_config_or_path(models, path, name, model):
    _, error = vosk(models, {"config": {"model": name}}, HI, offers=models.offers, path=path)
    assert (list(models), error and error.code) == (([model], None) if model else ([], "model"))


def test_wyoming_tells_whisper_the_language():
    pipeline, audio = whisper.pipeline(), as_int16(whisper.clip("1688-142285-0002")[0]).tobytes()
    messages = Describe(), Transcribe(language="de_DE"), AudioChunk(16000, 2, 1, audio), AudioStop()
    info, answer = wyoming(pipeline, *messages, offers=[offer_of(pipeline)], languages=["en"])
    assert {"de", "ja", "sw"} < {*info["asr"][0]["models"][0]["languages"]}
    with pipeline.hub() as hub:
        (call := hub.open(0, settings={"language": "de"})).feed(audio)
        (event,) = (x for x in call.finish().events if x.type == "transcript")
    assert (answer["text"], event.language) == (event.text, "de")


def test_vosk_knows_a_served_model_by_the_folder_that_vosk_server_would_load(served):
    models = Used(served.pipelines["tones"], **{"vosk:small": None, "vosk:large": None})
    _, error = vosk(models, {"config": {"model": "/opt/large/"}}, HI, offers=models.offers)
    assert (list(models), error) == (["vosk:large"], None)
