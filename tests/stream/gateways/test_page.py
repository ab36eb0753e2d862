"""The page and the documented examples, in a real browser."""

import io
import json
import re
from unittest.mock import ANY

import numpy as np
import pytest
import scipy.signal
import soundfile
from playwright.sync_api import expect

from support import ctc, media, stages
from support.browser import choose, chromium, hold_upload, run_file, saved, visiting
from support.commands import run
from support.data import ROOT
from support.gateways import Gateway, Served, say, write_models
from support.manual import MANUAL, blocks
from support.sound import wait_until

PHONE = {"width": 320, "height": 640}
SENTENCE = "the quick brown fox jumps over the lazy dog"
LINE = SENTENCE + "." * 12


def example(language, served):
    (block,) = (x for x in blocks(MANUAL / "gateways.md", language) if "/stream" in x)
    return block.replace("8080", str(served.ports["http"]))


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    path = tmp_path_factory.mktemp("microphone") / "talk.wav"
    sound = stages.scene(48000, ("-", 0.4), ("t", 0.6), ("-", 0.4))
    soundfile.write(path, np.tile(sound, 40), 48000)
    with chromium(path) as browser:
        yield browser


@pytest.fixture(scope="module")
def tab(browser, shared_server):
    permissions = ["clipboard-read", "clipboard-write"]
    with visiting(browser, shared_server.url, permissions=permissions) as page:
        yield page


@pytest.fixture
def page(tab, served):
    """A new tab takes most of a second, so tests share one, which is loaded afresh after each."""
    yield tab
    tab.reload()


@pytest.fixture
def own_page(browser, served):
    """This is for a test that changes its tab in ways that outlast a reload."""
    with visiting(browser, served.url) as page:
        yield page


@pytest.fixture(scope="module")
def gated(tmp_path_factory):
    """A server with one slot, whose only model, "list", cleans nothing but speech."""
    model = stages.write(tmp_path_factory.mktemp("gated"), "vad", ("filter", stages.ON_SPEECH))
    with Served({"list": model}, "--slots=1") as served:
        served.model = model
        yield served


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return write_models(tmp_path_factory.mktemp("models"))


@pytest.fixture
def score(models):
    def score(path, model, style, *arguments, status=0):
        options = "--model", models[model], "--format", style, *arguments
        return run("score", path, *options, status=status).stdout_bytes

    return score


@pytest.fixture
def write(tmp_path):
    def write(name, samples):
        soundfile.write(tmp_path / name, samples, 8000)
        return tmp_path / name

    return write


def lines(page):
    return page.locator("#text li p").all_text_contents()


def played_from(page, action):
    """The time at which an action makes the player start."""
    page.evaluate("""() => {
        window.began = null;
        const note = () => (player.pause(), (window.began = [player.currentTime]));
        player.addEventListener("play", note, { once: true });
    }""")
    page.wait_for_function("() => player.readyState > 1")
    action()
    return pytest.approx(page.wait_for_function("() => began").json_value()[0], abs=0.05)


def drop(page, *paths):
    data = {"items": [], "files": [*map(str, paths)], "dragOperationsMask": 1}
    devtools = page.context.new_cdp_session(page)
    for type in "dragEnter", "dragOver", "drop":
        devtools.send("Input.dispatchDragEvent", {"type": type, "x": 99, "y": 99, "data": data})


def stand_in(page, *messages):
    """Answer each start with these messages, and never end. The starts are gathered in a list."""
    starts = []

    def gateway(socket):
        def answer(message):
            if isinstance(message, str) and json.loads(message)["type"] == "start":
                starts.append(json.loads(message))
                for each in {"type": "ready", "id": "a", "rate": 48000}, *messages:
                    socket.send(json.dumps(each))

        socket.on_message(answer)

    page.route_web_socket("**/stream", gateway)
    page.reload()
    return starts


