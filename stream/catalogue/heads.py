"""Choosing among a model's heads, as in "openwakeword:alexa,mine.onnx".

A head is a network that gives "scores". It is known by its file's stem, which is also its label,
or comes before the slash in each of its labels if it has several.
"""

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from voxloom.engine import load
from voxloom.engine.storage import expanded
from voxloom.stream.errors import ManifestError
from voxloom.stream.stages import manifest, names


def chosen(
    whole: manifest.Manifest, listed: str, settings: Mapping[str, object] | None, folder: Path
) -> manifest.Manifest:
    """Keep only these heads and their files: the manifest's own by name, and others by path."""
    source = f"{whole.name}:{listed}"
    table: dict[str, Any] = dict(whole.table)
    networks = table["network"]
    if not (stock := _stock(whole)):
        raise ManifestError(f"{source}: {whole.name} takes nothing after its name")

    decoder, heads = table["decoder"], dict[str, dict[str, Any]]()
    labels, ignored = list[str](), list[str]()
    for word in names.split(listed, ",", partial(_exists, stock, folder)):
        path = expanded(word)
        if word in stock:
            head = stock[word]
            labels += (label for label in decoder["labels"] if label.partition("/")[0] == word)
            ignored += (label for label in decoder["ignore"] if label.partition("/")[0] == word)
        elif _exists(stock, folder, word):
            # Written with its folder, so that it is never taken for a name under [files].
            head = {**next(iter(stock.values())), "path": f"{path.parent}/{path.name}"}
            own = _labels(folder / path)
            labels += own
            ignored += own[:1] if len(own) > 1 else []
        else:
            raise ManifestError(
                f"{source}: {word!r} is neither a file nor a stock word: "
                f"those are {', '.join(stock)} ({whole.licence})"
            )
        if path.stem in heads:
            raise ManifestError(f"{source}: it has two words called {path.stem!r}")
        heads[path.stem] = head

    unused = {head["path"] for head in stock.values() if head not in heads.values()}
    table["network"] = [*(each for each in networks if each not in stock.values()), *heads.values()]
    table["files"] = {name: file for name, file in table["files"].items() if name not in unused}
    table["decoder"] = {**decoder, "labels": labels, "ignore": ignored}
    return manifest.parse(table, folder, source, f"{whole.name}:{','.join(heads)}", settings)


def exist(whole: manifest.Manifest, listed: str) -> bool:
    exists = partial(_exists, _stock(whole), Path())
    return all(map(exists, names.split(listed, ",", exists)))


def anchored(whole: manifest.Manifest, listed: str, folder: Path) -> str:
    words = names.split(listed, ",", partial(_exists, stock := _stock(whole), folder))
    return ",".join(word if word in stock else names.anchored(word, folder) for word in words)


def _stock(whole: manifest.Manifest) -> dict[str, dict[str, Any]]:
    networks = table if isinstance(table := whole.table["network"], list) else []
    return {Path(each["path"]).stem: each for each in networks if each.get("gives") == "scores"}


def _exists(stock: Mapping[str, object], folder: Path, word: str) -> bool:
    return word in stock or (names.is_path(word, folder) and (folder / expanded(word)).is_file())


def _labels(path: Path) -> list[str]:
    """Name the scores of a user's head. If it has several, the first is that of no word."""
    width = sum(map(math.prod, load(path).outputs.values()))
    return [path.stem] if width == 1 else [f"{path.stem}/{column}" for column in range(width)]
