"""Reading the text files that users write."""

from pathlib import Path

MAX_BYTES = 1 << 28


class TextError(ValueError):
    def __str__(self) -> str:
        return f"{self.args[0]}: {self.args[1]}"

    @property
    def cause(self) -> str:
        return str(self.args[1])


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    """Read a UTF-8 file, and give its text with "\\n" for line ends."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(limit + 1)
    except UnicodeDecodeError:
        raise TextError(path, "it is not UTF-8 text: save it as UTF-8") from None
    if len(text) > limit:
        raise TextError(path, f"it is larger than {limit >> 20} MiB")
    return text
