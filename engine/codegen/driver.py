"""The one native entry point. It cuts a job into batches, and runs the calls of a step on each."""

from collections.abc import Iterator
from contextlib import contextmanager

from voxloom.engine.codegen import batch as field
from voxloom.engine.codegen.ir import I8, I32, I64, POINTER, Function, Value, Variable

JOB_WORDS = 7  # before the ports


def drive(f: Function) -> None:
    """Takes two arrays of int64, as `program.Program` fills them, and counts the rows lost."""
    program, job = f.parameters
    worth_a_batch, one, one_length, many, many_length = program.fields(I64, *[POINTER, I64] * 2)
    round_count, *arrays = job.fields(I64, *[POINTER] * (JOB_WORDS - 1))
    scratch, lost, slots, rows, rounds, failed = map(field.data_of, arrays)
    batch = f.stack(I8.times(field.SIZE))
    batch.at(field.PORTS).store(job.at(8 * JOB_WORDS))
    failures = Variable(f.constant(I64, 0))

    def step(first: Value, count: Value, lanes: int, calls: Value, length: Value) -> None:
        batch.at(field.COUNT).store(count)
        with f.loop(0, lanes) as lane:
            i = first + lane.min(count - 1)
            batch.at(lane * 8 + field.ROWS).store(rows.at(i * 8).load(I64))
            batch.at(lane * 8 + field.SLOTS).store(slots.at(i * 8).load(I64))
        batch.at(field.BAD).store(f.constant(I32.times(lanes), 0))
        with f.records(calls, length, 16) as call:
            kernel, arguments = call.fields(POINTER, POINTER)
            f.call(None, kernel, scratch, arguments, batch)
        with f.loop(0, count) as lane:
            flag = failed.at(batch.at(lane * 8 + field.SLOTS).load(I64))
            bad = batch.at(lane * 4 + field.BAD).load(I32).convert("trunc", I8) | flag.load(I8)
            flag.store(bad)
            lost.at(batch.at(lane * 8 + field.ROWS).load(I64)).store(bad)
            failures.value += bad.convert("zext", I64)

    done = Variable(f.constant(I64, 0))
    with _denormals_flushed(f), f.records(rounds, round_count * 8, 8) as round_end:
        end = round_end.load(I64)
        with f.repeat_while(lambda: end - done.value >= worth_a_batch):
            count = (end - done.value).min(f.target.lanes)
            step(done.value, count, f.target.lanes, many, many_length)
            done.value += count
        with f.loop(done.value, end) as i:
            step(i, f.constant(I64, 1), 1, one, one_length)
        done.value = end
    f.result = failures.value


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
