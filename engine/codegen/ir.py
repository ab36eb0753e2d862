"""This thin layer over LLVM IR lets a kernel read like its equations.

Operators on a `Value` append instructions. No instruction has fast-math flags, so LLVM may
neither reorder nor contract arithmetic.
"""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, TypeAlias

from voxloom.engine.codegen.target import Target
from voxloom.engine.structs import Struct

_BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "float": 32, "double": 64, "ptr": 64}


class Type(NamedTuple):
    scalar: str
    lanes: int = 0  # 0: not a vector

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.scalar}>" if self.lanes else self.scalar

    def times(self, lanes: int) -> Type:
        return Type(self.scalar, lanes)

    @property
    def size(self) -> int:
        return _BITS[self.scalar] // 8 * max(self.lanes, 1)

    @property
    def suffix(self) -> str:
        """Spell the type as the names of intrinsics do."""
        scalar = {"float": "f32", "double": "f64", "ptr": "p0"}.get(self.scalar, self.scalar)
        return f"v{self.lanes}{scalar}" if self.lanes else scalar


BOOL, I8, I16, I32, I64, F32, F64, POINTER = map(Type, _BITS)
TYPES = {"float32": F32, "int32": I32}

Operand: TypeAlias = "Value | float"


def _operator(
    on_floats: str, on_integers: str, swapped: bool = False
) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        a, b = (self.like(other), self) if swapped else (self, self.like(other))
        op = on_floats if self.type.scalar in ("float", "double") else on_integers
        result = BOOL.times(self.type.lanes) if "cmp" in op else self.type
        return self.function.emit(result, f"{op} {a}, {b.name}")

    return method


