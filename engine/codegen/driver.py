"""The native driver keeps the lanes full of streams, and makes the kernel calls of their steps."""

from collections.abc import Iterator
from contextlib import contextmanager

from voxloom.engine.codegen import abi, python
from voxloom.engine.codegen.abi import BATCH, PORT
from voxloom.engine.codegen.ir import I8, I32, I64, POINTER, Function, Value, Variable
from voxloom.engine.codegen.target import Target
from voxloom.engine.structs import Struct

# A call list is its size, followed by runs of calls. Separate streams take a run together
# if it is batched, and otherwise in turn. A `RUN` is followed by its calls, and a `CALL` by its
# arguments. Their sizes are in bytes, and include those.
RUN, CALL = Struct("size batched"), Struct("size kernel*")
PROGRAM = Struct(
    "run* "  # the function that runs a job
    "calls* "  # the call lists for one stream, a few and many
    "break_even capacity overflow stride groups_below "  # see `StepCosts` and `LoweredStep`
    "state_size "
    "row_by_row "  # each row takes a lane of its own, as there is no state or the rows form chains
    "groups* backup "  # a frame group's call list or null, and where in scratch it saves the state
    "group_lanes group_phase "  # see `GroupShape`
    "chain* "  # a program for a lone stream that has a few rows, or null
    "phases* period early clock"  # see `Schedule`; a record counts its steps at the offset `clock`
)
# Stream i feeds `counts[i]` rows from `firsts[i]` to `slots[i]`, and `done[i]` of them are good.
JOB = Struct("ports* slots* firsts* counts* done* streams")
_SORTED = 256  # streams that are sorted by phase at a time
_BEFORE_PORTS = 6  # The entry takes the program, scratch, slots, firsts, counts and done first.
_EARLY = -1  # stands for the phase of a stream that is still in its `Schedule.early` steps


def functions(target: Target, phased: bool) -> list[Function]:
    """Write the driver. All models share it, and only a `phased` one sorts streams by phase."""
    step, run, entry = (Function(name, target, 3) for name in ("step", "run", "entry"))
    _step(step)
    _entry(entry, run)
    if not phased:
        _LaneLoop(run).write(step, groups=True)
        return [step, run, entry]
    run_phase = Function("run_phase", target, 3)
    _LaneLoop(run_phase).write(step, groups=False)
    _PhaseLoop(run).write(run_phase)
    return [step, run_phase, run, entry]


def _entry(f: Function, run: Function) -> None:
    """Write the built-in that `Program.execute` calls. It says whether any stream has failed."""
    _, given, number = f.parameters
    arrays = given.fields(*[POINTER] * _BEFORE_PORTS)
    program, scratch, *streams = map(python.data_of, arrays)
    count = number.convert("ptrtoint", I64) - _BEFORE_PORTS
    ports = f.emit(POINTER, f"alloca i8, {count * PORT.size}")
    with f.loop(0, count) as i:
        array = given.item(i + _BEFORE_PORTS, POINTER)
        ports.record(PORT, i).fill(python.data_of(array), python.stride_of(array))
    job = f.record(JOB, ports, *streams, python.length_of(arrays[2]))
    with python.unlocked(f), denormals_flushed(f):
        failures = f.call(I64, run, program, scratch, job)
    f.result = python.boolean(failures)


def _step(f: Function) -> None:
    """Give each stream of a batch one frame, in the kernel variant that suits their number."""
    words, scratch, batch = f.parameters
    program, lanes, count = words.record(PROGRAM), f.target.lanes, batch.record(BATCH).count
    interleaved = (count >= program.break_even) & (count <= lanes)
    with f.loop(count, interleaved.select(count.like(lanes), count)) as lane:
        for table in map(batch.at, (abi.ROWS, abi.SLOTS)):
            table.put(lane, table.item(count - 1))
    variant = interleaved.select(2, (count - 1).min(1))  # `Variant.MANY`, or else `ONE` or `FEW`
    calls = program.calls.item(variant, POINTER)
    _make_calls(calls, scratch, batch, interleaved.select(1, count), program.stride)


def _make_calls(calls: Value, scratch: Value, batch: Value, separate: Value, stride: Value) -> None:
    f, fields = calls.function, batch.record(BATCH)
    batch.at(abi.BAD).store(f.constant(I32.times(abi.MAX_STREAMS), 0))
    with _each_sized(calls, 8) as run:
        turns = (run.record(RUN).batched > 0).select(1, separate)
        fields.streams = (turns > 1).select(1, fields.count)
        with f.loop(0, turns) as stream:
            fields.stream, own = stream, scratch.at(stream * stride)
            with _each_sized(run, RUN.size) as call:
                f.call(None, call.record(CALL).kernel, own, call.at(CALL.size), batch)


