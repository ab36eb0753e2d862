"""The errors of a speech detector against its threshold."""

from collections.abc import Mapping

from matplotlib import ticker
from matplotlib.figure import Figure

from voxloom.tools.plot.figure import INK, short
from voxloom.tools.scoring.detection import Errors


def draw(title: str, sweep: Mapping[float, Errors], own: float, best: float) -> Figure:
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    curves = {
        "detection error": ([x.rate for x in sweep.values()], INK, 2),
        "missed speech": ([x.share(x.missed) for x in sweep.values()], "#1f6fb2", 1.2),
        "false alarms": ([x.share(x.false_alarm) for x in sweep.values()], "#d9822b", 1.2),
    }
    for name, (shares, colour, width) in curves.items():
        axes.plot([*sweep], shares, ".-", color=colour, linewidth=width, label=name)
    for name, threshold, look in ("in use", own, "s"), ("best", best, "o"):
        label = f"{name}: {threshold:g} gives {sweep[threshold].rate:.2%}"
        axes.plot(threshold, sweep[threshold].rate, look, label=label, color=INK, ms=9, mfc="none")
    # The ends of a sweep can be many times worse than its middle, which they would flatten.
    rates = sorted(x.rate for x in sweep.values())
    top = min(rates[-1], max(2.5 * rates[len(rates) // 2], sweep[own].rate)) or 0.01
    axes.set(xlim=(0, 1), ylim=(0, 1.08 * top), xlabel="threshold", ylabel="share of the speech")
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.grid(axis="y", color="#eeeeee")
    axes.set_title(short(title, 80), loc="left", fontweight="bold")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure
