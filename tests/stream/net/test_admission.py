"""Admission, order and lateness, at a worker whose clock only its decoder and the test advance."""

from collections import Counter

import numpy as np
import pytest

from support.network import Peer, audio_message
from support.pipelines import tiny, write_large
from voxloom.stream import Pipeline
from voxloom.stream.decoders.custom import Plugged
from voxloom.stream.net import protocol
from voxloom.stream.net.protocol import WINDOW, Behind, Configure, Open, Opened
from voxloom.stream.net.worker import request_queue
from voxloom.stream.net.worker.service import Limits, Service
from voxloom.stream.runtime.chain import Chain
from voxloom.stream.runtime.runner import Runner
from voxloom.stream.stages.loaded import LoadedStage

SECOND = 16_000  # bytes
CAPACITY = 25  # calls


class World:
    """A worker's loop, with callers who keep to the clock and files that use all their credit."""

    def __init__(self, by_load=True, pipeline=None):
        self.now, self.frame = 0.0, 0.01 / CAPACITY  # the seconds that a frame of 10 ms takes
        pipeline = pipeline or tiny().with_decoder(lambda: self)
        self.service = Service([pipeline], Limits(300, by_load=by_load), clock=lambda: self.now)
        self.service.warm_up()
        self.peer = Peer(self.service, "a", ["behind"])
        self.streams, self.sent, self.calls = {}, Counter(), {}
        self.refusals, self.notices, self.worst = Counter(), [], 0.0

    def step(self, scores, start, end):
        self.now += self.frame

    def open(self, call=True, backlog=0, **fields):
        epoch = len(self.streams) + self.refusals.total()
        self.peer.post(Open(epoch, str(epoch), **fields), now=self.now)
        answer = protocol.decode(self.service.outbox.pop()[1], protocol.FROM_WORKER)[0]
        if not isinstance(answer, Opened):
            self.refusals[answer.code] += 1
            return None
        self.streams[epoch] = answer
        if call:
            self.calls[epoch] = self.now - backlog
        return epoch

    def send(self, epochs):
        chunks = []
        for epoch in epochs:
            end = self.peer.offsets.get(epoch, 0) + 2 * WINDOW
            if epoch in self.calls:
                end = min(end, int((self.now - self.calls[epoch]) * 50) * SECOND // 50)
            if size := end - self.sent[epoch]:
                chunks.append((self.streams[epoch], self.sent[epoch], bytes(size), 0))
                self.sent[epoch] = end
        for at in range(0, len(chunks), 10):
            self.peer.post(audio_message(*chunks[at : at + 10]), now=self.now)

    def run(self, seconds):
        """Notes the longest that a call's result has taken."""
        end = self.now + seconds
        while (began := self.now) < end:
            self.send(self.streams)
            self.service.step()
            self.service.attend()
            self.notices += self.peer.read()
            for epoch, since in self.calls.items():
                self.worst = max(self.worst, self.now - since - self.done(epoch) - 0.02)
            self.now = max(self.now, began + 0.005)

    def done(self, epoch):
        return len(self.peer.scores.get(epoch, b"")) / 400

    def listing(self):
        return self.service.listing()


@pytest.mark.parametrize("pause", [0, 0.03], ids=["all at once", "gradually"])
def test_three_times_the_capacity(pause):
    world = World()
    for _ in range(3 * CAPACITY):
        world.open()
        world.run(pause)
    world.run(1)
    assert 0.7 * CAPACITY <= len(world.calls) <= 0.85 * CAPACITY
    assert world.refusals == {"full": 3 * CAPACITY - len(world.calls)}
    assert world.worst < 0.1
    assert world.notices == []
    assert world.listing().used == pytest.approx(1, abs=0.1)


def test_a_burst_is_judged_by_a_search_that_has_begun(monkeypatch):
    def search(world, scores, start, end):
        world.now += world.frame * (1 if start >= 0.5 else 0.1)

    monkeypatch.setattr(World, "step", search)
    monkeypatch.setattr(Plugged, "subject", "words")
    monkeypatch.setattr(LoadedStage, "latency", 0.5)
    world = World()
    for _ in range(3 * CAPACITY):
        world.open()
    world.run(2)
    assert 0.7 * CAPACITY <= len(world.calls) <= 0.85 * CAPACITY
    assert world.worst < 0.1


@pytest.mark.parametrize("factor", [0.5, 3])
def test_what_is_measured_overrules_the_warm_up(factor):
    world = World()
    world.frame *= factor
    for _ in range(round(1.5 * CAPACITY / factor)):
        world.open()
        world.run(0.15 * factor)
    assert 0.6 <= len(world.calls) * factor / CAPACITY < 1
    assert world.worst < 0.1


def test_files_are_all_admitted_and_get_only_what_calls_leave():
    world = World()
    files = [world.open(call=False, live=False) for _ in range(CAPACITY)]
    for _ in range(2 * CAPACITY):  # these do not say what they are
        files.append(world.open(call=False))
        world.send(files[-1:])
    while world.open() is not None:
        pass
    assert world.open(call=False, live=False) is not None
    world.run(2)
    assert world.refusals == {"full": 1}
    assert len(world.calls) >= 0.7 * CAPACITY
    assert world.worst < 0.1
    done = [world.done(epoch) for epoch in files]
    assert sum(done) > 0.8 * 2 * (CAPACITY - len(world.calls))
    assert min(done) > 0
    assert (world.listing().files, world.listing().load.calls) == (len(files) + 1, len(world.calls))


def test_room_comes_back_from_calls_that_end_or_fall_silent():
    world = World()
    while world.open() is not None:
        pass
    world.peer.post(protocol.Close(0), now=world.now)
    assert [world.open() is None for _ in range(2)] == [False, True]
    world.now += 31
    world.peer.post(protocol.Ping(), now=world.now)
    world.service.expire(world.now)
    assert world.open() is not None


def test_a_moved_stream_is_taken_by_a_full_worker_and_holds_up_no_call():
    world = World()
    while world.open() is not None:
        pass
    mark = world.streams[0].fingerprint
    assert world.open(fingerprint=mark, live=True) is None
    moved = [world.open(fingerprint=mark) for _ in range(CAPACITY)]
    world.run(1.5)
    late = {epoch for notice in world.notices for epoch, _ in notice.streams}
    assert {*moved[1:]} <= late <= {*moved}
    assert world.done(0) > 1.4


def test_calls_that_fall_behind_are_told_and_counted_until_they_catch_up():
    world = World(by_load=False)
    calls = [world.open() for _ in range(2 * CAPACITY)]
    world.run(2.5)
    assert not world.refusals
    assert all(isinstance(notice, Behind) for notice in world.notices)
    delays = dict(pair for notice in world.notices for pair in notice.streams)
    assert all(0.25 < delays[call] < 1.5 for call in calls)
    assert world.listing().load.behind == len(calls)
    world.frame /= 10
    world.run(1)
    assert dict(pair for x in world.notices for pair in x.streams) == dict.fromkeys(calls, 0)
    load = world.listing().load
    assert (load.behind, load.fell_behind, load.calls) == (0, len(calls), len(calls))


@pytest.fixture
def costly(monkeypatch):
    """A world with ten calls, in which settings take as many seconds as their "cost" says."""
    world = World()

    def configure(chain, slot, settings, offset):
        world.now += settings["cost"]

    monkeypatch.setattr(Chain, "configure", configure)
    for _ in range(10):
        world.open()
    return world


LONG = {"phrases": ["a phrase"] * 200}


@pytest.mark.parametrize("settings", [{"cost": 0.1} | LONG, {"cost": 0.1}, {"cost": 0.002}])
@pytest.mark.parametrize("kind", ["open", "configure"])
def test_a_flood_of_costly_settings_delays_only_its_sender(costly, kind, settings):
    flooder, count = Peer(costly.service, "b"), round(0.6 / settings["cost"])
    flooder.open(0, live=False)
    for n in range(1, count + 1):
        opening = Open(n, str(n), live=False, settings=settings)
        flooder.post(opening if kind == "open" else Configure(0, 0, settings), now=costly.now)
    costly.run(0.3)
    assert costly.open(settings={"cost": 0}) is not None  # at once, and there is still room
    costly.run(3)
    assert costly.worst < 0.15
    assert costly.notices == []
    answers = flooder.read()
    assert [getattr(answer, "code", None) for answer in answers[:250]] == [None] * min(count, 250)
    assert len(answers) == count


def test_streams_that_fail_over_do_not_take_turns_with_a_flood(costly):
    flooder, mover = Peer(costly.service, "b"), Peer(costly.service, "c")
    for n in range(100):
        flooder.post(Open(n, str(n), live=False, settings={"cost": 0.1} | LONG))
        mover.post(Open(n, str(n), live=False, settings={"cost": 0.0005} | LONG))
    costly.run(0.8)
    assert (len(flooder.read()), len(mover.read())) == (2, 100)


def test_a_client_cannot_leave_requests_without_end(costly, monkeypatch):
    monkeypatch.setattr(request_queue, "MAX_WAITING", 10_000)
    flooder = Peer(costly.service, "b")
    flooder.open(0, live=False)
    for _ in range(6):
        flooder.post(Configure(0, 0, {"cost": 0.1} | LONG))
    assert [(x.code, x.epoch) for x in flooder.read()] == [("full", 0)]
    assert not costly.service.requests.waiting


def test_snapshots_that_are_asked_for_share_a_little_of_each_step(monkeypatch):
    world = World()

    def slowly(chain, slots):
        world.now += 0.001 * len(slots)
        return [b"state"] * len(slots)

    monkeypatch.setattr(Chain, "snapshots", slowly)
    world.open()
    asker = Peer(world.service, "b")
    streams = [asker.open(n, str(n), live=False) for n in range(250)]
    for _ in range(10):
        asker.post(audio_message(*[(x, 0, b"", protocol.SNAPSHOT) for x in streams]))
        world.run(0.001)
    asker.read()
    assert world.worst < 0.1
    assert len(asker.saved) == len(streams)


CHUNK, FIXED, EACH = 0.2, 0.01, 0.004  # seconds: a batch of chunks takes FIXED, and EACH for each
FULL = 42  # calls that such a model holds in steps of a third of a chunk, and 14 one by one


class ChunkWorld(World):
    """The same with a model that takes long chunks, and is far cheaper in a batch than alone."""

    def __init__(self, pipeline, monkeypatch, by_load=True):
        decode, self.batches = Runner.decode, []

        def timed(runner, turn):
            if len(frames := turn.reports[turn.reports[:, 1] > 0, 1]):
                self.now += FIXED * frames.max() + EACH * frames.sum()
                self.batches.append(len(frames))
            return decode(runner, turn)

        monkeypatch.setattr(Runner, "decode", timed)
        super().__init__(by_load, pipeline)
        self.warm_batches, self.batches = self.batches, []

    def done(self, epoch):
        """The end of the chunk that is awaited, so that a delay counts from when it is due."""
        return (len(self.peer.scores.get(epoch, b"")) / 4 + 1) * CHUNK

    def call(self, count, **fields):
        """Offer calls whose chunks fall due at different times. Returns those that are taken."""
        backlogs = np.random.default_rng(0).random(count) * CHUNK + fields.pop("backlog", 0)
        return [
            x for x in (self.open(backlog=each, **fields) for each in backlogs) if x is not None
        ]


@pytest.fixture(scope="module")
def chunked(tmp_path_factory):
    return Pipeline.load(write_large(tmp_path_factory.mktemp("chunked"), 16))


@pytest.mark.parametrize("pause", [0, 0.07], ids=["all at once", "gradually"])
def test_calls_of_chunks_are_judged_by_a_full_batch(chunked, monkeypatch, pause):
    world = ChunkWorld(chunked, monkeypatch)
    for _ in range(2 * FULL):
        world.open(backlog=0 if pause else len(world.calls) * 0.618 % 1 * CHUNK)
        world.run(pause)
    world.run(2)
    assert 0.7 * FULL <= len(world.calls) <= FULL
    assert world.worst < CHUNK
    assert world.notices == []


def test_calls_of_chunks_catch_up_together_after_a_failover(chunked, monkeypatch):
    world = ChunkWorld(chunked, monkeypatch)
    moved = world.call(FULL * 2 // 3, backlog=2, live=True)
    world.run(8)
    assert len(moved) == FULL * 2 // 3
    assert all(world.now - world.calls[x] - world.done(x) < CHUNK for x in moved)


def test_files_of_chunks_run_in_batches_and_hold_up_no_call(chunked, monkeypatch):
    world = ChunkWorld(chunked, monkeypatch)
    files = [world.open(call=False, live=False) for _ in range(100)]
    world.run(0.5)
    assert min(world.batches) == 32
    world.call(2)
    world.run(3)
    assert world.worst < CHUNK
    assert min(map(world.done, files)) > 3 * CHUNK


def test_a_model_of_chunks_is_run_before_its_first_call_even_with_no_admission(
    chunked, monkeypatch
):
    world = ChunkWorld(chunked, monkeypatch, by_load=False)
    assert max(world.warm_batches) >= 16
    assert len(world.call(2 * FULL)) == 2 * FULL
