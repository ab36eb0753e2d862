"""`voxloom score`: run a pipeline over recordings, or a model over features."""

import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from voxloom.stream.corpus.job import JobSettings
from voxloom.stream.corpus.listing import EventFilter
from voxloom.tools.options.audio import Reading, audio_options
from voxloom.tools.options.far_end import FarEndOptions, far_end_options
from voxloom.tools.options.headings import (
    CUTTING,
    FEATURES,
    FIXED_POINT,
    JOBS,
    MODEL_FILES,
    READING,
    SAVING,
    SEGMENTS,
    GroupedCommand,
    Heading,
)
from voxloom.tools.options.networks import files_of
from voxloom.tools.options.overwrite import overwrite_option
from voxloom.tools.options.pipelines import load_pipeline, pipeline_options
from voxloom.tools.options.precision import Precision, precision_options
from voxloom.tools.options.speakers import dialogue_style, speakers_option, split
from voxloom.tools.output.archives import Target
from voxloom.tools.output.clips import Indexing, clip_options, fitted, take_cutting
from voxloom.tools.output.events import Printer
from voxloom.tools.output.formats import FORMATS, format_option, printer_for, suffix_of
from voxloom.tools.output.recordings import names_folder, saving_options
from voxloom.tools.output.sinks import Printing, Sink
from voxloom.tools.plot import timelines
from voxloom.tools.scoring.corpus import run_job
from voxloom.tools.scoring.outputs import Outputs
from voxloom.tools.scoring.score_features import (
    FEATURE_OPTIONS,
    feature_options,
    score_features,
    wants_features,
)
from voxloom.tools.scoring.sharing import Sharing, sharing_options

# What a name with one of these suffixes was meant for.
_OTHER_OUTPUTS = {
    "--scores": ("npz", "ark"),
    "--audio": ("wav", "flac", "rf64", "mp4", "mov", "mkv", "webm"),
    "--plot": ("png", "svg", "pdf"),
}
_FEATURES = Heading(FEATURES.title, f"{FEATURES.flags} --reference --tolerance")


