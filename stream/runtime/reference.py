"""The turn in plain NumPy, a stream at a time: the compiled one's oracle, and its fallback."""

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.engine.graph.limits import MAX_INPUT
from voxloom.engine.graph.nodes import DRAINED
from voxloom.engine.runtime.turn import TurnOutput
from voxloom.engine.structs import END, ENDED, FAILED, FLOATS, MAX_LEVEL, PACKET
from voxloom.stream.audio.encodings import ENCODINGS
from voxloom.stream.audio.resample import Resampler
from voxloom.stream.runtime.records import FAR, INWARD, OUTWARD, Records, Sources
from voxloom.stream.stages.assembly import OUTPUT
from voxloom.stream.stages.loaded import LoadedStage

_NONE = np.zeros(0, np.float32)


class ReferenceTurn:
    def __init__(
        self, stage: LoadedStage, records: Records, sources: Sources, idle: Array, column: int
    ) -> None:
        self._stage, self._records, self._sources = stage, records, sources
        self._idle, self._column = idle, column
        self._execute = stage.model.backend("reference").execute

    def run(
        self, packets: bytearray, audio: bytearray, share: int, low: int, high: int
    ) -> TurnOutput:
        table, stage = np.frombuffer(packets, PACKET.dtype), self._stage
        slots = {slot for slot in table["slot"].tolist() if low <= slot < high}
        reports, active, scores, sounds = [], [], [np.zeros((0, stage.layout.width), "f")], [_NONE]
        left, tapped = False, {}
        for slot in sorted(slot for slot in slots if self._sources.natives[slot] == stage.rate):
            samples, total, blocked = self._decode(slot, table, audio, share)
            left |= blocked
            flags = 0 if total is None else ENDED
            if self._records.state.failed[slot]:
                reports.append([slot, 0, 0, flags])
                continue
            if self._records.streams["tapped"][slot] and len(samples):
                tapped[slot] = samples[:, 0].copy()
            loud = (abs(samples) > MAX_LEVEL) & (abs(samples) < MAX_INPUT)
            self._records.streams["loud"][slot] |= loud.any()
            samples = np.where(loud, np.float32(np.nan), samples)
            samples = self._at_native_rate(slot, samples, total is not None)
            rows = self._step(slot, *self._frames(slot, samples, total), total is not None)
            flags |= FAILED * bool(self._records.state.failed[slot])
            stream = self._records.streams[slot]
            if stage.skip is not None:
                sounds.append(self._audio(slot, rows, stage.skip, flags == ENDED))
            elif not self._is_idle(slot, rows):
                at = sum(map(len, scores))
                active.append([slot, len(rows), stream["rows"], stream["seen"], at])
            scores.append(rows[:, : stage.layout.width])
            reports.append([slot, len(rows), len(sounds[-1]), flags])
            stream["rows"] += len(rows)
        output = TurnOutput()
        output.reports = np.array(reports, np.int64).reshape(-1, 4)
        output.active = np.array(active, np.int64).reshape(-1, 5)
        output.scores = np.concatenate(scores)
        output.audio = None if stage.skip is None else np.concatenate(sounds)
        output.flags = int(np.bitwise_or.reduce(output.reports[:, 3]))
        output.tapped, output.left = tapped, left
        return output

    def _decode(
        self, slot: int, table: Array, audio: bytearray, share: int
    ) -> tuple[Array, int | None, bool]:
        """Give up to `share` samples, the frames in all if it ends, and whether any is left."""
        format = self._sources.formats[slot]
        encoding, taken = ENCODINGS[format.encoding], self._sources.taken
        stream, ends = self._records.streams[slot], table["size"].cumsum()
        partial = stream["partial"].tobytes()[: format.spare(taken[slot])]
        stop = self._sources.stops[slot]
        limit = min(taken[slot] + format.offset(share), stop)
        parts, total, left = [_NONE], None, False
        for i in np.flatnonzero(table["slot"] == slot):
            data, kind = audio[ends[i] - table["size"][i] : ends[i]], table["kind"][i]
            room = limit - taken[slot]
            if kind == END:
                used = data if taken[slot] < stop else data[:0]
            else:
                used = data[: format.size(room, kind == FLOATS)]
            table["used"][i] = len(used)
            if kind == END:
                total = int.from_bytes(used, "little") if used else None
            elif kind == FLOATS:
                parts.append(np.frombuffer(used, np.float32))
                taken[slot] += format.advance(len(used), True)
            else:
                whole = format.floor(len(partial) + len(used))
                parts.append(encoding.decode((partial + used)[:whole]))
                partial = (partial + used)[whole:]
                taken[slot] += len(used)
            if left := len(used) < len(data):
                break
        stream["partial"] = int.from_bytes(partial, "little")
        return np.concatenate(parts).reshape(-1, format.channels), total, left

    def _at_native_rate(self, slot: int, samples: Array, last: bool) -> Array:
        """Resample each channel. A far end that the stream lacks is silent."""
        filters = self._records.filters[self._sources.rates[slot]]
        channels = [
            _resampled(filters.get(name), slot, channel, last)
            for name, channel in zip((INWARD, FAR), samples.T.copy(), strict=False)
        ]
        missing = self._stage.framing.channels - len(channels)
        return np.pad(np.stack(channels, axis=1), ((0, 0), (0, missing)))

    def _frames(self, slot: int, samples: Array, total: int | None) -> tuple[int, Array, Array]:
        """Give the number of the first new frame, the new frames, and how full each is."""
        framing, records = self._stage.framing, self._records
        stream, history = records.streams[slot], records.history[slot].reshape(-1, framing.channels)

        def complete(seen: int) -> int:
            frames = (seen + framing.lead - framing.size) // framing.hop + 1
            return max(frames, 0) if seen >= framing.least else 0

        first, line = complete(int(stream["seen"])), np.concatenate([history, samples])
        length = stream["seen"] = int(stream["seen"]) + len(samples)
        history[:] = line[-len(history) :]
        begins = np.arange(first, max(complete(length), total or 0)) * framing.hop - framing.lead
        at = begins[:, None] + np.arange(framing.size)
        if framing.edge != "zero":
            once = framing.edge == "reflect"
            at %= max(2 * (length - once), 1)
            at = np.minimum(at, 2 * length - 1 - once - at)
        # Older samples may be in `line` too, but only for some ways of chunking.
        inside = (at >= np.minimum(begins, length - len(history)).clip(0)[:, None]) & (at < length)
        taken = line.take(at - length + len(line), axis=0, mode="clip")
        frames = np.where(inside[..., None], taken, np.float32(0))
        frames = frames.reshape(len(at), framing.size * framing.channels)
        return first, frames, (length - begins).clip(0, framing.size).astype(np.float32)

    def _step(self, slot: int, first: int, frames: Array, filled: Array, last: bool) -> Array:
        graph, state = self._stage.model.graph, self._records.state

        def run(*inputs: Array) -> Array:
            rows = np.empty((len(inputs[0]), graph.outputs[OUTPUT].size), np.float32)
            slots, firsts, counts, done = np.array([[slot], [0], [len(rows)], [0]])
            self._execute((state, inputs, [rows], slots, firsts, counts, done))
            return rows[: done[0]]

        rows = run(frames, filled)
        if last and graph.tail:
            state.memories[DRAINED][slot] = 1
            nothing = np.zeros((graph.tail, frames.shape[1]), np.float32)
            rows = np.concatenate([rows, run(nothing, nothing[:, 0])])
        due = first + np.arange(len(rows)) - graph.lookahead
        return np.asarray(rows[(due >= 0) & (due % graph.stride == 0)])

    def _is_idle(self, slot: int, rows: Array) -> bool:
        low, high, until = self._idle[slot]
        scores = (rows if self._column < 0 else rows[:, [self._column]]).astype(float).T
        numbers = self._records.streams["rows"][slot] + np.arange(len(rows))
        return bool(((low <= scores) & (scores < high) & (numbers < until)).all())

    def _audio(self, slot: int, rows: Array, skip: int, last: bool) -> Array:
        """Drop what lies outside the stream, and go back to its own rate."""
        stream, sources = self._records.streams[slot], self._sources
        at = stream["rows"] * self._stage.framing.hop - skip + np.arange(rows.size)
        audio = rows.ravel()[(at >= 0) & (at < stream["seen"])]
        outward = self._records.filters[sources.rates[slot]].get(OUTWARD)
        audio = _resampled(outward, slot, audio, last)
        audio = audio[: sources.samples(slot) - stream["given"]]
        stream["given"] += len(audio)
        return audio


def _resampled(resampler: Resampler | None, slot: int, samples: Array, last: bool) -> Array:
    if resampler is None:
        return samples
    return resampler.push(np.array([slot]), samples, np.array([len(samples)]), np.array([last]))[0]
