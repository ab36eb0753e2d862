"""The options that say how a job's inputs are shared out."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import click

from voxloom.stream.corpus.job import Input
from voxloom.tools.common import options

MAX_JOBS = 1024


def _parse_shard(
    context: click.Context, parameter: click.Parameter, text: str | None
) -> tuple[int, int] | None:
    if text is None:
        return None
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
sharing_options = options(
    jobs_option,
    click.option("--resume", is_flag=True, help="Keep what an earlier run of this command did."),
    click.option(
        "--shard",
        metavar="I/N",
        callback=_parse_shard,
        help="Do only part I of N of the inputs, counted from 1.",
    ),
    click.option("--scheduler", metavar="ADDRESS", help="Work on this Dask cluster."),
)


@dataclass(frozen=True)
class Sharing:
    """The values of `sharing_options`."""

    jobs: int | None
    resume: bool
    shard: tuple[int, int] | None
    scheduler: str | None

    @classmethod
    def take(cls, values: dict[str, Any]) -> Self:
        sharing = cls(*(values.pop(name) for name in ("jobs", "resume", "shard", "scheduler")))
        if sharing.jobs and sharing.scheduler:
            raise click.UsageError("--jobs is for this machine: a cluster has its own workers")
        return sharing

    def share(self, found: Sequence[Input]) -> Sequence[Input]:
        """Shards are consecutive, so their outputs join up as the whole job's."""
        part, parts = self.shard or (1, 1)
        return found[len(found) * (part - 1) // parts : len(found) * part // parts]
