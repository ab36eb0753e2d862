"""The headings under which a long `--help` lists its options."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import click


class Heading(NamedTuple):
    title: str
    flags: str  # parted by spaces. A command need not have them all.


SEGMENTS = Heading(
    "Tuning speech segments",
    "--neg-threshold --min-speech-duration-ms --min-silence-duration-ms --max-speech-duration-s "
    "--speech-pad-ms",
)
SAVING = Heading("Saving audio and scores", "--audio --keep-video --bits --mono --scores")
CUTTING = Heading(
    "Cutting clips and silences", "--clips --split --join --cut-silence --max-gap --original"
)
READING = Heading(
    "Reading audio",
    "--channel --speakers --track --allow-commands --rate --encoding --raw-channels --far-end "
    "--far-end-channel",
)
JOBS = Heading("Many inputs", "--jobs --resume --shard --scheduler")
FIXED_POINT = Heading(
    "Fixed point",
    "--precision --calibrate --input-scale --layer-precision --pwl-segments --pwl-max-error",
)
FEATURES = Heading("Features as inputs", "--input --input-period")
MODEL_FILES = Heading(
    "Loading a model file",
    "--shape --constant --state --time --output-layer --feature-transform --no-softmax --counts "
    "--context --subsampling --separate-windows",
)
SERVER = Heading("Reaching a server", "--server --keys --insecure --timeout")
SECURITY = Heading(
    "Security",
    "--keys --insecure --tls-cert --tls-key --token --allow-origin --twilio-secret --public-url",
)
WORKERS = Heading(
    "Workers",
    "--worker-port --advertise --slots --client-slots --admit-by --max-wait-ms --idle-timeout",
)
GATEWAYS = Heading(
    "Gateways",
    "--gateways --return-audio --language --vosk-rate --max-connections --max-upload "
    "--peer-timeout --drain-timeout",
)


class GroupedCommand(click.Command):
    """A command whose help lists the options that are under none of its `headings` first."""

    def __init__(self, *arguments: Any, headings: Sequence[Heading], **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.headings = headings

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        titles = {flag: title for title, flags in self.headings for flag in flags.split()}
        rows: dict[str, list[tuple[str, str]]] = {x: [] for x in ("Options", *titles.values())}
        for option in self.get_params(ctx):
            if isinstance(option, click.Option) and (row := option.get_help_record(ctx)):
                rows[next((titles[x] for x in option.opts if x in titles), "Options")].append(row)
        for title, listed in rows.items():
            with formatter.section(title):
                formatter.write_dl(listed)
