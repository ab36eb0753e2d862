"""The agent's loop, on events that a test chooses and on the sample's speech."""

import asyncio
import runpy

import soundfile

from support import data
from support.pipelines import place_weights
from voxloom.stream import Event

AGENT = runpy.run_path(str(data.ROOT / "samples" / "agent.py"))


def test_it_waits_for_a_turn_to_end_and_stops_when_it_is_spoken_over(capsys):
    async def events():
        script = "speech_start speech one speech_start turn_end speech two turn_end speech_start"
        for step in script.split():
            yield Event("transcript", 0, text=step) if step in ("one", "two") else Event(step, 0)
            await asyncio.sleep(0)

    asyncio.run(AGENT["converse"](events()))
    assert capsys.readouterr().out == "caller: one two\nagent: You [interrupted]\n"


def test_it_answers_a_recording(tmp_path, capsys, monkeypatch):
    for name in "silero-vad", "smart-turn":
        place_weights(name)
    audio, rate = soundfile.read(data.ROOT / "samples" / "speech.flac", start=88_000, stop=136_000)
    soundfile.write(tmp_path / "talk.wav", audio, rate)
    sleep = asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: sleep(0))
    asyncio.run(AGENT["main"](tmp_path / "talk.wav", f"vosk:{data.vosk_english()}"))
    caller, agent = capsys.readouterr().out.splitlines()
    assert "moment" in caller
    assert agent == caller.replace("caller:", "agent: You said:")
