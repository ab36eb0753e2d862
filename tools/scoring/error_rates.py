"""How well words are recognised: the edits that lead from a reference to what was heard."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import asdict, astuple, dataclass, field

import click

from voxloom.stream.corpus.entries import End, Update
from voxloom.stream.texts import UNSPACED, joined, printable
from voxloom.tools.common import report
from voxloom.tools.inputs.word_references import Transcripts
from voxloom.tools.output.sinks import Sink, Started
from voxloom.tools.output.table import print_table

_TAG = re.compile(r"\[[^\[\]]*\]|<[^<>]*>")  # such as [noise] and <unk>
_STRAY_APOSTROPHE = re.compile(r"(?<!\w)'|'(?!\w)")


@dataclass(frozen=True)
class Edits:
    words: int = 0  # of the reference, as are the characters
    substitutions: int = 0
    deletions: int = 0
    insertions: int = 0
    characters: int = 0
    character_errors: int = 0

    def __add__(self, other: "Edits") -> "Edits":
        return Edits(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def wer(self) -> float:
        """The word error rate. With an empty reference, it is the count of insertions."""
        return (self.substitutions + self.deletions + self.insertions) / (self.words or 1)

    @property
    def cer(self) -> float:
        return self.character_errors / (self.characters or 1)


def edits(truth: Sequence[str], heard: Sequence[str]) -> Edits:
    """Count the edits between two lists of words. Spaces between words count as characters.

    In Chinese and Japanese, spaces count for nothing, and each character is a word.
    """
    from rapidfuzz.distance import Levenshtein

    truth, heard = (UNSPACED.sub(r" \g<0> ", " ".join(x)).split() for x in (truth, heard))
    text, found = (joined(x, before=False, after=False) for x in (truth, heard))
    numbers = {word: number for number, word in enumerate({*truth, *heard})}  # hashes may collide
    steps = Levenshtein.editops([numbers[x] for x in truth], [numbers[x] for x in heard])
    kinds = Counter(step.tag for step in steps)
    counts = kinds["replace"], kinds["delete"], kinds["insert"]
    return Edits(len(truth), *counts, len(text), Levenshtein.distance(text, found))


def normalized(words: Sequence[str]) -> list[str]:
    """Lower the case, and drop tags and all punctuation but an apostrophe inside a word."""
    text = unicodedata.normalize("NFKC", _TAG.sub(" ", " ".join(words))).lower()
    text = _STRAY_APOSTROPHE.sub(" ", text.replace("\u2019", "'"))
    kept = (" " if unicodedata.category(c)[0] == "P" and c != "'" else c for c in text)
    return "".join(kept).split()


@dataclass
class Counting(Sink):
    """Joins each stream's transcripts, and counts their errors when it ends."""

    references: Transcripts
    ignored: Collection[str]  # words that neither side keeps, in lower case
    normalize: bool
    files: dict[str, tuple[Edits, str, str]] = field(default_factory=dict)  # with both texts
    _speakers: dict[str, str] = field(default_factory=dict)  # by id, where a dialogue names them
    _lenient: Edits = field(default_factory=Edits)  # of all, were they normalised

    def begin(self, started: Started) -> None:
        self._started, self._heard = started, [list[str]() for _ in started.ids]

    def take(self, entry: Update) -> None:
        self._heard[entry.stream] += [x.text or "" for x in entry.events if x.type == "transcript"]

    def end(self, end: End) -> None:
        heard = [" ".join(texts) for texts in self._heard]
        for stream, id in enumerate([] if end.error else self._started.ids):
            if said := self.references.said(self._started.input, id, stream, heard):
                self._speakers |= {id: said.speaker} if said.speaker else {}
                sides = [self._words(said.text), self._words(heard[stream])]
                plain = list(map(normalized, sides))
                truth, found = plain if self.normalize else sides
                own = edits(truth, found)
                self.files[id] = own, " ".join(truth), " ".join(found)
                self._lenient += own if plain == [truth, found] else edits(*plain)

    def _words(self, text: str) -> list[str]:
        """An accent is the same whether it was saved in its letter or after it."""
        words = unicodedata.normalize("NFC", text).split()
        return [word for word in words if word.casefold() not in self.ignored]

    def show(self, jsonl: bool) -> None:
        if not self.files:
            return
        total, count = sum((own for own, _, _ in self.files.values()), Edits()), len(self.files)
        if jsonl:
            for id, (own, truth, found) in self.files.items():
                texts = {"reference": truth, "text": found}
                texts |= {"speaker": self._speakers[id]} if id in self._speakers else {}
                click.echo(json.dumps({"type": "file", "id": id, **_figures(own), **texts}))
            click.echo(json.dumps({"type": "total", **_figures(total)}))
        else:
            titles = {id: f"{id} ({name})" for id, name in self._speakers.items()}
            rows = [(titles.get(id, id), own) for id, (own, _, _) in self.files.items()]
            rows += [(f"all {count:,}", total)] * (count > 1)
            heading = ["id", "words", "substituted", "deleted", "inserted", "WER", "CER"]
            cells = [
                [id, *(f"{n:,}" for n in astuple(x)[:4]), f"{x.wer:.2%}", f"{x.cer:.2%}"]
                for id, x in rows
            ]
            print_table([heading, *cells], "<>")
            rates = f"{total.wer:.2%}, and the character error rate is {total.cer:.2%}"
            click.echo(f"\nThe word error rate is {rates}.")
        if names := self.references.names_left_out:
            told = f"these are taken for speakers, and are not counted: {_listed(names)}"
            advice = "; if each has a channel, --speakers compares them apart"
            report("note", told + advice * (self.references.channel == "mix"))
        if guessed := [*dict.fromkeys(self.references.guessed)]:
            more = f" and {len(guessed) - 4:,} more" * (len(guessed) > 4)
            found = printable(", ".join(guessed[:4]) + more)
            report("note", f"the words that were heard put {found}; --speakers names the channels")
        if names := self.references.names_counted:
            advice = "if they are speakers, give each to --ignore"
            report("note", f"these are counted as words: {_listed(names)}; {advice}")
        if self._lenient.wer < total.wer:
            lower = f"with --normalize, the word error rate is {self._lenient.wer:.2%}"
            report("note", f"case and punctuation count as errors: {lower}")


def _listed(names: Counter[str]) -> str:
    listed = ", ".join(repr(f"{name}:") for name, _ in names.most_common(10))
    return printable(listed) + (f" and {len(names) - 10:,} more" if len(names) > 10 else "")


def _figures(own: Edits) -> dict[str, float]:
    return asdict(own) | {"wer": own.wer, "cer": own.cer}
