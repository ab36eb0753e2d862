"""Every page's commands, options and links exist. The tests in `tests/docs` run its examples."""

import re
import shlex

import click
import pytest

from support.data import ROOT
from support.manual import MANUAL
from voxloom.tools.main import COMMANDS, voxloom

README = ROOT / "README.md"
PAGES = [README, *sorted(MANUAL.glob("*.md")), *ROOT.glob("samples/*/README.md")]
# These belong to the benchmarks, Kaldi and Docker.
FOREIGN_OPTIONS = {"--burst", "--frames-per-chunk", "--network"}


def name_of(page):
    return str(page.relative_to(ROOT))


def commands_in(page):
    """Every command that a page shows, whether in a block of any language or in its prose."""
    parts = re.split(r"^ *```.*\n", page.read_text().replace("\\\n", ""), flags=re.M)
    quoted = re.findall(r"`([^`]+)`", "".join(parts[::2]))
    lines = [*"".join(parts[1::2]).splitlines(), *(text.replace("\n", " ") for text in quoted)]
    start = r"(?:^|[$|&] |bin/)voxloom "
    return [x for line in lines for x in re.findall(start + r"([a-z][^|>&]*)", line.strip())]


def parse(name, *arguments):
    """Check the options' names and choices. Prose may leave the arguments out."""
    command = voxloom.get_command(None, name)
    assert command, name
    if isinstance(command, click.Group) and arguments and arguments[0] in command.commands:
        command, arguments = command.commands[arguments[0]], arguments[1:]
    known = {flag: each for each in command.params for flag in each.opts + each.secondary_opts}
    for flag, value in zip(arguments, [*arguments[1:], ""], strict=False):
        if re.match(r"--?[a-z]", flag) and flag != "--help":
            kind = known[flag.partition("=")[0]].type
            if isinstance(kind, click.Choice) and re.fullmatch(r"[a-z\d]+", value):
                assert value in kind.choices


@pytest.mark.parametrize(
    "line",
    [pytest.param(x, id=f"{page.stem}: {x[:40]}") for page in PAGES for x in commands_in(page)],
)
def test_a_command_that_is_shown_has_such_options(line):
    parse(*shlex.split(line, comments=True))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_no_command_on_a_page_goes_unchecked(page):
    shown = re.findall(rf"(?<![\w.-])voxloom\s(?:{'|'.join(COMMANDS)})\b", page.read_text())
    assert len(commands_in(page)) == len(shown)


def test_an_option_that_is_named_in_prose_exists():
    commands = [voxloom.get_command(None, name) for name in COMMANDS]
    commands += [x for each in commands for x in getattr(each, "commands", {}).values()]
    known = {flag for each in commands for x in each.params for flag in x.opts + x.secondary_opts}
    named = {x for page in PAGES for x in re.findall(r"`(--[a-z][\w-]*)", page.read_text())}
    assert len(named) > 50
    assert named - known - {"--help"} == FOREIGN_OPTIONS


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            slugs = {re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings}
            assert anchor in slugs, f"{path}#{anchor}"
