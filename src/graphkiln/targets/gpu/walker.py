"""Goes through a schedule's steps on the host for one run, launching its kernels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from graphkiln.errors import InputError
from graphkiln.ir import Dim, Symbol, dims
from graphkiln.ir.graph import where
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
from graphkiln.targets.gpu.device import Action, Device
from graphkiln.targets.gpu.faults import Faults
from graphkiln.targets.gpu.launches import Code, Launch, with_parts
from graphkiln.targets.gpu.memory import Memory
from graphkiln.targets.gpu.policy import Measure, Tiling
from graphkiln.targets.gpu.writer import NARROW_LIMIT, Argument, Fault, KernelSource

MAX_RECORDED_LAUNCHES = 4096


class Sizes:
    def __init__(self, symbols: Mapping[Symbol, int]) -> None:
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

    def assign(self, symbols: Mapping[Symbol, int]) -> None:
        self._symbols.update(symbols)
        self._known.clear()

    def check(self, step: Check) -> None:
        try:
            step.condition.run(self._symbols, ())
        except InputError as error:
            raise type(error)(f"{where(step.origin)}{error}") from None


class Walker:
    """`recorded` holds the launches so far, or None once they could not be repeated as they are.

    `keyed` are the buffers that are known to hold the same values whenever the launches are repeated.
    """

    def __init__(
        self,
        device: Device,
        memory: Memory,
        launches: Mapping[Step, Launch],
        faults: Faults,
        sizes: Sizes,
        keyed: Sequence[Buffer],
    ) -> None:
        self._device, self._memory, self._launches, self._faults = device, memory, launches, faults
        self._sizes, self._keyed = sizes, keyed
        self.recorded: list[Action] | None = []

    def walk(self, steps: Sequence[Step]) -> None:
        sizes = self._sizes
        for step in steps:
            match step:
                case Kernel() | Spread():
                    self._launch(self._launches[step])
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

    def _launch(self, launch: Launch) -> None:
        for buffer in launch.writes:
            self._memory.reserve(buffer, self._sizes)
        actions = self._actions(launch, launch.fitted(launch.choose(self._sizes), self._device.spills))
        for action in actions:
            action()
        if self.recorded is not None and len(self.recorded) + len(actions) <= MAX_RECORDED_LAUNCHES:
            self.recorded += actions
        else:
            self.recorded = None

    def _actions(self, launch: Launch, tiling: Tiling) -> list[Action]:
        measure = with_parts(self._sizes, tiling)
        calls = self._calls(launch.code(tiling), measure)
        if any(_needs_wide_offsets(argument) for *_, arguments in calls for argument in arguments):
            calls = self._calls(launch.code(tiling, wide=True), measure)
        return [self._device.launcher(*call) for call in calls]

    def _calls(self, code: Code, measure: Measure) -> list[tuple[KernelSource, int, list[Any]]]:
        grids = [(written, measure(written.programs)) for written in code.kernels]
        for (source, _, _), programs in grids:
            if programs > (limit := self._device.machine.most_programs(source.warps)):
                raise InputError(
                    f"the kernel {source.name} would need {programs} programs, and this GPU allows {limit}"
                )
        scratch = self._memory.scratch(code.scratch, measure)

        def value(argument: Argument) -> Any:
            if isinstance(argument, Buffer):
                return scratch[argument] if argument in scratch else self._memory.elements(argument)
            if isinstance(argument, Fault):
                return self._faults.words_of(argument)
            return (measure(argument) + (1 << 63)) % (1 << 64) - (1 << 63)  # as int64 arithmetic wraps

        return [(x.source, programs, [*map(value, x.arguments)]) for x, programs in grids if programs > 0]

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
        self._sizes.assign({x: min(max(values[place - first], x.low), x.high) for x, place in pairs})


def _needs_wide_offsets(argument: Any) -> bool:
    """An argument is a size or a vector."""
    return (abs(argument) if isinstance(argument, int) else len(argument)) >= NARROW_LIMIT
