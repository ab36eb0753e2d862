from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support import sherpa
from support.network import Server
from support.pipelines import TINY, bursts, tiny
from support.sound import wait_until
from voxloom.stream import StreamError
from voxloom.stream.adapters.calls import CallStream, SharedModel, shared_model

SECOND = bursts(1).tobytes()


def check_calls_at_once(model):
    """Each packet gets the rows that it completes, which for the smallest is none."""

    def call(seed):
        rate, size = [(8000, 160), (8000, 7), (11025, 333)][seed % 3]
        own, audio = CallStream(model, rate), bursts(2, rate, seed)[: 40 * size]
        with tiny().hub(1) as alone:
            stream = alone.open(0, rate)
            for packet in audio.reshape(-1, size):
                stream.feed(packet)
                result, expected = own.run(packet.tobytes()), alone.poll().get(0)
                assert result.scores.tolist() == (expected.scores.tolist() if expected else [])
        own.reset()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(call, range(12)))


def test_calls_share_one_model_and_stay_alone():
    assert shared_model(TINY) is shared_model(str(TINY))
    check_calls_at_once(shared_model(TINY))


def test_calls_on_a_server():
    with Server() as server, server.client(failover_timeout=0.2, worker_timeout=1) as client:
        check_calls_at_once(shared_model("tiny", server=server.address))
        wait_until(lambda: not server.streams())
        with pytest.raises(StreamError, match="tiny"):
            shared_model("other", server=server.address)

        stream = CallStream(shared_model("", server=client), 8000)
        assert len(stream.run(SECOND).scores)
        server.stop()
        for _ in range(2):
            with pytest.raises(StreamError):
                stream.run(SECOND)


def test_a_stream_that_is_dropped_frees_its_slot_on_the_server():
    with Server() as server, server.client() as client:
        model = SharedModel(client)
        first, second = CallStream(model, 8000), CallStream(model, 8000)
        scores = first.run(SECOND).scores.tolist()
        assert not first.nonblocking
        del first
        assert second.run(SECOND).scores.tolist() == scores
        second.reset()
        wait_until(lambda: not server.streams())


def test_a_stream_is_nonblocking_once_its_format_has_run():
    model = SharedModel(tiny())
    prepared, same, other = (
        CallStream(model, 8000),
        CallStream(model, 8000),
        CallStream(model, 11025),
    )
    assert not same.nonblocking
    prepared.warm_up()
    assert (same.nonblocking, other.nonblocking) == (True, False)
    assert prepared.run(SECOND).scores.tolist() == same.run(SECOND).scores.tolist()


def test_shorter_frames_are_averaged():
    stream, windows = CallStream(shared_model(TINY), 8000), bursts(4)[: 100 * 256].reshape(100, -1)
    scores = tiny().score(windows.ravel(), 8000).scores  # of a frame for every 80 samples
    expected = [part.mean() for part in np.split(scores, np.arange(1, 100) * 256 // 80)]
    np.testing.assert_allclose([stream.score(x.tobytes()) for x in windows], expected, atol=1e-6)


def test_a_failed_stream_stays_failed_until_reset():
    stream = CallStream(shared_model(TINY), 8000, "f32le")
    for audio in np.full(256, np.nan, np.float32).tobytes(), bytes(1024):
        with pytest.raises(StreamError, match="NaN"):
            stream.run(audio)
    stream.reset()
    assert stream.score(bytes(1024)) < 0.1


def test_wrong_choices_are_refused(tmp_path):
    with pytest.raises(ValueError, match="is a recogniser, not a detector"):
        shared_model(f"sherpa:{sherpa.write(tmp_path, 'lstm')}")
    with pytest.raises(ValueError, match="is a detector, not a denoiser"):
        shared_model(TINY, role="denoiser")
    with pytest.raises(ValueError, match="not both"):
        shared_model(TINY, "other.onnx", "tcp://127.0.0.1:1")
