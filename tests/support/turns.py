"""Stages that show what a turn does to audio, and random ways of feeding them."""

import functools
from dataclasses import replace

import numpy as np

from support.pipelines import tiny
from voxloom.engine import Model
from voxloom.engine.graph.builder import Builder
from voxloom.stream.audio.encodings import ENCODINGS
from voxloom.stream.decoders.base import Scores
from voxloom.stream.frontends.base import Framing
from voxloom.stream.results import joined
from voxloom.stream.stages.assembly import FILLED, OUTPUT, SAMPLES

NATIVE = 8000


@functools.cache
def _echo(size, audio):
    b = Builder()
    frame, filled = b.input(SAMPLES, (size,)), b.input(FILLED, ())
    return Model(b.finish({OUTPUT: frame if audio else b.concat([frame, filled.reshape(1)])}))


def echoing(size, hop, lead=0, edge="zero", channels=1):
    """A stage whose scores are each frame, and how full it is."""
    stage = tiny().stage_at(NATIVE)
    return replace(
        stage,
        framing=Framing(size, hop, lead, lambda n: -(-n // hop), edge, channels),
        model=_echo(size * channels, False),
        decoder=Scores(),
        layout=replace(stage.layout, step=hop, width=size * channels + 1),
    )


def passing(hop, lead=0):
    """A stage whose audio is its input."""
    stage = echoing(hop, hop, lead)
    framing = replace(stage.framing, count=lambda n: -(-(n + lead) // hop) if n else 0)
    layout = replace(stage.layout, width=0)
    return replace(stage, framing=framing, model=_echo(hop, True), layout=layout, skip=lead)


def noise(random, encoding, count):
    if encoding == "f32le":
        return random.uniform(-1, 1, count).astype("<f4").tobytes()
    return random.bytes(count * ENCODINGS[encoding].width)


def run_at_random(random, slots, clips, empty=np.empty):
    """The results of `(rate, encoding, bytes)` clips, in packets and turns of any size.

    A fourth item says that the clip has a far end as its second channel.
    """
    left = {slots.take(*x[:2], far_end=any(x[3:])): bytearray(x[2]) for x in clips}
    taps = {slot: empty(100, np.float32) for slot in list(left)[::2]}
    for slot, memory in taps.items():
        slots.tap(slot, memory)
    found = {slot: [] for slot in left}
    while left or slots.busy:
        chosen = random.permutation(list(left))[: random.integers(len(left) + 1)].astype(int)
        for slot in chosen.tolist():
            format = slots.sources.formats[slot]
            encoding = ENCODINGS[format.encoding]
            size = int(random.choice([0, 1, 3, 7, 160, 322, 4000]))
            floats = not format.spare(slots.sources.fed[slot]) and random.random() < 0.3
            packet = bytes(left[slot][: format.floor(size) if floats else size])
            del left[slot][: len(packet)]
            packet = encoding.decode(packet).tobytes() if floats else packet
            slots.feed([slot], packet, [len(packet)], floats)
            if not left[slot] and random.random() < 0.5:
                slots.end([slot])
                del left[slot]
        if random.random() < 0.6:
            for output in slots.step(int(random.choice([40, 300, 1 << 16]))):
                for slot, result in output.results(range(slots.slots)).items():
                    found[slot].append(result)
    return [joined(results) for results in found.values()]
