"""The native driver. It keeps the lanes full of streams, and runs the calls of a step on them."""

from collections.abc import Iterator
from contextlib import contextmanager

from voxloom.engine.codegen import abi as field
from voxloom.engine.codegen import python
from voxloom.engine.codegen.ir import I8, I32, I64, POINTER, Fields, Function, Value, Variable
from voxloom.engine.codegen.target import Target
from voxloom.engine.structs import Struct

# `calls` are the lists for one stream, a few and many, and `groups` is that for a frame group or
# null. A list begins with its length in bytes. A group finds room to save a state at `spare`.
# A stream that has taken `early` steps, by the count at `clock`, goes round `period` `phases`.
PROGRAM = Struct(
    "run* calls* break_even room overflow stride crowd state_size stateless groups* spare "
    "phases* period early clock"
)
# Stream i feeds `counts[i]` rows from `firsts[i]` to `slots[i]`, and `done[i]` of them are good.
JOB = Struct("ports* slots* firsts* counts* done* streams")
PORT = Struct("address* pitch")  # of the slots' records, then each input and each output
CALL = Struct("kernel* arguments* takes_all")
_SORTED = 256  # streams that are sorted by phase at a time
_BEFORE_PORTS = 6  # arguments of the entry


def functions(target: Target, phased: bool) -> list[Function]:
    step, run, entry = (Function(name, target, 3) for name in ("step", "run", "entry"))
    _step(step)
    _entry(entry, run)
    if not phased:
        _Run(run, step, groups=True)
        return [step, run, entry]
    alike = Function("alike", target, 3)
    _Run(alike, step, groups=False)
    _run_phases(run, alike)
    return [step, alike, run, entry]


def _entry(f: Function, run: Function) -> None:
    """A Python function of the arrays that `Program` passes. It says whether a row was lost."""
    _, given, number = f.parameters
    arrays = given.fields(*[POINTER] * _BEFORE_PORTS)
    program, scratch, *streams = map(python.data_of, arrays)
    count = number.convert("ptrtoint", I64) - _BEFORE_PORTS
    ports = f.emit(POINTER, f"alloca i8, {count * PORT.size}")
    with f.loop(0, count) as i:
        array = given.at((i + _BEFORE_PORTS) * 8).load(POINTER)
        ports.record(PORT, i).fill(python.data_of(array), python.stride_of(array))
    job = f.record(JOB, ports, *streams, python.length_of(arrays[2]))
    with python.unlocked(f), denormals_flushed(f):
        failures = f.call(I64, run, program, scratch, job)
    f.result = python.boolean(failures)


def _step(f: Function) -> None:
    """One frame for each stream of a batch."""
    words, scratch, batch = f.parameters
    program, lanes, count = words.record(PROGRAM), f.target.lanes, batch.at(field.COUNT).load(I64)
    across = (count >= program.break_even) & (count <= lanes)  # or else the streams lie apart
    with f.loop(count, across.select(count.like(lanes), count)) as lane:
        for table in map(batch.at, (field.ROWS, field.SLOTS)):
            table.put(lane, table.item(count - 1))
    calls = program.calls.item(across.select(2, (count - 1).min(1)), POINTER)
    _make(calls, scratch, batch, across.select(1, count), program.stride)


def _make(calls: Value, scratch: Value, batch: Value, apart: Value, stride: Value) -> None:
    f = calls.function
    batch.at(field.BAD).store(f.constant(I32.times(field.MOST_LANES), 0))
    with f.records(calls.at(8), calls.load(I64), CALL.size) as call:
        kernel, arguments, takes_all = call.record(CALL)
        with f.loop(0, (takes_all > 0).select(1, apart)) as stream:
            batch.at(field.LANE).store(stream)
            f.call(None, kernel, scratch.at(stream * stride), arguments, batch)


def _record(job: Fields, slot: Value) -> Value:
    """A slot's state, whose first byte says whether it has failed."""
    records, pitch = job.ports.record(PORT)
    return records.at(slot * pitch)


def _new_batch(job: Fields) -> Value:
    batch = job.ports.function.stack(I8.times(field.SIZE))
    batch.at(field.PORTS).store(job.ports)
    return batch