@dataclass(eq=False, slots=True)  # not frozen, which would slow every start
class Value:
    function: Function
    type: Type
    name: str

    __add__ = __radd__ = _operator("fadd", "add")
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", swapped=True)
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __truediv__, __rtruediv__ = _operator("fdiv", ""), _operator("fdiv", "", swapped=True)
    __floordiv__, __mod__ = _operator("", "sdiv"), _operator("", "srem")
    __and__, __or__, __xor__ = _operator("", "and"), _operator("", "or"), _operator("", "xor")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "ashr")
    __lt__, __le__ = _operator("fcmp olt", "icmp slt"), _operator("fcmp ole", "icmp sle")
    __gt__, __ge__ = _operator("fcmp ogt", "icmp sgt"), _operator("fcmp oge", "icmp sge")
    equals, differs = _operator("fcmp oeq", "icmp eq"), _operator("fcmp une", "icmp ne")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __neg__(self) -> Value:
        return self.function.emit(self.type, f"fneg {self}")

    def __abs__(self) -> Value:
        return self.intrinsic("fabs")

    def like(self, other: Operand) -> Value:
        """Make a number a constant of this value's type. A value is left as it is."""
        return other if isinstance(other, Value) else self.function.constant(self.type, other)

    def intrinsic(self, name: str, *others: Value) -> Value:
        return self.function.call(self.type, f"llvm.{name}.{self.type.suffix}", self, *others)

    def multiply_add(self, factor: Operand, addend: Operand) -> Value:
        """Give `self * factor + addend`. A CPU that has FMA rounds it once, in every kernel."""
        if self.function.target.fused_multiply_add:
            return self.intrinsic("fma", self.like(factor), self.like(addend))
        return self * factor + addend

    def rotated(self, left: int) -> Value:
        return self.intrinsic("fshl", self, self.like(left))

    def select(self, yes: Operand, no: Operand) -> Value:
        """Choose by this truth value. If both choices are numbers, they are taken as floats."""
        typed = [x for x in (yes, no) if isinstance(x, Value)]
        kind = typed[0] if typed else self.function.constant(F32.times(self.type.lanes), 0)
        return self.function.emit(kind.type, f"select {self}, {kind.like(yes)}, {kind.like(no)}")

    def min(self, other: Operand) -> Value:
        return (self < other).select(self, other)

    def max(self, other: Operand) -> Value:
        return (self > other).select(self, other)

    def convert(self, instruction: str, to: Type) -> Value:
        """Convert the whole value to a vector type, or each of its lanes to a scalar type."""
        result = to.times(to.lanes or self.type.lanes)
        return self.function.emit(result, f"{instruction} {self} to {result}")

    def bits_as(self, to: Type) -> Value:
        return self.convert("bitcast", to)

    def splat(self, lanes: int) -> Value:
        one = self.type.times(1)
        vector = self.function.emit(one, f"insertelement {one} undef, {self}, i32 0")
        return vector.shuffle(vector, [0] * lanes)

    def shuffle(self, other: Value, lanes: Sequence[int]) -> Value:
        mask = self.function.vector(I32, lanes)
        result = self.type.times(len(lanes))
        return self.function.emit(result, f"shufflevector {self}, {other}, {mask}")

    def items(self) -> list[Value]:
        """Extract the value of each lane."""
        kind, lanes = self.type.times(0), range(self.type.lanes)
        return [self.function.emit(kind, f"extractelement {self}, i32 {lane}") for lane in lanes]

    def reduce(self, op: str) -> Value:
        name = f"llvm.vector.reduce.{op}.{self.type.suffix}"
        return self.function.call(Type(self.type.scalar), name, self)

    # The other methods are for pointers. Loading through a vector of them is a gather.

    def at(self, offset: Value | int) -> Value:
        """Add `offset` bytes to this address."""
        index = offset if isinstance(offset, Value) else self.function.constant(I64, offset)
        result = POINTER.times(max(self.type.lanes, index.type.lanes))
        return self.function.emit(result, f"getelementptr i8, {self}, {index}")

    def load(self, kind: Type) -> Value:
        f = self.function
        if not self.type.lanes:
            return f.emit(kind, f"load {kind}, {self}, align 1")
        alignment, mask = f.constant(I32, 4), f.constant(BOOL.times(self.type.lanes), 1)
        name = f"llvm.masked.gather.{kind.suffix}.{self.type.suffix}"
        return f.call(kind, name, self, alignment, mask, f.constant(kind, 0))

    def item(self, index: Value | int, kind: Type = I64) -> Value:
        """Load an item of the array at this address, or a vector of items from `index` on."""
        return self.at(index * kind.times(0).size).load(kind)

    def put(self, index: Value | int, value: Value) -> None:
        self.at(index * value.type.times(0).size).store(value)

    def record(self, struct: Struct, index: Value | int = 0) -> Fields:
        """View the record at this address, or one of a table of them."""
        return Fields(struct, self.at(index * struct.size))

    def copy_from(self, source: Value, size: Value) -> None:
        """Copy `size` bytes to this address. They may overlap the source."""
        f = self.function
        f.call(None, "llvm.memmove.p0.p0.i64", self, source, size, f.constant(BOOL, 0))

    def clear(self, size: Value) -> None:
        f = self.function
        f.call(None, "llvm.memset.p0.i64", self, f.constant(I8, 0), size, f.constant(BOOL, 0))

    def pick(self, offsets: Value, kind: Type) -> Value:
        """Gather a vector from this address plus each of the int32 at `offsets`.

        Loading them one by one takes half as long as a gather instruction, on many x86 CPUs.
        """
        places = offsets.fields(*[I32] * kind.lanes)
        return self.function.joined([self.at(place).load(kind.times(0)) for place in places])

    def store(self, value: Value) -> None:
        self.function.line(f"store {value}, {self}, align 1")

    def spread(self, vector: Value, pitch: int) -> None:
        """Store the items of a vector `pitch` bytes apart."""
        whole = pitch == vector.type.times(0).size
        for i, value in enumerate([vector] if whole else vector.items()):
            self.at(pitch * i).store(value)

    def prefetch(self, cache: int = 1) -> None:
        """Start reading this address into the L1 or L2 cache. It need not be a valid one."""
        options = (self.function.constant(I32, n) for n in (0, 4 - cache, 1))
        self.function.call(None, "llvm.prefetch.p0", self, *options)

    def fields(self, *kinds: Type) -> list[Value]:
        """Load consecutive values of these types from this address."""
        offsets = accumulate((kind.size for kind in kinds), initial=0)
        return [self.at(offset).load(kind) for kind, offset in zip(kinds, offsets, strict=False)]


