"""How a user is told of words in a list of phrases that the model lacks or cannot spell."""

from collections.abc import Sequence

from voxloom.stream.results import Event

_NAMED = 20  # words in one message
_MAX_EVENTS = 1000  # for one list of phrases, since each takes time from other streams


def named(words: Sequence[str]) -> str:
    more = f" and {len(words) - _NAMED:,} more" if len(words) > _NAMED else ""
    return ", ".join(repr(word[:40]) for word in words[:_NAMED]) + more


def warning(words: Sequence[str]) -> str:
    return f"the model lacks these words of the phrases, so it cannot hear: {named(words)}"


def events(words: Sequence[str], time: float) -> list[Event]:
    found = [Event("unknown_word", time, label=word) for word in words[:_MAX_EVENTS]]
    if more := len(words) - len(found):
        text = f"the model lacks {more:,} words of the phrases beyond those {len(found):,}"
        found.append(Event("warning", time, text=text))
    return found