def test_the_microphone_gives_a_level_segments_and_its_recording(browser, served):
    with visiting(browser, served.url, viewport=PHONE) as page:
        expect(page.locator("#microphone")).to_be_enabled()
        page.press("#microphone", "Enter")
        expect(page.locator("#state")).to_have_text("Listening")
        expect(page.locator("#microphone")).to_be_focused()
        expect(page.locator("#level")).to_have_attribute("aria-valuenow", re.compile("[5-9]."))
        segment = re.compile(r"0:0\d\.\d . 0:0\d\.\dspeech0\.[5-9]\d s")
        expect(page.locator("#events li").nth(1)).to_have_text(segment)
        expect(page.locator("#workers")).to_contain_text("1 stream")
        expect(page.locator("#legend")).to_have_text("tiny")
        pixels = "canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height).data"
        has_scores = f"(canvas) => new Uint32Array({pixels}.buffer).includes(0xffd95343)"
        assert page.locator("canvas").evaluate(has_scores)
        page.wait_for_function("() => timeline.scrollLeft > 0")  # It follows the end.
        assert page.evaluate("document.documentElement.scrollWidth") == 320
        page.press("#stop", "Enter")
        expect(page.locator("#state")).to_have_text("Complete")
        expect(page.locator("#stop")).to_be_focused()
        expect(page.locator(".notice:visible")).to_have_count(0)

        (name, recording), (_, jsonl) = saved(page, "wav"), saved(page, "jsonl")
        events = [x for x in served.events("tiny", recording, None) if x["type"] == "speech"]
        id = name.removesuffix(".wav")
        assert [*map(json.loads, jsonl.splitlines())] == [{"id": id, **x} for x in events]
        assert played_from(page, page.locator("#events button").nth(1).click) == events[1]["start"]


def test_a_transcript_is_copied_saved_and_played(page, score, write):
    path = write("<i>a.b é.wav", ctc.spoken(".hi you" + "." * 30 + "good bye."))
    run_file(page, "tones", path)
    assert not page.locator("i").count()
    for suffix, style in {"txt": "text", "srt": "srt", "vtt": "vtt", "jsonl": "jsonl"}.items():
        assert saved(page, suffix) == (f"_i_a.b é.{suffix}", score(path, "tones", style))
    page.click("#copy")
    expect(page.locator("#copied")).to_have_text("Copied.")
    assert page.evaluate("navigator.clipboard.readText()") == "hi you\ngood bye\n"

    first, second = (json.loads(x)["words"] for x in score(path, "tones", "jsonl").splitlines())
    assert played_from(page, page.get_by_text("bye").click) == second[1]["start"]
    expect(page.locator(".heard")).to_have_text("bye")
    for key in "ArrowUp", "ArrowRight", "ArrowRight":
        page.keyboard.press(key)
    assert played_from(page, lambda: page.keyboard.press("Enter")) == first[1]["start"]
    expect(page.locator("#text [tabindex='0']")).to_have_text("you")
    assert played_from(page, lambda: page.click("canvas", position={"x": 176, "y": 50})) == 2


def test_cleaned_audio_is_saved_and_played(page, score, write, tmp_path):
    path = write("talk.wav", stages.scene(8000, *stages.TALK))
    run_file(page, "list", path)
    jsonl = score(path, "list", "jsonl", "--audio", tmp_path / "cleaned.wav")
    assert saved(page, "jsonl") == ("talk.jsonl", jsonl)
    name, wav = saved(page, "cleaned.wav")
    cleaned, rate = soundfile.read(io.BytesIO(wav))
    assert (name, rate) == ("talk.cleaned.wav", 8000)
    np.testing.assert_allclose(cleaned, soundfile.read(tmp_path / "cleaned.wav")[0], atol=1e-4)
    original = page.evaluate("player.src")
    page.select_option("#track", "cleaned")
    assert page.evaluate("player.src") != original
    start = json.loads(jsonl.splitlines()[-1])["start"]
    assert played_from(page, page.locator("#events button").last.click) == start


