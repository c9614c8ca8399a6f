"""What a kernel is given, and what it must provide."""

import abc
from typing import NamedTuple

from jaxmlr._backends.cpu.code import Code, Matrix, Value
from jaxmlr._backends.cpu.processor import Processor


class Operand(NamedTuple):
    """Where one problem's part of an array starts, and the bytes to its next sample and to its next column."""

    start: Value
    per_sample: Value
    per_column: Value


class Share(NamedTuple):
    """One thread's share of one problem: the samples from `first` to `stop`."""

    code: Code
    operands: list[Operand]
    first: Value
    stop: Value


class Kernel(abc.ABC):
    """The work on one problem. Its `repr` must tell it from every kernel that has other code."""

    @property
    @abc.abstractmethod
    def processor(self) -> Processor: ...

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]:
        """That of its float64 result."""

    @property
    @abc.abstractmethod
    def scratch(self) -> int:
        """The words that a thread needs. They are zero before its first share."""

    @property
    def spare(self) -> int:
        """The words that follow those, and start as anything."""
        return 0

    @abc.abstractmethod
    def emit(self, share: Share, result: Value, scratch: Value) -> None:
        """Fill in a result that starts as zeros."""

    def join(self, result: Value, part: Value, scratch: Value) -> None:
        """Take in the result of another share of the same problem."""
        add_into(result, part, self.shape[0] * self.shape[1], self.processor.lanes)

    def finish(self, result: Value) -> None:  # noqa: B027
        """Whatever is left once all the shares are joined."""


def clear(start: Value, length: int, lanes: int) -> None:
    for at, width in start.code.vectors(length, lanes):
        Matrix(start, 0).store(0, at, start.code.full(width, 0))


def add_into(total: Value, part: Value, length: int, lanes: int) -> None:
    for at, width in total.code.vectors(length, lanes):
        Matrix(total, 0).add(0, at, Matrix(part, 0).load(0, at, width))
