import io

import pytest

from voxloom.tools.output.table import print_table
from voxloom.tools.output.terminal import Bar, StatusLine, Styled, echo

ODD = "[red]a[/b] :smile: \x1b[2J"
SHOWN = "[red]a[/b] :smile: \\x1b[2J"


class Screen(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def narrow_terminal(monkeypatch):
    for name, value in {"COLUMNS": "50", "TERM": "xterm", "NO_COLOR": "1"}.items():
        monkeypatch.setenv(name, value)


def test_a_piped_table_has_a_line_for_each_row_and_text_stays_text(capsys):
    print_table([("name", "n", "note"), ("声", 1000, ODD), ("a", 2, "long " * 30)], "<><")
    assert capsys.readouterr().out.splitlines() == [
        "name     n  note",
        f"声    1000  {SHOWN}",
        "a        2  " + ("long " * 30).strip(),
    ]


def test_a_terminal_gets_long_cells_folded_with_nothing_lost(monkeypatch):
    monkeypatch.setattr("sys.stdout", screen := Screen())
    print_table([("n", "layer"), (1, "x" * 120)], "><")
    _, *lines = screen.getvalue().splitlines()
    assert max(map(len, lines)) == 50
    assert "".join(lines).count("x") == 120


def test_a_status_line_fits_the_terminal_and_text_stays_text(monkeypatch):
    monkeypatch.setattr("sys.stderr", screen := Screen())
    line = StatusLine()
    line.show(Bar(1.0), ODD, Styled("end", "none"))
    assert screen.getvalue().endswith("━" * 17 + f"  {SHOWN}  end")
    line.clear()
    assert screen.getvalue().endswith("\x1b[2K")


@pytest.mark.parametrize("piped", [False, True])
def test_a_result_erases_the_status_line_only_on_the_same_screen(monkeypatch, piped):
    monkeypatch.setattr("sys.stderr", screen := Screen())
    monkeypatch.setattr("sys.stdout", io.StringIO() if piped else screen)
    (line := StatusLine()).show("working")
    echo("found")
    assert screen.getvalue().endswith("working" if piped else "working\r\x1b[2Kfound\n")
    line.clear()
