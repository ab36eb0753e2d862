"""The messages of docs/protocol.md, to and from bytes. No socket appears here.

A message is a prefix, a JSON head and a binary body. What comes once a packet is in the body, as
a table that NumPy reads whole.
"""

import base64
import math
import struct
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream import validation
from voxloom.stream.audio.encodings import Bytes
from voxloom.stream.errors import StreamError
from voxloom.stream.results import Event, Widths

VERSION = 1
MAX_MESSAGE = 1 << 20  # bytes, of a message to a server
MAX_INLINE = MAX_MESSAGE - (1 << 17)  # a snapshot that surely fits in an `open`, beside its head
MAX_STATE = 256 << 20  # bytes of one stream's memories, in all its stages
MAX_SNAPSHOT = 2 * MAX_STATE  # which leaves room for decoders and utterances
PIECE = 1 << 18  # bytes of a snapshot that travels in pieces
MAX_ID = 256  # bytes of UTF-8
MAX_SETTINGS = 1_000_000  # bytes of JSON in one change, which leaves room for the rest of a head
MIN_TOKEN = 16  # bytes
HEARTBEAT = 1.0  # seconds
PACE = 1.25  # times real time: audio that comes no faster is live
WINDOW = 1 << 15  # samples that a stream may send beyond what is acknowledged
SLACK = WINDOW // 8  # samples that a worker may run before it acknowledges them

CHUNK = np.dtype(
    [("slot", "<u4"), ("epoch", "<u4"), ("offset", "<u8"), ("size", "<u4"), ("flags", "<u4")]
)
END, SNAPSHOT, ANSWER = 1, 2, 4  # a chunk's flags
ROW = np.dtype(
    [("epoch", "<u4"), ("frames", "<u4"), ("samples", "<u4"), ("saved", "<u4"), ("offset", "<u8")]
)

_MAGIC = b"VXL"
_PREFIX = struct.Struct("<3sBI")

U32 = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]
Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 53)]
Name = Annotated[str, msgspec.Meta(max_length=256)]


class Message(msgspec.Struct, tag=str.lower, tag_field="type"):
    pass


class Error(Message):
    """An error with an epoch ends that stream. Any other answers a message or ends the session."""

    code: str
    message: str
    epoch: int | None = None


# In either direction, for a snapshot that travels in pieces.


class Fetch(Message):
    epoch: U32
    start: Count


class SnapshotPiece(Message, tag="piece"):
    """The body is `PIECE` bytes of a snapshot, or the rest of it."""

    epoch: U32
    start: Count


# From a client to a worker.


class Hello(Message, omit_defaults=True):
    knows: list[Name] = []  # the types of message that a worker sends only to those who name them


class Ping(Message):
    pass


class Open(Message):
    """The body is a snapshot to go on from, or empty."""

    epoch: U32
    id: str
    model: str | None = None
    rate: int | None = None
    encoding: Name | None = None
    snapshots: bool = False  # whether to send one every few seconds of audio
    fingerprint: Name | None = None  # refuse unless the pipeline is this one
    opening: Name | None = None  # publish under this token
    events: Count = 0  # what the stream had given by the snapshot, to number what is published
    frames: Count = 0
    stage_events: dict[Name, Count] = {}  # those events by stage, with "" for none
    settings: dict[str, Any] | None = None  # decoder keys
    want: list[Name] | None = None
    size: Count = 0  # of the snapshot, if the body is only its start
    live: bool | None = None  # whether it is a call or a file; None: judge by its pace
    far_end: bool = False  # whether each sample of its audio is followed by one of a far end


class Configure(Message):
    """Decoder keys, for the audio from an offset on. It comes before that audio."""

    epoch: U32
    offset: Count
    settings: dict[str, Any]


class Flush(Message):
    """The utterance ends at this offset. It comes before the audio that follows."""

    epoch: U32
    offset: Count


class Audio(Message):
    """The body is `count` chunks, then their audio."""

    count: U32
    floats: bool = False  # float32 samples, whatever the streams' encodings


class Close(Message):
    epoch: U32


class Bye(Message):
    pass


# From a worker to a client.


class Pong(Message):
    timeout: float  # the seconds of silence that end a session


class Opened(Message):
    epoch: int
    slot: int
    rate: int
    encoding: str
    offset: int
    window: int  # bytes
    width: int
    audio: bool
    fingerprint: str
    # A worker too old for our client leaves these two out.
    flags: int = END | SNAPSHOT  # those of a chunk that it knows
    configurable: bool = False  # whether it knows `settings`, `want` and `Configure`
    stages: Widths | None = None  # if there are several
    far_end: bool = False
    flushes: int | None = None  # that its snapshot has made; None if the worker knows no `Flush`