def test_gated_cleaned_audio_is_saved_but_not_played(browser, gated, write, tmp_path):
    path = write("talk.wav", stages.scene(8000, ("-", 2), *stages.TALK))
    run("score", path, "--model", gated.model, "--audio", tmp_path / "cleaned.wav")
    with visiting(browser, gated.url) as page:
        run_file(page, "list", path)
        cleaned, rate = soundfile.read(io.BytesIO(saved(page, "cleaned.wav")[1]))
        assert 1 < len(cleaned) / rate < soundfile.info(path).duration - 1
        np.testing.assert_allclose(cleaned, soundfile.read(tmp_path / "cleaned.wav")[0], atol=1e-4)
        expect(page.locator("#track")).to_be_hidden()


@pytest.mark.parametrize(
    ("name", "format", "codec", "video"),
    [
        ("a.aiff", "aiff", "pcm_s16be", 0),
        ("a.wma", "asf", "wmav2", 0),
        ("alac.m4a", "ipod", "alac", 0),
        ("a.ac3", "ac3", "ac3", 0),
        ("film.mkv", "matroska", "ac3", 2),
        ("a.mp3", "mp3", "libmp3lame", 0),
        ("index-last.m4a", "ipod", "aac", 0),
    ],
)
def test_any_format_gives_the_words_of_score(page, score, tmp_path, name, format, codec, video):
    samples = scipy.signal.resample_poly(ctc.spoken("...hi you..."), media.RATE, ctc.RATE)
    (path := tmp_path / name).write_bytes(
        media.encode(format, codec, [samples], rate=32000, video=video)
    )
    page.evaluate("""() => {
        const [create, blobs] = [URL.createObjectURL, (window.blobs = new Map())];
        URL.createObjectURL = (blob, url = create(blob)) => (blobs.set(url, blob), url);
    }""")
    run_file(page, "tones", path)
    jsonl = score(path, "tones", "jsonl")
    assert saved(page, "jsonl")[1] == jsonl
    start = json.loads(jsonl)["words"][-1]["start"]
    assert played_from(page, page.locator("#text span").last.click) == start
    page.wait_for_function("() => player.webkitAudioDecodedByteCount")  # It is counted later.
    is_the_file = page.evaluate("blobs.get(player.src) instanceof File")
    assert is_the_file == (codec == "aac")  # The others are played from the server's samples.


def test_a_long_file_shows_progress_stays_put_and_is_all_kept(page, write):
    path = write("long.wav", ctc.spoken(LINE * 120))
    hold_upload(page, 12)
    choose(page, "tones", path)
    expect(page.locator("#activity")).to_have_text(re.compile(r"3:\d\d of 11:00"))
    expect(page.locator("#progress")).to_have_attribute("aria-valuenow", re.compile("29|30"))
    page.locator("#text li").nth(30).wait_for()
    assert saved(page, "txt")[0] == "long.partial.txt"
    page.locator("#text li p").nth(10).select_text()
    page.evaluate("text.scrollTop = 300, timeline.scrollLeft = 1000")
    place = "[text.scrollTop, timeline.scrollLeft, scrollY, getSelection().toString().trim()]"
    before = page.evaluate(place)
    assert before == [300, 1000, ANY, SENTENCE]

    page.evaluate("release()")
    expect(page.locator("#state")).to_have_text("Complete")
    assert page.evaluate(place) == before
    assert lines(page) == [SENTENCE] * 120  # That is over 5,000 characters.
    assert saved(page, "txt") == ("long.txt", f"{SENTENCE}\n".encode() * 120)


def test_an_m4a_with_its_index_last_shows_how_much_is_sent(page, tmp_path):
    (path := tmp_path / "a.m4a").write_bytes(media.encode("ipod", "alac", rate=48000))
    hold_upload(page, 1)
    choose(page, "tiny", path)
    expect(page.locator("#state")).to_have_text("Sending")
    share = round(100 * (1 << 18) / path.stat().st_size)
    expect(page.locator("#progress")).to_have_attribute("aria-valuenow", str(share))
    page.evaluate("release()")
    expect(page.locator("#state")).to_have_text("Complete")


