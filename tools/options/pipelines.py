"""These options choose a pipeline and tune its decoder."""

from collections.abc import Mapping

import click

from voxloom.stream import Pipeline
from voxloom.tools.common import options
from voxloom.tools.options.settings import set_option

# Each is the key of the manifest's [decoder] table with the same name.
_DECODER_OPTIONS = [
    ("--threshold", "P", "The score at which speech starts, or a keyword counts."),
    ("--neg-threshold", "P", "The score below which speech may end."),
    ("--min-speech-duration-ms", "MS", "Drop speech shorter than this."),
    ("--min-silence-duration-ms", "MS", "Bridge pauses shorter than this."),
    ("--max-speech-duration-s", "S", "Cut speech longer than this."),
    ("--speech-pad-ms", "MS", "Widen each segment by this on both sides."),
]

pipeline_options = options(
    click.option(
        "-m",
        "--model",
        metavar="NAME|FILE",
        default="silero-vad",
        show_default=True,
        help="A name from `voxloom models`, a manifest, whisper:SIZE, sherpa:FOLDER, vosk:FOLDER "
        "or dtln-aec:FOLDER; or several, joined by +.",
    ),
    *(
        click.option(
            flag, type=click.FloatRange(0, 1 if unit == "P" else None), metavar=unit, help=text
        )
        for flag, unit, text in _DECODER_OPTIONS
    ),
    set_option,
)


def load_pipeline(
    model: str, settings: Mapping[str, object], decoder: Mapping[str, float | None]
) -> Pipeline:
    """Load the pipeline that the values of `pipeline_options` describe."""
    return Pipeline.load(model, all_settings(settings, decoder))


def all_settings(
    settings: Mapping[str, object], decoder: Mapping[str, float | None]
) -> dict[str, object]:
    tuned = {f"decoder.{key}": value for key, value in decoder.items() if value is not None}
    return {**settings, **tuned}
