"""A turn, from bytes to rows of output: decode, resample, frame, step, and resample back.

This code knows no sizes, so one copy serves every pipeline. It reads them from the records of
`engine/structs.py`. It first plans the whole turn, and changes no stream unless the plan fits.

A stream's samples lie in `line` so that the frame in row r starts at `r * hop`. The network reads
them there, and no frame is ever copied out. With a far end, each sample there is two floats.
"""

import functools
import math
from collections.abc import Callable

from voxloom.engine import structs
from voxloom.engine.codegen import abi, driver, ir, jit, python, resampling
from voxloom.engine.codegen.ir import F32, F64, I8, I16, I32, I64, POINTER, Fields, Function, Value
from voxloom.engine.codegen.target import Target, host
from voxloom.engine.graph.limits import MAX_INPUT
from voxloom.engine.structs import ACTIVE, FILTER, PACKET, REPORT, STREAM, TAP, TURN

_TOGETHER = 64  # streams between steps of the network: enough for its lanes, few for the cache
_AHEAD, _FETCHED = 8, 4096  # streams by which a prefetch leads, and the most bytes that it takes


@functools.cache
def entry(name: str = "turn") -> Callable[..., bool]:
    """Compile a function of a program, its scratch, a `TURN`, a table of packets and their bytes.

    It says whether it ran. If not, the `TURN` says how much room it needs. The entry "filter" is
    `resampling.entry`.
    """
    library = _library()  # Threads that race each make one, and must keep the one that they call.
    return python.built_in(library.address(name), library)


@functools.cache
def _library() -> jit.Library:
    return jit.Library(source(host()), host())


def source(target: Target) -> str:
    f, decode, resample = Function("turn", target, 3), _decode(target), resampling.function(target)
    _TurnEmitter(f, decode, resample)
    return ir.module([decode, resample, resampling.entry(resample), f])


def _decode(target: Target) -> Function:
    """Emit a function that turns `count` whole values of `width` bytes each into floats."""
    f = Function("decode", target, [POINTER, POINTER, I64, I64, I64])
    samples, data, count, width, alaw = f.parameters
    whole, is_byte = count - count % target.width, width.equals(1)
    for applies, kind, level in (
        (is_byte & alaw.equals(0), I8, _mulaw),
        (is_byte & alaw.differs(0), I8, _alaw),
        (width.equals(2), I16, lambda value: value),
    ):
        for first, end, lanes in (0, whole, target.width), (whole, count, 0):
            with f.when(applies), f.loop(first, end, max(lanes, 1)) as i:
                value = level(data.item(i, kind.times(lanes)).convert("sext", I32))
                samples.put(i, value.convert("sitofp", F32) * 2**-15)
    with f.when(width.equals(4)):
        samples.copy_from(data, count * 4)
    return f


def _mulaw(byte: Value) -> Value:
    """Expand G.711 by its formula, which a vector does several times faster than by a table."""
    code = byte ^ -1
    magnitude = (((code & 15) * 8 + 132) << (code >> 4 & 7)) - 132
    return (code < 0).select(0 - magnitude, magnitude)


def _alaw(byte: Value) -> Value:
    code = byte ^ 0x55
    segment, step = code >> 4 & 7, (code & 15) * 16 + 8
    magnitude = (segment > 0).select((step + 256) << segment >> 1, step)
    return (code < 0).select(magnitude, 0 - magnitude)


