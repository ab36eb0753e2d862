"""Deepgram's requests by POST: a file to transcribe, and a token for a browser."""

import uuid
from collections.abc import Sequence
from typing import Annotated

import msgspec

from voxloom.stream.audio.sources import AudioFile
from voxloom.stream.errors import StreamError
from voxloom.stream.gateways import deepgram, requests
from voxloom.stream.gateways.access import AccessPolicy
from voxloom.stream.gateways.deepgram import Job, Json
from voxloom.stream.gateways.handlers import Peer, parsed
from voxloom.stream.gateways.posts import Post
from voxloom.stream.gateways.requests import Response
from voxloom.stream.gateways.sentences import Passage, languages_in, passage_of, sentences
from voxloom.stream.gateways.sessions import ClientPool, Session
from voxloom.stream.results import Event
from voxloom.stream.texts import joined

_PARAGRAPH_PAUSE, _PARAGRAPH_SENTENCES = 2.0, 5  # Either of these ends a paragraph.
_MAX_GRANT = 1 << 12  # bytes


class DeepgramFile(Post):
    name = "deepgram"

    def __init__(self, pool: ClientPool, peer: Peer, job: Job) -> None:
        super().__init__(pool, peer, job.max_upload)
        self._job = job

    def receive(self, message: bytes) -> None:
        self._job.digest.update(message)
        if self.upload:
            self.upload.write(message)
        else:
            self.upload = self._job.upload(self, message, whole=True)
        if not message:
            self.close()

    def on_file(self, audio: AudioFile, streams: int) -> list[Session]:
        sessions = self._job.open(self, audio.rate, "f32le", streams, live=False)
        self.transcripts = {session: [] for session in sessions}
        return sessions

    def answer(self) -> Response:
        job, channels = self._job, [*self.transcripts.values()]
        for text in self.warnings:
            job.warn(text)
        results: Json = {"channels": [*map(self._channel, channels)]}
        if job.options.utterances:
            results["utterances"] = _utterances(channels, job.options.utt_split)
        return requests.json({"metadata": job.metadata([*self.transcripts]), "results": results})

    def failure(self, error: StreamError) -> Response:
        return deepgram.failure(error, self._job.id)

    def _channel(self, transcripts: list[Event]) -> Json:
        job, alternative = self._job, self._job.alternative(transcripts)
        if job.options.paragraphs or job.options.smart_format:
            alternative["paragraphs"] = _paragraphs(transcripts)
        language = [*languages_in(transcripts), job.recogniser.language][0]
        asked = any(each.lower() != "false" for each in job.options.detect_language)
        found = {"detected_language": language} if asked else {}
        return {"alternatives": [alternative], **found}


def _utterances(channels: Sequence[Sequence[Event]], pause: float) -> list[Json]:
    found = [
        {"start": x.start, "end": x.end, "channel": number, "id": str(uuid.uuid4())}
        | deepgram.reading(x)
        for number, transcripts in enumerate(channels)
        for x in passage_of(transcripts).split(pause)
    ]
    return sorted(found, key=lambda each: each["start"])


def _paragraphs(transcripts: Sequence[Event]) -> Json:
    groups: list[list[Passage]] = []
    for sentence in sentences(transcripts):
        last = groups[-1] if groups else []
        if (
            0 < len(last) < _PARAGRAPH_SENTENCES
            and sentence.start - last[-1].end < _PARAGRAPH_PAUSE
        ):
            last.append(sentence)
        else:
            groups.append([sentence])
    paragraphs = [
        {
            "sentences": [{"text": x.text, "start": x.start, "end": x.end} for x in group],
            "num_words": sum(len(each.words) for each in group),
            "start": group[0].start,
            "end": group[-1].end,
        }
        for group in groups
    ]
    texts = (joined([each.text for each in group]) for group in groups)
    return {"transcript": "\n" + "\n\n".join(texts), "paragraphs": paragraphs}


class _Grant(msgspec.Struct):
    ttl_seconds: Annotated[float, msgspec.Meta(ge=1, le=3600)] | None = None


class DeepgramGrant(Post):
    """Gives a token that soon expires, so that a browser need not hold the gateway's own."""

    name = "deepgram"

    def __init__(self, pool: ClientPool, peer: Peer, access: AccessPolicy) -> None:
        super().__init__(pool, peer, _MAX_GRANT)
        self._access, self._body = access, b""

    def receive(self, message: bytes) -> None:
        self._body += message
        if len(self._body) > _MAX_GRANT:
            raise StreamError("size", f"this request may take {_MAX_GRANT:,} bytes")
        if not message:
            self.close()

    def answer(self) -> Response:
        seconds = parsed(self._body or b"{}", msgspec.json.Decoder(_Grant)).ttl_seconds or 30
        return requests.json({"access_token": self._access.grant(seconds), "expires_in": seconds})

    def failure(self, error: StreamError) -> Response:
        return deepgram.failure(error)
