"""One captured graph for all the steps of a decoder, though its cache is a row longer at each.

Memory, tilings and grids are those of the last step that the cache has room for. Kernels read the sizes that
change from a table on the device, and programs that a step does not need end at once.

A size that the model computes from data, such as the sum of a mask, is guessed to go on as it has: to stay
the same, or to rise with the cache. The graph notes the real one, and a step whose guess was wrong is run
again the slow way. It has then written only rows past the end of the state.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from graphkiln.errors import InputError
from graphkiln.ir import Dim, DType, Symbol, dims
from graphkiln.schedule.expressions import Buffer
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.steps import Assign, Check, Kernel, Map, Read, Schedule, Spread, Step
from graphkiln.targets.gpu.binding import Binder, SizeTable
from graphkiln.targets.gpu.device import Action
from graphkiln.targets.gpu.launches import Launch
from graphkiln.targets.gpu.machine import Machine
from graphkiln.targets.gpu.walker import MAX_RECORDED_LAUNCHES, NeedsRoom, Sizes, clamped
from graphkiln.targets.gpu.writer import PARTS

Symbols = Mapping[Symbol, int]


def is_straight(schedule: Schedule) -> bool:
    """Whether every run has the same kernels, and sets each size once."""
    steps, kinds = schedule.steps, Kernel | Spread | Check | Read | Assign
    bound = [*read_symbols(schedule), *(x for step in steps if isinstance(step, Assign) for x in step.values)]
    is_short = len(steps) <= MAX_RECORDED_LAUNCHES
    return is_short and all(isinstance(x, kinds) for x in steps) and len(set(bound)) == len(bound)


def read_symbols(schedule: Schedule) -> list[Symbol]:
    return [symbol for step in schedule.steps if isinstance(step, Read) for symbol in step.symbols]


def advancing(before: Symbols, now: Symbols) -> frozenset[Symbol]:
    """The symbols that differ between two steps, if all do by the same amount, as lengths of one text do."""
    changes = {symbol: size - before[symbol] for symbol, size in now.items() if size != before[symbol]}
    return frozenset(changes if len(set(changes.values())) == 1 else ())


class SteppingGraph:
    """`last` has the last step's sizes, given and read. Those in `varying` are smaller at earlier steps."""

    def __init__(
        self,
        schedule: Schedule,
        launches: Mapping[Step, Launch],
        binder: Binder,
        state: Mapping[Buffer, Any],
        last: Symbols,
        varying: frozenset[Symbol],
    ) -> None:
        self._device, self._addresses = binder.device, _addresses(state)
        self._last, self._rising, self._read = last, varying, read_symbols(schedule)
        growth = schedule.growths[0]
        self._length = growth.source.shape[growth.axis]
        self._assignments = [x.values for x in schedule.steps if isinstance(x, Assign)]
        self._checks = [*{x.condition: x for x in schedule.steps if isinstance(x, Check)}.values()]
        for values in self._assignments:
            varying |= {symbol for symbol, dim in values.items() if varying & dims.symbols_of(dim)}

        sizes, memory = self._completed(last), binder.memory
        notes = Buffer(DType.INT64, (len(self._read),))
        self._notes = self._device.allocate(8 * len(self._read) or 8).view(torch.int64)
        ordered = _with_reads_noted(schedule, launches, notes, self._device.machine)
        memory.lay_out(sizes, {**state, notes: self._notes})
        for buffer in (x for launch in ordered for x in launch.writes):
            memory.reserve(buffer, sizes)
        self.ports = {x: memory.elements(x) for x in schedule.inputs + schedule.outputs}
        tilings = {launch: binder.tiling(launch, sizes, has_data=False) for launch in ordered}
        kernels = [x for launch, tiling in tilings.items() for x in launch.code(tiling).kernels]
        self._table = table = SizeTable(self._device, varying, sum(len(x.arguments) + 2 for x in kernels))
        self._launches = [x for pair in tilings.items() for x in binder.actions(*pair, sizes, table)]
        self._replay: Action | None = None
        self._has_run = False

        counts = [dims.product(x.shape) for x in schedule.inputs]
        for launch, tiling in tilings.items():
            code = launch.code(tiling)
            needs = [x.programs for x in code.kernels]
            needs += [dims.product(x.shape) for x in (*launch.writes, *code.scratch)]
            counts += [dims.substitute(count, {PARTS: tiling.parts}) for count in needs]
        self._limits: dict[Dim, int] = {x: sizes(x) for x in counts if varying & dims.symbols_of(x)}

    def allocations(self) -> list[Any]:
        return [self._table.words, self._notes]

    def sizes_for(self, state: Mapping[Buffer, Any], given: Symbols) -> Sizes | None:
        """All of a step's sizes, guesses included, if this graph can run it."""
        is_fixed = all(size == self._last[x] for x, size in given.items() if x not in self._rising)
        if _addresses(state) != self._addresses or not is_fixed:
            return None
        to_go = Sizes(self._last)(self._length) - Sizes(given)(self._length)
        guesses = {x: clamped(x, self._last[x] - to_go * (x in self._rising)) for x in self._read}
        sizes = self._completed({**given, **guesses})
        try:
            for step in self._checks:
                sizes.check(step)
        except (InputError, NeedsRoom):
            return None
        # No size need rise with the cache's length, so each is checked against the room that it has.
        return sizes if all(sizes(count) <= limit for count, limit in self._limits.items()) else None

    def run(self, sizes: Sizes) -> bool:
        """Whether the guesses were right. If there are any, it waits for the device."""
        values = torch.tensor([sizes(dim) for dim in self._table.entries], dtype=torch.int64)
        self._table.words[: len(values)].copy_(values)
        if self._has_run and self._launches and not self._replay:
            self._replay = self._device.captured(self._launches)
        for action in [self._replay] if self._replay else self._launches:
            action()
        self._has_run = True
        noted = zip(self._read, self._notes.tolist(), strict=True) if self._read else ()
        return all(sizes(symbol) == clamped(symbol, size) for symbol, size in noted)

    def _completed(self, symbols: Symbols) -> Sizes:
        sizes = Sizes(symbols)
        for values in self._assignments:
            sizes.assign({symbol: sizes(dim) for symbol, dim in values.items()})
        return sizes


def _with_reads_noted(
    schedule: Schedule, launches: Mapping[Step, Launch], notes: Buffer, machine: Machine
) -> list[Launch]:
    """All the launches in order, with one that copies into `notes` wherever the host would read sizes."""
    ordered, count = [], 0
    for step in schedule.steps:
        if isinstance(step, Read):
            place = Formula.of(notes).narrowed(0, count, len(step.symbols))
            source = step.source.viewed(place.shape).cast(notes.dtype)
            ordered.append(Launch(Kernel(Map(), (source,), (place,), ()), machine))
            count += len(step.symbols)
        elif step in launches:
            ordered.append(launches[step])
    return ordered


def _addresses(state: Mapping[Buffer, Any]) -> Sequence[int]:
    """A graph keeps its tensors alive, so no others can have these."""
    return [elements.data_ptr() for elements in state.values()]
