"""`voxloom models`: list the catalogue, and fetch its weights."""

import sys

import click

from voxloom.engine.storage import home
from voxloom.stream import Pipeline, catalogue
from voxloom.stream.errors import WeightsError
from voxloom.stream.texts import printable
from voxloom.tools.common import report
from voxloom.tools.options.networks import files_of
from voxloom.tools.output.table import print_table


@click.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--fetch", is_flag=True, help="Download the weights that are not cached yet.")
def command(names: tuple[str, ...], fetch: bool) -> None:
    """List the models in the catalogue, or those named.

    Weights come from their makers on first use. Fetch them ahead for a machine that will be
    offline. VOXLOOM_HOME moves the cache.

    \b
    Examples:
      voxloom models
      voxloom models --fetch silero-vad whisper:base
    """
    listed = catalogue.names()
    others = [x for x in names if fetch and catalogue.has(x) and x.partition(":")[0] not in listed]
    entries = {name: catalogue.entry(name) for name in names or listed if name not in others}
    failed = False
    for name in others:
        try:
            files_of(name, Pipeline.load(name), {})  # This fetches any detector that it needs too.
            click.echo(f"{printable(name)} is ready")
        except WeightsError as error:
            report("error", error)
            failed = True
    for name, entry in entries.items():
        if fetch and not entry.cached:
            click.echo(f"Fetching {name}", err=True)
            try:
                entry.fetch()
            except WeightsError as error:
                report("error", error)
                failed = True

    rows = [("name", "kHz", "licence", "cached", "description")]
    for name, entry in entries.items():
        rates = ", ".join(f"{rate / 1000:g}" for rate in sorted(entry.rates))
        cached = "yes" if entry.cached else "no"
        rows.append((name, rates, entry.licence, cached, entry.description))
    if entries:
        print_table(rows, "<")
    click.echo(f"\nThe cache is {printable(str(home()))}", err=True)
    if failed:
        sys.exit(1)
