"""Choosing among a server's models by language."""

from collections.abc import Sequence

from voxloom.stream.net.protocol import Offer


def languages_of(offer: Offer, assumed: Sequence[str] = ()) -> Sequence[str]:
    """The model's own language, or else those assumed of a model that states none."""
    return [offer.language] if offer.language else assumed


def speaking(language: str, offers: Sequence[Offer], assumed: Sequence[str] = ()) -> list[Offer]:
    """The models of a language, which `de`, `de-DE` and `de_DE` all name.

    Those that state their language come first, and among them those of the very region.
    """
    wanted = _subtags(language)

    def matches(offer: Offer) -> list[list[str]]:
        return [own for own in map(_subtags, languages_of(offer, assumed)) if own[0] == wanted[0]]

    return sorted(filter(matches, offers), key=lambda x: (not x.language, wanted not in matches(x)))


def _subtags(code: str) -> list[str]:
    return code.lower().replace("_", "-").split("-")
