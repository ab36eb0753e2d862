"""The recogniser that a request to a vendor's API gets, and the settings that it is given."""

from collections.abc import Sequence

from voxloom.stream.errors import StreamError
from voxloom.stream.gateways.handlers import Handler
from voxloom.stream.gateways.inventory import Inventory, languages_of, no_model, speaking, told
from voxloom.stream.gateways.sessions import Session


class Recogniser:
    def __init__(
        self, inventory: Inventory, name: str, languages: Sequence[str], assumed: Sequence[str]
    ) -> None:
        """`languages` are those that may be spoken, and "auto" stands for any."""
        name = _served_name(inventory, name)
        spoken = [each for each in languages if each != "auto"]
        self.offer = inventory.transcriber(name or None, next(iter(spoken), None), assumed)
        self.settings = told(self.offer, spoken[0]) if spoken else {}
        self.detects = "auto" in languages or len({x.lower()[:2] for x in spoken}) > 1
        if self.detects:
            offers = [x for x in inventory.offers if len(x.languages) > 1 and name in ("", x.name)]
            able = [x for x in offers if all(speaking(code, [x]) for code in spoken)]
            if not able:
                among = f" among {', '.join(spoken)[:200]}" if spoken else ""
                raise no_model(f"detects the language{among}, as Whisper can: name one language")
            self.offer = able[0]
            self.settings = {f"{self.offer.recogniser}.language": "auto"}
        # This is for transcripts that state none.
        self.language = next(iter([*spoken, *languages_of(self.offer, assumed)]), "")

    def favouring(self, phrases: Sequence[str]) -> dict[str, object] | None:
        """Give the settings for these hotwords, or None if the model takes none."""
        return {f"{self.offer.recogniser}.hotwords": [*phrases]} if self.offer.hotwords else None

    def open(
        self, handler: Handler, id: str, rate: int, encoding: str, streams: int, live: bool | None
    ) -> list[Session]:
        """Open a stream for each channel, named as `voxloom score --channel split` names them."""
        ids = [f"{id}-ch{number}" for number in range(streams)] if streams > 1 else [id]
        options = {"settings": self.settings or None, "want": ["events"], "live": live}
        return [Session(handler, each, self.offer.name, rate, encoding, **options) for each in ids]


def _served_name(inventory: Inventory, name: str) -> str:
    """Give the name of a model that is served, or "" for a vendor's, which means any."""
    for offer in inventory.offers:
        if name in (offer.name, offer.name.replace("+", " ")):  # A query reads a plus as a space.
            return offer.name
    return inventory.offer(name).name if {*":+ "} & {*name} else ""


def unsupported(option: str, lack: str) -> StreamError:
    return StreamError("unsupported", f"{option} is not supported: Voxloom {lack}")