class Variable:
    """A variable holds a value that changes in a loop. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._type = initial.type
        self._place = initial.function.stack(initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._place.load(self._type)

    @value.setter
    def value(self, new: Value) -> None:
        self._place.store(new)


class Fields:
    """This views a record in memory: reading an attribute loads a field, and setting one stores."""

    _struct: Struct
    _start: Value

    def __init__(self, struct: Struct, start: Value) -> None:
        vars(self).update(_struct=struct, _start=start)

    def place_of(self, name: str) -> Value:
        return self._start.at(8 * self._struct.names.index(name))

    def __getattr__(self, name: str) -> Value:
        return self.place_of(name).load(POINTER if name in self._struct.addresses else I64)

    def __setattr__(self, name: str, value: Operand) -> None:
        self.place_of(name).store(self._start.function.constant(I64, 0).like(value))

    def __iter__(self) -> Iterator[Value]:
        return (getattr(self, name) for name in self._struct.names)

    def fill(self, *values: Operand) -> None:
        for name, value in zip(self._struct.names, values, strict=True):
            setattr(self, name, value)


class Function:
    """A function takes the types given, or a number of pointers. It returns `result`, if set."""

    def __init__(self, name: str, target: Target, parameters: Sequence[Type] | int) -> None:
        self.name, self.target = name, target
        kinds = [POINTER] * parameters if isinstance(parameters, int) else parameters
        self.parameters = [Value(self, kind, f"%p{i}") for i, kind in enumerate(kinds)]
        self.declarations: set[str] = set()
        self.result: Value | None = None
        self._prologue: list[str] = []
        self._lines: list[str] = []

    def __str__(self) -> str:
        returns, parameters = self.result.type if self.result else "void", map(str, self.parameters)
        head = f"define {returns} @{self.name}({', '.join(parameters)}) nounwind {{"
        return "\n".join([head, *self._prologue, *self._lines, f"ret {self.result or 'void'}", "}"])

    def line(self, text: str) -> None:
        self._lines.append(text)

    def emit(self, kind: Type, instruction: str) -> Value:
        name = f"%v{len(self._lines)}"
        self.line(f"{name} = {instruction}")
        return Value(self, kind, name)

    def constant(self, kind: Type, number: float) -> Value:
        if kind.lanes:
            items = ", ".join([f"{kind.scalar} {_literal(kind, number)}"] * kind.lanes)
            return Value(self, kind, f"<{items}>")
        return Value(self, kind, _literal(kind, number))

    def vector(self, kind: Type, numbers: Sequence[float]) -> Value:
        items = ", ".join(f"{kind.scalar} {_literal(kind, number)}" for number in numbers)
        return Value(self, kind.times(len(numbers)), f"<{items}>")

    def joined(self, items: Sequence[Value]) -> Value:
        vector = self.constant(items[0].type.times(len(items)), 0)
        for lane, item in enumerate(items):
            vector = self.emit(vector.type, f"insertelement {vector}, {item}, i32 {lane}")
        return vector

    def table(self, kind: Type, numbers: Sequence[float]) -> Value:
        """Put constants in the module, and give their address."""
        vector = self.vector(kind, numbers)
        name = "@table." + hashlib.sha256(str(vector).encode()).hexdigest()[:16]
        self.declarations.add(f"{name} = private constant {vector}, align 64")
        return Value(self, POINTER, name)

    def stack(self, kind: Type) -> Value:
        name = f"%s{len(self._prologue)}"
        self._prologue.append(f"{name} = alloca {kind}")
        return Value(self, POINTER, name)

    def record(self, struct: Struct, *values: Value) -> Value:
        """Put a record on the stack, and give its address."""
        address = self.stack(I64.times(len(values)))
        address.record(struct).fill(*values)
        return address

    def variable(self, initial: Value | int) -> Variable:
        return Variable(self.constant(I64, 0).like(initial))

    def call(self, result: Type | None, callee: str | Value | Function, *arguments: Value) -> Value:
        """Call an outside function by its name, or else an address or a function of the module."""
        returns = result or "void"
        if isinstance(callee, str):
            kinds = ", ".join(str(argument.type) for argument in arguments)
            self.declarations.add(f"declare {returns} @{callee}({kinds})")
            name = f"@{callee}"
        else:
            name = f"@{callee.name}" if isinstance(callee, Function) else callee.name
        instruction = f"call {returns} {name}({', '.join(map(str, arguments))})"
        if result:
            return self.emit(result, instruction)
        self.line(instruction)
        return self.constant(I32, 0)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        label = f"b{len(self._lines)}"
        self.line(f"br {condition}, label %{label}.then, label %{label}.end\n{label}.then:")
        yield
        self.line(f"br label %{label}.end\n{label}.end:")

    def either(self, condition: Value) -> Iterator[bool]:
        """Let a `for` loop emit both sides of a branch: it is given true, and then false."""
        label = f"b{len(self._lines)}"
        self.line(f"br {condition}, label %{label}.True, label %{label}.False")
        for case in True, False:
            self.line(f"{label}.{case}:")
            yield case
            self.line(f"br label %{label}.end")
        self.line(f"{label}.end:")

    @contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        label = f"b{len(self._lines)}.test"
        self.line(f"br label %{label}\n{label}:")
        with self.when(condition()):
            yield
            self.line(f"br label %{label}\n{label}.unreached:")

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        """Emit `for i in range(start, stop, step)`, with an int64 counter."""
        counter = self.variable(start)
        with self.repeat_while(lambda: counter.value < stop):
            i = counter.value
            yield i
            counter.value = i + step

    @contextmanager
    def records(self, table: Value, length: Value, size: Value | int) -> Iterator[Value]:
        """Loop over the addresses of the records of `size` bytes in a table of `length` bytes."""
        with self.loop(0, length, size) as offset:
            yield table.at(offset)


def module(functions: Sequence[Function]) -> str:
    declarations = sorted({line for function in functions for line in function.declarations})
    return "\n".join([*declarations, *map(str, functions)])


def _literal(kind: Type, number: float) -> str:
    if kind.scalar not in ("float", "double"):
        return "null" if kind.scalar == "ptr" else str(int(number))
    if kind.scalar == "float":
        (number,) = struct.unpack("f", struct.pack("f", number))
    return "0x" + struct.pack(">d", number).hex()  # LLVM spells a float as the equal double