@contextmanager
def _each_sized(whole: Value, header: int) -> Iterator[Value]:
    """Loop over the parts that follow a header. The whole and each part begin with their size."""
    size, offset = whole.load(I64), whole.function.variable(header)
    with whole.function.repeat_while(lambda: offset.value < size):
        part = whole.at(offset.value)
        offset.value += part.load(I64)
        yield part


class _JobLoop:
    """Each subclass writes a function that runs a job, and returns how many streams failed."""

    def __init__(self, f: Function) -> None:
        self.f = f
        self.words, self.scratch, job = f.parameters
        self.program, self.job = self.words.record(PROGRAM), job.record(JOB)

    def record(self, slot: Value) -> Value:
        """Give the address of a slot's record, whose first byte says whether it has failed."""
        records, pitch = self.job.ports.record(PORT, abi.RECORDS)
        return records.at(slot * pitch)

    def new_batch(self) -> Value:
        ports, batch = self.job.ports, self.f.stack(I8.times(abi.BATCH_SIZE))
        batch.record(BATCH).ports = ports
        return batch

    def run_groups(self, slot: Value, first: Value, end: Value) -> Value:
        """Fill the lanes with one stream's frames while it has enough, and give its next row.

        A group that fails is undone, and the stream goes on frame by frame to find where.
        """
        f, program, batch = self.f, self.program, self.new_batch()
        row, last = Variable(first), Variable(end)
        frames, one = program.period * program.group_lanes, first.like(1)
        record, backup = self.record(slot), self.scratch.at(program.backup)
        batch.record(BATCH).count = 1
        batch.at(abi.SLOTS).store(slot)
        with f.repeat_while(lambda: row.value + frames <= last.value):
            batch.at(abi.ROWS).store(row.value)
            backup.copy_from(record, program.state_size)
            _make_calls(program.groups, self.scratch, batch, one, one)
            for failed in f.either(batch.at(abi.BAD).load(I32).differs(0)):
                if failed:
                    record.copy_from(backup, program.state_size)
                    last.value = row.value
                else:
                    row.value += frames
        return row.value


class _PhaseLoop(_JobLoop):
    """This loop runs a job whose streams may be in any phase of a stride.

    Each phase in turn takes a step with the streams that are in it. They then join those in the
    next, so streams that have many rows are soon all together.
    """

    def write(self, run_phase: Function) -> None:
        f, job, failures = self.f, self.job, self.f.variable(0)
        self.tables = [f.stack(I64.times(_SORTED)) for _ in range(5)]
        period = self.period = self.program.period
        self.early = self.program.early
        with f.loop(0, job.streams, _SORTED) as low:
            high = job.streams.min(low + _SORTED)
            job.done.at(low * 8).clear((high - low) * 8)
            with f.repeat_while(lambda: self._any_left(low, high)), f.loop(_EARLY, period) as phase:
                self._visit(run_phase, phase, low, high)
            with f.loop(low, high) as i:
                failures.value += self.record(job.slots.item(i)).load(I8).convert("zext", I64)
        f.result = failures.value

    def _rows_left(self, i: Value) -> Value:
        failed = self.record(self.job.slots.item(i)).load(I8).differs(0)
        return failed.select(0, self.job.counts.item(i) - self.job.done.item(i))

    def _any_left(self, low: Value, high: Value) -> Value:
        most = self.f.variable(0)
        with self.f.loop(low, high) as i:
            most.value = most.value.max(self._rows_left(i))
        return most.value > 0

    def _visit(self, run_phase: Function, phase: Value, low: Value, high: Value) -> None:
        """Make a job of those streams from `low` up to `high` that are in a phase, and run it."""
        f, program, job, left = self.f, self.program, self.job, self._rows_left
        slots, firsts, counts, done, owners = self.tables
        found, active = f.variable(0), f.variable(0)
        with f.loop(low, high) as i:
            active.value += left(i).min(1)
        few = program.groups.differs(0) & (active.value < program.groups_below)
        few &= phase.equals(program.group_phase)
        with f.loop(low, high) as i:
            slot, first = job.slots.item(i), job.firsts.item(i)
            steps = self.record(slot).at(program.clock).load(I32).convert("sext", I64)
            in_phase = (steps < self.early).select(_EARLY, steps % self.period).equals(phase)
            with f.when(in_phase & few):
                row = first + job.done.item(i)
                job.done.put(i, self.run_groups(slot, row, row + left(i)) - first)
            with f.when(in_phase & (left(i) > 0)):
                stay = (phase < 0).select(self.early - steps, (self.period > 1).select(1, left(i)))
                values = slot, first + job.done.item(i), stay.min(left(i)), i
                for table, value in zip((slots, firsts, counts, owners), values, strict=True):
                    table.put(found.value, value)
                found.value += 1
        part = f.record(JOB, job.ports, slots, firsts, counts, done, found.value)
        graph = (phase < 0).select(self.words, program.phases.item(phase.max(0), POINTER))
        f.call(I64, run_phase, graph, self.scratch, part)
        with f.loop(0, found.value) as n:
            job.done.put(owners.item(n), job.done.item(owners.item(n)) + done.item(n))


