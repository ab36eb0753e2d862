"""`--set`, as people type it."""

import click
import pytest
from click.testing import CliRunner

from voxloom.tools.options.settings import set_option


def parsed(*pairs):
    """Give the settings, or else the error."""
    command = click.command()(set_option(lambda settings: settings))
    result = CliRunner().invoke(command, [f"--set={x}" for x in pairs], standalone_mode=False)
    return result.return_value or result.exception.format_message()


@pytest.mark.parametrize(
    ("text", "phrases"),
    [
        ('["a b", "c, d"]', ["a b", "c, d"]),
        ("Thornton", ["Thornton"]),
        ("hey nova, don't stop,", ["hey nova", "don't stop"]),
        ('"well, well"', ["well, well"]),
        ("hey nova\r\n小爱\uff0c你好", ["hey nova", "小爱", "你好"]),
        ("1984", ["1984"]),
        ("true", ["true"]),
        ("", []),
    ],
)
def test_phrases_need_no_brackets(text, phrases):
    assert parsed(f"asr.hotwords={text}") == {"asr.hotwords": phrases}


def test_phrases_add_up_and_other_settings_do_not(tmp_path):
    (file := tmp_path / "names").write_bytes("\ufeff# people\r\n Zoë \r\n\r\nHale, John".encode())
    given = parsed(f"keywords=@{file}", "keywords=c", "labels=a, b", f"labels=@{file}", "beam=2")
    listed = ["Zoë", "Hale, John"]
    assert given == {"keywords": [*listed, "c"], "labels": listed, "beam": 2}


def test_a_mistake_is_shown_its_form(tmp_path):
    for text in "[a b, c]", '["a", "b"', '"a", "b"':
        assert """'hotwords=["one phrase", "another"]'""" in parsed(f"hotwords={text}")
    assert "write hotwords=@names.txt" in parsed("hotwords=names.txt")
    assert "none: No such file" in parsed(f"hotwords=@{tmp_path}/none")
    (tmp_path / "names").write_text("# none yet")
    assert "names has no keywords" in parsed(f"keywords=@{tmp_path}/names")
    (tmp_path / "names").write_text("Hale, Thornton\n")
    assert "names: its one line may be" in parsed(f"keywords=@{tmp_path}/names")
    for encoding in "utf-16", "utf-16-le":
        (tmp_path / "names").write_text("Hale", encoding)
        assert "names: it is not UTF-8" in parsed(f"hotwords=@{tmp_path}/names")
