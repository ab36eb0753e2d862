"""`python -m benchmarks all`: the tables of the performance page."""

from pathlib import Path

import click

from benchmarks import file, live, network, wake
from benchmarks.figures import Figure, show
from benchmarks.timing import seconds_option
from voxloom.tools.bench.trials import one_core
from voxloom.tools.inputs.recordings import Inputs
from voxloom.tools.options.overwrite import overwrite_option
from voxloom.tools.output.terminal import StatusLine

_FEW = (2, 3, 5, 8, 17, 33)


@click.command()
@seconds_option
@click.option("--markdown", is_flag=True, help="Print the table as Markdown.")
@click.option(
    "--chart",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also draw the ratios, to a .png or .svg file.",
)
@overwrite_option
def command(seconds: float, markdown: bool, chart: Path | None) -> None:
    """Time every model at every size, and the live path. This takes some minutes.

    For 2, 3, 5, 8, 17 and 33 streams, it shows the number at which our lead is least.

    \b
    Example:
      python -m benchmarks all --markdown --chart speed.png
    """
    if chart:
        Inputs().protect([chart])
        from benchmarks.chart import draw  # now, in case its extra is missing
    figures, few, status = list[Figure](), list[Figure](), StatusLine()
    with one_core():
        for name in "silero-vad", "lstm", "dtln", "gtcrn":
            for title, each in network.chosen(name, {}):
                if status.due:
                    status.show(f"Measuring {title}")
                figures += [network.step(title, each, count, seconds) for count in (256, 1)]
                if name == "silero-vad":
                    figures.append(network.step(title, each, 256, seconds, "int16"))
                    figures.append(file.figure(minutes=60))
                if name == "lstm":
                    figures.append(network.run(title, each, seconds))
                    figures += [
                        network.step(title, each, n, seconds, precision)
                        for precision in ("int8", "int8x8", "int7x8")
                        for n in (256, 1)
                    ]
                tried = [network.step(title, each, count, seconds / 2) for count in _FEW]
                few.append(min(tried, key=lambda figure: figure.ratio or 0))
        for title, each in network.chosen("transformer", {}):
            figures += [network.step(title, each, count, seconds) for count in (32, 1)]
        status.clear()
        show([*figures, *few], markdown)
        figures[:0] = live.measure(live.ROWS, seconds, markdown)
        figures += wake.measure(wake.TARGETS, seconds, markdown)
    if chart:
        draw(figures, chart)
