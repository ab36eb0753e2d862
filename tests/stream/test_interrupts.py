"""Ctrl-C may land anywhere. A hub then goes on exactly, or says that it cannot; it never hangs."""

import itertools
import threading

import pytest

from support.interrupts import interrupted
from support.pipelines import bursts, tiny
from voxloom.stream import StreamError

AUDIO = bursts(0.6)


def outcomes():
    """What `finish` does, after an interrupt at each moment of a `poll` in turn."""
    expected = tiny().score(AUDIO, rate=8000)
    for moment in itertools.count():
        with tiny().hub(slots=1) as hub:
            stream = hub.open("call", rate=8000)
            stream.feed(AUDIO[:1000])
            if not (held := interrupted(hub.poll, moment)):
                break
            try:
                stream.feed(AUDIO[1000:])
                rest = stream.finish()
            except StreamError as error:
                yield error.code
            else:
                tail = expected.scores[-len(rest.scores) :]
                exact = rest.events == expected.events and rest.scores.tobytes() == tail.tobytes()
                yield "exact" if exact else f"wrong after {held!r} at moment {moment}"
        yield "closed" if hub.poll() == {} else "open"
    yield "no moment left"


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_moment_of_a_poll():
    seen = set()
    thread = threading.Thread(target=seen.update, args=[outcomes()], daemon=True)
    thread.start()  # so that a deadlock fails the test, and does not stop the run
    thread.join(300)
    assert seen == {"exact", "interrupted", "closed", "no moment left"}
