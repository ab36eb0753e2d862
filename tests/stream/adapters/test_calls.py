from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.network import Server
from support.pipelines import TINY, bursts, tiny
from support.sound import wait_until
from voxloom.stream import StreamError
from voxloom.stream.adapters.calls import Host, Line, host_of

SECOND = bursts(1).tobytes()


def check_calls_at_once(host):
    """Each packet gets the rows that it completes, which for the smallest is none."""

    def call(seed):
        rate, size = [(8000, 160), (8000, 7), (11025, 333)][seed % 3]
        line, audio = Line(host, rate), bursts(2, rate, seed)[: 40 * size]
        with tiny().hub(1) as alone:
            stream = alone.open(0, rate)
            for packet in audio.reshape(-1, size):
                stream.feed(packet)
                result, expected = line.run(packet.tobytes()), alone.poll().get(0)
                assert result.scores.tolist() == (expected.scores.tolist() if expected else [])
        line.reset()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(call, range(12)))


def test_calls_share_one_model_and_stay_alone():
    assert host_of(TINY) is host_of(str(TINY))
    check_calls_at_once(host_of(TINY))


def test_calls_on_a_server():
    with Server() as server, server.client(failover_timeout=0.2, worker_timeout=1) as client:
        check_calls_at_once(host_of("tiny", server=server.address))
        wait_until(lambda: not server.streams())
        with pytest.raises(StreamError, match="tiny"):
            host_of("other", server=server.address)

        line = Line(host_of("", server=client), 8000)
        assert len(line.run(SECOND).scores)
        server.stop()
        for _ in range(2):
            with pytest.raises(StreamError):
                line.run(SECOND)


def test_a_line_that_is_dropped_frees_its_slot_on_the_server():
    with Server() as server, server.client() as client:
        host = Host(client)
        first, second = Line(host, 8000), Line(host, 8000)
        scores = first.run(SECOND).scores.tolist()
        assert not first.instant
        del first
        assert second.run(SECOND).scores.tolist() == scores
        second.reset()
        wait_until(lambda: not server.streams())


def test_a_line_is_instant_once_its_format_has_run():
    host = Host(tiny())
    prepared, same, other = Line(host, 8000), Line(host, 8000), Line(host, 11025)
    assert not same.instant
    prepared.prepare()
    assert (same.instant, other.instant) == (True, False)
    assert prepared.run(SECOND).scores.tolist() == same.run(SECOND).scores.tolist()


def test_shorter_frames_are_averaged():
    line, windows = Line(host_of(TINY), 8000), bursts(4)[: 100 * 256].reshape(100, -1)
    scores = tiny().score(windows.ravel(), 8000).scores  # of a frame for every 80 samples
    expected = [part.mean() for part in np.split(scores, np.arange(1, 100) * 256 // 80)]
    np.testing.assert_allclose([line.score(x.tobytes()) for x in windows], expected, atol=1e-6)


def test_a_failed_line_stays_failed_until_reset():
    line = Line(host_of(TINY), 8000, "f32le")
    for audio in np.full(256, np.nan, np.float32).tobytes(), bytes(1024):
        with pytest.raises(StreamError, match="NaN"):
            line.run(audio)
    line.reset()
    assert line.score(bytes(1024)) < 0.1


def test_wrong_choices_are_refused():
    with pytest.raises(ValueError, match="is a detector, not a denoiser"):
        host_of(TINY, audio=True)
    with pytest.raises(ValueError, match="not both"):
        host_of(TINY, "other.onnx", "tcp://127.0.0.1:1")
