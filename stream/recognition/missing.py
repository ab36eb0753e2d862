"""How a user is told of words in a list of phrases that the model lacks."""

from collections.abc import Sequence

_NAMED = 20  # words in one message


def named(words: Sequence[str]) -> str:
    more = f" and {len(words) - _NAMED:,} more" if len(words) > _NAMED else ""
    return ", ".join(repr(word[:40]) for word in words[:_NAMED]) + more


def warning(words: Sequence[str]) -> str:
    return f"the model lacks these words of the phrases, so it cannot hear: {named(words)}"
