from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.network import Server
from support.pipelines import TINY, bursts, tiny
from support.sound import wait_until
from voxloom.stream import StreamError
from voxloom.stream.adapters.lines import Line, Switchboard, switchboard


def check_calls_at_once(board):
    """Each packet gets the rows that it completes, which for the smallest is none."""

    def call(seed):
        rate, size = [(8000, 160), (8000, 7), (11025, 333)][seed % 3]
        line, audio = Line(board, rate), bursts(2, rate, seed)[: 40 * size]
        with tiny().hub(1) as alone:
            stream = alone.open(0, rate)
            for packet in audio.reshape(-1, size):
                stream.feed(packet)
                result, expected = line.run(packet), alone.poll().get(0)
                assert (result and result.scores.tolist()) == (
                    expected and expected.scores.tolist()
                )
        line.reset()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(call, range(12)))


def test_calls_share_one_hub_and_stay_alone():
    assert switchboard(TINY) is switchboard(str(TINY))
    check_calls_at_once(switchboard(TINY))


def test_calls_on_a_server():
    with Server() as server, server.client(failover_timeout=0.2, worker_timeout=1) as client:
        check_calls_at_once(switchboard("tiny", server=server.address))
        wait_until(lambda: not server.streams())
        with pytest.raises(StreamError, match="tiny"):
            switchboard("other", server=server.address)

        line = Line(switchboard("", server=client), 8000)
        assert len(line.run(bursts(1)).scores)
        server.stop()
        for _ in range(2):
            with pytest.raises(StreamError):
                line.run(bursts(1))


def test_a_line_that_is_dropped_frees_its_slot():
    board = Switchboard(tiny().hub(1))
    first, second = Line(board, 8000), Line(board, 8000)
    scores = first.run(bursts(1)).scores.tolist()
    with pytest.raises(StreamError, match="slots are in use"):
        second.run(bursts(1))
    del first
    second.reset()
    assert second.run(bursts(1)).scores.tolist() == scores


def test_a_failed_line_stays_failed_until_reset():
    line = Line(switchboard(TINY), 8000)
    for audio in np.full(256, np.nan), np.zeros(256):
        with pytest.raises(StreamError, match="NaN"):
            line.run(audio)
    line.reset()
    assert line.run(np.zeros(256)).scores.max() < 0.1


def test_wrong_choices_are_refused():
    with pytest.raises(ValueError, match="is a detector, not a denoiser"):
        switchboard(TINY, audio=True)
    with pytest.raises(ValueError, match="not both"):
        switchboard(TINY, "other.onnx", "tcp://127.0.0.1:1")
