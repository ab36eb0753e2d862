"""Running the streams of one native rate: the turn, then the decoder, and their snapshots."""

import math
from collections.abc import Iterator
from types import MappingProxyType
from typing import Any

import numpy as np

from voxloom.engine.backend import RingView
from voxloom.engine.graph.cells import Array
from voxloom.engine.runtime.turn import Turn, TurnOutput
from voxloom.engine.structs import END, ENDED, FAILED
from voxloom.stream import snapshots
from voxloom.stream.audio.mistakes import WRONG_SCALE
from voxloom.stream.audio.sample_format import FLOAT_SIZE, SampleFormat
from voxloom.stream.decoders.base import DRY, Rows, Settings
from voxloom.stream.decoders.words import Words
from voxloom.stream.errors import StreamError
from voxloom.stream.results import retimed, shifted
from voxloom.stream.runtime.decoding import Decoding
from voxloom.stream.runtime.dry import DrySignal
from voxloom.stream.runtime.inbox import packet_record
from voxloom.stream.runtime.output import StepOutput
from voxloom.stream.runtime.records import FAR, INWARD, NEVER, Records, Sources
from voxloom.stream.runtime.reference import ReferenceTurn
from voxloom.stream.stages.loaded import LoadedStage

_NONE: Any = MappingProxyType({})  # quicker than making empty dicts in every turn
_BAD_VALUE = "its audio or the model's state held NaN, infinity or a value above 1e30"
_LARGE = 1 << 14  # bytes
_LONGEST = 1 << 43  # samples: 5 years at 48 kHz, and no overflow when multiplied by any rate


