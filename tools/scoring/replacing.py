"""Before a job: whether all its files may be written, so that a refusal leaves all as it was."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from voxloom.stream import outputs
from voxloom.stream.corpus.job import Input
from voxloom.stream.corpus.run import Job
from voxloom.tools.common import report
from voxloom.tools.inputs.recordings import Inputs
from voxloom.tools.scoring.outputs import Outputs


def check(job: Job, inputs: Inputs, where: Outputs, run: Callable[[Job], None]) -> None:
    """A file that Voxloom does not know may hold the very bytes that it would write.

    So the inputs of such files are first `run` on trial, which writes nothing.
    """
    rule = outputs.rule()
    clips = where.clips.existing(job.clips, job.settings.channel) if where.clips else {}
    inputs.claim([], [path for paths in clips.values() for path in paths if path.is_symlink()])

    def in_doubt(paths: Sequence[Path], live: bool = False) -> bool:
        unknown = [path for path in paths if not rule.allows(path)]
        for path in unknown:
            if live or rule.wrote(path):
                raise rule.refusal(path)
        return bool(unknown)

    def trial(some: Sequence[Input]) -> None:
        if len(some) > 1:  # This shows no progress, and may take as long as the job.
            why = "some outputs exist, and Voxloom has no record of writing them"
            report("note", f"{why}: it compares them first, which --overwrite skips")
        if some:
            with outputs.following(replace(rule, trial=True)):
                run(replace(job, inputs=some, folder=None, resume=False))

    doubtful = [
        each
        for each in job.inputs
        if each.id not in job.done
        and (
            in_doubt(where.of(each.id), each.live)
            or not all(map(rule.allows, clips.get(each.id, ())))
        )
    ]
    if in_doubt([path for path in where.files if path not in where.edited]):
        trial(job.inputs)
    else:
        trial(doubtful[:1])  # which most often settles it
        trial(doubtful[1:])
