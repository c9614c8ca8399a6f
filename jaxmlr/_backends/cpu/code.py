"""Writing LLVM IR as Python: `for i in code.range(...)` emits a loop, and operators emit arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from llvmlite import ir

BYTE, INT32, INT, POINTER = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.PointerType()
FLOAT64 = np.dtype(np.float64)


class Value:
    """A 64-bit integer, an address, or a vector of floats. A number beside one takes its type."""

    def __init__(self, code: Code, raw: ir.Value) -> None:
        self.code, self.raw = code, raw

    def like(self, other: Value | float | None) -> ir.Value:
        if isinstance(other, Value):
            return other.raw
        if other is None:
            return self.raw.type(None)
        return self.raw.type([float(other)] * self.raw.type.count if self.is_vector else other)

    @property
    def is_vector(self) -> bool:
        return isinstance(self.raw.type, ir.VectorType)

    def _emit(self, name: str, other: Value | float) -> Value:
        return Value(self.code, getattr(self.code.builder, "f" * self.is_vector + name)(self.raw, self.like(other)))

    def __add__(self, other: Value | float) -> Value:
        if self.raw.type == POINTER:
            return Value(self.code, self.code.builder.gep(self.raw, [self.code.index(other).raw], source_etype=BYTE))
        return self._emit("add", other)

    def __sub__(self, other: Value | float) -> Value:
        return self._emit("sub", other)

    def __mul__(self, other: Value | float) -> Value:
        return self._emit("mul", other)

    def __truediv__(self, other: Value) -> Value:
        return self._emit("div", other)

    def __floordiv__(self, other: Index) -> Value:
        return self._emit("sdiv", other)

    def __mod__(self, other: Index) -> Value:
        return self._emit("srem", other)

    def __neg__(self) -> Value:
        return Value(self.code, self.code.builder.fneg(self.raw))

    def compare(self, relation: str, other: Value | float | None) -> Value:
        emit = self.code.builder.fcmp_ordered if self.is_vector else self.code.builder.icmp_signed
        return Value(self.code, emit(relation, self.raw, self.like(other)))

    def where(self, condition: Value, otherwise: Value | float) -> Value:
        return Value(self.code, self.code.builder.select(condition.raw, self.raw, self.like(otherwise)))

    def at_most(self, limit: Value | float) -> Value:
        return self.where(self.compare("<", limit), limit)

    def spread(self, lanes: int) -> Value:
        """The first lane, in each of this many."""
        return Value(self.code, self.code.builder.shuffle_vector(self.raw, self.raw, ir.VectorType(INT32, lanes)(None)))

    def lane(self, index: Value) -> Value:
        """That lane alone, as a vector."""
        builder = self.code.builder
        return Value(
            self.code,
            builder.bitcast(builder.extract_element(self.raw, index.raw), ir.VectorType(self.raw.type.element, 1)),
        )

    def math(self, name: str, *others: Value) -> Value:
        """One of LLVM's functions of vectors, such as sqrt or fma."""
        kind = self.raw.type
        return self.code.call(f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}", kind, self, *others)

    def load(self, kind: ir.Type) -> Value:
        return Value(self.code, self.code.builder.load(self.raw, typ=kind, align=1))

    def store(self, value: Value) -> None:
        self.code.builder.store(value.raw, self.raw, align=1)

    def word(self, index: Index, kind: ir.Type = INT) -> Value:
        """An entry of the table of 64-bit words at this address."""
        return (self + index * 8).load(kind)

    def store_words(self, *words: Index) -> None:
        for index, word in enumerate(words):
            (self + 8 * index).store(self.code.index(word))

    def add_atomically(self, index: int, amount: int) -> Value:
        """Add to a word that other threads change too, and give what it was."""
        return Value(self.code, self.code.builder.atomic_rmw("add", (self + 8 * index).raw, INT(amount), "seq_cst"))

    def call(self, argument: Value) -> Value:
        """Call the function from an address to an address that lies here."""
        builder = self.code.builder
        function = builder.inttoptr(builder.ptrtoint(self.raw, INT), self.code.function.type)
        return Value(self.code, builder.call(function, [argument.raw]))

    def prefetch(self) -> None:
        """Start to bring this address into the second cache. It need not be a valid one."""
        self.code.call("llvm.prefetch.p0", ir.VoidType(), self, *(Value(self.code, INT32(k)) for k in (0, 2, 1)))


Index = Value | int


