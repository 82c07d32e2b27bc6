"""A schedule: kernels in order, and the control flow around them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from graphkiln.ir import Dim, Origin, Require, Symbol, dims
from graphkiln.schedule.expressions import Buffer, Expression, Result, loads
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.growth import Growth


class Routine:
    """What a kernel does. Targets define their own; `Map` is common to all."""

    # A routine that can apply an epilogue names the axis of its result that must stay contiguous.
    fuses_along: int | None = None


class Map(Routine):
    """Evaluates its one operand into its one result."""


class Step:
    @property
    def blocks(self) -> Sequence[list[Step]]:
        """The steps nested in it."""
        return ()

    @property
    def reads(self) -> list[Buffer]:
        return []

    @property
    def writes(self) -> list[Buffer]:
        return []


@dataclass(eq=False)
class Kernel(Step):
    routine: Routine
    operands: tuple[Formula, ...]
    results: tuple[Formula, ...]
    origin: Origin
    epilogue: Expression | None = None  # of `Result`, at the positions of the first result

    @property
    def sources(self) -> list[Formula]:
        """All that it reads: its operands, and its epilogue."""
        epilogue = [Formula(self.results[0].shape, self.epilogue)] if self.epilogue else []
        return [*self.operands, *epilogue]

    @property
    def reads(self) -> list[Buffer]:
        return [load.buffer for load in loads(*(x.expression for x in self.sources)) if load.buffer]

    @property
    def writes(self) -> list[Buffer]:
        return [result.buffer for result in self.results]


@dataclass(eq=False)
class Check(Step):
    condition: Require
    origin: Origin


@dataclass(eq=False)
class Read(Step):
    """Binds a symbol to each element of a stored vector of integers or bools."""

    symbols: tuple[Symbol, ...]
    source: Formula

    @property
    def reads(self) -> list[Buffer]:
        return [self.source.buffer]


@dataclass(eq=False)
class Assign(Step):
    """Sets several symbols at once."""

    values: dict[Symbol, Dim]


@dataclass(eq=False)
class Swap(Step):
    """Exchanges the memory of two buffers."""

    a: Buffer
    b: Buffer

    @property
    def reads(self) -> list[Buffer]:
        return [self.a, self.b]


@dataclass(eq=False)
class Branch(Step):
    condition: Dim
    then: list[Step]
    otherwise: list[Step]

    @property
    def blocks(self) -> Sequence[list[Step]]:
        return self.then, self.otherwise


@dataclass(eq=False)
class Repeat(Step):
    """Counts `index` up from 0 while it is below `count` and `condition` holds. It keeps its last value."""

    index: Symbol
    count: Dim
    body: list[Step]
    condition: Dim = 1

    @property
    def blocks(self) -> Sequence[list[Step]]:
        return (self.body,)


@dataclass(eq=False)
class Tasks:
    """A task runs `body` for one value of `index`, from 0 up to `count`."""

    index: Symbol
    count: Dim
    body: list[Step]


@dataclass(eq=False)
class Spread(Step):
    """Runs all the tasks of its groups, in any order or all at once.

    A buffer of bounded size that is used only inside is private to each of these runs. Of any other,
    each run writes a part of its own.
    """

    groups: list[Tasks]
    origin: Origin

    @property
    def blocks(self) -> Sequence[list[Step]]:
        return [tasks.body for tasks in self.groups]


@dataclass
class Schedule:
    inputs: list[Buffer]
    outputs: list[Buffer]
    steps: list[Step]
    growths: Sequence[Growth] = ()

    def blocks(self) -> list[list[Step]]:
        """Its own list of steps, and every list that is nested in it."""
        return [self.steps, *(block for step in flattened(self.steps) for block in step.blocks)]


def with_epilogue(kernel: Kernel) -> list[Formula]:
    """The first result and its epilogue, as formulas of one shape, ready to be viewed alike."""
    result = kernel.results[0]
    return [result, Formula(result.shape, kernel.epilogue or Result(result.dtype))]


def traffic(kernel: Kernel) -> Dim:
    """The bytes that it must read and write."""
    total: Dim = 0
    for formula in (*kernel.sources, *kernel.results):
        for load in loads(formula.expression):
            if load.buffer:
                axes = zip(formula.shape, load.strides, strict=True)
                touched = dims.product(size for size, stride in axes if stride != 0 or load.lookups)
                total = total + touched * load.dtype.itemsize
    return total


def flattened(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for block in step.blocks:
            yield from flattened(block)
