"""What plain runs and steps in place share: a schedule's kernels and memory, and the way through it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from graphkiln.errors import GuardFailed
from graphkiln.ir import Graph, Symbol, dims
from graphkiln.ir.interpreter import bind_sizes
from graphkiln.schedule.expressions import Buffer
from graphkiln.schedule.growth import IN_PLACE, ROOM
from graphkiln.schedule.steps import Check, Read, Schedule, Step, flattened
from graphkiln.targets.gpu.binding import Binder
from graphkiln.targets.gpu.device import Action, Device
from graphkiln.targets.gpu.faults import Faults
from graphkiln.targets.gpu.launches import plan_launches
from graphkiln.targets.gpu.memory import Memory, fill
from graphkiln.targets.gpu.policy import Measure
from graphkiln.targets.gpu.tuning import Tuner
from graphkiln.targets.gpu.walker import Prepare, Sizes, Symbols, Walker

_MAX_KEYED_ELEMENTS = 64

Given = Mapping[Buffer, Any]  # an array or a tensor for each input
State = Mapping[Buffer, Any]  # the memory of a stream that a growth's source and its result share


class Runner:
    """`keyed` are the small inputs that set sizes. Their values pick a recording, as shapes do."""

    def __init__(self, graph: Graph, schedule: Schedule, device: Device, *, tune: bool) -> None:
        self.schedule, self.device, self._bound = schedule, device, (graph.binds, graph.inputs)
        self.launches = plan_launches(schedule, device.machine)
        self.faults = Faults(device, (fault for launch in self.launches.values() for fault in launch.faults))
        self.memory = Memory(device, schedule)
        self.binder = (Tuner if tune else Binder)(device, self.memory, self.faults)
        read = {step.source.buffer for step in flattened(schedule.steps) if isinstance(step, Read)}
        small = (x for x in schedule.inputs if dims.known_le(dims.product(x.shape), _MAX_KEYED_ELEMENTS))
        self.keyed = [x for x in small if x in read]

    def symbols(self, given: Given, room: int = 0) -> dict[Symbol, int]:
        """With some `room`, they are for a step in place."""
        symbols: dict[Symbol, int] = {}
        bind_sizes(*self._bound, [*given.values()], symbols)
        for symbol, size in symbols.items():
            if not symbol.low <= size <= symbol.high:
                raise GuardFailed(f"{symbol} is {size}, and not from {symbol.low} to {symbol.high}")
        return symbols | {IN_PLACE: int(room > 0), ROOM: room}

    def measure(self, symbols: Symbols) -> Sizes:
        """What follows from the inputs' shapes alone is checked before anything is allocated."""
        sizes = Sizes(symbols)
        for step in self.schedule.steps:
            if isinstance(step, Check) and not any(symbol.late for symbol in step.condition.uses):
                sizes.check(step)
            elif any(isinstance(inner, Check) and inner.condition.guard for inner in flattened([step])):
                break  # the later checks may hold only if this guard does, so they wait for their turn
        return sizes

    def prepare(self, step: Step, sizes: Measure) -> list[Action]:
        launch = self.launches[step]
        for buffer in launch.writes:
            self.memory.reserve(buffer, sizes)
        return self.binder.actions(launch, self.binder.tiling(launch, sizes), sizes)

    def walk(
        self, given: Given, sizes: Sizes, prepare: Prepare, state: State
    ) -> tuple[Sequence[Any], list[Action] | None]:
        """Gives the places that inputs were copied to, and the launches if they can be repeated."""
        memory, copied = self.memory, {x: value for x, value in given.items() if x not in state}
        # A stretch of a split graph reads the symbols in its inputs' shapes only once it runs.
        shown = {dim: size for x, y in given.items() for dim, size in zip(x.shape, y.shape, strict=True)}
        memory.lay_out(lambda dim: shown[dim] if dim in shown else sizes(dim), state)
        version, inputs = memory.version, [memory.tensor(buffer, shown.__getitem__) for buffer in copied]
        for tensor, value in zip(inputs, copied.values(), strict=True):
            fill(tensor, value)
        self.faults.clear()
        walker = Walker(memory, prepare, self.faults, sizes, self.keyed)
        walker.walk(self.schedule.steps)
        return inputs, walker.recorded if memory.version == version else None
