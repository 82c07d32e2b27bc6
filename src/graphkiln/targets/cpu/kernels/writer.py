"""What every kernel is written with.

A kernel is `kernel(context, frame, table, first, last, scratch)`, and does its units of work from `first`
up to `last`. It holds no address and no symbolic size: each is an argument that the table locates in the
frame. So two layers that differ only in these share their code.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphkiln.ir import Dim, DType, Node, Origin, Symbol, dims
from graphkiln.ir.graph import where
from graphkiln.runtime.abi import MAX_THREADS
from graphkiln.runtime.artifact import Message
from graphkiln.schedule.expressions import Buffer, Load
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.steps import Kernel, Routine
from graphkiln.targets.cpu.emit import Function, Int, Pointer, Unit, Val, Variable
from graphkiln.targets.cpu.emit.conversions import memory_type
from graphkiln.targets.cpu.isa.machine import CACHE_LINE, Machine
from graphkiln.targets.cpu.native.memory import fail

ARGUMENT_WORDS = 3  # in a table, an argument is two words of the frame and a constant, to be summed
THREADS = Symbol("threads", 1, MAX_THREADS)  # kernels may split their work by it, if no result changes

Argument = tuple[Buffer | None, Dim]  # a buffer's address, if any, plus a number


class Work(NamedTuple):
    """What a kernel tells the driver about itself."""

    units: Dim
    cycles: Dim  # of one unit, roughly; it decides how many threads are worth waking
    operations: Dim = 0  # of the whole kernel, for profiles

    def unless_empty(self, length: Dim) -> Work:
        """No units if each has `length` 0: an empty tensor may have more rows than can ever be counted."""
        return self._replace(units=self.units * dims.minimum(length, 1))


@dataclass(frozen=True)
class Target:
    """What lowerings find as `scheduler.target`."""

    machine: Machine
    winograd: bool
    is_fast: bool = False  # `precision="fast"`
    unrounded: Container[Node] = ()  # products that keep float32 even so


class CpuRoutine(Routine):
    def write(self, k: Writer, kernel: Kernel) -> Work:
        raise NotImplementedError


def table_argument(frame: Pointer, table: Pointer, index: int) -> Val:
    entry = table + index * ARGUMENT_WORDS
    return frame[entry[0]] + frame[entry[1]] + entry[2]


def is_multiple(dim: Dim, factor: int) -> bool:
    return dims.exact_quotient(dim, factor) is not None


class Writer(Function):
    def __init__(self, unit: Unit, number_message: Callable[[Message], int]) -> None:
        super().__init__(unit)
        self.context, self.frame, self.table = (self.pointer_parameter() for _ in range(3))
        self.first, self.last = self.integer_parameter(), self.integer_parameter()
        self.scratch_base = self.pointer_parameter(DType.UINT8)
        self.arguments: list[Argument] = []
        self.scratch_bytes = 0
        self._loaded: dict[Argument, Val] = {}
        self._number_message = number_message

    def opaque(self, dim: Dim) -> Val:
        """A size as an argument even if it is constant, where the code would be no better for knowing it."""
        return self._argument(None, dim)

    def size(self, dim: Dim) -> Int:
        return dim if isinstance(dim, int) else self._shared_argument(None, dim)

    def holds(self, truth: Dim) -> Val | bool:
        """A condition on sizes, for `either`."""
        return bool(truth) if isinstance(truth, int) else self._shared_argument(None, truth).ne(0)

    def start_of(self, source: Formula | Load) -> Pointer:
        """The address of the first element of a stored tensor."""
        load = source.load if isinstance(source, Formula) else source
        address = self._shared_argument(load.buffer, load.offset * load.dtype.itemsize)
        return self.pointer(address, memory_type(load.dtype))

    def offset(self, strides: Sequence[Dim], position: Sequence[Int]) -> Int:
        """`position` may leave out trailing axes."""
        total: Int = 0
        for stride, index in zip(strides, position, strict=False):
            if stride != 0 and not (isinstance(index, int) and index == 0):
                total = total + index * self.size(stride)
        return total

    def address(self, stored: Formula, position: Sequence[Int]) -> Pointer:
        return self.start_of(stored) + self.offset(stored.strides, position)

    def scratch(self, count: int, dtype: DType) -> Pointer:
        """Memory that belongs to the thread, and stays in its cache."""
        start = self.scratch_bytes
        self.scratch_bytes += -(-count * dtype.itemsize // CACHE_LINE) * CACHE_LINE
        return (self.scratch_base + start).of(dtype)

    def fail_if(self, condition: Val, origin: Origin, template: str, *details: Int) -> None:
        with self.if_(condition, rare=True):
            self.fail(origin, template, *details)

    def fail(self, origin: Origin, template: str, *details: Int) -> None:
        status = self._number_message(Message(where(origin), template, False))
        fail(self, self.context, self.opaque(status), *details)

    def unravel(self, index: Int, shape: Sequence[Dim]) -> list[Int]:
        """The position of an element, from its number in row-major order."""
        position: list[Int] = []
        for axis in reversed(range(len(shape))):
            if shape[axis] == 1:
                position.append(0)
            elif all(size == 1 for size in shape[:axis]):
                position.append(index)
            else:
                position.append(index % self.size(shape[axis]))
                index = index // self.size(shape[axis])
        return position[::-1]

    def positions(self, shape: Sequence[Dim]) -> Iterator[list[Int]]:
        """Nested loops over all of `shape`."""
        if not shape:
            yield []
            return
        for index in self.range(self.size(shape[0])):
            for inner in self.positions(shape[1:]):
                yield [index, *inner]

    def runs(self, shape: Sequence[Dim]) -> Iterator[tuple[list[Int], Val, Val]]:
        """With a unit for each element of `shape`: this call's units, as stretches of the last axis."""
        if all(size == 1 for size in shape[:-1]):
            yield [0] * (len(shape) - 1), self.first, self.last
            return
        # Counting on like an odometer spares each run its divisions, which would dwarf a short one.
        *places, start = (self.variable(at) for at in self.unravel(self.first, shape))
        left = self.variable(self.last - self.first)
        with self.while_(lambda: left.value > 0):
            begin = self.number(0) if shape[-1] == 1 else start.value
            end = (begin + left.value).at_most(self.size(shape[-1]))
            left.value, start.value = left.value - (end - begin), 0
            yield [0 if size == 1 else at.value for at, size in zip(places, shape, strict=False)], begin, end
            self._count_on([(at, size) for at, size in zip(places, shape, strict=False) if size != 1])

    def _count_on(self, digits: Sequence[tuple[Variable, Dim]]) -> None:
        *higher, (digit, size) = digits
        digit.value += 1
        if higher:
            with self.if_(digit.value.eq(self.size(size))):
                digit.value = 0
                self._count_on(higher)

    def units(self, shape: Sequence[Dim]) -> Iterator[list[Int]]:
        """With a unit for each element of `shape`: the positions of this call's units."""
        moving = max((axis for axis, size in enumerate(shape) if size != 1), default=None)
        if moving is None:
            yield [0] * len(shape)
            return
        for outer, begin, end in self.runs(shape[: moving + 1]):
            for index in self.range(begin, end):
                yield [*outer, index, *[0] * (len(shape) - moving - 1)]

    def _shared_argument(self, buffer: Buffer | None, number: Dim) -> Val:
        if (buffer, number) not in self._loaded:
            self._loaded[buffer, number] = self._argument(buffer, number)
        return self._loaded[buffer, number]

    def _argument(self, buffer: Buffer | None, number: Dim) -> Val:
        self.arguments.append((buffer, number))
        with self.at_entry():
            return table_argument(self.frame, self.table, len(self.arguments) - 1)
