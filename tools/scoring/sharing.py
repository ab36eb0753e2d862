"""The options that say how a job's inputs are shared out."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import click

from voxloom.stream.corpus.job import Input
from voxloom.tools.common import option_group

MAX_JOBS = 1024


@dataclass(frozen=True)
class Sharing:
    jobs: int | None = None
    resume: bool = False
    shard: tuple[int, int] | None = None
    scheduler: str | None = None

    def __post_init__(self) -> None:
        if self.jobs and self.scheduler:
            raise click.UsageError("--jobs is for this machine: a cluster has its own workers")

    def share(self, found: Sequence[Input]) -> Sequence[Input]:
        """Shards are consecutive, so their outputs join up as the whole job's."""
        part, parts = self.shard or (1, 1)
        return found[len(found) * (part - 1) // parts : len(found) * part // parts]


def _parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise click.BadParameter("give I/N, where I counts from 1 to N, as in 3/20")
    return int(match[1]), int(match[2])


jobs_option = click.option(
    "-j",
    "--jobs",
    type=click.IntRange(1, MAX_JOBS),
    metavar="N",
    help="Processes to work in.  [default: one a core, for a job that is worth it]",
)
sharing_options = option_group(
    "sharing",
    Sharing,
    jobs_option,
    click.option("--resume", is_flag=True, help="Keep what an earlier run of this command did."),
    click.option(
        "--shard",
        metavar="I/N",
        type=_parse_shard,
        help="Do only part I of N of the inputs, counted from 1.",
    ),
    click.option("--scheduler", metavar="ADDRESS", help="Work on this Dask cluster."),
)
