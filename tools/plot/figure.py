"""What Matplotlib draws: sketches of streams, and a detector's errors against its threshold."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rich.cells import cell_len

from voxloom.engine.graph.cells import Array
from voxloom.stream import Event, Pipeline
from voxloom.stream.decoders.base import read_labels
from voxloom.stream.extras import needing
from voxloom.stream.outputs import open_output
from voxloom.stream.texts import printable
from voxloom.tools.output.terminal import clock
from voxloom.tools.plot.sketch import Range, Sketch, Spectrogram
from voxloom.tools.scoring.detection import Errors

with needing("plot"):
    from matplotlib import colormaps, style, ticker
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_INK, _WAVE, _SCORE, _EVENT = "#333333", "#44546a", "#1f6fb2", "#f2a93b"
_STYLE = {
    "axes.edgecolor": "#aaaaaa",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "voxloom",  # which is otherwise random, as are a file's bytes then
    "text.parse_math": False,  # names and labels are the user's text
    **dict.fromkeys(["axes.labelcolor", "text.color", "xtick.color", "ytick.color"], _INK),
}
_MAX_CURVES = 20  # more scores than this make a heat map
_MAX_LABELS = 60  # more would overlap
_DYNAMIC_RANGE = 80  # dB


class Scale(NamedTuple):
    """How to read a stage's scores."""

    stage: str
    frame_seconds: float
    threshold: float | None
    labels: Sequence[str] | None
    blank: bool  # Only its events are drawn: it has no scores, or a gate leaves them no times.


def save(path: Path, drawing: Callable[[], Figure], done: bool = False) -> None:
    """The figure is made here, since it takes on the style that is in force."""
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the picture shows a box for it
        with open_output(path, done, parents=True) as file:
            kind = path.suffix[1:].lower()
            undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(kind)
            drawing().savefig(file, format=kind, dpi=140, metadata=undated)


def draw(pipeline: Pipeline, sketches: Sequence[Sketch]) -> Figure:
    """A panel for each stream, one below another."""
    rows = 1 + pipeline.makes_audio + sum(not x.makes_audio for x in pipeline.stage_list)
    figure = Figure(figsize=(11, (0.8 + 1.4 * rows) * len(sketches)), layout="constrained")
    panels = figure.subfigures(len(sketches), squeeze=False)[:, 0]
    for panel, sketch in zip(panels, sketches, strict=True):
        scales = _scales(pipeline, sketch.rate)
        top, *rest = panel.subplots(rows, sharex=True)
        top.set_title(_short(sketch.name, 90), loc="left", fontweight="bold", pad=16)
        top.set_title(_short(pipeline.name, 50), loc="right", fontsize=9, pad=16)
        if sketch.spectra:
            _spectrograms(top, rest[0], sketch.spectra, sketch.rate)
        else:
            _waveform(top, sketch)
        alone = len(scales) == 1 and not sketch.spectra
        for axes, scale in zip(rest[len(rest) - len(scales) :], scales, strict=True):
            if scale.blank:
                axes.set_yticks([])
            else:
                _scores(axes, sketch.scores[scale.stage], scale, legend_below=axes is rest[-1])
            if not alone:
                axes.set_ylabel(_short(scale.stage, 16))
            events = [event for event in sketch.events if event.stage in (None, scale.stage)]
            _events([top, axes] if alone else [axes], events, sketch.seconds)
        _time_axis(rest[-1], sketch.seconds)
        panel.align_ylabels()
    return figure


def _scales(pipeline: Pipeline, rate: int) -> list[Scale]:
    scales = []
    for stage in (stage for stage in pipeline.stage_list if not stage.makes_audio):
        loaded = stage.at(rate)
        blank = stage.gated or not stage.gives_scores
        named = None if blank else getattr(loaded.decoder, "labels", None)
        labels = read_labels(named, loaded.layout)
        threshold = getattr(loaded.decoder, "threshold", None)
        scales.append(Scale(stage.name, loaded.layout.seconds(1), threshold, labels, blank))
    return scales


def _waveform(axes: Axes, sketch: Sketch) -> None:
    axes.set_ylabel("waveform")
    if sketch.samples:
        _band(axes, sketch.wave, 0, 1 / sketch.rate, color=_WAVE, linewidth=0.4)
    peak = max(*np.abs(axes.get_ylim()), 1e-3)
    axes.set_ylim(-peak, peak)


def _scores(axes: Axes, scores: Range, scale: Scale, legend_below: bool) -> None:
    low, high = scores.low.values, scores.high.values
    axes.set_ylabel("score")
    if high.shape[1] > _MAX_CURVES:
        end = len(high) * scores.high.span * scale.frame_seconds
        _heat_map(axes, high, (0, end, -0.5, high.shape[1] - 0.5), "score")
        axes.set_ylabel("column")
        return
    names = scale.labels or [str(column) for column in range(high.shape[1])]
    colours = np.concatenate([colormaps["tab20"](range(first, 20, 2)) for first in (0, 1)])
    width = 1.2 if len(high) < 1500 else 0.4  # rows closer than a pixel need a finer pen
    for column in range(high.shape[1]):
        colour = colours[column] if high.shape[1] > 1 else _SCORE
        _band(axes, scores, column, scale.frame_seconds, color=colour, linewidth=width)
    if high.shape[1] > 1:
        names = [_short(name, 16) for name in names]
        axes.legend(
            axes.collections,
            names,
            loc="upper center",
            bbox_to_anchor=(0.5, -0.3 if legend_below else 0),
            ncols=min(len(names), 12),
            frameon=False,
            handlelength=1,
            columnspacing=1.2,
        )
    if not high.size or 0 <= low.min() <= high.max() <= 1:
        axes.set_ylim(-0.04, 1.04)
    if scale.threshold is not None:
        axes.axhline(scale.threshold, color=_INK, linewidth=0.6, linestyle=(0, (4, 4)))
        place = axes.get_yaxis_transform()
        axes.text(1.005, scale.threshold, "threshold", va="center", size=8, transform=place)