class Runner:
    def __init__(self, stage: LoadedStage, sources: Sources, threads: int, backend: str) -> None:
        self.stage, self._sources, slots = stage, sources, len(sources.rates)
        self.records = records = Records(stage, slots, stage.model.backend(backend))
        self.decoding = decoding = Decoding(stage, slots, threads, backend)
        self._errors: dict[int, str] = {}
        self._dry: dict[int, DrySignal] = {}
        self._origins: dict[int, int] = {}  # the sample at which a flush restarted a recogniser
        shared = {"natives": sources.natives, "taken": sources.taken, "stops": sources.stops}
        description = (
            records.description() | shared | {"idle": decoding.idle, "column": decoding.column}
        )
        self.turns = [  # one for each thread
            Turn(stage.model, slots, description)
            if backend == "native"
            else ReferenceTurn(stage, records, sources, decoding.idle, decoding.column)
            for _ in range(threads)
        ]

    def open(
        self,
        slot: int,
        rate: int,
        format: SampleFormat,
        saved: snapshots.Snapshot | None,
        settings: Settings | None,
    ) -> int:
        """Give the offset from which the stream goes on."""
        self.records.open(slot, rate, format)
        try:
            self.decoding.clear(slot, settings)
            offset = 0 if saved is None else self._restore(slot, format, saved)
            self.decoding.open(slot, None if saved is None else saved.decoder)
            self._set_limit(slot, rate, settings or self.stage.decoder, saved.dry if saved else b"")
        except BaseException:
            self.close(slot, rate)
            raise
        return offset

    def close(self, slot: int, rate: int) -> None:
        self.records.close(slot, rate)
        self.decoding.close(slot)
        self._errors.pop(slot, None)
        self._dry.pop(slot, None)
        self._origins.pop(slot, None)

    def configure(self, slot: int, settings: Settings) -> None:
        if slot not in self._errors:
            self.decoding.configure(slot, settings, int(self.records.streams["rows"][slot]))
            self._set_limit(slot, self._sources.rates.item(slot), settings)

    def tap(self, slot: int, into: Array | None) -> None:
        stream = self.records.streams[slot]
        stream["tapped"], stream["kept"], stream["room"] = 1, 0, 0
        if into is not None and slot not in self._dry:  # A dry signal must come in the output.
            stream["kept"], stream["room"] = into.ctypes.data, len(into)

    def fail(self, slot: int, error: str) -> None:
        self._errors[slot], self.records.state.failed[slot] = error, True

    def decode(self, turn: TurnOutput) -> StepOutput:
        """Finish a turn. The streams that end must then be closed."""
        reports, audio, tapped = turn.reports, turn.audio, turn.tapped
        scores = turn.scores[:, :0] if self.stage.decoder.networks else turn.scores
        if self._dry and audio is not None:
            self._mix(reports, audio, tapped)
        if not turn.flags and not len(turn.active):
            return StepOutput(reports, scores, audio, tapped, _NONE, _NONE, _NONE, _NONE, _NONE)
        rows, ended = Rows(turn.active, turn.scores), {}
        if len(turn.active):
            self.decoding.decode(rows)
        if turn.flags or rows.errors:
            flagged = {slot: flags for slot, _, _, flags in reports[reports[:, 3] > 0].tolist()}
            for slot, flags in (dict.fromkeys(rows.errors, 0) | flagged).items():
                self._finish(rows, slot, flags)
                if flags & ENDED:
                    ended[slot] = self.records.saturations(np.array([slot])).item()
        origins = {slot: self._origins[slot] for slot in rows.events if slot in self._origins}
        for slot, origin in origins.items():
            seconds = origin / self._sources.rates.item(slot)
            rows.events[slot] = [shifted(event, seconds) for event in rows.events[slot]]
        found = rows.events, rows.event_rows, rows.errors
        return StepOutput(reports, scores, audio, tapped, *found, ended, origins)

    def blank(self, slot: int) -> StepOutput:
        """Give an output that lists this stream, and has nothing for it."""
        scores = np.empty((0, 0 if self.stage.decoder.networks else self.stage.layout.width), "f")
        audio = None if self.stage.skip is None else np.empty(0, np.float32)
        return StepOutput(np.array([[slot, 0, 0, 0]]), scores, audio, {})

    def flush(self, slot: int) -> StepOutput:
        """End a stream's utterance at the sample that it has reached."""
        output, runs = self.blank(slot), slot not in self._errors
        if runs and isinstance(self.stage.decoder, Words):
            last = self._restart(slot)
            output.events, output.errors = last.events, last.errors
        elif runs:
            rows = Rows(output.streams[:0], output.scores, output.events)
            self.decoding.flush(rows, slot, int(self.records.streams["seen"][slot]))
        output.event_rows = {slot: [None] * len(output.events.get(slot, ()))}
        return output

    def save(self, slots: Array, rate: int) -> Iterator[bytes]:
        """Save streams of one rate, as of their last turn."""
        for slot in self._errors.keys() & slots.tolist():
            raise StreamError("failed", self._errors[slot])
        sources = self._sources
        offsets, formats = sources.taken[slots], sources.formats.of(slots)
        saturations = self.records.saturations(slots)
        arrays = {name: _rows(array, slots) for name, array in self.records.arrays(rate).items()}
        arrays["taken"] = _row_bytes(formats.samples(offsets))
        arrays["partial"] = _row_bytes(self.records.streams["partial"][slots])
        columns = (x.tolist() for x in (slots, offsets, formats.spare(offsets), saturations))
        pipeline, precision = self.stage.fingerprint, self.stage.precision
        for slot, offset, held, count, *row, partial in zip(
            *columns, *arrays.values(), strict=True
        ):
            decoder, place = self.decoding.of(slot)
            own, format = dict(zip(arrays, row, strict=False)), sources.formats[slot]
            for name, values in decoder.arrays().items():
                own[f"decoder.{name}"] = values[place : place + 1].tobytes()
            yield snapshots.encode(
                snapshots.Snapshot(
                    pipeline=pipeline,
                    precision=precision,
                    rate=rate,
                    encoding=format.encoding,
                    far_end=format.channels > 1,
                    offset=offset,
                    partial=partial[:held],
                    arrays=own,
                    decoder=decoder.save(place),
                    dry=self._dry[slot].waiting.tobytes() if slot in self._dry else b"",
                    saturations=count,
                    origin=self._origins.get(slot, 0),
                )
            )

    def _restart(self, slot: int) -> StepOutput:
        """Run a recogniser to its end and begin again, as it holds words until more audio comes."""
        records, sources = self.records, self._sources
        rate, stream = sources.rates.item(slot), records.streams[slot]
        frames = bytearray(int(records.frames_in_all(slot, rate, 0)).to_bytes(8, "little"))
        end = bytearray(packet_record(slot, len(frames), END))
        kept = {name: stream[name] for name in ("partial", "tapped", "kept", "room")}
        stop, sources.stops[slot] = sources.stops[slot], NEVER
        output = self.decode(self.turns[0].run(end, frames, 1, slot, slot + 1))
        sources.stops[slot] = stop
        if slot not in self._errors:
            records.reset(slot, rate, sources.formats[slot])
            for name, value in kept.items():
                stream[name] = value
            records.resumed_saturations[slot] = output.ended[slot]
            self.decoding.restart(slot)
            self._origins[slot] = sources.samples(slot)
        return output

    def _finish(self, rows: Rows, slot: int, flags: int) -> None:
        """Let the decoder close what is open: at the end, or where the stream failed."""
        if slot in self._errors:  # it failed earlier, and ends now
            rows.errors[slot] = self._errors[slot]
            return
        stream, layout, sources = self.records.streams[slot], self.stage.layout, self._sources
        count, length = int(stream["rows"]), int(stream["seen"])
        origin, rate = self._origins.get(slot, 0), sources.rates.item(slot)
        if flags & FAILED:
            cause = WRONG_SCALE if stream["loud"] else _BAD_VALUE
            time = origin / rate + layout.seconds(count)
            rows.errors.setdefault(slot, f"the stream failed at {time:.3f} s: {cause}")
        if slot in rows.errors:
            length = min(length, count * layout.step)
        earlier = len(rows.events.get(slot, []))
        self.decoding.finish(rows, slot, count, length)
        # Resampling rounds the length up, and a last frame may reach past the end.
        duration = (sources.samples(slot) - origin) / rate
        for i, event in enumerate(rows.events.get(slot, [])[earlier:], earlier):
            if event.end is not None and event.start <= duration < event.end:
                rows.events[slot][i] = retimed(event, lambda time: min(time, duration))
        if slot in rows.errors:
            self.fail(slot, rows.errors[slot])

    def _set_limit(self, slot: int, rate: int, settings: Settings, waiting: bytes = b"") -> None:
        """Give the input its share of a denoiser's audio: in the graph, or past the resamplers."""
        if (share := settings.memories().get(DRY)) is None:
            return
        resampled = rate != self.stage.rate
        self.records.state.memories[DRY][slot] = 0 if resampled else share
        earlier = self._dry.pop(slot, None)
        if resampled and share:
            samples = earlier.waiting if earlier else np.frombuffer(waiting, np.float32)
            self._dry[slot] = DrySignal(share, samples)
            self.tap(slot, None)

    def _mix(self, streams: Array, audio: Array, tapped: dict[int, Array]) -> None:
        sources, given, at = self._sources, self.records.streams["given"], 0
        for slot, _, count, _ in streams.tolist():
            if dry := self._dry.get(slot):
                pending = sources.samples(slot) - given.item(slot)
                dry.mix(tapped.get(slot), audio[at : at + count], pending)
            at += count

    def _restore(self, slot: int, format: SampleFormat, saved: snapshots.Snapshot) -> int:
        if saved.pipeline != self.stage.fingerprint:  # which `quantize` changes too
            raise snapshots.refusal("it was taken with other weights, settings or precision")
        if len(saved.partial) >= format.width:
            raise snapshots.refusal("it is damaged")
        held, decoders = self.records.arrays(saved.rate), self.decoding.arrays(slot)
        own = {name: np.empty((1, *x.shape[1:]), x.dtype) for name, x in held.items()}
        rows = snapshots.arrays_like(
            own | decoders | {"taken": np.zeros(1, np.int64)}, saved.arrays
        )
        snapshots.check_finite(row for name, row in rows.items() if name.startswith("engine."))
        if not all(0 <= row.item() < _LONGEST for row in rows.values() if row.dtype == np.int64):
            raise snapshots.refusal("its clocks are out of range")
        dry, spare = divmod(len(saved.dry), FLOAT_SIZE)
        if spare or max(rows["given"].item() + dry, saved.origin) > rows["taken"]:
            raise snapshots.refusal("its clocks disagree")
        if saved.far_end and rows.get(f"{FAR}.seen") != rows.get(f"{INWARD}.seen"):
            raise snapshots.refusal("its clocks disagree")  # The turn plans for only one of them.
        for name, array in held.items():
            array[slot] = rows[name][0]
        for name, row in decoders.items():
            row[:] = rows[name]
        self.records.resumed_saturations[slot] = saved.saturations
        if saved.origin:
            self._origins[slot] = saved.origin
        self.records.streams["partial"][slot] = int.from_bytes(saved.partial, "little")
        return format.offset(int(rows["taken"][0])) + len(saved.partial)


def _rows(array: Array | RingView, slots: Array) -> list[Any]:
    """Give each slot's row as bytes, or as a view if it is too large to copy for nothing."""
    if math.prod(array.shape[1:]) * array.dtype.itemsize < _LARGE:
        return _row_bytes(array[slots])
    return [array[slot].reshape(-1).view(np.uint8).data for slot in slots.tolist()]


def _row_bytes(array: Array) -> list[bytes]:
    if not array.size:
        return [b""] * len(array)
    return list(np.ascontiguousarray(array).reshape(-1).view(f"V{array[:1].nbytes}").tolist())