class Configured(Message):
    epoch: int
    refusal: str | None = None  # why the stream goes on unchanged


class Flushed(Message):
    """So many flushes have been made in all. It follows the results that they gave at once."""

    epoch: int
    count: int


class Saved(Message):
    """A snapshot waits to be fetched. It follows the results that came before this message."""

    epoch: int
    offset: int
    size: int


class Behind(Message):
    """Live streams whose audio waits: each epoch, and for how many seconds. 0: it has caught up."""

    streams: list[tuple[int, float]]


class Results(Message, omit_defaults=True):
    """The body is `count` rows, then their scores, their audio and their snapshots."""

    count: int
    width: int
    events: list[tuple[int, Event]] = []
    ended: list[int] = []
    saturations: dict[int, int] = {}  # of the streams that have ended, by epoch
    others: list[tuple[int, str, Array]] = []  # epoch, name and output of stages not in the body


# To and from the coordinator.


class Histogram(msgspec.Struct):
    bounds: list[float]
    counts: list[int]  # up to each bound, and then above the last
    total: float = 0.0


class Load(msgspec.Struct):
    pid: int
    clients: int
    opened: int
    frames: int
    queued: float  # seconds of audio
    batches: Histogram  # frames
    lags: Histogram  # seconds
    errors: dict[str, int]
    busy: float = 0.0  # the share of its time that live streams have lately taken
    calls: int = 0  # live streams
    behind: int = 0  # calls that are late
    fell_behind: int = 0  # how often a call has become late


class Scored(msgspec.Struct):
    """A stage that gives scores, at the pipeline's highest rate."""

    name: str
    width: int
    seconds: float  # from one row to the next
    gated: bool  # A gated stage has rows only while it runs.


class Offer(msgspec.Struct):
    """A pipeline that a worker runs."""

    name: str
    rates: list[int]
    audio: bool
    subject: str | None = None  # what its events find
    keywords: list[str] = []  # the labels of its "keyword" events
    stages: list[Scored] = []
    cost: float = 0.0  # what one more call would add to the worker's `used`
    language: str | None = None  # of its words, as a code like "en" or "pt-BR"
    subjects: dict[str, str | None] = {}  # what each stage finds, by its name and in order
    lag: float | None = None  # the most seconds that an event lasts before anything tells of it
    gated_audio: bool = False  # whether its audio is only the stretches that a gate lets through
    recogniser: str | None = None  # its last stage that gives words, which takes `alternatives`
    spellers: list[str] = []  # the stages that take `hotwords` and `keywords`
    hotwords: bool = False  # whether its `recogniser` takes those
    languages: list[str] = []  # that a stream can give its `recogniser` as the `language`
    far_end: bool = False  # whether it takes one, to cancel its echo
    utterance_stages: list[str] = []
    detects: bool = False  # whether its `recogniser` detects the language unless it is given one

    @property
    def transcribes(self) -> bool:
        return self.subject == "words"

    @property
    def spotter(self) -> str | None:
        """A stage that can listen for any keyword. A recogniser may be waiting for a wake word."""
        free = (x for x in self.spellers if not self.keywords or self.subjects.get(x) != "words")
        return next(free, None)


class Listing(msgspec.Struct):
    """A worker, as the coordinator knows it."""

    address: Name
    key: Name | None
    models: Annotated[list[Offer], msgspec.Meta(min_length=1)]
    slots: int
    free: int
    load: Load | None = None
    used: float = 0.0  # the share that live streams take of the load that it admits
    files: int = 0  # streams that come faster than real time

    def has_time(self, model: str | None) -> bool:
        """Whether it would admit one more call of that pipeline. A lone call is always admitted."""
        costs = (offer.cost for offer in self.models if offer.name == model)
        return any(not (self.used and cost and self.used + cost > 1) for cost in costs)


class Restarts(msgspec.Struct):
    """How often one of a supervisor's processes has ended, if it ever has."""

    process: str  # such as "worker 2"
    count: int
    failing: bool  # whether it keeps ending
    cause: str  # of its latest end


class List(Message):
    request: Count = 0
    loads: bool = False


class Directory(Message):
    request: int
    settled: bool  # false until every worker has had time to find a new coordinator
    workers: list[Listing]
    restarts: list[Restarts] = []


