"""The page and the documented examples, in a real browser."""

import json
import re

import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect

from support import ctc, stages
from support.browser import chromium, visiting
from support.data import ROOT
from support.gateways import Gateway
from support.manual import MANUAL, blocks
from support.network import PATIENCE
from support.sound import wait_until

expect.set_options(timeout=1000 * PATIENCE)


def example(language, served):
    (block,) = blocks(MANUAL / "gateways.md", language)
    return block.replace("8080", str(served.ports["http"]))


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    path = tmp_path_factory.mktemp("microphone") / "talk.wav"
    sound = stages.scene(48000, ("-", 0.4), ("t", 0.6), ("-", 0.4))
    soundfile.write(path, np.tile(sound, 40), 48000)
    with chromium(path) as browser:
        yield browser


def test_the_microphone_gives_a_level_scores_and_segments(browser, served):
    with visiting(browser, served.url, viewport={"width": 320, "height": 640}) as page:
        page.click("#microphone")
        expect(page.locator("#state")).to_have_text("Speech")
        expect(page.locator("#level")).to_have_attribute("aria-valuenow", re.compile("[5-9]."))
        expect(page.locator("#events li").last).to_have_text(re.compile(r"speech0\.[5-9]\d s"))
        expect(page.locator("#workers")).to_contain_text("1 stream")
        expect(page.locator("#legend")).to_have_text("tiny")
        pixels = "timeline.getContext('2d').getImageData(0, 0, timeline.width, timeline.height)"
        assert page.evaluate(f"new Uint32Array({pixels}.data.buffer).includes(0xffd95343)")
        assert page.evaluate("document.documentElement.scrollWidth") == 320
        page.click("#stop")
        expect(page.locator("#state")).to_have_text("Ended")
        expect(page.locator("#notice")).to_be_hidden()


def test_a_file_gives_text_and_wake_words_as_text(browser, served, tmp_path):
    def play(model, name, samples):
        soundfile.write(tmp_path / name, samples, 8000)
        page.select_option("#model", model)
        page.set_input_files("#file", tmp_path / name)
        expect(page.locator("#source")).to_contain_text(name)
        expect(page.locator("#state")).to_have_text("Ended")

    with Gateway(served.address, "--token=a+b") as gateway, visiting(browser, gateway.url) as page:
        page.fill("#token", "wrong")
        page.keyboard.press("Enter")
        expect(page.locator("#notice")).to_have_text("That token is wrong.")
        page.fill("#token", "a+b")
        page.keyboard.press("Enter")
        play("tones", "<i>words.wav", ctc.spoken(".hi you."))
        expect(page.locator("#text")).to_have_text("hi you")
        play("wake", "whistle.wav", stages.scene(8000, ("-", 0.2), ("w", 0.2)))
        expect(page.locator("#events")).to_contain_text("wake word<b>whistle")
        assert not page.locator("b, i").count()
        (tmp_path / "notes.wav").write_text("not audio")
        page.set_input_files("#file", tmp_path / "notes.wav")
        expect(page.locator("#notice")).to_have_text("This browser cannot read notes.wav as audio.")
        expect(page.locator("#microphone")).to_be_visible()


def test_warnings_and_errors_are_shown(browser, served):
    def gateway(socket):
        def answer(message):
            if isinstance(message, str) and json.loads(message)["type"] == "start":
                socket.send(json.dumps({"type": "warning", "start": 0, "text": "<b>odd"}))
            elif isinstance(message, str):
                socket.send(json.dumps({"type": "error", "code": "failed", "message": "bad"}))

        socket.on_message(answer)

    with visiting(browser, served.url) as page:
        page.route_web_socket("**/stream", gateway)
        page.reload()
        page.click("#microphone")
        expect(page.locator("#notice")).to_have_text("Warning: <b>odd")
        page.click("#stop")
        expect(page.locator("#notice")).to_have_text("The stream ended: bad.")
        expect(page.locator("#events")).to_contain_text("warning<b>odd")
        expect(page.locator("#said")).to_be_empty()


def test_a_workers_load_is_shown(browser, served):
    def strained(route):
        status = route.fetch().json()
        (worker,) = status["workers"]
        worker["used"] += 0.9
        worker["load"]["behind"] += 3
        route.fulfill(json=status)

    wait_until(lambda: not served.streams())
    with visiting(browser, served.url) as page:
        page.route("**/status", strained)
        page.reload()
        expect(page.locator("#workers")).to_contain_text(re.compile(r"90% full.*3 behind", re.S))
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
