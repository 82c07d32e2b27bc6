"""One captured graph for all the steps of a decoder, though its cache is a row longer at each.

Memory, tilings and grids are those of the last step that the cache has room for. Kernels read the sizes that
change from a table on the device, and programs that a step does not need end at once.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from graphkiln.ir import Dim, Symbol, dims
from graphkiln.schedule.expressions import Buffer
from graphkiln.schedule.steps import Check, Kernel, Schedule, Spread, Step
from graphkiln.targets.gpu.binding import Binder, SizeTable
from graphkiln.targets.gpu.device import Action
from graphkiln.targets.gpu.launches import Launch
from graphkiln.targets.gpu.walker import MAX_RECORDED_LAUNCHES, Sizes
from graphkiln.targets.gpu.writer import PARTS

Symbols = Mapping[Symbol, int]


def is_straight(schedule: Schedule) -> bool:
    """Whether every run has the same kernels, with sizes that follow from the inputs' shapes."""
    steps = schedule.steps
    return len(steps) <= MAX_RECORDED_LAUNCHES and all(isinstance(x, Kernel | Spread | Check) for x in steps)


def advancing(before: Symbols, now: Symbols) -> frozenset[Symbol]:
    """The symbols that differ between two steps, if all do by the same amount, as lengths of one text do."""
    changes = {symbol: size - before[symbol] for symbol, size in now.items() if size != before[symbol]}
    return frozenset(changes if len(set(changes.values())) == 1 else ())


class SteppingGraph:
    """`last` has the sizes of the last step, of which those in `varying` are smaller at earlier ones."""

    def __init__(
        self,
        schedule: Schedule,
        launches: Mapping[Step, Launch],
        binder: Binder,
        state: Mapping[Buffer, Any],
        last: Symbols,
        varying: frozenset[Symbol],
    ) -> None:
        sizes, memory = Sizes(last), binder.memory
        self._device, self._addresses = binder.device, _addresses(state)
        self._fixed = {symbol: size for symbol, size in last.items() if symbol not in varying}
        memory.lay_out(sizes, state)
        self.ports = {x: memory.elements(x) for x in schedule.inputs + schedule.outputs}
        tilings = {launch: binder.tiling(launch, sizes, has_data=False) for launch in launches.values()}
        kernels = [x for launch, tiling in tilings.items() for x in launch.code(tiling).kernels]
        self._table = table = SizeTable(self._device, varying, sum(len(x.arguments) + 2 for x in kernels))
        self.words = table.words
        self._launches = [x for pair in tilings.items() for x in binder.actions(*pair, sizes, table)]
        self._replay: Action | None = None
        self._has_run = False
        self._checks = [*{x.condition: x for x in schedule.steps if isinstance(x, Check)}.values()]

        counts = [dims.product(x.shape) for x in schedule.inputs]
        for launch, tiling in tilings.items():
            code = launch.code(tiling)
            needs = [x.programs for x in code.kernels]
            needs += [dims.product(x.shape) for x in (*launch.writes, *code.scratch)]
            counts += [dims.substitute(count, {PARTS: tiling.parts}) for count in needs]
        self._limits: dict[Dim, int] = {x: sizes(x) for x in counts if varying & dims.symbols_of(x)}

    def takes(self, state: Mapping[Buffer, Any], symbols: Symbols, sizes: Sizes) -> bool:
        """No size need rise with the cache's length, so each is checked against the room that it has."""
        return (
            _addresses(state) == self._addresses
            and self._fixed.items() <= symbols.items()
            and all(sizes(count) <= limit for count, limit in self._limits.items())
        )

    def check(self, sizes: Sizes) -> None:
        for step in self._checks:
            sizes.check(step)

    def run(self, sizes: Sizes) -> None:
        values = torch.tensor([sizes(dim) for dim in self._table.entries], dtype=torch.int64)
        self.words[: len(values)].copy_(values)
        if self._has_run and self._launches and not self._replay:
            self._replay = self._device.captured(self._launches)
        for action in [self._replay] if self._replay else self._launches:
            action()
        self._has_run = True


def _addresses(state: Mapping[Buffer, Any]) -> Sequence[int]:
    """A graph keeps its tensors alive, so no others can have these."""
    return [elements.data_ptr() for elements in state.values()]