def _band(axes: Axes, values: Range, column: int, seconds: float, **look: Any) -> None:
    """From the least to the greatest value: a line, where each column is a single row."""
    edges = values.low.edges() * seconds
    low, high = (each.values[:, column] for each in (values.low, values.high))
    axes.fill_between((edges[:-1] + edges[1:]) / 2, low, high, zorder=2, **look)


def _events(shaded: Sequence[Axes], events: Sequence[Event], seconds: float) -> None:
    """Their names go above the first of the axes."""
    least, upper = seconds / 2000, shaded[0]  # so that an instant shows
    spans = [(e.start, max((e.end or 0) - e.start, least)) for e in events]
    for axes in shaded:
        if not axes.images:
            place = axes.get_xaxis_transform()
            axes.broken_barh(spans, (0, 1), transform=place, color=_EVENT, alpha=0.3, linewidth=0)
    if len(spans) > _MAX_LABELS:
        return
    free, letter = -np.inf, seconds / 150  # about the width of one
    for event, (start, length) in zip(events, spans, strict=True):
        text, middle = _short(event.text or event.label or event.type, 16), start + length / 2
        if middle - letter * cell_len(text) / 2 >= free:
            upper.text(
                middle, 1.03, text, ha="center", size=8, transform=upper.get_xaxis_transform()
            )
            free = middle + letter * (cell_len(text) / 2 + 0.5)


def _spectrograms(
    upper: Axes, lower: Axes, spectra: tuple[Spectrogram, Spectrogram], rate: int
) -> None:
    levels = [each.decibels() for each in spectra]
    top = max(each.max(initial=-60) for each in levels)  # one scale, so that they compare
    for axes, name, each, level in zip(
        (upper, lower), ("before", "after"), spectra, levels, strict=True
    ):
        axes.set(ylabel=f"{name} (kHz)", ylim=(0, rate / 2000))
        if level.size:
            end = len(level) * each.power.span * each.hop / rate
            _heat_map(axes, level, (0, end, 0, rate / 2000), "dB", (top - _DYNAMIC_RANGE, top))


def _heat_map(
    axes: Axes,
    values: Array,
    extent: tuple[float, float, float, float],
    unit: str,
    limits: tuple[float, float] | None = None,
) -> None:
    image = axes.imshow(
        values.T, "magma", aspect="auto", origin="lower", extent=extent, clim=limits
    )
    axes.figure.colorbar(image, cax=axes.inset_axes((1.01, 0, 0.012, 1)), label=unit)


def _time_axis(axes: Axes, seconds: float) -> None:
    axes.set(xlim=(0, seconds or 1), xlabel="seconds")
    if seconds > 120:
        steps = [60 * minutes for minutes in (0.25, 0.5, 1, 2, 5, 10, 15, 30)]
        step = next((s for s in steps if seconds <= 12 * s), 3600 * np.ceil(seconds / 12 / 3600))
        axes.xaxis.set_major_locator(ticker.MultipleLocator(step))
        axes.xaxis.set_major_formatter(lambda time, _: clock(max(time, 0)))
        axes.set_xlabel("time")


def draw_sweep(title: str, sweep: Mapping[float, Errors], own: float, best: float) -> Figure:
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    curves = {
        "detection error": ([x.rate for x in sweep.values()], _INK, 2),
        "missed speech": ([x.share(x.missed) for x in sweep.values()], _SCORE, 1.2),
        "false alarms": ([x.share(x.false_alarm) for x in sweep.values()], "#d9822b", 1.2),
    }
    for name, (shares, colour, width) in curves.items():
        axes.plot([*sweep], shares, ".-", color=colour, linewidth=width, label=name)
    for name, threshold, look in ("in use", own, "s"), ("best", best, "o"):
        label = f"{name}: {threshold:g} gives {sweep[threshold].rate:.2%}"
        axes.plot(threshold, sweep[threshold].rate, look, label=label, color=_INK, ms=9, mfc="none")
    # The ends of a sweep can be many times worse than its middle, which they would flatten.
    rates = sorted(x.rate for x in sweep.values())
    top = min(rates[-1], max(2.5 * rates[len(rates) // 2], sweep[own].rate)) or 0.01
    axes.set(xlim=(0, 1), ylim=(0, 1.08 * top), xlabel="threshold", ylabel="share of the speech")
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.grid(axis="y", color="#eeeeee")
    axes.set_title(_short(title, 80), loc="left", fontweight="bold")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def _short(text: str, most: int) -> str:
    text = printable(text)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"
