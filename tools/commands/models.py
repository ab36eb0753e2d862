"""`voxloom models`: list the models, and fetch their weights."""

import sys
from collections.abc import Iterable, Mapping

import click

from voxloom.engine.storage import home
from voxloom.stream import Pipeline, catalogue, loading
from voxloom.stream.errors import WeightsError
from voxloom.stream.texts import printable
from voxloom.tools.common import report
from voxloom.tools.options.networks import files_of
from voxloom.tools.output.table import print_table

# The kinds of model that are named by a prefix: what follows it, their use, and their source.
_KINDS = {
    "whisper": (
        "SIZE",
        "transcripts of whole utterances, in 99 languages",
        "downloaded: tiny, base, small, medium, large, turbo or Hugging Face's OWNER/NAME",
    ),
    "sherpa": (
        "FOLDER",
        "live transcripts and keywords, by a streaming model of sherpa-onnx's",
        "your folder or archive, or downloaded: Hugging Face's OWNER/NAME",
    ),
    "vosk": (
        "FOLDER",
        "live transcripts, also kept to a list of phrases, by a Kaldi model of Vosk's",
        "your folder or zip file, from alphacephei.com/vosk/models",
    ),
    "dtln-aec": (
        "FOLDER",
        "echo cancelling, by DTLN-aec",
        "your folder, from github.com/breizhn/DTLN-aec",
    ),
}


@click.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--fetch", is_flag=True, help="Download the weights that are not cached yet.")
def command(names: tuple[str, ...], fetch: bool) -> None:
    """List the models, or those named, with what each is for.

    Weights come from their makers on first use. Fetch them ahead for a machine that will be
    offline: with --fetch, a NAME is anything that --model takes.

    \b
    Examples:
      voxloom models
      voxloom models --fetch silero-vad whisper:base
      voxloom models --fetch gtcrn+silero-vad
    """
    listed = catalogue.names()
    if fetch:
        others = [x for x in names if "+" in x or x.partition(":")[0] not in listed]
    else:
        others = [x for x in names if x.partition(":")[0] in _KINDS]
    entries = {name: catalogue.entry(name) for name in names or listed if name not in others}
    failed = False
    for name in [*others, *entries] if fetch else ():
        try:
            _fetch(name, entries.get(name))
        except WeightsError as error:
            report("error", error)
            failed = True

    if entries:
        _print_entries(entries)
    if not fetch and (others or not names):
        click.echo("\n" * bool(entries), nl=False)
        _print_kinds(dict.fromkeys(name.partition(":")[0] for name in others) or _KINDS)
    click.echo(f"\nThe cache is {printable(str(home()))}", err=True)
    if failed:
        sys.exit(1)


def _fetch(name: str, entry: catalogue.Entry | None) -> None:
    if entry is None:
        files_of(name, Pipeline.load(name), {})  # This fetches any detector that it needs too.
        click.echo(f"{printable(name)} is ready")
        return
    if not entry.cached:
        click.echo(f"Fetching {name}", err=True)
    for stage in loading.load(name, {})[1]:  # It may need a detector, and no network is loaded.
        catalogue.Entry(entry.path, stage.manifest).fetch()


def _print_entries(entries: Mapping[str, catalogue.Entry]) -> None:
    rows = [("name", "kHz", "licence", "cached", "description")]
    for name, entry in entries.items():
        rates = ", ".join(f"{rate / 1000:g}" for rate in sorted(entry.rates))
        cached = "yes" if entry.cached else "no"
        rows.append((name, rates, entry.licence, cached, entry.description))
    print_table(rows, "<")


def _print_kinds(kinds: Iterable[str]) -> None:
    rows = [(f"{kind}:{_KINDS[kind][0]}", *_KINDS[kind][1:]) for kind in kinds]
    print_table([("name", "for", "weights"), *rows], "<")
