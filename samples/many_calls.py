"""Follow many calls on one hub, each sending a packet every 20 ms: python samples/many_calls.py"""

from pathlib import Path

import soundfile

from voxloom.stream import Pipeline

CALLS = 16

samples, rate = soundfile.read(Path(__file__).with_name("speech.flac"), dtype="int16")
size = rate // 50
packets = [samples[at : at + size].astype("<i2").tobytes() for at in range(0, len(samples), size)]


def show(id, result):
    if result.error:
        print(f"{id}: failed: {result.error}")
    for event in result.events:
        if event.type == "speech":
            print(f"{id}: speech from {event.start:.3f} to {event.end:.3f} s")


with Pipeline.load("silero-vad").hub(slots=CALLS) as hub:
    calls = {}  # by id: the stream, and the packets that it has yet to send
    for tick in range(CALLS + len(packets)):
        if tick < CALLS:  # a new call comes in
            id = f"call-{tick}"
            calls[id] = hub.open(id, rate=rate, encoding="s16le"), iter(packets)

        for id, (call, rest) in list(calls.items()):
            if packet := next(rest, None):
                call.feed(packet)
            else:  # it hangs up
                show(id, call.finish())
                del calls[id]

        for id, result in hub.poll(timeout=0).items():  # all the calls run as one batch
            show(id, result)
