"""This emits a polyphase filter, which resamples one stream at a time.

Each output is one sum over its taps in order, whether it is made alone or in a vector beside its
neighbours, so its bits do not depend on how the audio was cut.
"""

from voxloom.engine.codegen import python
from voxloom.engine.codegen.driver import denormals_flushed
from voxloom.engine.codegen.ir import F32, F64, I32, I64, POINTER, Fields, Function, Value, Variable
from voxloom.engine.codegen.target import Target
from voxloom.engine.graph.limits import MAX_INPUT
from voxloom.engine.structs import FILTER, GROUP

_VECTOR = F32.times(GROUP)
_AT_ONCE = 4  # groups, so that no sum waits for its own last addition


def made(filter: Fields, seen: Value) -> Value:
    """Count the outputs that a stream's first `seen` inputs complete."""
    return ((seen - filter.taps // 2).max(0) * filter.up + filter.down - 1) // filter.down


def will_make(filter: Fields, slot: Value, count: Value, flush: Value) -> Value:
    seen = filter.seen.item(slot)
    return made(filter, seen + count + flush * (filter.taps // 2)) - made(filter, seen)


def intake(filter: Fields, work: Value) -> Value:
    """Give the address in the work area at which new samples must be put."""
    return work.at((_margin(filter) + filter.taps - 1) * 4)


def work_size(filter: Fields, count: Value, outputs: Value) -> Value:
    return 2 * _margin(filter) + 2 * filter.taps + count + outputs + 3 * GROUP


def _margin(filter: Fields) -> Value:
    """Say how far a group may read outside the stream's samples, for outputs that it drops."""
    return GROUP * filter.down // filter.up + GROUP


def function(target: Target) -> Function:
    """Write the function that filters the `count` samples at `intake`, and returns its outputs."""
    f = Function("resample", target, [POINTER, I64, POINTER, I64, I64])
    words, slot, work, count, flush = f.parameters
    filter = words.record(FILTER)
    kept, margin, held = filter.taps - 1, _margin(filter), filter.taps // 2
    recent, seen = filter.recent.at(slot * kept * 4), filter.seen.item(slot)
    line, length = work.at(margin * 4), kept + count + flush * held
    work.clear(margin * 4)
    line.copy_from(recent, kept * 4)
    line.at((kept + count) * 4).clear((flush * held + margin) * 4)
    clean = _mark_bad_samples(f, line, length)
    recent.copy_from(line.at((length - kept) * 4), kept * 4)
    filter.seen.put(slot, seen + length - kept)

    first, end = made(filter, seen), made(filter, seen + length - kept)
    f.result = line.at((length + margin + GROUP) * 4)
    # Output k lies at `outputs[k]`, and weighs the inputs from `inputs[k * down // up]` on.
    inputs, outputs = line.at((kept - seen - held + 1) * 4), f.result.at(first * -4)
    with f.when(first < end):
        for in_groups in f.either(clean & (filter.groups > 0)):
            (_in_groups if in_groups else _one_by_one)(f, filter, inputs, outputs, first, end)
    return f


def entry(resample: Function) -> Function:
    """Write a built-in for slot 0. Its arrays are a `FILTER`, samples, outputs, work and flush."""
    f = Function("filter", resample.target, 3)
    arrays = f.parameters[1].fields(*[POINTER] * 5)
    words, samples, outputs, work, flush = map(python.data_of, arrays)
    count, length = map(python.length_of, arrays[1:3])
    with python.unlocked(f), denormals_flushed(f):
        intake(words.record(FILTER), work).copy_from(samples, count * 4)
        made = f.call(POINTER, resample, words, f.constant(I64, 0), work, count, flush.load(I64))
        outputs.copy_from(made, length * 4)
    f.result = python.boolean(length)
    return f


def _mark_bad_samples(f: Function, line: Value, length: Value) -> Value:
    """Make NaN of what the engine would refuse, to fail its stream. Say whether all is well."""
    bad = Variable(f.constant(I32.times(GROUP), 0))
    with f.loop(0, length, GROUP) as i:
        x = line.item(i, _VECTOR)
        good = abs(x) < MAX_INPUT
        line.put(i, good.select(x, float("nan")))
        bad.value = good.select(bad.value, 1)
    return bad.value.reduce("or").equals(0)


def _in_groups(
    f: Function, filter: Fields, inputs: Value, outputs: Value, first: Value, end: Value
) -> None:
    """Filter a vector of outputs at a time. Weights are padded with 0, so a NaN would spread."""
    groups, size, span = filter.groups, filter.outputs, filter.span
    lowest, last = (k // size * groups + k % size // GROUP for k in (first, end - 1))
    with f.loop(lowest, last + 1, _AT_ONCE) as number:
        jobs = []
        for i in range(_AT_ONCE):
            own = (number + i).min(last)
            block, group = own // groups, own % groups
            x = inputs.at((block * filter.hop + filter.starts.item(group)) * 4)
            weights = filter.bands.at(group * span * _VECTOR.size)
            total = Variable(f.constant(_VECTOR, 0))
            jobs.append((x, weights, block * size + group * GROUP, total))
        with f.loop(0, span) as tap:
            for x, weights, _, total in jobs:
                weight = weights.item(tap * GROUP, _VECTOR)
                total.value = x.item(tap, F32).splat(GROUP).multiply_add(weight, total.value)
        for _, _, at, total in jobs:
            outputs.put(at, total.value + 0)  # a zero weight could flip a zero's sign


def _one_by_one(
    f: Function, filter: Fields, inputs: Value, outputs: Value, first: Value, end: Value
) -> None:
    """Filter one output at a time. A phase that lies between two filters interpolates them."""
    up, taps = filter.up, filter.taps
    with f.loop(first, end) as k:
        x, place = inputs.at(k * filter.down // up * 4), k * filter.down % up * filter.phases
        below = filter.rows.at(place // up * taps * 4)
        part = (place % up).convert("sitofp", F64) / up.convert("sitofp", F64)
        part, total = part.convert("fptrunc", F32), Variable(f.constant(F32, 0))
        with f.loop(0, taps) as tap:
            low, high = below.item(tap, F32), below.item(tap + taps, F32)
            total.value = x.item(tap, F32).multiply_add(low + (high - low) * part, total.value)
        outputs.put(k, total.value + 0)
