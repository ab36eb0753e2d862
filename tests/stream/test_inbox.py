"""However audio is put in, held aside and taken out, each stream's samples keep their order."""

import numpy as np
import pytest

from voxloom.stream.audio.encodings import ENCODINGS
from voxloom.stream.runtime.inbox import Inbox

SLOTS = 4


class Plain:
    """What one slot should hold."""

    def __init__(self, encoding):
        self.encoding, self.partial, self.samples = ENCODINGS[encoding], b"", b""

    def put_bytes(self, packet):
        data = self.partial + packet
        whole = len(data) - len(data) % self.encoding.width
        self.samples += self.encoding.decode(data[:whole]).tobytes()
        self.partial = data[whole:]


@pytest.mark.parametrize("seed", range(8))
def test_any_order_of_calls_gives_what_a_plain_queue_does(seed):
    random, inbox, plain = np.random.default_rng(seed), Inbox(SLOTS), {}
    encodings = list(ENCODINGS) if seed % 2 else [list(ENCODINGS)[seed // 2]]
    sizes = [0, 160, 160, 160, 320, 320, 2048, 9000, *[3] * (seed % 3 == 0)]
    held = 0

    def reopen(slot):
        inbox.clear(slot)
        inbox.open(slot, encoding := str(random.choice(encodings)))
        plain[slot] = Plain(encoding)

    def take(slots, turn):
        samples, counts = inbox.take(slots, turn)
        for slot, part in zip(slots, np.split(samples, counts.cumsum()[:-1]), strict=True):
            assert part.tobytes() == plain[slot].samples[: part.nbytes]
            plain[slot].samples = plain[slot].samples[part.nbytes :]

    for slot in range(SLOTS):
        reopen(slot)
    for action in random.choice(
        ["bytes", "floats", "take", "reopen"], 1000, p=[0.4, 0.1, 0.4, 0.1]
    ):
        slots = random.permutation(SLOTS)[: random.integers(1, SLOTS + 1)]
        counts = random.choice(sizes, len(slots))
        if action == "bytes":
            slots = random.choice(SLOTS, len(slots)) if random.random() < 0.3 else slots
            packets = [random.bytes(count) for count in counts]
            inbox.put_bytes(slots, data := bytearray().join(packets), counts)
            for slot, packet in zip(slots, packets, strict=True):
                plain[slot].put_bytes(packet)
            data[:] = bytes(len(data))  # the caller's arrays are its own again
            held += inbox._latest is not None
            if random.random() < 0.4 and len(set(slots)) == len(slots):
                take(slots, 4096)
            slots[:] = counts[:] = 0
        elif action == "floats":
            parts = [random.random(count, np.float32) for count in counts]
            inbox.put(slots, np.concatenate(parts), counts)
            for slot, part in zip(slots, parts, strict=True):
                plain[slot].samples += part.tobytes()
        elif action == "take":
            take(slots, random.choice([100, 1 << 16, 1 << 16]))
        else:
            reopen(int(slots[0]))
        assert inbox.queued.tolist() == [len(plain[slot].samples) // 4 for slot in range(SLOTS)]
        assert all(inbox.partial(slot) == plain[slot].partial for slot in range(SLOTS))
    assert held