class _TurnEmitter:
    def __init__(self, f: Function, decode: Function, resample: Function) -> None:
        self.f, self.decode, self.resample = f, decode, resample
        *arrays, packets, audio = f.parameters[1].fields(*[POINTER] * 5)
        self.program, self.scratch, words = map(python.data_of, arrays)
        self.packets, length = python.contents_of(packets)
        self.audio, _ = python.contents_of(audio)
        self.turn = turn = words.record(TURN)
        # So many rows of the line hold what comes before a stream's first new frame.
        before = turn.history + (turn.hop - turn.size).max(0 - turn.lead)
        self.front = (before.max(0) + turn.hop - 1) // turn.hop
        self.unit = turn.channels * 4  # bytes of a sample in the line
        self.tapped = f.variable(0)  # samples of the streams that are tapped
        with python.unlocked(f), driver.denormals_flushed(f):
            self._list_streams(*self._link(length // PACKET.size))
            fits = self._plan()
            with f.when(fits):
                self._run()
        f.result = python.boolean(fits.convert("zext", I64))

    def _record(self, slot: Value) -> Value:
        return self.turn.records.at(slot * self.turn.pitch)

    def _stream(self, slot: Value) -> Fields:
        return self._record(slot).at(self.turn.own).record(STREAM)

    def _alive(self, slot: Value) -> Value:
        return self._record(slot).load(I8).equals(0)

    def _prefetch(self, slot: Value, start: Value | int, size: Value | int) -> None:
        """Many streams' records overflow the cache, and the hardware cannot guess the next."""
        first = self._record(slot).at(start)
        with self.f.loop(0, size + 63, 64) as at:
            first.at(at).prefetch(2)

    def _prefetch_after(self, i: Value) -> None:
        """Fetch the next stream's first packet, and the own part of the record after that."""
        turn, later = self.turn, self._later_slot(i, 2)
        self._prefetch(later, 0, 1)
        self._prefetch(later, turn.own, (turn.pitch - turn.own).min(_FETCHED))
        packet = self.packets.record(PACKET, self._stream(self._later_slot(i, 1)).head)
        for at in range(0, 256, 64):
            self.audio.at(packet.start + at).prefetch()

    def _later_slot(self, i: Value, by: int) -> Value:
        return self.turn.reports.record(REPORT, (i + by).min(self.turn.streams - 1)).slot

    # Planning

    def _link(self, count: Value) -> tuple[Value, Value]:
        """Chain each stream's packets, up to its share. Returns the range of their slots."""
        f, turn = self.f, self.turn
        start, low, high = f.variable(0), f.variable(turn.high), f.variable(0)
        turn.left = 0
        with f.loop(0, count) as i:
            packet = self.packets.record(PACKET, i)
            later = self.packets.record(PACKET, (i + _AHEAD).min(count - 1))
            self._prefetch(later.slot, turn.own, STREAM.size)
            slot, size, kind = packet.slot, packet.size, packet.kind
            in_range = (slot >= turn.low) & (slot < turn.high)
            with f.when(in_range), f.when(turn.natives.item(slot).equals(turn.native)):
                s = self._stream(slot)
                for new in f.either(turn.marks.item(slot, I8).equals(0)):
                    if new:
                        turn.marks.put(slot, f.constant(I8, 1))
                        low.value, high.value = low.value.min(slot), high.value.max(slot + 1)
                        s.head, s.bytes, s.blocked, s.ending, s.frames = i, 0, 0, 0, 0
                    else:
                        self.packets.record(PACKET, s.tail).next = i
                s.tail, packet.start, packet.next = i, start.value, -1
                to_stop = turn.stops.item(slot) - turn.taken.item(slot) - s.bytes
                room = (s.blocked > 0).select(0, to_stop.min(turn.share * s.width - s.bytes))
                packet.used = 0
                with f.when(kind.equals(structs.ENCODED)):
                    packet.used = size.min(room)
                    s.bytes += packet.used
                with f.when(kind.equals(structs.FLOATS)):
                    packet.used = size.min(room // s.width * s.channels * 4)
                    s.bytes, s.floats = s.bytes + packet.used // (s.channels * 4) * s.width, 1
                with f.when(kind.equals(structs.END) & s.blocked.equals(0) & (to_stop > 0)):
                    packet.used, s.ending, s.frames = size, 1, self.audio.at(start.value).load(I64)
                with f.when(packet.used < size):
                    s.blocked = turn.left = 1
            start.value += size
        return low.value, high.value

    def _list_streams(self, low: Value, high: Value) -> None:
        f, turn = self.f, self.turn
        turn.streams = 0
        with f.loop(low, high) as slot, f.when(turn.marks.item(slot, I8).differs(0)):
            turn.marks.put(slot, f.constant(I8, 0))
            turn.reports.record(REPORT, turn.streams).fill(slot, 0, 0, 0)
            turn.streams += 1

    def _plan(self) -> Value:
        """Count each stream's samples and frames. Says whether there is room for them all."""
        f, turn = self.f, self.turn
        rows, most, work, paired, results, tapped = (f.variable(0) for _ in range(6))
        with f.loop(0, turn.streams) as i:
            slot = turn.reports.record(REPORT, i).slot
            self._prefetch(self._later_slot(i, _AHEAD), turn.own, STREAM.size)
            s = self._stream(slot)
            s.count = (turn.taken.item(slot) % s.width + s.bytes) // s.width
            s.length = s.seen + self._through(s.inward, slot, s.count, s.ending, work)
            paired.value = paired.value.max((turn.channels > 1).select(s.count * s.channels, 0))
            tapped.value += s.tapped * s.count
            s.first = self._complete(s.seen)
            s.frames = s.frames.max(self._complete(s.length)) - s.first
            own = self._line_rows(s)
            rows.value, most.value = rows.value + own, most.value.max(own)
            outputs = (s.frames + s.ending * turn.tail) * turn.outputs
            results.value += self._through(s.outward, slot, outputs, s.ending, work)
        fits = f.constant(ir.BOOL, 1)
        self.paired = turn.work.at(work.value * 4)  # where samples wait to be split into channels
        work.value += paired.value
        needs = rows.value.min(most.value * _TOGETHER), work.value, results.value, tapped.value
        for name, need in zip(structs.ROOM, needs, strict=True):
            fits &= need <= getattr(turn, name)
            setattr(turn, name, need.max(getattr(turn, name)))
        return fits

    def _through(
        self, words: Value, slot: Value, count: Value, flush: Value, work: ir.Variable
    ) -> Value:
        """Count what samples will become in a filter, if there is one, and make `work` enough."""
        result, filter = self.f.variable(count), words.record(FILTER)
        with self.f.when(words.differs(0)):
            result.value = resampling.will_make(filter, slot, count, flush)
            work.value = work.value.max(resampling.work_size(filter, count, result.value))
        return result.value

    def _complete(self, seen: Value) -> Value:
        """Count the frames that lie within a stream's first `seen` samples."""
        turn = self.turn
        frames = (seen + turn.lead - turn.size + turn.hop).max(0) // turn.hop
        return (seen >= turn.least).select(frames, 0)

    def _line_rows(self, s: Fields) -> Value:
        turn = self.turn
        framed = (s.frames + s.ending * turn.tail - 1) * turn.hop + turn.size.max(turn.hop)
        length = s.length - (s.first * turn.hop - turn.lead)
        return self.front + (framed.max(length).max(0) + turn.hop - 1) // turn.hop

    # Running

    def _run(self) -> None:
        f, turn = self.f, self.turn
        turn.actives = turn.taps = turn.rows = turn.samples = turn.flags = 0
        ports = f.stack(I8.times(4 * abi.PORT.size))
        pitches = turn.pitch, turn.hop * self.unit, f.constant(I64, 4), turn.outputs * 4
        for port, address in enumerate((turn.records, turn.line, turn.filled, turn.made)):
            ports.record(abi.PORT, port).fill(address, pitches[port])
        slots, firsts, counts, done, more, owners = (
            f.stack(I64.times(_TOGETHER)) for _ in range(6)
        )
        run, next = self.program.record(driver.PROGRAM).run, f.variable(0)

        def step(streams: Value, done: Value) -> None:
            job = f.record(driver.JOB, ports, slots, firsts, counts, done, streams)
            f.call(I64, run, self.program, self.scratch, job)

        with f.repeat_while(lambda: next.value < turn.streams):
            ready = self._gather(next, owners)
            with f.loop(0, ready) as i:
                slots.put(i, slot := turn.reports.record(REPORT, owners.item(i)).slot)
                firsts.put(i, self._stream(slot).row)
                counts.put(i, self._stream(slot).frames)
            step(ready, done)
            with f.when((turn.tail > 0) & ((turn.flags & structs.ENDED) > 0)):
                with f.loop(0, ready) as i:
                    self._drain(slots.item(i), firsts.at(i * 8), counts.at(i * 8))
                step(ready, more)
                with f.loop(0, ready) as i:
                    done.put(i, done.item(i) + more.item(i))
            with f.loop(0, ready) as i:
                self._give(turn.reports.record(REPORT, owners.item(i)), done.item(i))

    def _gather(self, next: ir.Variable, owners: Value) -> Value:
        """Take in streams until enough have frames, or end. Lists those, and gives their count."""
        f, turn = self.f, self.turn
        ready, row = f.variable(0), f.variable(0)
        with f.repeat_while(lambda: (next.value < turn.streams) & (ready.value < _TOGETHER)):
            report = turn.reports.record(REPORT, next.value)
            slot, s = report.slot, self._stream(report.slot)
            self._prefetch_after(next.value)
            report.flags = s.ending * structs.ENDED
            turn.flags |= report.flags
            with f.when(self._alive(slot)):
                s.row = row.value + self.front
                self._take(slot, s)
                with f.when(s.frames + s.ending > 0):  # or else the next stream reuses its rows
                    owners.put(ready.value, next.value)
                    ready.value, row.value = ready.value + 1, row.value + self._line_rows(s)
            turn.taken.put(slot, turn.taken.item(slot) + s.bytes)
            next.value += 1
        return ready.value

    def _take(self, slot: Value, s: Fields) -> None:
        """Lay out a stream's history and new samples, and what its frames see beyond them."""
        f, turn, unit = self.f, self.turn, self.unit
        begin = s.first * turn.hop - turn.lead
        samples = turn.line.at((s.row * turn.hop - begin) * unit)  # by their number in the stream
        history, size = self._record(slot).at(turn.own + STREAM.size), turn.history * unit
        new, filter = samples.at(s.seen * unit), s.inward.record(FILTER)
        new.at(size * -1).copy_from(history, size)
        place = ir.Variable(new)
        with f.when(s.inward.differs(0)):
            place.value = resampling.intake(filter, turn.work)
        apart = (turn.channels > 1) & (s.inward.differs(0) | s.channels.equals(1))
        with f.when(apart):
            place.value = self.paired
        decoded = place.value
        self._decode_packets(slot, s, decoded)
        with f.when(s.tapped * s.count > 0):
            self._tap(slot, s, decoded)
        with f.when(s.width.equals(s.channels * 4) | (s.floats > 0)):  # Later stages judge theirs.
            self._check_level(s, decoded)
        with f.when(apart):
            self._take_channels(slot, s, decoded, new)
        with f.when(s.inward.differs(0) & turn.channels.equals(1)):
            made = f.call(POINTER, self.resample, s.inward, slot, turn.work, s.count, s.ending)
            new.copy_from(made, (s.length - s.seen) * 4)
        s.seen = length = s.length
        history.copy_from(samples.at(length * unit - size), size)

        with f.when(s.frames > 0):
            end = begin + (s.frames - 1) * turn.hop + turn.size
            # These count floats, which suits two channels too, since their edges are zero.
            with f.loop(begin * turn.channels, end.min(0) * turn.channels) as p:
                samples.put(p, self._beyond(samples, p, length, f.constant(I64, 0)))
            with f.loop(begin.max(length) * turn.channels, end * turn.channels) as p:
                samples.put(p, self._beyond(samples, p, length, (length - turn.history).max(0)))
            with f.loop(0, s.frames) as frame:
                filled = (length - begin - frame * turn.hop).min(turn.size).max(0)
                turn.filled.put(s.row + frame, filled.convert("sitofp", F32))

    def _take_channels(self, slot: Value, s: Fields, decoded: Value, new: Value) -> None:
        """Put each channel in the line, through its own filter. One that is missing is silent."""
        f, turn, length = self.f, self.turn, s.length - s.seen
        new.clear(length * self.unit)
        with f.loop(0, s.channels) as channel:
            source = ir.Variable(decoded)
            with f.when(s.inward.differs(0)):
                words = channel.equals(0).select(s.inward, s.far)
                intake = resampling.intake(words.record(FILTER), turn.work)
                self._copy_channel(intake, decoded.at(channel * 4), s)
                source.value = f.call(
                    POINTER, self.resample, words, slot, turn.work, s.count, s.ending
                )
            with f.loop(0, length) as i:
                new.put(i * turn.channels + channel, source.value.item(i, F32))

    def _copy_channel(self, target: Value, samples: Value, s: Fields) -> None:
        """Copy the first value of each of a stream's new samples."""
        for mono in self.f.either(s.channels.equals(1)):
            if mono:
                target.copy_from(samples, s.count * 4)
            else:
                with self.f.loop(0, s.count) as i:
                    target.put(i, samples.item(i * s.channels, F32))

    def _check_level(self, s: Fields, samples: Value) -> None:
        f, count, width = self.f, s.count * s.channels, self.f.target.width
        whole = count - count % width
        for first, end, lanes in (0, whole, width), (whole, count, 0):
            found = ir.Variable(f.constant(I32.times(lanes), 0))
            with f.loop(first, end, max(lanes, 1)) as i:
                x = samples.item(i, F32.times(lanes))
                loud = (abs(x) > structs.MAX_LEVEL) & (abs(x) < MAX_INPUT)
                samples.put(i, loud.select(math.nan, x))
                found.value = loud.select(1, found.value)
            s.loud |= (found.value.reduce("or") if lanes else found.value).convert("zext", I64)

    def _tap(self, slot: Value, s: Fields, samples: Value) -> None:
        turn, count = self.turn, s.count
        for fits in self.f.either(count <= s.room):
            if fits:
                self._copy_channel(s.kept, samples, s)
                s.kept, s.room = s.kept.at(count * 4), s.room - count
            else:
                start, end = self.tapped.value, self.tapped.value + count
                self._copy_channel(turn.decoded.at(start * 4), samples, s)
                turn.tapped.record(TAP, turn.taps).fill(slot, start, end)
                turn.taps, self.tapped.value, s.room = turn.taps + 1, end, 0

    def _decode_packets(self, slot: Value, s: Fields, samples: Value) -> None:
        f, width, partial = self.f, s.width, s.place_of("partial")
        at, number = ir.Variable(samples), f.variable(s.head)
        held = f.variable(self.turn.taken.item(slot) % width)

        def decode_values(data: Value, count: Value, size: Value) -> None:
            f.call(None, self.decode, at.value, data, count, size, s.alaw)
            at.value = at.value.at(count * 4)

        def decode(data: Value, count: Value) -> None:
            decode_values(data, count * s.channels, s.channels.equals(1).select(width, width // 2))

        with f.repeat_while(lambda: number.value >= 0):
            packet = self.packets.record(PACKET, number.value)
            data, used = self.audio.at(packet.start), packet.used
            with f.when(packet.kind.equals(structs.FLOATS)):
                decode_values(data, used // 4, f.constant(I64, 4))
            with f.when(packet.kind.equals(structs.ENCODED)):
                missing = ((width - held.value) % width).min(used)  # of a sample that was split
                with f.when(missing > 0):
                    partial.at(held.value).copy_from(data, missing)
                    decode(partial, (held.value + missing) // width)
                rest = (used - missing) % width
                decode(data.at(missing), (used - missing) // width)
                with f.when(rest > 0):
                    partial.copy_from(data.at(used - rest), rest)
                held.value = (held.value + used) % width
            number.value = packet.next

    def _beyond(self, samples: Value, p: Value, length: Value, oldest: Value) -> Value:
        """Give the sample that pads a stream at `p`, which lies outside it.

        Samples before `oldest` count as zero, since the line holds them only for some chunkings.
        """
        f, edge = self.f, self.turn.edge
        value = ir.Variable(f.constant(F32, 0))
        with f.when(edge.differs(structs.ZERO)):
            once = edge.equals(structs.REFLECT).convert("zext", I64)  # the edge is not repeated
            period = (2 * (length - once)).max(1)
            at = (p % period + period) % period
            at = at.min(2 * length - 1 - once - at)
            with f.when((at >= oldest) & (at < length)):
                value.value = samples.item(at, F32)
        return value.value

    def _drain(self, slot: Value, first: Value, count: Value) -> None:
        """Set up the empty frames that push out what look-ahead holds of a stream that ends."""
        f, turn, s = self.f, self.turn, self._stream(slot)
        row = s.row + s.frames
        first.store(row)
        count.store(s.ending * turn.tail)
        with f.when(s.ending > 0):
            self._record(slot).at(turn.drained).store(f.constant(F32, 1))
            length = (turn.tail - 1) * turn.hop + turn.size
            turn.line.at(row * turn.hop * self.unit).clear(length * self.unit)
            turn.filled.at(row * 4).clear(turn.tail * 4)

    def _give(self, report: Fields, done: Value) -> None:
        """Hand out what the network made of a stream's first `done` frames."""
        f, turn, slot = self.f, self.turn, report.slot
        s, size = self._stream(slot), turn.outputs * 4
        made, kept = turn.made.at(s.row * size), f.variable(done)
        with f.when(turn.lookahead + turn.stride > 1):
            kept.value = f.constant(I64, 0)
            with f.loop(0, done) as frame:
                due = s.first + frame - turn.lookahead
                with f.when((due >= 0) & (due % turn.stride).equals(0)):
                    made.at(kept.value * size).copy_from(made.at(frame * size), size)
                    kept.value += 1
        alive = self._alive(slot)
        report.flags |= alive.select(f.constant(I64, 0), structs.FAILED)
        report.rows, turn.flags = kept.value, turn.flags | report.flags
        for scores in f.either(turn.skip < 0):
            if scores:
                self._give_scores(report, s, made)
            else:
                self._give_audio(report, s, made, alive.select(s.ending, 0))
        s.rows += report.rows
        turn.rows += report.rows

    def _give_scores(self, report: Fields, s: Fields, made: Value) -> None:
        f, turn, count, width = self.f, self.turn, report.rows, self.turn.outputs
        turn.results.at(turn.rows * width * 4).copy_from(made, count * width * 4)
        low, high, until = turn.idle.at(report.slot * 24).fields(F64, F64, F64)
        idle = ir.Variable(f.constant(ir.BOOL, 1))
        every = turn.column < 0
        with f.loop(0, every.select(count * width, count)) as i:
            row, at = every.select(i // width, i), every.select(i, i * width + turn.column)
            score = made.item(at, F32).convert("fpext", F64)
            early = (s.rows + row).convert("sitofp", F64) < until
            idle.value &= (score >= low) & (score < high) & early
        with f.when(idle.value.equals(0)):
            active = turn.active.record(ACTIVE, turn.actives)
            active.fill(report.slot, count, s.rows, s.length, turn.rows)
            turn.actives += 1

    def _give_audio(self, report: Fields, s: Fields, made: Value, flush: Value) -> None:
        """Drop what lies outside the stream, and go back to its own rate."""
        f, turn, filter = self.f, self.turn, s.outward.record(FILTER)
        begin, length = s.rows * turn.hop - turn.skip, report.rows * turn.hop
        early = (0 - begin).max(0).min(length)
        audio = ir.Variable(made.at(early * 4))
        count = f.variable((s.length - begin - early).min(length - early).max(0))
        with f.when(s.outward.differs(0)):
            given = count.value
            resampling.intake(filter, turn.work).copy_from(audio.value, given * 4)
            count.value = resampling.will_make(filter, report.slot, given, flush)
            audio.value = f.call(
                POINTER, self.resample, s.outward, report.slot, turn.work, given, flush
            )
        report.samples = count.value.min(turn.taken.item(report.slot) // s.width - s.given)
        turn.results.at(turn.samples * 4).copy_from(audio.value, report.samples * 4)
        s.given += report.samples
        turn.samples += report.samples