def test_every_event_is_kept_and_followed_only_from_the_end(page, score, write):
    path = write("many.wav", np.tile(stages.scene(8000, ("t", 0.4), ("-", 0.6)), 220))
    hold_upload(page, 2)
    choose(page, "tiny", path)
    page.locator("#events li").nth(25).wait_for()
    page.evaluate("events.scrollTop = events.scrollHeight, release()")
    expect(page.locator("#state")).to_have_text("Complete")
    expect(page.locator("#events li")).to_have_count(220)
    assert page.evaluate("events.scrollHeight - events.scrollTop - events.clientHeight") < 2
    assert saved(page, "jsonl")[1] == score(path, "tiny", "jsonl")


def test_a_result_stays_until_the_next_run_is_taken(page, write, tmp_path):
    run_file(page, "tones", write("words.wav", ctc.spoken(".hi you.")))
    (tmp_path / "notes.wav").write_text("not audio")
    choose(page, "wake", tmp_path / "notes.wav")
    expect(page.locator("#refusal")).to_contain_text("notes.wav was not run: ")
    expect(page.locator("#state")).to_have_text("Complete")
    assert lines(page) == ["hi you"]
    assert saved(page, "txt") == ("words.txt", b"hi you\n")
    # A page that comes over plain HTTP from another host has no `clipboard`.
    page.evaluate("window.clipboard = navigator.clipboard, delete Navigator.prototype.clipboard")
    page.press("#copy", "Enter")
    expect(page.locator("#copy")).to_be_focused()
    assert page.evaluate("clipboard.readText()") == "hi you\n"

    run_file(page, "wake", write("whistle.wav", stages.scene(8000, ("-", 0.2), ("w", 0.2))))
    expect(page.locator("#events")).to_contain_text("wake word<b>whistle")
    expect(page.locator("b, #text:visible, .notice:visible")).to_have_count(0)


def test_a_dropped_file_is_run_with_hotwords(page, score, write):
    path = write("dropped.wav", ctc.spoken(".hi you."))
    page.select_option("#model", "tiny")
    expect(page.locator("#hotwords")).to_be_hidden()
    page.select_option("#model", "tones")
    page.fill("#hotwords", "hi you, r2d2\n")
    drop(page, path)
    expect(page.locator("#state")).to_have_text("Complete")
    expect(page.locator("#warnings")).to_contain_text("r2d2")
    assert saved(page, "jsonl")[1] == score(path, "tones", "jsonl", "--set=hotwords=hi you")

    page.locator("#text span").first.click()
    drop(page, path, path)
    expect(page.locator("#refusal")).to_have_text("Drop one file at a time.")
    hold_upload(page, 1)
    drop(page, write("long.wav", ctc.spoken(LINE * 4)))
    expect(page.locator("#timeline")).to_be_focused()  # The word that had the focus is gone.
    drop(page, path)
    expect(page.locator("#refusal")).to_contain_text("was not run: another run was under way")
    expect(page.locator("#state")).to_have_text("Running")


def test_a_file_that_is_cut_short_or_stopped_is_partial(page, score, write):
    path = write("cut.flac", ctc.spoken(LINE * 4))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    run_file(page, "tones", path, "Partial")
    expect(page.locator("#partial")).to_have_text(re.compile("is partial: cut short"))
    assert saved(page, "txt") == ("cut.partial.txt", score(path, "tones", "text", status=1))

    hold_upload(page, 1)
    run_file(page, "tones", write("long.aiff", ctc.spoken(LINE * 6)), "Running")
    expect(page.locator("#partial")).to_be_hidden()
    page.locator("#text span").first.click()  # What has been decoded so far can be played.
    page.wait_for_function("() => player.currentTime > 0.1")
    page.click("#stop")
    expect(page.locator("#partial")).to_have_text("This result is partial: you pressed Stop.")