class Variable:
    """A value that a loop may change. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self.code, self.slot = initial.code, initial.code.entry.alloca(initial.raw.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self.code, self.code.builder.load(self.slot))

    @value.setter
    def value(self, new: Value) -> None:
        self.code.builder.store(new.raw, self.slot)


class Code:
    """A function from one address to null, as both a thread and an XLA handler are. It ends with its `with` block."""

    def __init__(self, module: ir.Module, name: str) -> None:
        self.function = ir.Function(module, ir.FunctionType(POINTER, [POINTER]), name)
        self.entry, self.builder = (ir.IRBuilder(self.function.append_basic_block()) for _ in range(2))
        self.argument = Value(self, self.function.args[0])

    def __enter__(self) -> Code:
        return self

    def __exit__(self, *_: object) -> None:
        self.builder.ret(POINTER(None))
        self.entry.branch(self.function.blocks[1])

    def index(self, value: Value | float) -> Value:
        return value if isinstance(value, Value) else Value(self, INT(value))

    def full(self, lanes: int, value: float, dtype: np.dtype = FLOAT64) -> Value:
        return Value(self, ir.VectorType(_element_type(dtype), lanes)([float(value)] * lanes))

    def as_long_as(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, done = (self.function.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().raw, body, done)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(done)

    def range(self, first: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
        index = Variable(self.index(first))
        for _ in self.as_long_as(lambda: index.value.compare("<", stop)):
            yield (current := index.value)
            index.value = current + step

    def vectors(self, length: int, lanes: int) -> Iterator[tuple[Index, int]]:
        """The start and the lanes of each vector that covers `length` exactly."""
        whole = length - length % lanes
        starts = self.range(0, whole, lanes) if whole > 4 * lanes else range(0, whole, lanes)
        yield from ((at, lanes) for at in starts)
        if length > whole:
            yield whole, length - whole

    def cases(self, value: Value, options: Sequence[int]) -> Iterator[int]:
        """Emit the body for each option, to run when `value` is that."""
        for option in options:
            with self.when(value.compare("==", option)):
                yield option

    def when(self, condition: Value) -> AbstractContextManager[object]:
        return self.builder.if_then(condition.raw)

    def words(self, count: Index) -> Value:
        """The address of this many 64-bit words on the stack."""
        return self.address_of(self.builder.alloca(INT, self.index(count).raw))

    def address_of(self, thing: ir.Value) -> Value:
        """A plain address, which llvmlite's own pointers are not: they remember what they point to."""
        return Value(self, self.builder.inttoptr(self.builder.ptrtoint(thing, INT), POINTER))

    def call(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        module, raw = self.function.module, [argument.raw for argument in arguments]
        if name not in module.globals:
            ir.Function(module, ir.FunctionType(result, [argument.type for argument in raw]), name)
        return Value(self, self.builder.call(module.globals[name], raw))


class Matrix(NamedTuple):
    """Numbers in memory, at any alignment.

    Attributes:
        stride: the bytes from one line to the next.
        step: the bytes from one entry of a line to the next; None if they are adjacent.
        working: the type in which they are read.
    """

    start: Value
    stride: Index
    dtype: np.dtype = FLOAT64
    step: Value | None = None
    working: np.dtype = FLOAT64

    def address(self, line: Index, column: Index) -> Value:
        code = self.start.code
        return self.start + code.index(line) * self.stride + code.index(column) * (self.step or self.dtype.itemsize)

    def corner(self, line: Index, column: Index) -> Matrix:
        """The part that starts here."""
        return self._replace(start=self.address(line, column))

    def load(self, line: Index, column: Index, lanes: int) -> Value:
        code, element = self.start.code, _element_type(self.dtype)
        if self.step is None:
            raw = self.address(line, column).load(ir.VectorType(element, lanes)).raw
        else:
            raw = ir.VectorType(element, lanes)(None)
            for lane in range(lanes):
                raw = code.builder.insert_element(raw, self.address(line, column + lane).load(element).raw, INT32(lane))
        return Value(code, _as_floats(code.builder, raw, self.dtype, self.working))

    def store(self, line: Index, column: Index, vector: Value) -> None:
        self.address(line, column).store(vector)

    def add(self, line: Index, column: Index, vector: Value) -> None:
        address = self.address(line, column)
        vector = Value(vector.code, _resized(vector.code.builder, vector.raw, self.dtype))
        address.store(address.load(vector.raw.type) + vector)

    def copy_line(self, line: Index, source: Matrix, length: int, lanes: int) -> None:
        for column, width in self.start.code.vectors(length, lanes):
            self.store(line, column, source.load(line, column, width))


def _element_type(dtype: np.dtype) -> ir.Type:
    floats = {"float16": ir.HalfType(), "float32": ir.FloatType(), "float64": ir.DoubleType()}
    return floats.get(dtype.name, ir.IntType(8 * dtype.itemsize))


def _as_floats(builder: ir.IRBuilder, raw: ir.Value, dtype: np.dtype, working: np.dtype) -> ir.Value:
    def vector_of(element: ir.Type) -> ir.Type:
        return ir.VectorType(element, raw.type.count)

    if dtype == jnp.bfloat16:  # the upper half of a float32
        bits = builder.shl(builder.zext(raw, vector_of(INT32)), vector_of(INT32)([16] * raw.type.count))
        raw = builder.bitcast(bits, vector_of(ir.FloatType()))
    elif dtype.kind != "f":
        return (builder.sitofp if dtype.kind == "i" else builder.uitofp)(raw, vector_of(_element_type(working)))
    return _resized(builder, raw, working)


def _resized(builder: ir.IRBuilder, floats: ir.Value, dtype: np.dtype) -> ir.Value:
    convert = builder.fptrunc if floats.type.element == ir.DoubleType() else builder.fpext
    return convert(floats, ir.VectorType(_element_type(dtype), floats.type.count))
