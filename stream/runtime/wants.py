"""What a stream asks to be given."""

from collections.abc import Iterable

from voxloom.stream import validation
from voxloom.stream.errors import StreamError

WANTS = ("scores", "events", "audio", "utterances")
USUAL = frozenset(WANTS) - {"utterances"}


def wants_of(want: Iterable[str] | None) -> frozenset[str]:
    """Check the `want` of an `open`. Utterances come with their events."""
    if want is None:
        return USUAL
    names = [want] if isinstance(want, str) else list(want)
    for name in names:
        if name not in WANTS:
            fix = validation.suggestion(str(name), WANTS)
            raise StreamError("want", f"want cannot be {name!r}: {fix}")
    return frozenset([*names, "events"] if "utterances" in names else names)
