"""One channel of a live Deepgram stream: from its events to Deepgram's messages."""

import math
from collections.abc import Callable

from voxloom.stream.gateways.deepgram import Job, Json
from voxloom.stream.results import Event

_DELAY = 0.4  # seconds of audio after which a word that has begun has shown itself
_GAP = 1000  # milliseconds without a word that end speech, unless `utterance_end_ms` says otherwise
_ANSWER = 5.0  # seconds after which speech that has no transcript is taken for noise


class Channel:
    def __init__(self, job: Job, index: tuple[int, int], send: Callable[[Json], None]) -> None:
        """`index` is its number, and the count of all channels."""
        self._job, self._options, self._index, self._send = job, job.options, index, send
        offer = job.recogniser.offer
        found = {subject: name for name, subject in reversed(offer.subjects.items())}
        self._detector = found.get("speech")  # the first
        self._has_turns = "turns" in found  # Then speech ends with the turn, and not at a pause.
        self._has_partials = found.get("words") not in offer.utterance_stages
        self._is_late = offer.recogniser in offer.utterance_stages  # Later events may overtake it.
        self._has_endpoints = str(self._options.endpointing).lower() != "false"
        self._gap = (self._options.utterance_end_ms or _GAP) / 1000

        self.finalizes = 0  # that have no answer yet
        self._held: Json | None = None  # a result that may turn out to be the answer to one
        self._start = 0.0  # of the next result: each begins where the last final one ended
        self._is_open = False  # whether there have been words since the last `speech_final`
        self._last_word: float | None = None  # its end, until a gap has followed it
        self._awaited: tuple[float, float] | None = None  # speech that has no transcript yet

    @property
    def due(self) -> float:
        """The length of audio that will show a gap after the last word, unless events come."""
        is_wanted = self._options.utterance_end_ms or (self._is_open and not self._has_turns)
        if self._last_word is None or not is_wanted:
            return math.inf
        patience = self._awaited[1] + _ANSWER if self._awaited else 0
        return max(self._last_word + self._gap + _DELAY, patience)

    def take(self, event: Event) -> None:
        is_detected = self._detector and event.stage == self._detector
        match event.type:
            case "speech_start" if is_detected:
                self._tell_start(event.start)
                if not self._has_partials:
                    self._awaited = event.start, math.inf
            case "speech" if is_detected and self._awaited and not self._has_partials:
                self._awaited = self._awaited[0], event.end or event.start
            case "partial":
                self._take_partial(event)
            case "transcript":
                self._take_transcript(event)
            case "turn_end":
                self._end_speech()
            case "flushed":
                self.answer_finalize(event.start)

    def hear(self, seconds: float) -> None:
        """All the streaming stages' events for so much audio have been taken."""
        if seconds >= self.due:
            self._end_utterance()

    def answer_finalize(self, seconds: float) -> None:
        held, self._held = self._held, None
        result = held or self._final([], seconds)
        self._send(result | {"from_finalize": True, "speech_final": self._has_endpoints})
        self.finalizes, self._is_open = self.finalizes - 1, False

    def finish(self, seconds: float) -> None:
        while self.finalizes > 0:
            self.answer_finalize(seconds)
        self._end_speech()
        self._check_gap(seconds)

    def release(self) -> None:
        held, self._held = self._held, None
        if held:
            self._send(held)

    def _take_partial(self, event: Event) -> None:
        if event.text and not self._awaited:
            self._begin_words(event.start)
        self._awaited = (event.start, math.inf) if event.text else None
        if self._options.interim_results:
            self._tell(self._result([event], event.end or 0, final=False))

    def _take_transcript(self, event: Event) -> None:
        end = event.end or event.start
        if event.text:
            self._check_gap(event.start) if self._awaited else self._begin_words(event.start)
            self._last_word, self._is_open = end, self._has_endpoints
        if not (self._is_late and self._awaited and (event.continues or end < self._awaited[0])):
            self._awaited = None
        self.release()
        self._held = self._final([event], end)
        if not (event.continues or self._has_turns):
            self._held["speech_final"], self._is_open = self._has_endpoints, False
        if not self.finalizes:
            self.release()

    def _begin_words(self, start: float) -> None:
        self._check_gap(start)
        if not self._detector:
            self._tell_start(start)

    def _check_gap(self, until: float) -> None:
        if self._last_word is not None and until - self._last_word >= self._gap:
            self._end_utterance()

    def _end_utterance(self) -> None:
        if not self._has_turns:
            self._end_speech()
        if self._options.utterance_end_ms:
            ended = {"channel": self._index, "last_word_end": self._last_word}
            self._tell({"type": "UtteranceEnd", **ended})
        self._last_word = None

    def _end_speech(self) -> None:
        if self._is_open and self._held:
            self._held["speech_final"] = True
        elif self._is_open:
            self._send(self._final([], self._start) | {"speech_final": True})
        self._is_open = False

    def _tell_start(self, time: float) -> None:
        if self._options.vad_events:
            self._tell({"type": "SpeechStarted", "channel": self._index, "timestamp": time})

    def _tell(self, message: Json) -> None:
        self.release()
        self._send(message)

    def _final(self, events: list[Event], end: float) -> Json:
        result = self._result(events, end, final=True)
        self._start = max(self._start, end)
        return result

    def _result(self, events: list[Event], end: float, final: bool) -> Json:
        job, (model, info) = self._job, self._job.model_info()
        return {
            "type": "Results",
            "channel_index": self._index,
            "start": self._start,
            "duration": round(max(end - self._start, 0.0), 9),
            "is_final": final,
            "speech_final": False,
            "from_finalize": False,
            "channel": {"alternatives": [job.alternative(events)]},
            "metadata": {"request_id": job.id, "model_info": info, "model_uuid": model}
            | job.extra(),
        }
