"""The options that save scores and audio, and the paths of each input's own files."""

from pathlib import Path

import click

from voxloom.stream.recordings import FORMATS
from voxloom.tools.common import options
from voxloom.tools.inputs.ids import as_name
from voxloom.tools.inputs.recordings import Inputs
from voxloom.tools.output.archives import parse_target

saving_options = options(
    click.option(
        "--scores",
        metavar="OUT",
        type=parse_target,
        help="Save every frame's scores to FILE.npz, ark:FILE or ark,t:FILE.",
    ),
    click.option(
        "--audio", metavar="OUT", help="Save the audio that the model makes, to a file or a folder."
    ),
    click.option(
        "--bits",
        "--clip-bits",
        type=click.Choice(["16", "24", "32", "float"]),
        help="Write audio and clips at this depth.  [default: each input's own]",
    ),
    click.option("--mono", is_flag=True, help="Save the audio of the mix, not of each channel."),
)


def is_folder(output: str) -> bool:
    return output.endswith("/") or Path(output).is_dir() or not Path(output).suffix


def in_folder(folder: str, inputs: Inputs, suffix: str) -> dict[str, Path]:
    """Name a file in this folder for each input's id."""
    for item in inputs.found:  # a wav.scp may give any id
        if {"", ".", ".."} & {*f"{item.id}{suffix}".split("/")}:
            raise click.UsageError(f"the id {item.id!r} cannot name a file inside {folder}")
    if len({item.id.casefold() for item in inputs.found}) < len(inputs.found):
        raise click.UsageError("some ids differ only in case, so their files might be one")
    return {item.id: Path(folder, as_name(item.id) + suffix) for item in inputs.found}


def plan(output: str, inputs: Inputs) -> dict[str, Path]:
    """Name the audio of each input's id: `output` itself, or one inside it if it is a folder."""
    path = Path(output)
    if output in ("", "-"):
        raise click.UsageError("--audio needs the name of a file or folder")
    if is_folder(output):
        return in_folder(output, inputs, ".wav")
    if len(inputs.found) > 1:
        raise click.UsageError("there are several inputs, so --audio needs a folder, as in clean/")
    if path.suffix.lower() not in FORMATS:
        raise click.UsageError(f"--audio writes {', '.join(FORMATS)}, or to a folder/")
    return {item.id: path for item in inputs.found}