class _LaneLoop(_JobLoop):
    """This loop runs a job in one graph. A stream keeps its lane until it ends or fails."""

    def write(self, step: Function, groups: bool) -> None:
        f, self.batch = self.f, self.new_batch()
        if groups:
            self._choose_chain()
        self.rows, self.slots = self.batch.at(abi.ROWS), self.batch.at(abi.SLOTS)
        self.ends, self.owners = (f.stack(I64.times(abi.MAX_STREAMS)) for _ in range(2))
        # `next` is the first stream that waits for a lane, and `taken` of its rows have had one.
        self.active, self.next, self.taken, self.failures = (f.variable(0) for _ in range(4))
        with f.repeat_while(self._refill):
            if groups:
                few = self.active.value < self.program.groups_below
                with f.when(self.program.groups.differs(0) & few):
                    self._run_each_in_groups()
            with f.when(self.active.value > 0):
                self.batch.record(BATCH).count = self.active.value
                f.call(None, step, self.words, self.scratch, self.batch)
                self._advance()
        f.result = self.failures.value

    def _choose_chain(self) -> None:
        """Let a lone stream's rows share a batch, unless there are enough for a frame group."""
        f, program, words = self.f, self.program, Variable(self.words)
        with f.when(program.chain.differs(0) & self.job.streams.equals(1)):
            rows = self.job.counts.item(0)
            with f.when((rows > 1) & (program.groups.equals(0) | (rows < program.group_lanes))):
                words.value = program.chain
        self.words = words.value
        self.program = self.words.record(PROGRAM)

    def _refill(self) -> Value:
        """Give free lanes to waiting streams, or to their rows."""
        f, job, row_by_row = self.f, self.job, self.program.row_by_row > 0
        most = self.program.overflow + self.program.capacity
        all_fit = self.active.value + job.streams - self.next.value <= most
        room = all_fit.select(most, self.program.capacity)
        with f.repeat_while(lambda: (self.active.value < room) & (self.next.value < job.streams)):
            i, taken, lane = self.next.value, self.taken.value, self.active.value
            slot, row = job.slots.item(i), job.firsts.item(i) + taken
            failed = self.record(slot).load(I8).differs(0)
            left = failed.select(0, job.counts.item(i) - taken)
            with f.when(taken.equals(0)):
                job.done.put(i, left)
                self.failures.value += failed.convert("zext", I64)
            with f.when(left > 0):
                self._place(lane, slot, row, row + row_by_row.select(1, left), i)
                self.active.value += 1
            more = row_by_row & (left > 1)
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
            bad = self.batch.at(abi.BAD).item(lane, I32)
            with f.when(bad.differs(0)):
                self.record(slot).store(f.constant(I8, 1))
                job.done.put(i, job.done.item(i).min(row - job.firsts.item(i)))
                self.failures.value += 1
            with f.when(bad.equals(0) & (row + 1 < end)):
                self._place(kept.value, slot, row + 1, end, i)
                kept.value += 1
        self.active.value = kept.value

    def _run_each_in_groups(self) -> None:
        """Run each stream in frame groups, and keep those that still have rows in their lanes."""
        f, kept = self.f, self.f.variable(0)
        with f.loop(0, self.active.value) as lane:
            slot, end = self.slots.item(lane), self.ends.item(lane)
            row = self.run_groups(slot, self.rows.item(lane), end)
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
