"""The options that save scores and audio, and the paths of each input's own files."""

import os
from pathlib import Path

import click

from voxloom.engine import system
from voxloom.stream.recordings import FORMATS, VIDEOS
from voxloom.stream.texts import printable
from voxloom.tools.common import options
from voxloom.tools.inputs.ids import as_name
from voxloom.tools.inputs.recordings import Inputs
from voxloom.tools.output.archives import parse_target

# Of these videos, `--keep-video` makes Matroska, which holds nearly any picture.
_OTHER_VIDEOS = (
    *(".3g2", ".3gp", ".avi", ".flv", ".m2ts", ".mpeg", ".mpg"),
    *(".mts", ".mxf", ".ogv", ".ts", ".vob", ".wmv"),
)

saving_options = options(
    click.option(
        "--scores",
        metavar="OUT",
        type=parse_target,
        help="Save every frame's scores to FILE.npz, ark:FILE or ark,t:FILE.",
    ),
    click.option(
        "--audio",
        metavar="OUT",
        help="Save the audio that the model makes, to a file or a folder. A .mp4, .mov, .mkv or "
        ".webm gets the input's picture too.",
    ),
    click.option(
        "--keep-video", is_flag=True, help="In an --audio folder, save each video as a video."
    ),
    click.option(
        "--bits",
        "--clip-bits",
        type=click.Choice(["16", "24", "32", "float"]),
        help="Write audio and clips at this depth.  [default: each input's own]",
    ),
    click.option("--mono", is_flag=True, help="Save the audio of the mix, not of each channel."),
)


def names_folder(output: str) -> bool:
    return output.endswith(("/", os.sep)) or Path(output).is_dir()


def is_folder(output: str) -> bool:
    return names_folder(output) or not Path(output).suffix


def in_folder(folder: str, inputs: Inputs, suffix: str) -> dict[str, Path]:
    """Name a file in this folder for each input's id."""
    for item in inputs.found:  # a wav.scp may give any id
        if not all(map(system.is_file_name, f"{item.id}{suffix}".split("/"))):
            raise click.UsageError(f"the id {item.id!r} cannot name a file inside {folder}")
    if len({item.id.casefold() for item in inputs.found}) < len(inputs.found):
        raise click.UsageError("some ids differ only in case, so their files might be one")
    return {item.id: Path(folder, as_name(item.id) + suffix) for item in inputs.found}


def suffix_for(source: Path, keep_video: bool) -> str:
    """The suffix of an input's file in a folder of audio."""
    own = source.suffix.lower() if keep_video else ""
    return source.suffix if own in VIDEOS else ".mkv" if own in _OTHER_VIDEOS else ".wav"


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEOS


def plan(output: str, inputs: Inputs, keep_video: bool) -> dict[str, Path]:
    """Name the audio of each input's id: `output` itself, or one inside it if it is a folder."""
    if output in ("", "-"):
        raise click.UsageError("--audio needs the name of a file or folder")
    paths = {each.id: Path(output) for each in inputs.found}
    if is_folder(output):
        paths = in_folder(output, inputs, ".wav")
        for each in inputs.found:
            paths[each.id] = paths[each.id].with_suffix(suffix_for(Path(each.source), keep_video))
    elif len(inputs.found) > 1:
        advice = "clean/ --keep-video" if is_video(Path(output)) else "clean/"
        raise click.UsageError(
            f"there are several inputs, so --audio needs a folder, as in {advice}"
        )
    elif keep_video and not is_video(Path(output)):
        raise click.UsageError(f"--keep-video needs --audio to be a folder/ or {', '.join(VIDEOS)}")
    elif Path(output).suffix.lower() not in (*FORMATS, *VIDEOS):
        raise click.UsageError(f"--audio writes {', '.join([*FORMATS, *VIDEOS])}, or to a folder/")
    for each in inputs.found:
        if is_video(paths[each.id]) and (each.live or each.span or each.command):
            need = "a picture is copied from a whole file, and not from a pipe or a span"
            raise click.UsageError(f"{printable(each.name)}: {need}: write a .wav")
    return paths
