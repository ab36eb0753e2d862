"""The examples in the docs."""

import re

from support.data import ROOT

MANUAL = ROOT / "docs"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


def executed(page, having=""):
    """The names that a page's Python leaves. Only blocks `having` some text are run."""
    names, chosen = {"__name__": "example"}, [x for x in blocks(page, "python") if having in x]
    assert chosen
    for block in chosen:
        exec(block, names)
    return names
