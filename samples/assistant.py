"""A voice assistant's front end: wait for "hey jarvis", capture the command, and save it.

python samples/assistant.py               listens to the microphone
python samples/assistant.py talk.wav      reads a file
"""

import sys
from contextlib import suppress

import soundfile

from voxloom.stream import Pipeline

PATIENCE = 5  # seconds after the wake word within which a command must start
SHORTEST = 0.5  # seconds of speech after it, or else that was only the wake word's own end


def microphone():
    import sounddevice

    with sounddevice.InputStream(16000, channels=1) as device, suppress(KeyboardInterrupt):
        while True:
            yield device.read(512)[0]


def events(blocks, rate):
    with Pipeline.load("silero-vad+openwakeword:hey_jarvis").hub(slots=1) as hub:
        settings = {"min_silence_duration_ms": 500}  # so that a pause does not end the command
        call = hub.open("room", rate, settings=settings, want=("events", "utterances"))
        for block in blocks:
            yield from call.run(block.mean(axis=1)).events
        yield from call.finish().events


if len(sys.argv) > 1:
    rate = soundfile.info(sys.argv[1]).samplerate
    blocks = soundfile.blocks(sys.argv[1], 4096, dtype="float32", always_2d=True)
else:
    rate, blocks = 16000, microphone()

woken, saved = None, 0
for event in events(blocks, rate):
    if event.type == "keyword":
        woken = event.end
        print(f"{woken:.2f} s: {event.label}")
    elif event.type == "speech" and woken is not None and event.end > woken + SHORTEST:
        if event.start < woken + PATIENCE:
            saved += 1
            command = event.audio[max(round((woken - event.start) * rate), 0) :]
            soundfile.write(f"command-{saved}.wav", command, rate)
            print(f"{event.end:.2f} s: saved command-{saved}.wav, {len(command) / rate:.2f} s")
        woken = None
