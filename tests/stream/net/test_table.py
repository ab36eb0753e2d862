"""A client's table of streams, against workers that are played here, with no sockets."""

import sys

import numpy as np
import pytest

from voxloom.stream import Event
from voxloom.stream.audio.packets import Packets
from voxloom.stream.audio.sample_format import SampleFormat
from voxloom.stream.net import protocol
from voxloom.stream.net.client.table import StreamTable
from voxloom.stream.net.protocol import CHUNK, END, MAX_MESSAGE, ROW, WINDOW
from voxloom.stream.results import joined

MULAW = SampleFormat.of("mulaw")


def opened(epoch, offset=0):
    return protocol.Opened(epoch, epoch, 8000, "mulaw", offset, WINDOW, 1, True, "")


def filled(streams):
    """A table whose stream n has row n and epoch n in session 1, and those rows."""
    table, rows = StreamTable(600), np.arange(1, streams + 1)
    for n in rows.tolist():
        assert table.add(n, MULAW, 8000, 0, b"") == n
        table.attach(n, 1, opened(n), 0)
    return table, rows


def chunks(table):
    """The session, epoch, offset, flags and samples of each. A sample is a byte or a float."""
    for session, data in table.outgoing():
        assert len(data) <= MAX_MESSAGE
        message, body = protocol.decode(data, protocol.TO_WORKER)
        heads, audio = protocol.table(body, CHUNK, message.count)
        for slot, epoch, offset, size, flags in heads.tolist():
            assert slot == epoch
            samples = np.frombuffer(audio[:size], "<f4" if message.floats else "B")
            yield session, epoch, offset, flags, samples
            audio = audio[size:]
        assert not len(audio)


def echo(answers):
    """Results for each (epoch, offset, samples, flags, whether to add a snapshot).

    The samples come back as audio. Every 100th is a score, and every 1,000th an event. A snapshot
    is its offset, and a zero that must not be taken for padding.
    """
    head, rows, scores, audio, snapshots = protocol.Results(len(answers), 1), [], [], [], []
    for epoch, offset, samples, flags, save in answers:
        end = offset + len(samples)
        audio.append(samples.astype("<f4"))
        scores.append(audio[-1][-offset % 100 :: 100])
        snapshots.append(b"%d\0" % end * save)
        rows.append((epoch, len(scores[-1]), len(samples), len(snapshots[-1]), end))
        head.events += [(epoch, Event("", at)) for at in range(offset + -offset % 1000, end, 1000)]
        head.ended += [epoch] * (flags & END)
    body = [part.tobytes() for part in (np.array(rows, ROW), *scores, *audio)]
    return head, memoryview(b"".join(body + snapshots))


@pytest.mark.parametrize("seed", range(6))
def test_every_sample_comes_back_once_whatever_the_packets_polls_and_failovers(seed):
    random, (table, rows) = np.random.default_rng(seed), filled(6)
    fed, got = ({row: [] for row in rows.tolist()} for _ in range(2))
    places = {(1, row): [row, 0] for row in fed}  # a session and epoch: its row and offset
    epochs = iter(range(100, 10_000))

    def move(row):
        snapshot, frames, events = table.snapshot(row)
        offset, epoch = int(snapshot[:-1] or 0), next(epochs)
        assert (frames, sum(events.values())) == (-(-offset // 100), -(-offset // 1000))
        table.detach(row)
        table.attach(row, session := 1 + epoch % 3, opened(epoch, offset), 0)
        places[session, epoch] = [row, offset]

    def exchange(moving=None):
        sent, credit = list(chunks(table)), {key: at + WINDOW for key, (_, at) in places.items()}
        if moving:  # so the answers to it are stale
            move(moving)
        answers = {}
        for session, epoch, offset, flags, samples in sent:
            assert offset == places[session, epoch][1]
            places[session, epoch][1] += len(samples)
            assert offset + len(samples) <= credit[session, epoch]
            own = answers.setdefault(session, [[]])
            if epoch in [each[0] for each in own[-1]]:  # a stream has one row in a message
                own.append([])
            own[-1].append((epoch, offset, samples, flags, random.random() < 0.2))
        for session, messages in answers.items():
            for message in messages:
                table.receive(session, *echo(message))
        return sent

    def poll():
        queue = table.results
        if random.random() < 0.3:
            got[1] += queue.take(1)
        batches = queue.take_batches() if random.random() < 0.5 else []
        for results in [*(batch.results() for batch in batches), queue.take_results().items()]:
            for row, result in results:
                got[row].append(result)

    for _ in range(300):
        some, floats = random.permutation(rows)[: random.integers(1, 4)], random.random() < 0.3
        sizes = random.choice([0, 1, 160, 160, 160, 5000, 40_000], len(some))
        packets = [random.integers(256, size=n).astype("<f4" if floats else "B") for n in sizes]
        data = b"".join(packets)
        if len(some) == 1:
            assert table.offer(some.item(), MULAW, data, floats)
        else:
            assert table.feed(some, Packets(some, data, sizes * packets[0].itemsize, floats)) == []
        for row, packet in zip(some.tolist(), packets, strict=True):
            fed[row].append(packet)
        if random.random() < 0.3:
            exchange(random.choice(rows) if random.random() < 0.3 else None)
        if random.random() < 0.1:
            poll()
    for row in fed:
        table.finish(row)
    while exchange():
        pass
    poll()
    for row, packets in fed.items():
        result, whole = joined(got[row]), np.concatenate(packets)
        np.testing.assert_array_equal(result.audio, whole)
        np.testing.assert_array_equal(result.scores[:, 0], whole[::100])
        assert [event.start for event in result.events] == list(range(0, len(whole), 1000))
        assert [part.final for part in got[row]].index(True) == len(got[row]) - 1


@pytest.mark.parametrize(("size", "messages"), [(160, 1), (WINDOW, 7)])
def test_streams_share_messages_as_far_as_they_fit(size, messages):
    table, rows = filled(40)
    table.feed(rows, Packets(rows, bytes(160 * size), np.full(40, 4 * size), floats=True))
    sizes = [len(data) for _, data in table.outgoing()]
    assert len(sizes) == messages
    assert max(sizes) <= MAX_MESSAGE
    assert 0 < sum(sizes) - 160 * size < 2000


def test_no_python_work_is_done_for_each_stream():
    def lines(streams):
        (table, rows), seen = filled(streams), []
        message = echo([(row, 1, np.zeros(159), 0, True) for row in rows.tolist()])

        def trace(frame, event, argument):
            seen.append(event)
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        table.feed(rows, Packets(rows, bytes(160 * streams), np.full(streams, 160), floats=False))
        list(table.outgoing())
        table.receive(1, *message)
        (batch,) = table.results.take_batches()
        sys.settrace(before)
        assert batch.ids == rows.tolist()
        assert table.snapshot(streams) == (b"160\0", 1, {})
        return len(seen)

    assert lines(1000) == lines(10)
