"""The base of the protocols that answer a POST."""

from asyncio import to_thread

from voxloom.stream.errors import StreamError
from voxloom.stream.gateways.handlers import Peer
from voxloom.stream.gateways.requests import Response
from voxloom.stream.gateways.sessions import ClientPool, Session, as_stream_error, warnings_in
from voxloom.stream.gateways.uploads import FileHandler
from voxloom.stream.results import Event, Result


class Post(FileHandler):
    """Its messages are the pieces of a body, and an empty one is the end.

    The answer is a whole transcript or an error, so an error stops all work at once.
    """

    def __init__(self, pool: ClientPool, peer: Peer, max_upload: int) -> None:
        super().__init__(pool, peer, max_upload)
        self.transcripts: dict[Session, list[Event]] = {}  # for each channel
        self.warnings: list[str] = []

    def answer(self) -> Response:
        """Make the answer. This runs in a thread, since hours of words would hold up calls."""
        raise NotImplementedError

    def failure(self, error: StreamError) -> Response:
        raise NotImplementedError

    def close(self, error: StreamError | None = None) -> None:
        if error:
            for each in filter(None, (self.upload, *self.sessions)):
                each.abort(error)
        super().close(error)

    def on_result(self, session: Session, result: Result) -> None:
        self.warnings += [x for x in warnings_in(result.events) if x not in self.warnings]
        for event in result.events:
            if event.type == "transcript" and event.text:
                self.on_transcript(session, event)

    def on_transcript(self, session: Session, transcript: Event) -> None:
        self.transcripts[session].append(transcript)

    def _close_if_done(self) -> None:
        if self.closing and not (self.sessions or self.upload):
            self.pool.spawn(self._conclude())

    async def _conclude(self) -> None:
        try:
            response = self.failure(self.error) if self.error else await to_thread(self.answer)
        except Exception as cause:
            self.error = as_stream_error(cause)
            response = self.failure(self.error)
        try:
            self._respond(response)
            self.peer.close(self.error)
        except Exception as cause:  # If it left this task, it would end every call.
            as_stream_error(cause)

    def _respond(self, response: Response) -> None:
        self.peer.respond(response)
