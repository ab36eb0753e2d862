"""What a chain's stages have given so far, for one step of the first."""

from collections import defaultdict
from dataclasses import dataclass, field

from voxloom.engine.graph.cells import Array
from voxloom.stream.runtime.endpointing import Cut
from voxloom.stream.runtime.ordering import Emitted
from voxloom.stream.runtime.stream_record import StreamRecord

Made = dict[int, dict[int, Array]]  # audio or scores, by stage and then by stream


@dataclass
class Pass:
    """Streams go by their slots in the first stage."""

    made: Made
    errors: dict[int, str]
    ending: set[int]
    listed: list[StreamRecord]  # all of the step's streams, for a flush or an utterance stage
    flushed: dict[int, float]  # each with the emission time of its flush
    events: dict[int, list[Emitted]] = field(default_factory=lambda: defaultdict(list))
    turn_ends: dict[tuple[int, int], list[Cut]] = field(default_factory=lambda: defaultdict(list))
