"""A measurement beside the peers', and the one table in which all are shown."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import click

from voxloom.engine.codegen.target import host
from voxloom.tools.bench import peak
from voxloom.tools.output.table import print_table


@dataclass(frozen=True)
class Figure:
    """Times are seconds for one frame of one stream."""

    work: str
    ours: float
    peers: dict[str, float]
    operations: int = 0  # that we do for a frame, if they are all float32
    notes: dict[str, str] = field(default_factory=dict)  # by peer; ours under ""

    @property
    def ratio(self) -> float | None:
        return min(self.peers.values()) / self.ours if self.peers else None


def show(figures: Sequence[Figure], markdown: bool = False) -> None:
    flops = peak.flops()
    names = list(dict.fromkeys(name for figure in figures for name in figure.peers))
    rows = [["µs a frame", "Voxloom", *names, "ratio", "of peak"]]
    for figure in figures:
        times = {"": figure.ours, **figure.peers}
        cells = [_cell(times.get(name), figure.notes.get(name)) for name in ("", *names)]
        ratio = f"{figure.ratio:.2f}x" if figure.ratio else ""
        share = f"{figure.operations / figure.ours / flops:.0%}" if figure.operations else ""
        rows.append([figure.work, *cells, ratio, share])
    if markdown:
        rows.insert(1, ["---", *["--:"] * (len(rows[0]) - 1)])
        click.echo("\n".join(f"| {' | '.join(row)} |" for row in rows) + "\n")
    else:
        print_table(rows, "<>")
    click.echo(f"One core of {host().cpu}, whose measured peak is {flops / 1e9:.0f} GFLOP/s.")


def _cell(seconds: float | None, note: str | None) -> str:
    if seconds is None:
        return ""
    micro = seconds * 1e6
    return f"{micro:.{1 if micro < 100 else 0}f}" + (f" ({note})" if note else "")