def _run_groups(
    program: Fields, scratch: Value, job: Fields, slot: Value, first: Value, end: Value
) -> Value:
    """Fill the lanes with one stream's frames while it has enough. Returns its next row.

    A group that fails is undone, and the stream goes on frame by frame to find where.
    """
    f, batch, row, last = scratch.function, _new_batch(job), Variable(first), Variable(end)
    frames, one = program.period * f.target.lanes, first.like(1)
    record, saved = _record(job, slot), scratch.at(program.spare)
    batch.at(field.COUNT).store(one)
    batch.at(field.SLOTS).store(slot)
    with f.repeat_while(lambda: row.value + frames <= last.value):
        batch.at(field.ROWS).store(row.value)
        saved.copy_from(record, program.state_size)
        _make(program.groups, scratch, batch, one, one)
        for failed in f.either(batch.at(field.BAD).load(I32).differs(0)):
            if failed:
                record.copy_from(saved, program.state_size)
                last.value = row.value
            else:
                row.value += frames
    return row.value


def _run_phases(f: Function, alike: Function) -> None:
    """A job whose streams may be in any phase. Returns how many failed.

    Each phase in turn takes a step with the streams that are in it. They then join those in the
    next, so streams that have many rows are soon all together.
    """
    words, scratch, whole = f.parameters
    program, job, failures = words.record(PROGRAM), whole.record(JOB), f.variable(0)
    slots, firsts, counts, done, owners = (f.stack(I64.times(_SORTED)) for _ in range(5))
    period, early = program.period, program.early

    def left(i: Value) -> Value:
        failed = _record(job, job.slots.item(i)).load(I8).differs(0)
        return failed.select(0, job.counts.item(i) - job.done.item(i))

    def turn(phase: Value, low: Value, high: Value) -> None:
        """Phase -1 stands for the early steps."""
        found, going = f.variable(0), f.variable(0)
        with f.loop(low, high) as i:
            going.value += left(i).min(1)
        few = program.groups.differs(0) & (going.value < program.crowd) & phase.equals(0)
        with f.loop(low, high) as i:
            slot, first = job.slots.item(i), job.firsts.item(i)
            steps = _record(job, slot).at(program.clock).load(I32).convert("sext", I64)
            own = (steps < early).select(-1, steps % period)
            with f.when(own.equals(phase) & few):
                row = first + job.done.item(i)
                job.done.put(
                    i, _run_groups(program, scratch, job, slot, row, row + left(i)) - first
                )
            with f.when(own.equals(phase) & (left(i) > 0)):
                run = (phase < 0).select(early - steps, (period > 1).select(1, left(i)))
                values = slot, first + job.done.item(i), run.min(left(i)), i
                for table, value in zip((slots, firsts, counts, owners), values, strict=True):
                    table.put(found.value, value)
                found.value += 1
        part = f.record(JOB, job.ports, slots, firsts, counts, done, found.value)
        graph = (phase < 0).select(words, program.phases.item(phase.max(0), POINTER))
        f.call(I64, alike, graph, scratch, part)
        with f.loop(0, found.value) as n:
            job.done.put(owners.item(n), job.done.item(owners.item(n)) + done.item(n))

    def any_left(low: Value, high: Value) -> Value:
        most = f.variable(0)
        with f.loop(low, high) as i:
            most.value = most.value.max(left(i))
        return most.value > 0

    with f.loop(0, job.streams, _SORTED) as low:
        high = job.streams.min(low + _SORTED)
        job.done.at(low * 8).clear((high - low) * 8)
        with f.repeat_while(lambda: any_left(low, high)), f.loop(-1, period) as phase:
            turn(phase, low, high)
        with f.loop(low, high) as i:
            failures.value += _record(job, job.slots.item(i)).load(I8).convert("zext", I64)
    f.result = failures.value