class Announce(Message):
    worker: Listing
    serving: bool


class Admit(Message):
    clients: list[str]  # their public keys


# From workers to subscribers.


class Publication(Message):
    id: str
    opening: str
    sequence: int  # of this event, or of the first of these frames; at the end, how many in all


class Found(Publication, tag="event", omit_defaults=True):
    event: Event
    ordinal: int | None = None  # among its stage's events, if their order among others may vary


class Scores(Publication):
    """The body is the scores."""

    frames: int
    width: int


class End(Publication):
    reason: str


class Subscribed(Message):
    worker: str


def _floats_out(values: Array) -> bytes:
    return values.astype("<f4").tobytes()


def _floats_in(_: type, text: Any) -> Array:
    return np.frombuffer(base64.b64decode(text), "<f4").copy()


_ENCODER = msgspec.json.Encoder(enc_hook=_floats_out)
TO_WORKER = msgspec.json.Decoder(
    Hello | Ping | Open | Configure | Flush | Audio | Close | Bye | Fetch | SnapshotPiece
)
FROM_WORKER = msgspec.json.Decoder(
    Pong | Opened | Configured | Flushed | Results | Behind | Saved | Fetch | SnapshotPiece | Error,
    dec_hook=_floats_in,
)
FROM_CLIENT = msgspec.json.Decoder(List)
FROM_MEMBER = msgspec.json.Decoder(Announce)
FROM_COORDINATOR = msgspec.json.Decoder(Directory | Admit | Error)
PUBLISHED = msgspec.json.Decoder(Found | Scores | End | Subscribed)


def encode(message: Message, *body: Bytes) -> bytes:
    head = _ENCODER.encode(message)
    return b"".join((_PREFIX.pack(_MAGIC, VERSION, len(head)), head, *body))


def decode(data: bytes, expected: msgspec.json.Decoder[Any]) -> tuple[Any, memoryview]:
    """A message's head and body. Raises a `StreamError` to send back."""
    if len(data) < _PREFIX.size or not data.startswith(_MAGIC):
        raise malformed("it is not of Voxloom's protocol")
    _, version, size = _PREFIX.unpack_from(data)
    if version != VERSION:
        raise StreamError("version", f"a message has protocol version {version}, not {VERSION}")
    view, end = memoryview(data), _PREFIX.size + size
    if end > len(data):
        raise malformed("its head is cut short")
    try:
        return expected.decode(view[_PREFIX.size : end]), view[end:]
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise malformed(str(error)[:200]) from None


def only(parts: list[bytes]) -> bytes:
    if len(parts) != 1:
        raise malformed(f"it has {len(parts)} parts, not one")
    return parts[0]


def table(body: memoryview, record: np.dtype[Any], count: int) -> tuple[Array, memoryview]:
    """The records that a body starts with, and the rest of it."""
    size = count * record.itemsize
    if not 0 <= size <= len(body):
        raise malformed("its body is cut short")
    return np.frombuffer(body, record, count), body[size:]


def malformed(cause: str) -> StreamError:
    return StreamError("message", f"bad message: {cause}")


def too_large(size: int) -> str:
    return f"it has {size >> 20:,} MiB, and a server can move {MAX_SNAPSHOT >> 20} MiB"


def refusal(error: StreamError, epoch: int | None = None) -> bytes:
    return encode(Error(error.code, str(error), epoch))


def checked_id(id: str) -> str:
    try:
        fits = 0 < len(id.encode()) <= MAX_ID and "\0" not in id
    except UnicodeEncodeError:
        fits = False
    if not fits:
        raise StreamError("id", f"an id is 1 to {MAX_ID} bytes of UTF-8, with no NUL: {id[:40]!r}")
    return id


def checked_settings(settings: Mapping[str, object]) -> dict[str, Any]:
    """The settings in a form that JSON can carry, which has no infinity."""
    try:
        plain = {k: 1e300 if x == math.inf else x for k, x in validation.plain(settings).items()}
        if (size := len(msgspec.json.encode(plain))) > MAX_SETTINGS:
            limit = f"a server takes {MAX_SETTINGS:,}"
            raise ValueError(f"the settings are {size:,} bytes of JSON, and {limit}")
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise StreamError("settings", str(error)) from None
    return plain


def topic(kind: str, id: str | None = None) -> bytes:
    """The topic of one stream or of all. The NUL keeps `call-1` from matching `call-10`."""
    return (f"{kind}/" if id is None else f"{kind}/{id}\0").encode()
