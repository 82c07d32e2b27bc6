"""Steps in place. One captured graph serves all of a decoder's, though its cache is a row longer at each.

Memory, tilings and grids are those of the last step that the cache has room for. Kernels read the sizes that
change from a table on the device, and programs that a step does not need end at once.

A size that the model computes from data, such as the sum of a mask, is guessed to go on as it has: to stay
the same, or to rise with the cache. The graph notes the real one, and a step whose guess was wrong is run
again the slow way. It has then written only rows past the end of the state.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch

from graphkiln.errors import InputError
from graphkiln.ir import Dim, DType, Symbol, dims
from graphkiln.ops.shape_rules import with_item
from graphkiln.schedule.expressions import Buffer
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.growth import ROOM
from graphkiln.schedule.steps import Assign, Check, Kernel, Map, Read, Schedule, Spread
from graphkiln.targets.gpu.binding import SizeTable
from graphkiln.targets.gpu.device import Action
from graphkiln.targets.gpu.launches import Launch, Varying
from graphkiln.targets.gpu.memory import cloned, fill, shaped, torch_type
from graphkiln.targets.gpu.runner import Given, Runner, State
from graphkiln.targets.gpu.walker import MAX_RECORDED_LAUNCHES, NeedsRoom, Sizes, Symbols, clamped
from graphkiln.targets.gpu.writer import PARTS

_MAX_GRAPHS = 4  # each keeps a stream's whole cache alive


class Stepper:
    """Runs steps in place: by a graph if one fits, and otherwise launch by launch."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._graphs = runner, deque[SteppingGraph](maxlen=_MAX_GRAPHS)
        self._is_straight, self._read = _is_straight(runner.schedule), _read_symbols(runner.schedule)
        self._previous: Symbols | None = None  # the sizes of the latest step
        runner.memory.on_moving.append(self._graphs.clear)

    def allocations(self) -> list[Any]:
        return [block for graph in self._graphs for block in graph.allocations()]

    def step(self, given: Given, room: int) -> list[Any]:
        """Each growth's source is the first rows of a tensor that has `room` of them."""
        runner, schedule, state = self._runner, self._runner.schedule, {}
        for growth in schedule.growths:
            past = given[growth.source]
            whole = past.as_strided([math.prod(with_item(past.shape, growth.axis, room))], [1])
            state[growth.source] = state[growth.result] = whole.view(torch_type(growth.source.dtype))
        symbols = runner.symbols(given, room)
        graph, sizes = self._by_graph(given, symbols, state) or (None, runner.measure(symbols))
        if not graph:
            runner.walk(given, sizes, runner.prepare, state)
        grown, results = {x.result: given[x.source] for x in schedule.growths}, []
        for buffer in schedule.outputs:
            shape = [*map(sizes, buffer.shape)]
            if buffer in grown:
                results.append(grown[buffer].as_strided(shape, grown[buffer].stride()))
            else:
                elements = graph.ports[buffer] if graph else runner.memory.elements(buffer)
                results.append(cloned(shaped(elements, shape), buffer.dtype))
        runner.faults.raise_first()
        if self._is_straight:
            known = symbols | {symbol: sizes(symbol) for symbol in self._read}
            if not graph:
                self._prepare_graph(known, sizes, state)
            self._previous = known
        return results

    def _by_graph(self, given: Given, symbols: Symbols, state: State) -> tuple[SteppingGraph, Sizes] | None:
        for graph in self._graphs:
            if sizes := graph.sizes_for(state, symbols):
                for buffer, value in given.items():
                    if buffer not in state:
                        fill(shaped(graph.ports[buffer], value.shape), value)
                self._runner.faults.clear()
                if graph.run(sizes):
                    return graph, sizes
                self._graphs.remove(graph)
                break
        return None

    def _prepare_graph(self, known: Symbols, sizes: Sizes, state: State) -> None:
        """For the steps to come, if this one added a row and shows which sizes follow the cache's length."""
        varying = _advancing({**(self._previous or known), ROOM: known[ROOM]}, known)
        rows = [(x.source.shape[x.axis], x.result.shape[x.axis]) for x in self._runner.schedule.growths]
        if all(before in varying and sizes(after) == sizes(before) + 1 for before, after in rows):
            spare = known[ROOM] - max(sizes(after) for _, after in rows)
            last = {symbol: size + spare * (symbol in varying) for symbol, size in known.items()}
            self._graphs.append(SteppingGraph(self._runner, state, last, varying))


class SteppingGraph:
    """`last` has the last step's sizes, given and read. Those in `varying` are smaller at earlier steps."""

    def __init__(self, runner: Runner, state: State, last: Symbols, varying: Varying) -> None:
        schedule, memory, binder = runner.schedule, runner.memory, runner.binder
        self._device, self._addresses = runner.device, _addresses(state)
        self._last, self._rising, self._read = last, varying, _read_symbols(schedule)
        growth = schedule.growths[0]
        self._length = growth.source.shape[growth.axis]
        self._assignments = [x.values for x in schedule.steps if isinstance(x, Assign)]
        self._checks = [*{x.condition: x for x in schedule.steps if isinstance(x, Check)}.values()]
        for values in self._assignments:
            varying |= {symbol for symbol, dim in values.items() if varying & dims.symbols_of(dim)}

        sizes, notes = self._completed(last), Buffer(DType.INT64, (len(self._read),))
        self._notes = self._device.allocate(8 * len(self._read) or 8).view(torch.int64)
        ordered = _with_reads_noted(runner, notes)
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

    def sizes_for(self, state: State, given: Symbols) -> Sizes | None:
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


def _is_straight(schedule: Schedule) -> bool:
    """Whether every run has the same kernels, and sets each size once."""
    steps, kinds = schedule.steps, Kernel | Spread | Check | Read | Assign
    bound = [
        *_read_symbols(schedule),
        *(x for step in steps if isinstance(step, Assign) for x in step.values),
    ]
    is_short = len(steps) <= MAX_RECORDED_LAUNCHES
    return is_short and all(isinstance(x, kinds) for x in steps) and len(set(bound)) == len(bound)


def _read_symbols(schedule: Schedule) -> list[Symbol]:
    return [symbol for step in schedule.steps if isinstance(step, Read) for symbol in step.symbols]


def _advancing(before: Symbols, now: Symbols) -> Varying:
    """The symbols that differ between two steps, if all do by the same amount, as lengths of one text do."""
    changes = {symbol: size - before[symbol] for symbol, size in now.items() if size != before[symbol]}
    return frozenset(changes if len(set(changes.values())) == 1 else ())


def _with_reads_noted(runner: Runner, notes: Buffer) -> list[Launch]:
    """All the launches in order, with one that copies into `notes` wherever the host would read sizes."""
    ordered, count = [], 0
    for step in runner.schedule.steps:
        if isinstance(step, Read):
            place = Formula.of(notes).narrowed(0, count, len(step.symbols))
            source = step.source.viewed(place.shape).cast(notes.dtype)
            ordered.append(Launch(Kernel(Map(), (source,), (place,), ()), runner.device.machine))
            count += len(step.symbols)
        elif step in runner.launches:
            ordered.append(runner.launches[step])
    return ordered


def _addresses(state: State) -> Sequence[int]:
    """A graph keeps its tensors alive, so no others can have these."""
    return [elements.data_ptr() for elements in state.values()]
