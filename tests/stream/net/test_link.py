"""What a client's link puts in its messages, with no sockets."""

from types import SimpleNamespace

import numpy as np
import pytest

from voxloom.stream.net import protocol
from voxloom.stream.net.client.session import Link
from voxloom.stream.net.client.stream_state import Track
from voxloom.stream.net.protocol import CHUNK, END, MAX_MESSAGE, SNAPSHOT, WINDOW


def linked(streams):
    """A link, its mu-law streams, and the list that it sends to."""
    sent = []
    sockets = SimpleNamespace(dial=lambda *_, **__: SimpleNamespace(send=sent.append))
    link = Link(sockets, protocol.Listing("tcp://127.0.0.1:1", None, [], 1, 1), 0, lambda: None)
    tracks = [Track(slot, protocol.Open(0, str(slot)), b"", False) for slot in range(streams)]
    for slot, track in enumerate(tracks):
        track.start(protocol.Opened(0, slot, 8000, "mulaw", 0, WINDOW, 1, False, ""))
    sent.clear()
    return link, tracks, sent


def chunks(messages):
    """The slot, offset, flags and samples of each. A sample is a byte's value, or a float's."""
    for data in messages:
        assert len(data) <= MAX_MESSAGE
        message, body = protocol.decode(data, protocol.TO_WORKER)
        table, audio = protocol.table(body, CHUNK, message.count)
        for slot, _, offset, size, flags in table.tolist():
            yield slot, offset, flags, np.frombuffer(audio[:size], "<f4" if message.floats else "B")
            audio = audio[size:]
        assert not len(audio)


@pytest.mark.parametrize("seed", range(4))
def test_floats_and_bytes_keep_their_order_and_stay_within_credit(seed):
    random = np.random.default_rng(seed)
    link, tracks, sent = linked(6)
    fed, heard, ends = [[] for _ in tracks], [[] for _ in tracks], []

    def deliver():
        link.flush()
        for slot, offset, flags, samples in chunks(sent):
            assert offset == len(heard[slot])
            assert slot not in ends
            heard[slot] += samples.tolist()
            assert len(heard[slot]) <= tracks[slot].credit
            ends.extend([slot] * (flags & END))
        sent.clear()
        for track in tracks:
            track.credit = track.sent + WINDOW
            link.post(track)

    for slot in random.integers(len(tracks), size=400):
        floats, track = bool(random.integers(2)), tracks[slot]
        size = random.choice([1, 160, 160, 160, 5000, 40_000])
        samples = random.random(size, np.float32) if floats else random.integers(256, size=size)
        fed[slot] += samples.tolist()
        track.tape.append(samples.astype("<f4" if floats else "B").tobytes(), floats, int(size))
        track.flags |= SNAPSHOT * (random.random() < 0.1)
        link.post(track)
        if random.random() < 0.05:
            deliver()
    for track in tracks:
        track.flags |= END
        link.post(track)
    while link.unsent:
        deliver()
    assert heard == fed
    assert sorted(ends) == list(range(len(tracks)))


@pytest.mark.parametrize(("size", "messages"), [(160, 1), (WINDOW, 6)])
def test_streams_share_messages_as_far_as_they_fit(size, messages):
    link, tracks, sent = linked(40)
    for track in tracks:
        track.tape.append(bytes(4 * size), True, size)
        link.post(track)
    assert link.unsent
    assert not sent  # the socket is for one thread
    link.flush()
    assert len(sent) == messages
    assert [len(samples) for *_, samples in chunks(sent)] == [size] * 40
