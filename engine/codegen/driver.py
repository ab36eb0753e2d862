"""The one native entry point. It cuts a job into batches, and runs the calls of a step on each."""

from collections.abc import Iterator
from contextlib import contextmanager

from voxloom.engine.codegen import batch as field
from voxloom.engine.codegen import python
from voxloom.engine.codegen.ir import I8, I32, I64, POINTER, Function, Value, Variable

_BEFORE_PORTS = 7  # arguments
CALL_WORDS = 3


def drive(f: Function) -> None:
    """A Python function of the arrays that `Program` passes. It says whether a row was lost."""
    _, given, _ = f.parameters
    arrays = given.fields(*[POINTER] * _BEFORE_PORTS)
    program, scratch, lost, slots, rows, cuts, failed = map(python.data_of, arrays)
    step_count, _, cut_count = map(python.length_of, arrays[3:6])
    break_even, overflow, stride = program.fields(I64, I64, I64)
    steps = program.at(24)  # the calls for one stream, a few and many: an address and a length each
    batch = f.stack(I8.times(field.SIZE))
    batch.at(field.PORTS).store(given.at(8 * _BEFORE_PORTS))
    failures = Variable(f.constant(I64, 0))
    lanes = f.target.lanes

    def step(first: Value, count: Value) -> None:
        across = (count >= break_even) & (count <= lanes)  # or else the streams lie apart
        batch.at(field.COUNT).store(count)
        with f.loop(0, across.select(count.like(lanes), count)) as lane:
            i = first + lane.min(count - 1)
            batch.at(lane * 8 + field.ROWS).store(rows.at(i * 8).load(I64))
            batch.at(lane * 8 + field.SLOTS).store(slots.at(i * 8).load(I64))
        batch.at(field.BAD).store(f.constant(I32.times(field.MOST_LANES), 0))
        calls, length = steps.at(across.select(2, (count - 1).min(1)) * 16).fields(POINTER, I64)
        with f.records(calls, length, CALL_WORDS * 8) as call:
            kernel, arguments, takes_all = call.fields(POINTER, POINTER, I64)
            with f.loop(0, (across | (takes_all > 0)).select(1, count)) as stream:
                batch.at(field.LANE).store(stream)
                f.call(None, kernel, scratch.at(stream * stride), arguments, batch)
        with f.loop(0, count) as lane:
            flag = failed.at(batch.at(lane * 8 + field.SLOTS).load(I64))
            bad = batch.at(lane * 4 + field.BAD).load(I32).convert("trunc", I8) | flag.load(I8)
            flag.store(bad)
            lost.at(batch.at(lane * 8 + field.ROWS).load(I64)).store(bad)
            failures.value += bad.convert("zext", I64)

    done = Variable(f.constant(I64, 0))
    with python.unlocked(f), _denormals_flushed(f), f.loop(0, cut_count + 1) as number:
        end = Variable(step_count)
        with f.when(number < cut_count):
            end.value = cuts.at(number * 8).load(I64)
        with f.repeat_while(lambda: done.value < end.value):
            left = end.value - done.value
            count = (left <= overflow + lanes).select(left, lanes)
            step(done.value, count)
            done.value += count
    f.result = python.boolean(failures.value)


@contextmanager
def _denormals_flushed(f: Function) -> Iterator[None]:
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