def test_a_server_that_stops_or_changes_gives_the_true_cause(browser, models, gated, write):
    short, long = write("a.wav", ctc.spoken(".hi.")), write("b.wav", ctc.spoken(LINE * 6))
    with (
        Served({"tones": models["tones"]}, "--drain-timeout=0") as first,
        visiting(browser, first.url) as page,
    ):
        refusal = page.locator("#refusal")
        hold_upload(page, 1)
        run_file(page, "tones", long, "Running")
        page.locator("#text li").first.wait_for()
        first.stop()
        expect(page.locator("#partial")).to_contain_text("is partial: the gateway is stopping")
        expect(page.locator("#outage")).to_have_text("Not connected: the gateway does not answer.")
        page.evaluate("release()")

        port = f"--http={first.ports['http']}"
        with Gateway(gated.address, port) as second:
            expect(page.locator("#model :checked")).to_have_text("tones (not served)")
            page.click("#microphone")
            expect(refusal).to_contain_text("the server no longer has the model tones")
            with gated.client() as client:
                client.open("other", 8000)
                choose(page, "list", short)
                expect(refusal).to_have_text(re.compile("a.wav was not run: .*(full|slot|room)"))
            expect(page.locator("#outage")).to_be_hidden()
            expect(page.locator("#partial")).to_contain_text("the gateway is stopping")
            assert saved(page, "txt")[0] == "b.partial.txt"

            wait_until(lambda: not gated.streams())
            page.click("#microphone")
            expect(page.locator("#state")).to_have_text("Listening")
            second.process.kill()
            expect(page.locator("#partial")).to_contain_text("connection to the gateway was lost")


def test_a_gateway_that_refuses_gives_the_true_cause(browser, served, write):
    path = write("a.wav", ctc.spoken(".hi."))
    with (
        Gateway(served.address, "--token=a+b") as first,
        visiting(browser, f"{first.url}#token=a+b") as page,
    ):
        refusal = page.locator("#refusal")
        run_file(page, "tones", path)
        page.goto(first.url)
        drop(page, path)
        expect(refusal).to_contain_text("the gateway needs its token")
        page.fill("#token", "a+b")
        page.keyboard.press("Enter")
        expect(page.locator("#login")).to_be_hidden()
        first.stop()

        options = f"--http={first.ports['http']}", "--token=c+d", "--max-connections=1"
        with Gateway(served.address, *options) as second:
            page.click("#microphone")
            expect(refusal).to_contain_text("the gateway does not accept this token")
            page.fill("#token", "c+d")
            page.keyboard.press("Enter")
            expect(page.locator("#model")).to_be_focused()
            with second.websocket("/stream?token=c+d") as other:
                say(other, "start", rate=8000)
                other.recv()
                choose(page, "tones", path)
                expect(refusal).to_contain_text("a.wav was not run: the gateway has 1 connection")
            wait_until(lambda: second.get("/readyz")[0] == 200)
            run_file(page, "tones", path.rename(path.with_name("b.wav")))


def test_warnings_last_and_a_stream_that_hangs_can_be_given_up(own_page):
    page = own_page
    warning = {"type": "warning", "start": 0, "text": "<b>odd"}
    stand_in(page, warning, {"type": "behind", "seconds": 2})
    page.click("#microphone")
    expect(page.locator("#activity")).to_contain_text("2.0 s behind")
    page.dblclick("#stop")
    expect(page.locator("#state")).to_have_text("Finishing")
    page.click("#stop")
    expect(page.locator("#state")).to_have_text("Partial")
    expect(page.locator("#warnings")).to_have_text("Warning: <b>odd")

    page.click("#microphone")
    expect(page.locator("#state")).to_have_text("Listening")
    page.focus("#stop")
    for _ in range(3):  # The key is held, so it repeats.
        page.keyboard.down("Enter")
    expect(page.locator("#state")).to_have_text("Finishing")


