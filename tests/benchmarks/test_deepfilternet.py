"""`python -m benchmarks deepfilternet`: that it runs and that it checks, never how fast."""

from support.benchmarks import bench, libdf
from support.pipelines import from_catalogue


def test_the_benchmark_runs_and_checks(monkeypatch):
    from_catalogue("deepfilternet3")
    monkeypatch.setattr("benchmarks.deepfilternet._TARGETS", {2: 8})
    shown = bench("deepfilternet", libdf(), "--seconds=0.001").stdout
    assert "2 streams" in shown
    assert "libDF" in shown
    assert "not a build of libDF" in bench("deepfilternet", __file__, status=1).stderr
