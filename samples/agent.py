"""A voice agent's loop: it answers when a turn ends, and stops as soon as it is spoken over.

python samples/agent.py                         listens to the microphone
python samples/agent.py talk.wav                hears a file, at the pace of speech
python samples/agent.py talk.wav whisper:small  does so with another recogniser
"""

import asyncio
import sys
from contextlib import suppress

import soundfile

from voxloom.stream import Pipeline


async def reply(heard):
    """Put your language model and your voice here."""
    print("agent:", end="")
    try:
        for word in f"You said: {heard}".split():
            print("", word, end="", flush=True)
            await asyncio.sleep(0.3)
        print()
    except asyncio.CancelledError:
        print(" [interrupted]")
        raise


async def converse(call):
    heard, speaking, replying = [], False, None
    async for event in call:
        if event.type == "speech_start":
            speaking = True
            if replying:
                replying.cancel()
        elif event.type == "speech":
            speaking = False
        elif event.type == "transcript" and event.text:
            heard.append(event.text)
        # A turn's end follows its text, by which time the caller may have begun again.
        elif event.type == "turn_end" and heard and not speaking:
            if replying:
                replying.cancel()
                await asyncio.wait([replying])
            print("caller:", text := " ".join(heard))
            heard, replying = [], asyncio.create_task(reply(text))
    if replying:
        await asyncio.wait([replying])


async def play(path, call):
    for block in soundfile.blocks(path, call.rate // 50, dtype="float32", always_2d=True):
        call.feed(block.mean(axis=1))
        await asyncio.sleep(0.02)
    call.finish(wait=False)


async def main(path=None, recogniser="whisper:base"):
    with Pipeline.load(f"silero-vad+smart-turn+{recogniser}").hub(slots=1) as hub:
        call = hub.open("caller", soundfile.info(path).samplerate if path else 16000)
        if path:
            await asyncio.gather(play(path, call), converse(call))
            return
        import sounddevice

        with sounddevice.InputStream(16000, channels=1, callback=lambda x, *_: call.feed(x[:, 0])):
            await converse(call)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        asyncio.run(main(*sys.argv[1:]))