@click.command(
    cls=GroupedCommand,
    headings=[SEGMENTS, SAVING, CUTTING, READING, JOBS, FIXED_POINT, _FEATURES, MODEL_FILES],
)
@click.argument("arguments", metavar="INPUT...", nargs=-1, required=True)
@pipeline_options
@format_option(default="table")
@click.option(
    "-o",
    "--output",
    metavar="OUT",
    callback=lambda _, __, name: None if name == "-" else name,
    help="Write the events to a file, whose suffix, such as .rttm, chooses the format; or to a "
    "file for each input in a folder/.",
)
@saving_options
@clip_options
@timelines.option
@overwrite_option
@precision_options
@audio_options
@speakers_option
@far_end_options
@sharing_options
@feature_options
def command(
    arguments: tuple[str, ...],
    style: str | None,
    speakers: tuple[str, ...],
    output: str | None,
    scores: Target | None,
    audio: str | None,
    keep_video: bool,
    bits: str | None,
    mono: bool,
    picture: str | None,
    model: str,
    settings: dict[str, object],
    precision: Precision,
    reading: Reading,
    played: FarEndOptions,
    sharing: Sharing,
    **rest: Any,
) -> None:
    """Run a model on audio, and print what it finds.

    An INPUT is an audio or video file, a folder, a list of paths (NAME.txt or @FILE), a wav.scp,
    a Kaldi data folder, a NeMo manifest, or - for standard input. One that fails is reported and
    the rest go on; the exit status is then 1.

    With a model file, an INPUT holds features: ark:FILE, ark:-, scp:FILE or FILE.npz. The last two
    groups of options are for those.

    \b
    Examples:
      voxloom score call.wav
      voxloom score talk.m4a --model whisper:base
      voxloom score call.wav --plot call.png
      voxloom score calls/ --threshold 0.6 --output calls.rttm --resume
      voxloom score talks/ --clips clips/ --split 30 --join 30
      voxloom score talks/ --format srt --output subtitles/
      voxloom score talk.m4a --model vosk:vosk-model-small-en-us-0.15 --format srt
      voxloom score call.wav --model whisper:base --format dialogue --speakers Agent,Customer
      voxloom score call.wav --channel split --scores call.npz
      voxloom score noisy.wav --model dtln --audio clean.wav
      voxloom score mic.wav --far-end played.wav --model dtln-aec:models --audio clean.wav
      voxloom score talk.mp4 --model gtcrn --audio clean.mp4
      voxloom score talk.wav --cut-silence --audio short.wav
      arecord -t raw -f S16_LE -r 8000 | voxloom score - --rate 8000
      voxloom score ark:feats.ark --model final.nnet --scores ark:out.ark
    """
    style = dialogue_style(style, speakers)
    piped_scores = scores is not None and scores.path is None and output is None
    if piped_scores and style:
        raise click.UsageError("--format and --scores ark:- cannot share standard output")
    where = Outputs(sharing, scores, audio, bits, mono, picture=picture, keep_video=keep_video)
    given = {name: rest.pop(name) for name in FEATURE_OPTIONS}
    if wants_features(arguments, model):
        sys.exit(score_features(arguments, model, where, style, precision, given))
    cutting, clips = take_cutting(rest, sharing.shard)
    where.shortens = cutting is not None and cutting.pause is not None
    if where.shortens and audio is None:
        raise click.UsageError("--cut-silence needs --audio, as in --audio short.wav")
    if output == "":
        raise click.UsageError("--output needs the name of a file or folder")
    if (bits and audio is None and not clips) or (mono and audio is None):
        raise click.UsageError(
            "--mono needs --audio, and --bits needs that or --clips with the name of a folder"
        )
    folder = output if output and names_folder(output) else None
    where.events = Path(output) if output and not folder else None
    where.folder, where.clips = folder, clips
    inputs = reading.inputs(arguments, where.without_own)
    reading = replace(reading, channel=played.attach(inputs, reading.channel))
    inputs.lists += precision.files
    where.plan(inputs, suffix_of(style or "table"))
    sources = 1 if folder else len(inputs.found)
    kind = printer_for(style or _style_of(where.events), sources, "give --output a folder/")
    reading = split(reading) if kind is FORMATS["dialogue"] else reading
    where.pictures = timelines.plan(picture, inputs, sharing.share(inputs.found))
    pipeline = load_pipeline(model, settings, rest)
    if inputs.replacing or clips:  # asked first, as every rate's networks must load
        inputs.guard(*files_of(model, pipeline, {}))
    played.check(pipeline.takes_far_end)
    pipeline = precision.of_pipeline(pipeline)
    cutting = cutting and fitted(cutting, pipeline)
    scored = any(stage.gives_scores for stage in pipeline.stage_list)
    where.check_model(pipeline.name, pipeline.subject, pipeline.makes_audio, scored)
    if pipeline.subject == "words" and not style and (folder or _is_text(where.events)):
        kind = FORMATS["text"]
    kind.check(pipeline.subject)

    job = where.job(pipeline, JobSettings(reading.raw, reading.channel), inputs.found)
    job = replace(job, cutting=cutting)
    several = reading.channel == "split" or (len(inputs.found) > 1 and not folder)
    stages = EventFilter.of(pipeline).stages
    kind = Printer if piped_scores else kind
    printer = partial(kind, pipeline.subject, several, stages=stages, speakers=speakers)
    where.style = [kind.__name__, several, *speakers] if output else None
    sinks: list[Sink] = [Printing(printer, where.events, where.documents, where.edited)]
    sinks += [Indexing(clips, where.edited)] if clips else []
    with ExitStack() as stack:
        if where.pictures:
            job = timelines.prepare(job, pipeline, stack)
            sinks.append(timelines.Drawing(where.pictures, pipeline, job, inputs))
        run_job(job, inputs, where, sinks)
    if inputs.failures:
        sys.exit(1)


def _is_text(output: Path | None) -> bool:
    return output is not None and (output.name == "text" or output.suffix in (".txt", ".text"))


def _style_of(output: Path | None) -> str:
    """The format that a file's name asks for."""
    if output and output.name == "segments":  # as in a Kaldi data folder
        return "segments"
    suffix = output.suffix[1:].lower() if output else ""
    kind = "ark" if str(output).startswith(("ark:", "ark,")) else suffix
    for option, kinds in _OTHER_OUTPUTS.items():
        if kind in kinds:
            raise click.UsageError(f"--output is for events: for {output}, use {option}")
    named = suffix in FORMATS and suffix != "text"  # which any model's table may be saved as
    return "jsonl" if suffix == "json" else suffix if named else "table"
