"""`--overwrite`, which every command that writes files has."""

import click

from voxloom.stream.outputs import Rule, following


def _follow(context: click.Context, parameter: click.Parameter, overwrite: bool) -> None:
    context.with_resource(following(Rule(overwrite)))


overwrite_option = click.option(
    "--overwrite",
    is_flag=True,
    expose_value=False,
    callback=_follow,
    help="Allow replacing files that Voxloom did not write.",
)
