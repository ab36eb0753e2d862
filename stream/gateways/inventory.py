"""What a gateway knows of its server: the workers, their models, and the models' languages."""

from collections.abc import Sequence

from voxloom.stream.errors import StreamError
from voxloom.stream.net.client.asynchronous import AsyncClient
from voxloom.stream.net.client.placement import unknown_model
from voxloom.stream.net.logs import log
from voxloom.stream.net.protocol import Listing, Offer

_NO_WORKERS = "unavailable", "the server has no workers"


class Inventory:
    def __init__(self, default: str | None = None) -> None:
        """`default` is the model for calls that name none. Without it, they get the first."""
        self._default = default
        self.offers: list[Offer] = []  # the default comes first
        self.workers: list[Listing] = []
        self.error: StreamError | None = None  # why the latest refresh failed

    async def refresh(self, client: AsyncClient) -> None:
        try:
            self.workers, self.error = await client.status(), None
        except StreamError as error:
            if not self.error:
                log("server lost", "warning", code=error.code, cause=str(error))
            self.workers, self.error = [], error
        # A model is never forgotten: a call for one whose workers are restarting waits for them.
        offers = {offer.name: offer for offer in self.offers}
        offers |= {offer.name: offer for worker in self.workers for offer in worker.models}
        self.offers = sorted(offers.values(), key=lambda offer: offer.name != self._default)

    def offer(self, name: str | None = None) -> Offer:
        """Look a model up, so that no peer can cause a client for one that is not served."""
        name = name or self._default
        if not self.offers:
            raise StreamError(*_NO_WORKERS)
        for offer in self.offers:
            if name in (None, offer.name):
                return offer
        raise unknown_model(str(name)[:80], [offer.name for offer in self.offers])

    def transcriber(self, name: str | None, language: str | None, assumed: Sequence[str]) -> Offer:
        """Choose a recogniser. One that states no language is taken to know those `assumed`."""
        self.offer()  # This raises if the server has no workers.
        able = [offer for offer in self.offers if offer.transcribes and name in (None, offer.name)]
        named = f" and is named {name[:200]}" if name else ""
        if not able:
            raise no_model(f"transcribes{named or ': serve one, as with --model whisper:base'}")
        chosen = speaking(language, able, assumed) if language else able
        if language and not chosen:
            known = sorted({code for offer in able for code in languages_of(offer, assumed)})
            unstated = not all(languages_of(offer) for offer in able)
            advice = "; --language gives that of a model which states none" if unstated else ""
            raise no_model(f"transcribes {language[:40]}{named}, only {', '.join(known)}{advice}")
        # A model with wake words transcribes only after one, so it is the last choice.
        return min(chosen, key=lambda offer: bool(offer.keywords))

    def refusal(self) -> StreamError | None:
        """Why the server would refuse a call that names no model, if it would."""
        if not self.workers:
            return self.error or StreamError(*_NO_WORKERS)
        model = self._default or self.offers[0].name
        if not any(worker.free > 0 and worker.has_time(model) for worker in self.workers):
            return StreamError("full", f"no worker has room for a call of {model}")
        return None


def no_model(lack: str) -> StreamError:
    return StreamError("model", f"the server has no model that {lack}")


def languages_of(offer: Offer, assumed: Sequence[str] = ()) -> Sequence[str]:
    """The model's own language, those that it can be told, or else those assumed."""
    return [offer.language] if offer.language else offer.languages or assumed


def told(offer: Offer, language: str | None) -> dict[str, object]:
    """The settings that tell a model of many languages which one is spoken."""
    code = _subtags(language or "")[0]
    return {f"{offer.recogniser}.language": code} if code in offer.languages else {}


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
