"""Which of a published model's files to run. Only their names count, so none need be fetched."""

import re
from collections.abc import Callable, Collection, Iterable
from pathlib import PurePosixPath
from typing import NamedTuple

Name = PurePosixPath  # of a file, from the top of its folder, archive or repository

TOKENS = "tokens.txt"
_ROLE = re.compile(r"encoder?|decoder?|joiner")
_PRECISION = re.compile(r"[._-](int8|fp16)\b")
_NUMBER = re.compile(r"(epoch|iter|avg|chunk|left)-([0-9]{1,9})")
_WEIGHTS = ".data", ".weights", ".onnx_data", ".onnx.data"  # of a network too large for one file
_USUAL_CHUNK = 16


class Choice(NamedTuple):
    networks: list[Name]  # an encoder, its predictor and its joiner; or a CTC model alone
    tokens: Name | None
    lack: str | None  # This is told only once the model's type is known to be one that runs.

    def files(self, names: Collection[Name]) -> list[Name]:
        """List all that has to be fetched."""
        if self.tokens is None or self.lack:
            return self.networks[:1]
        weights = (each.with_suffix(suffix) for each in self.networks for suffix in _WEIGHTS)
        return [self.tokens, *self.networks, *(name for name in weights if name in names)]


def is_used(name: Name) -> bool:
    hidden = any(part.startswith(".") and part != ".." for part in name.parts)
    return not hidden and name.name.endswith((".onnx", TOKENS, *_WEIGHTS))


def choose(names: Collection[Name], named: Name | None, source: str) -> Choice:
    """Pick the files that go with the `named` network, or with the best. Raises ValueError."""
    networks = sorted(name for name in names if is_used(name) and name.suffix == ".onnx")
    firsts = [name for name in networks if _role(name) in ("encode", "encoder", None)]
    if not firsts:
        raise ValueError("it has no encoder*.onnx, and no CTC model's .onnx file")
    if named and named not in firsts:
        raise ValueError(f"name an encoder or a CTC model that it has: {_listed(firsts)}")
    first = named or _best(firsts, source)
    chosen, lack = [first], None
    if _role(first):
        # A predictor is small, and loses most from 8 bits.
        for role, precision in ("decoder", ""), ("joiner", _precision(first)):
            if partner := _partner(first, role, precision, networks):
                chosen.append(partner)
            else:
                lack = f"it has no {role}*.onnx that goes with {first}"
    tokens = _least(
        (name for name in names if name.name == TOKENS and is_used(name)),
        lambda name: (name.parent != first.parent, -_shared(name, first), "phone" in str(name)),
    )
    if len(tokens) != 1:
        several = f"put the right one of {_listed(tokens)} beside {first}"
        lack = lack or (several if tokens else f"it has no {TOKENS}")
    return Choice(chosen, tokens[0] if tokens else None, lack)


def _best(firsts: list[Name], source: str) -> Name:
    """Exports of one model differ only in their precision and their numbers."""
    found = _least(firsts, lambda name: (_unlikeliness(name), len(name.parts)))
    if len({_NUMBER.sub("", _plain(name)) for name in found}) > 1:
        raise ValueError(
            f"it has several models: {_listed(found)}. Name one, as in {source}/{found[0]}"
        )
    return min(found, key=_preference)


def _unlikeliness(name: Name) -> int:
    hints = "encode", "ctc|streaming", "model", ""
    return next(rank for rank, hint in enumerate(hints) if re.search(hint, name.name))


def _preference(name: Name) -> tuple[int, ...]:
    """The latest checkpoint comes first, then the usual chunk, the longest context, and 8 bits."""
    numbers = {key: int(number) for key, number in _NUMBER.findall(str(name))}
    epoch, batch, left = (-numbers.get(key, 0) for key in ("epoch", "iter", "left"))
    chunk = abs(numbers.get("chunk", _USUAL_CHUNK) - _USUAL_CHUNK)
    return epoch, batch, chunk, left, ("int8", "", "fp16").index(_precision(name))


def _partner(encoder: Name, role: str, precision: str, networks: list[Name]) -> Name | None:
    """It is named like the encoder. Failing that, it is the only one beside a lone encoder."""
    beside = [name for name in networks if name.parent == encoder.parent]
    twin = _plain(encoder.with_name(_ROLE.sub(role, encoder.name, count=1)))
    found = [name for name in beside if _plain(name) == twin]
    if not found and len({_plain(name) for name in beside if _role(name) == "encoder"}) == 1:
        found = [name for name in beside if _role(name) == role]
    if len(set(map(_plain, found))) != 1:
        return None
    return min(found, key=lambda name: (precision, "", "fp16", "int8").index(_precision(name)))


def _role(name: Name) -> str | None:
    return found[0] if (found := _ROLE.search(name.name)) else None


def _precision(name: Name) -> str:
    return found[1] if (found := _PRECISION.search(name.name)) else ""


def _plain(name: Name) -> str:
    return str(name.with_name(_PRECISION.sub("", name.name)))


def _shared(one: Name, other: Name) -> int:
    """Count the folders that two files lie in together."""
    return len({*one.parents} & {*other.parents})


def _least(names: Iterable[Name], key: Callable[[Name], tuple[int, ...]]) -> list[Name]:
    ranks = {name: key(name) for name in sorted(names)}
    least = min(ranks.values(), default=None)
    return [name for name, rank in ranks.items() if rank == least]


def _listed(names: list[Name]) -> str:
    return ", ".join(map(str, names[:12])) + ", ..." * (len(names) > 12)