def test_a_file_that_has_all_been_read_waits_for_its_last_results(own_page, write):
    page = own_page
    stand_in(page, {"type": "progress", "seconds": 9, "duration": 9, "read": 0, "peaks": []})
    run_file(page, "tones", write("a.wav", ctc.spoken(".hi.")), "Finishing")
    expect(page.locator("#activity")).to_have_text("0:09 of 0:09")


def test_the_language_and_the_hotwords_are_sent_only_if_given(own_page, served, write):
    page = own_page
    status = json.loads(served.get("/status")[1])
    offers = {offer["name"]: offer for offer in status["models"]}
    offers["tones"] |= {"languages": ["en", "de", "nl"], "detects": True}
    offers["wake"] |= {"languages": ["en", "de"], "recogniser": "fixed"}
    page.route("**/status", lambda route: route.fulfill(json=status))
    starts, path = stand_in(page, {"type": "end"}), write("0.wav", ctc.spoken(".hi."))

    def settings(model):
        name = f"{len(starts) + 1}.wav"
        run_file(page, model, path.with_name(f"{len(starts)}.wav").rename(path.with_name(name)))
        return starts[-1]["settings"]

    options = page.locator("#language option")
    assert settings("tones") == {}
    expect(options).to_have_text(["Detect", "Dutch", "English", "German"])
    page.select_option("#language", label="German")
    page.fill("#hotwords", " Ann Lee,, b\tc; d\n\n\u6771\u4eac\u3001e\uff0cf ")
    hotwords = ["Ann Lee", "b", "c", "d", "\u6771\u4eac", "e", "f"]
    assert settings("tones") == {"tones.language": "de", "tones.hotwords": hotwords}
    assert settings("tiny") == {}
    expect(page.locator("#language")).to_be_hidden()
    assert settings("wake") == {"fixed.language": "de"}
    expect(options).to_have_text(["As served", "Detect", "English", "German"])
    page.select_option("#language", label="Detect")
    assert settings("wake") == {"fixed.language": "auto"}


def test_a_file_that_is_dropped_before_any_model_is_listed_gets_the_first(own_page, write):
    page = own_page
    page.add_init_script("""const get = fetch;
        window.fetch = () => ((window.fetch = get), new Promise(() => {}));""")
    page.reload()
    drop(page, write("a.wav", ctc.spoken(".hi.")))
    expect(page.locator("#state")).to_have_text("Complete")
    expect(page.locator("#origin")).to_contain_text("tiny")


def test_a_workers_load_is_shown(page, served):
    def strained(route):
        status = route.fetch().json()
        (worker,) = status["workers"]
        worker["used"] += 0.9
        worker["load"]["behind"] += 3
        route.fulfill(json=status)

    wait_until(lambda: not served.streams())
    page.route("**/status", strained)
    try:
        page.reload()
        expect(page.locator("#workers")).to_contain_text(re.compile(r"90% full.*3 behind", re.S))
    finally:
        page.unroute_all(behavior="wait")


def test_a_recorders_webm_is_decoded_as_it_comes(browser, served):
    script = f"""async () => {{
        const messages = [], chunks = [];
        console.log = (message) => messages.push(message) === 4 && recorder.stop();
        {example("js", served)}
        recorder.addEventListener("dataavailable", ({{ data }}) => chunks.push(data));
        await new Promise((resolve) => (socket.onclose = resolve));
        return [messages, [...new Uint8Array(await new Blob(chunks).arrayBuffer())]];
    }}"""
    with visiting(browser, served.url) as page:
        (ready, *events, end), recorded = page.evaluate(script)
    assert (ready["type"], end["type"]) == ("ready", "end")
    assert events == served.events("tiny", bytes(recorded), None)
    assert len(events) > 3
    assert events[-1]["end"] < events[2]["start"] + 2.5  # so they came while it was recording


def test_the_python_example_runs(served, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    exec(example("python", served), {})
    printed = capsys.readouterr().out
    assert "'id': 'call-1'" in printed
    assert printed.endswith("{'type': 'end'}\n")
