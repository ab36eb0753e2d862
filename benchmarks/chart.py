"""The ratios of a benchmark, as bars."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.figures import Figure
from voxloom.engine.codegen.target import host
from voxloom.stream.extras import needing
from voxloom.stream.outputs import open_output

with needing("plot"):
    import matplotlib.figure


def draw(figures: Sequence[Figure], path: Path) -> None:
    shown = [figure for figure in figures if figure.ratio][::-1]
    ratios = [figure.ratio or 0 for figure in shown]
    picture = matplotlib.figure.Figure((8, 0.9 + 0.27 * len(shown)), dpi=100, layout="constrained")
    axes = picture.subplots()
    bars = axes.barh([figure.work for figure in shown], ratios, color="#2a78b5", height=0.65)
    axes.bar_label(bars, [f"{ratio:.1f}x" for ratio in ratios], padding=3)
    axes.axvline(1, color="#444444", linewidth=1, linestyle="--")
    axes.set_title(f"Speed over the fastest peer (dashed), one core of {host().cpu}", size=11)
    axes.margins(x=0.08, y=0.01)
    axes.set_xticks([])
    axes.tick_params(left=False)
    axes.spines[:].set_visible(False)
    with open_output(path) as file:
        picture.savefig(file, format=path.suffix[1:].lower() or "png")
