"""Goes through a schedule's steps on the host for one run, launching its kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from graphkiln.errors import InputError
from graphkiln.ir import Dim, Symbol, dims
from graphkiln.ir.graph import where
from graphkiln.runtime.abi import NEEDS_ROOM
from graphkiln.schedule.expressions import Buffer
from graphkiln.schedule.steps import (
    Assign,
    Branch,
    Check,
    Kernel,
    Read,
    Repeat,
    Spread,
    Step,
    Swap,
)
from graphkiln.targets.gpu.device import Action
from graphkiln.targets.gpu.faults import Faults
from graphkiln.targets.gpu.memory import Memory
from graphkiln.targets.gpu.policy import Measure

MAX_RECORDED_LAUNCHES = 4096

Symbols: TypeAlias = Mapping[Symbol, int]
Prepare: TypeAlias = Callable[[Step, Measure], list[Action]]  # makes a kernel or a spread ready to run


class NeedsRoom(Exception):
    """Its argument is the number of rows that a step in place would leave."""


class Sizes:
    def __init__(self, symbols: Symbols) -> None:
        self._symbols = dict(symbols)
        self._known: dict[Dim, int] = {}

    def __call__(self, dim: Dim) -> int:
        if isinstance(dim, int):
            return dim
        if dim not in self._known:
            value = dims.substitute(dim, self._symbols)
            assert isinstance(value, int), f"{value} has no value yet"
            self._known[dim] = value
        return self._known[dim]

    def assign(self, symbols: Symbols) -> None:
        self._symbols.update(symbols)
        self._known.clear()

    def check(self, step: Check) -> None:
        try:
            step.condition.run(self._symbols, ())
        except InputError as error:
            if step.condition.message == NEEDS_ROOM:
                raise NeedsRoom(self(step.condition.a)) from None
            raise type(error)(f"{where(step.origin)}{error}") from None


class Walker:
    """`recorded` holds the launches so far, or None once they could not be repeated as they are.

    `keyed` are the buffers that are known to hold the same values whenever the launches are repeated.
    """

    def __init__(
        self, memory: Memory, prepare: Prepare, faults: Faults, sizes: Sizes, keyed: Sequence[Buffer]
    ) -> None:
        self._memory, self._prepare, self._faults = memory, prepare, faults
        self._sizes, self._keyed = sizes, keyed
        self.recorded: list[Action] | None = []

    def walk(self, steps: Sequence[Step]) -> None:
        sizes = self._sizes
        for step in steps:
            match step:
                case Kernel() | Spread():
                    self._launch(step)
                case Check():
                    sizes.check(step)
                case Read():
                    self._read(step)
                case Assign():
                    sizes.assign({symbol: sizes(dim) for symbol, dim in step.values.items()})
                case Swap():
                    self._memory.swap(step.a, step.b)
                case Branch():
                    self.walk(step.then if sizes(step.condition) else step.otherwise)
                case Repeat():
                    count, index = sizes(step.count), 0
                    sizes.assign({step.index: index})
                    while index < count and sizes(step.condition):
                        self.walk(step.body)
                        index += 1
                        sizes.assign({step.index: index})

    def _launch(self, step: Step) -> None:
        actions = self._prepare(step, self._sizes)
        for action in actions:
            action()
        if self.recorded is not None and len(self.recorded) + len(actions) <= MAX_RECORDED_LAUNCHES:
            self.recorded += actions
        else:
            self.recorded = None

    def _read(self, step: Read) -> None:
        source = step.source
        if source.buffer not in self._keyed and source.buffer.contents is None:
            self.recorded = None
            self._faults.raise_first()  # bad data must not go on to set a size, or to prolong a loop
        start, stride = self._sizes(source.load.offset), self._sizes(source.strides[0])
        places = [start + index * stride for index in range(len(step.symbols))]
        first = min(places, default=0)
        values = self._memory.elements(source.buffer)[first : max(places, default=0) + 1].tolist()
        pairs = zip(step.symbols, places, strict=True)
        self._sizes.assign({x: clamped(x, values[place - first]) for x, place in pairs})


def clamped(symbol: Symbol, size: int) -> int:
    return min(max(size, symbol.low), symbol.high)
