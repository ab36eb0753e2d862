"""The native driver. It keeps the lanes full of streams, and runs the calls of a step on them."""

from collections.abc import Iterator
from contextlib import contextmanager

from voxloom.engine.codegen import batch as field
from voxloom.engine.codegen import python
from voxloom.engine.codegen.ir import I8, I32, I64, POINTER, Function, Value, Variable
from voxloom.engine.codegen.target import Target
from voxloom.engine.runtime.structs import Struct

# `calls` are those for one stream, a few and many: an address and a length in bytes each.
# `groups` is the program for frame groups, or null. It finds room to save a state at `spare`.
PROGRAM = Struct("run* calls* break_even overflow stride crowd state_size stateless groups* spare")
# Stream i feeds `counts[i]` rows from `firsts[i]` to `slots[i]`, and `done[i]` of them are good.
JOB = Struct("ports* slots* firsts* counts* done* streams")
PORT = Struct("address* pitch")  # of the slots' records, then each input and each output
CALL = Struct("kernel* arguments* takes_all")
_BEFORE_PORTS = 6  # arguments of the entry


def functions(target: Target) -> list[Function]:
    step, run, entry = (Function(name, target, 3) for name in ("step", "run", "entry"))
    _step(step)
    _Run(run, step)
    _entry(entry, run)
    return [step, run, entry]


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
    batch.at(field.BAD).store(f.constant(I32.times(field.MOST_LANES), 0))
    calls, length = program.calls.at(across.select(2, (count - 1).min(1)) * 16).fields(POINTER, I64)
    stride = program.stride
    with f.loop(0, length, CALL.size) as offset:
        kernel, arguments, takes_all = calls.at(offset).record(CALL)
        with f.loop(0, (across | (takes_all > 0)).select(1, count)) as stream:
            batch.at(field.LANE).store(stream)
            f.call(None, kernel, scratch.at(stream * stride), arguments, batch)


class _Run:
    """A whole job. A stream keeps its lane until it ends or fails. Returns how many failed."""

    def __init__(self, f: Function, step: Function) -> None:
        self.f, self.step = f, step
        words, self.scratch, job = f.parameters
        self.program, self.job = words.record(PROGRAM), job.record(JOB)
        self.batch = self._new_batch()
        self.rows, self.slots = self.batch.at(field.ROWS), self.batch.at(field.SLOTS)
        self.ends, self.owners = (f.stack(I64.times(field.MOST_LANES)) for _ in range(2))
        self.active, self.next, self.taken, self.failures = (f.variable(0) for _ in range(4))

        with f.repeat_while(self._refill):
            with f.when(self.program.groups.differs(0) & (self.active.value < self.program.crowd)):
                self._run_groups()
            with f.when(self.active.value > 0):
                self.batch.at(field.COUNT).store(self.active.value)
                f.call(None, step, words, self.scratch, self.batch)
                self._advance()
        f.result = self.failures.value

    def _new_batch(self) -> Value:
        batch = self.f.stack(I8.times(field.SIZE))
        batch.at(field.PORTS).store(self.job.ports)
        return batch

    def _record(self, slot: Value) -> Value:
        """A slot's state, whose first byte says whether it has failed."""
        records, pitch = self.job.ports.record(PORT)
        return records.at(slot * pitch)

    def _refill(self) -> Value:
        """Give free lanes to waiting streams. With no memories, each row is a stream of its own."""
        f, job, stateless = self.f, self.job, self.program.stateless > 0
        most = self.program.overflow + f.target.lanes
        all_fit = self.active.value + job.streams - self.next.value <= most
        room = all_fit.select(most, f.target.lanes)
        with f.repeat_while(lambda: (self.active.value < room) & (self.next.value < job.streams)):
            i, taken, lane = self.next.value, self.taken.value, self.active.value
            slot, row = job.slots.item(i), job.firsts.item(i) + taken
            failed = self._record(slot).load(I8).differs(0)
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
                self._record(slot).store(f.constant(I8, 1))
                job.done.put(i, job.done.item(i).min(row - job.firsts.item(i)))
                self.failures.value += 1
            with f.when(bad.equals(0) & (row + 1 < end)):
                self._place(kept.value, slot, row + 1, end, i)
                kept.value += 1
        self.active.value = kept.value

    def _run_groups(self) -> None:
        """Too few streams are left to fill the lanes, so fill them with one stream's frames.

        A group that fails is undone, and the stream goes on frame by frame to find where.
        """
        f, program, frames, batch = self.f, self.program, self.f.target.lanes, self._new_batch()
        batch.at(field.COUNT).store(f.constant(I64, 1))
        saved, size = self.scratch.at(program.spare), program.state_size
        kept = f.variable(0)
        with f.loop(0, self.active.value) as lane:
            slot, row = self.slots.item(lane), Variable(self.rows.item(lane))
            end = Variable(self.ends.item(lane))
            with f.repeat_while(lambda: row.value + frames <= end.value):
                batch.at(field.SLOTS).store(slot)
                batch.at(field.ROWS).store(row.value)
                saved.copy_from(self._record(slot), size)
                f.call(None, self.step, program.groups, self.scratch, batch)
                for failed in f.either(batch.at(field.BAD).load(I32).differs(0)):
                    if failed:
                        self._record(slot).copy_from(saved, size)
                        end.value = row.value
                    else:
                        row.value += frames
            with f.when(row.value < (last := self.ends.item(lane))):
                self._place(kept.value, slot, row.value, last, self.owners.item(lane))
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
