"""`voxloom keys`: make CURVE keys and allow-lists."""

import re
from pathlib import Path

import click

from voxloom.stream.net import keys
from voxloom.stream.texts import printable


def _option(role: str, what: str) -> click.Option:
    return click.Option(
        [f"--{role[:-1]}", role], metavar="NAME", multiple=True, help=f"Add a party that {what}."
    )


@click.command(
    params=[
        _option("clients", "may open streams"),
        _option("workers", "may join as a worker"),
        _option("subscribers", "may read what all streams publish"),
    ]
)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
def command(folder: Path, **roles: tuple[str, ...]) -> None:
    """Make keys for a server and for those it admits.

    FOLDER/server is the server's --keys. Hand each other party FOLDER/NAME as its own. Run this
    again to add parties; to remove one, delete its file from the lists in FOLDER/server.

    \b
    Example:
      voxloom keys keys --client pbx --worker node2 --subscriber dashboard
    """
    parties = [(name, role) for role in keys.ROLES for name in roles[role]]
    taken = {keys.SERVER}
    for name, _ in parties:
        if not re.fullmatch(r"\w[\w.-]{0,63}", name):
            raise click.UsageError(f"a name is up to 64 letters, digits, ., - and _, not {name!r}")
        if name in taken or (folder / name).exists():
            raise click.UsageError(f"{folder / name} is taken: give each party a name of its own")
        taken.add(name)
    if not (folder / keys.SERVER).exists():
        click.echo(printable(f"{keys.create_server(folder)}: for the server"))
    elif not parties:
        raise click.UsageError(f"{folder} has a server's keys already: name a party to add")
    for name, role in parties:
        click.echo(printable(f"{keys.create_party(folder, name, role)}: for a {role[:-1]}"))