class _Run:
    """A whole job. A stream keeps its lane until it ends or fails. Returns how many failed."""

    def __init__(self, f: Function, step: Function, groups: bool) -> None:
        self.f = f
        words, self.scratch, job = f.parameters
        self.program, self.job = words.record(PROGRAM), job.record(JOB)
        self.batch = _new_batch(self.job)
        self.rows, self.slots = self.batch.at(field.ROWS), self.batch.at(field.SLOTS)
        self.ends, self.owners = (f.stack(I64.times(field.MOST_LANES)) for _ in range(2))
        self.active, self.next, self.taken, self.failures = (f.variable(0) for _ in range(4))

        with f.repeat_while(self._refill):
            if groups:
                few = self.active.value < self.program.crowd
                with f.when(self.program.groups.differs(0) & few):
                    self._run_groups()
            with f.when(self.active.value > 0):
                self.batch.at(field.COUNT).store(self.active.value)
                f.call(None, step, words, self.scratch, self.batch)
                self._advance()
        f.result = self.failures.value

    def _refill(self) -> Value:
        """Give free lanes to waiting streams. With no memories, each row is a stream of its own."""
        f, job, stateless = self.f, self.job, self.program.stateless > 0
        most = self.program.overflow + self.program.room
        all_fit = self.active.value + job.streams - self.next.value <= most
        room = all_fit.select(most, self.program.room)
        with f.repeat_while(lambda: (self.active.value < room) & (self.next.value < job.streams)):
            i, taken, lane = self.next.value, self.taken.value, self.active.value
            slot, row = job.slots.item(i), job.firsts.item(i) + taken
            failed = _record(job, slot).load(I8).differs(0)
            left = failed.select(0, job.counts.item(i) - taken)
            with f.when(taken.equals(0)):
                job.done.put(i, left)
                self.failures.value += failed.convert("zext", I64)
            with f.when(left > 0):
                self._place(lane, slot, row, row + stateless.select(1, left), i)
                self.active.value += 1
            more = stateless & (left > 1)
            self.taken.value, self.next.value = more.select(taken + 1, 0), more.select(i, i + 1)
        return self.active.value > 0

    def _place(self, lane: Value, *stream: Value) -> None:
        for table, x in zip((self.slots, self.rows, self.ends, self.owners), stream, strict=True):
            table.put(lane, x)

    def _advance(self) -> None:
        """Move each stream to its next row, or out of its lane."""
        f, job, kept = self.f, self.job, self.f.variable(0)
        with f.loop(0, self.active.value) as lane:
            slot, row = self.slots.item(lane), self.rows.item(lane)
            end, i = self.ends.item(lane), self.owners.item(lane)
            bad = self.batch.at(field.BAD).item(lane, I32)
            with f.when(bad.differs(0)):
                _record(job, slot).store(f.constant(I8, 1))
                job.done.put(i, job.done.item(i).min(row - job.firsts.item(i)))
                self.failures.value += 1
            with f.when(bad.equals(0) & (row + 1 < end)):
                self._place(kept.value, slot, row + 1, end, i)
                kept.value += 1
        self.active.value = kept.value

    def _run_groups(self) -> None:
        """Too few streams are left to fill the lanes."""
        f, kept = self.f, self.f.variable(0)
        with f.loop(0, self.active.value) as lane:
            slot, end = self.slots.item(lane), self.ends.item(lane)
            row = _run_groups(self.program, self.scratch, self.job, slot, self.rows.item(lane), end)
            with f.when(row < end):
                self._place(kept.value, slot, row, end, self.owners.item(lane))
                kept.value += 1
        self.active.value = kept.value


@contextmanager
def denormals_flushed(f: Function) -> Iterator[None]:
    """Round to nearest and treat denormals as zero; then give the caller's flags back."""
    if f.target.architecture == "x86_64":
        saved, ours = f.stack(I32), f.stack(I32)
        f.call(None, "llvm.x86.sse.stmxcsr", saved)
        ours.store(f.constant(I32, 0x9FC0))  # FTZ, DAZ, and all exceptions masked
        f.call(None, "llvm.x86.sse.ldmxcsr", ours)
        yield
        f.call(None, "llvm.x86.sse.ldmxcsr", saved)
    else:
        control = f.call(I64, "llvm.aarch64.get.fpcr")
        f.call(None, "llvm.aarch64.set.fpcr", f.constant(I64, 1 << 24))  # FZ
        yield
        f.call(None, "llvm.aarch64.set.fpcr", control)
