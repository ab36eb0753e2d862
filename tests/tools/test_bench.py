"""`voxloom bench calls`: that it runs and that it checks, never how fast."""

import pytest

from support import pipelines
from support.commands import SPEECH
from support.network import PATIENCE, Process, Server
from voxloom.tools.bench.load import CallLoad, Scripts, SingleCallLoad
from voxloom.tools.bench.trials import most


@pytest.fixture(scope="module")
def server():
    with Server("--workers=1", "--admit-by=slots", models=["silero-vad"]) as server:
        yield server


def test_the_benchmark_checks_its_results():
    pipelines.place_weights("silero-vad")
    with Process("bench", "calls", "--calls=20", "--seconds=1", "--runs=1", "--no-search") as bench:
        heading, row = bench.line(), bench.line()
        bench.process.wait(PATIENCE)
    assert "lost  wrong" in heading
    assert row.split()[:3] + row.split()[6:8] == ["run", "1", "20", "0", "0"]


@pytest.mark.parametrize("load", [CallLoad, SingleCallLoad])
def test_the_benchmark_sees_scores_and_events_that_differ(server, load):
    scripts = Scripts(pipelines.from_catalogue("silero-vad"), SPEECH, 0.5)
    scripts.expected[1].scores[3] += 1e-6
    scripts.expected[3].events.append(None)
    with server.client() as client:
        trial = load(client, scripts, 4).run(server.process.pid)
    assert (trial.lost, trial.wrong, trial.within(1e9)) == (0, 2, False)


@pytest.mark.parametrize("capacity", [0, 1, 130, 1000, 2900])
def test_the_benchmarks_search(capacity):
    class Trial(int):
        def within(self, bound):
            return self <= bound

    assert capacity / 1.06 <= (most(Trial, 1000, capacity) or 0) <= capacity
