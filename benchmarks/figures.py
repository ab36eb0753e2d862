"""A measurement beside the peers', and the one table in which all are shown."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import click

from benchmarks.bounds import flops
from voxloom.engine.codegen.target import host
from voxloom.tools.output.table import print_table

OURS = "Voxloom"


@dataclass(frozen=True)
class Figure:
    """Times are seconds for one frame of one stream, by contender: `OURS`, then the peers."""

    work: str
    times: Mapping[str, float]
    bounds: Mapping[str, float] = field(default_factory=dict)  # least times, by what sets them
    notes: Mapping[str, str] = field(default_factory=dict)  # by contender
    target: float | None = None  # for the ratio

    @property
    def ratio(self) -> float | None:
        """Our speed over that of the fastest peer."""
        peers = [taken for name, taken in self.times.items() if name != OURS]
        return min(peers) / self.times[OURS] if peers else None


def show(
    figures: Sequence[Figure], markdown: bool = False, unit: str = "µs a frame", cost: bool = False
) -> None:
    """With `cost`, ratios and targets are inverted: our time over the other's."""
    if not figures:
        return
    names = list(dict.fromkeys(name for figure in figures for name in figure.times))
    rows = [[unit, *names, *(("cost", "at most") if cost else ("ratio", "target")), "of its bound"]]
    for each in figures:
        times = [_cell(each.times.get(name), each.notes.get(name)) for name in names]
        ratio, target = (x and (1 / x if cost else x) for x in (each.ratio, each.target))
        ratios = f"{ratio:.2f}x" if ratio else "", f"{target:g}x" if target else ""
        bound = max(each.bounds, key=each.bounds.__getitem__, default=None)
        share = f"{each.bounds[bound] / each.times[OURS]:.0%} {bound}" if bound else ""
        rows.append([each.work, *times, *ratios, share])
    heading, *body = zip(*(full for full in zip(*rows, strict=True) if any(full[1:])), strict=True)
    if markdown:
        lines = heading, ["---", *["--:"] * (len(heading) - 1)], *body
        click.echo("\n".join(f"| {' | '.join(line)} |" for line in lines))
    else:
        print_table([heading, *body], "<>")
    click.echo()
    if any(figure.bounds for figure in figures):
        click.echo(
            f"One core of {host().cpu}, with vectors of {32 * host().width} bits "
            f"and a measured peak of {flops() / 1e9:.0f} GFLOP/s.\n"
        )


def _cell(seconds: float | None, note: str | None) -> str:
    if seconds is None:
        return ""
    micro = seconds * 1e6
    return f"{micro:.{(micro < 100) + (micro < 1)}f}" + (f" ({note})" if note else "")
