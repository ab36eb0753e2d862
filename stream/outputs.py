"""Files that the user asked for. Each appears whole or not at all, and by one rule."""

import errno
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from voxloom.engine import system
from voxloom.engine.storage import file_digest, open_as, partial_of, remove_partials, writing_to
from voxloom.stream.audio.files import SUFFIXES, open_audio
from voxloom.stream.audio.signatures import is_known
from voxloom.stream.errors import AudioError, collecting
from voxloom.stream.ledger import Ledger


class ProtectedError(FileExistsError):
    """A file may not be replaced."""

    @classmethod
    def of(cls, path: Path, cause: str) -> "ProtectedError":
        advice = "write somewhere else, or add --overwrite"
        return cls(errno.EEXIST, f"{cause}, so it is left alone: {advice}", str(path))


@dataclass
class Rule:
    """Decides whether a file may be replaced.

    It may if Voxloom wrote it and it is unchanged, or if the user named it and it is no recording.
    Inputs are not its concern: no command lets one be an output.
    """

    overwrite: bool = False
    named: list[str] = field(default_factory=list)  # the real paths of those that the user named
    trial: bool = False  # whether outputs are only compared with the files that they would replace
    scratch: str | None = None  # a folder of Voxloom's own, to which the rule does not apply
    ledger: Ledger = field(default_factory=Ledger)

    def as_json(self, ledger: Path) -> str:
        """Describe the rule for another process, which is to use this ledger."""
        return json.dumps(vars(self) | {"ledger": str(ledger)})

    @classmethod
    def from_json(cls, text: str) -> "Rule":
        fields = json.loads(text)
        return cls(**fields | {"ledger": Ledger(Path(fields["ledger"]))})

    def allows(self, path: Path) -> bool:
        return self._is_expendable(path) or self.owns(path)

    def owns(self, path: Path) -> bool:
        """Whether Voxloom wrote this file, and it is unchanged."""
        known = self.ledger.digests(os.path.realpath(path))
        return bool(known) and _digest(path) in known

    def wrote(self, path: Path) -> bool:
        """Whether Voxloom has ever written a file here."""
        return bool(self.ledger.digests(os.path.realpath(path)))

    def refusal(self, path: Path) -> ProtectedError:
        if self.wrote(path):
            return ProtectedError.of(path, "it has been changed since Voxloom wrote it")
        kind = "a recording" if os.path.realpath(path) in self.named else "a file"
        return ProtectedError.of(path, f"it is {kind} that Voxloom has no record of writing")

    def place(self, draft: Path, path: Path, done: bool) -> None:
        """Put a finished draft in the place of `path`, or refuse to."""
        real, new, old = os.path.realpath(path), file_digest(draft), _digest(path)
        known = self.ledger.digests(real) if old else set()
        if old not in known and not self._is_expendable(path):
            # One with the very same bytes is left too, and stays the user's.
            if not (done and known) and old != new:
                raise self.refusal(path)
        elif not self.trial:
            if new not in known:
                self.ledger.note(real, new, old)
            with suppress(OSError):  # There is none, or its file system has no modes.
                shutil.copymode(real, draft)
            try:
                system.replace(draft, real)
            except OSError:  # Or else the file that stays would pass for an edit of ours.
                if new not in known:
                    self.ledger.retract(real, new)
                raise

    def _is_expendable(self, path: Path) -> bool:
        """Whether it may be replaced, whoever wrote it."""
        if self.overwrite or is_vacant(path):
            return True
        return os.path.realpath(path) in self.named and not _is_recording(path)


_rule = ContextVar[Rule | None]("rule", default=None)


def rule() -> Rule:
    """Return the rule that this thread's outputs follow."""
    if not (own := _rule.get()):
        _rule.set(own := Rule())
    return own


@contextmanager
def following(new: Rule) -> Iterator[None]:
    token = _rule.set(new)
    try:
        with closing(new.ledger):
            yield
    finally:
        _rule.reset(token)


def is_special(path: Path) -> bool:
    """Whether it is a pipe, a device or the like, which must stay one."""
    return path.exists() and not path.is_file()


def is_vacant(path: Path) -> bool:
    """Whether writing here loses nothing."""
    return not (path.is_file() and path.stat().st_size)


def _digest(path: Path) -> str | None:
    try:
        return file_digest(path)
    except OSError:
        return None


def _is_recording(path: Path) -> bool:
    """A recording that is damaged or has no header counts, and so does an unreadable file."""
    try:
        with path.open("rb") as file:
            head = file.read(1024)
        is_text = head.isascii() and "".join(head.decode().split()).isprintable()
        if is_known(head) or (path.name.lower().endswith(SUFFIXES) and not is_text):
            return True
        with collecting([]), open_audio(path):
            return True
    except AudioError:
        return False
    except OSError:
        return True


@contextmanager
def drafting(path: Path, done: bool = False) -> Iterator[Path]:
    """Open a hidden file that replaces `path`, through any link, if the block ends well.

    If the work was `done` before, a file that the user has changed since is left in silence.
    """
    draft = partial_of(_real(path))
    try:
        with writing_to(path):
            yield draft
            rule().place(draft, path, done)
    except OSError as error:
        if str(error.filename) == str(draft):
            error.filename = str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def open_output(path: Path, done: bool = False, parents: bool = False) -> Iterator[BinaryIO]:
    """Open a draft of `path`, or a special file itself. With `parents`, its folder is made."""
    scratch = str(path.parent) == rule().scratch
    if rule().trial and is_vacant(path) and not scratch:
        path = Path(os.devnull)
    if scratch or is_special(path):
        with writing_to(path), open_as(path, path, "w") as file:
            yield file
        return
    if parents:
        path.parent.mkdir(parents=True, exist_ok=True)
    with drafting(path, done) as draft, open_as(path, draft, "x+") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def open_addition(path: Path) -> Iterator[BinaryIO]:
    """Collect lines, and add them to the end of a file if the block ends well."""
    with writing_to(path), tempfile.TemporaryFile(dir=_real(path).parent) as lines:
        yield lines
        if lines.tell() and not rule().trial:
            lines.seek(0)
            with path.open("a+b") as file:
                file.seek(max(file.tell() - 1, 0))
                file.write(b"" if file.read() in b"\n" else b"\n")
                shutil.copyfileobj(lines, file)


def discard(stack: ExitStack) -> None:
    """Close a stack as if its block had failed, so that none of its outputs appears."""
    stack.__exit__(AudioError, AudioError("the output was discarded"), None)


def spool_folder(paths: Iterable[Path]) -> str | None:
    """Choose a folder beside these outputs, since the temporary one may be held in memory."""
    return min((str(path.resolve().parent) for path in paths if not is_special(path)), default=None)


def clean_up(paths: Iterable[Path]) -> None:
    """Remove the drafts of outputs whose writer was killed."""
    remove_partials(map(_real, paths))


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path)) if os.path.islink(path) else path  # noqa: PTH114 (Path may raise)
