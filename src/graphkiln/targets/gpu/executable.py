"""Runs a graph on a device. The launches for a shape that comes again are replayed as one graph."""

from __future__ import annotations

import math
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from graphkiln.errors import GraphkilnError, GuardFailed
from graphkiln.ir import DType, Module, Symbol, dims
from graphkiln.ir.interpreter import bind_sizes
from graphkiln.runtime.artifact import Growing
from graphkiln.runtime.device_tensors import as_torch, is_foreign, to_numpy
from graphkiln.runtime.inputs import conflict, conform
from graphkiln.runtime.profile import Profile
from graphkiln.runtime.program import Executable, Tensors
from graphkiln.schedule.expressions import Buffer
from graphkiln.schedule.growth import IN_PLACE, ROOM
from graphkiln.schedule.interpreted import Interpreted
from graphkiln.schedule.steps import Check, Read, Schedule, Step, flattened
from graphkiln.targets.gpu.binding import Binder
from graphkiln.targets.gpu.device import Action, Device, Turns, shared_type
from graphkiln.targets.gpu.faults import Faults
from graphkiln.targets.gpu.launches import plan_launches
from graphkiln.targets.gpu.memory import Memory, fetched, shaped, torch_type
from graphkiln.targets.gpu.policy import Measure
from graphkiln.targets.gpu.profiling import Profiler
from graphkiln.targets.gpu.stepping import SteppingGraph, Symbols, advancing, is_straight, read_symbols
from graphkiln.targets.gpu.tuning import Tuner
from graphkiln.targets.gpu.walker import NeedsRoom, Prepare, Sizes, Walker

MAX_RECORDINGS = 32
_MAX_STEPPING_GRAPHS = 4  # each keeps a stream's whole cache alive
_MAX_KEYED_ELEMENTS = 64

State = Mapping[Buffer, Any]  # the memory of a stream that a growth's source and its result share


@dataclass
class _Recording:
    inputs: list[Any]
    launches: list[Action]
    outputs: list[Any]
    replay: Action | None = None  # made when the shapes come a second time, as many never do


class GpuExecutable(Executable):
    def __init__(self, module: Module, schedule: Schedule, device: Device, *, tune: bool) -> None:
        self.inputs, self.outputs = module.inputs, module.outputs
        self._schedule, self._device = schedule, device
        names = dict(zip(schedule.inputs + schedule.outputs, [*self.inputs, *self.outputs], strict=True))
        self.growths = [Growing(names[x.source], names[x.result], x.axis) for x in schedule.growths]
        self._bound = module.graph.binds, module.graph.inputs
        self._launches = plan_launches(schedule, device.machine)
        launches = self._launches.values()
        self._faults = faults = Faults(device, (fault for launch in launches for fault in launch.faults))
        self._recordings: OrderedDict[Hashable, _Recording] = OrderedDict()
        self._graphs = graphs = deque[SteppingGraph](maxlen=_MAX_STEPPING_GRAPHS)
        self._is_straight, self._read = is_straight(schedule), read_symbols(schedule)
        self._previous: Symbols | None = None  # the sizes of the latest step in place
        self._memory = memory = Memory(
            device, schedule, on_moving=partial(_clear, self._recordings, self._graphs)
        )
        self._binder = (Tuner if tune else Binder)(device, memory, faults)
        self._turns = Turns(
            lambda: [*memory.allocations(), faults.words, *(y for x in graphs for y in x.allocations())]
        )
        # The values of a small input that sets sizes pick a recording, as shapes do.
        read = {step.source.buffer for step in flattened(schedule.steps) if isinstance(step, Read)}
        self._keyed = [
            x
            for x in schedule.inputs
            if x in read and dims.known_le(dims.product(x.shape), _MAX_KEYED_ELEMENTS)
        ]

    def run(self, inputs: Tensors) -> Tensors:
        given = [inputs[name] for name in self.inputs]
        deliver = _cloned if any(map(self._device.holds, given)) else fetched
        with torch.inference_mode(False), self._device.turn(self._turns):
            key = self._key_of(given)
            self._faults.clear()
            outputs = (
                self._replay(key, given) if key in self._recordings else self._walk(key, given, self._prepare)
            )
            pairs = zip(outputs, self._schedule.outputs, strict=True)
            results = [deliver(tensor, buffer.dtype) for tensor, buffer in pairs]
            self._faults.raise_first()
        return dict(zip(self.outputs, results, strict=True))

    def run_in_place(self, inputs: Tensors, room: int, out: Tensors | None = None) -> Tensors | int | None:
        """Only state that is on the device grows in place, since a caller who gives arrays expects arrays."""
        if not (room and all(self._device.holds(inputs.get(x.input)) for x in self.growths)):
            return None
        try:
            inputs = conform(self.inputs, inputs, on_device=True)
            if conflict(self.inputs, inputs):
                return None
            with torch.inference_mode(False), self._device.turn(self._turns):
                return self._step(inputs, room)
        except NeedsRoom as error:
            return error.args[0]
        except GraphkilnError:
            return None

    def _step(self, inputs: Tensors, room: int) -> Tensors:
        schedule, given = self._schedule, [inputs[name] for name in self.inputs]
        pasts = {x: inputs[named.input] for x, named in zip(schedule.growths, self.growths, strict=True)}
        state = {}
        for growth, past in pasts.items():
            count = room * math.prod(size for axis, size in enumerate(past.shape) if axis != growth.axis)
            state[growth.source] = state[growth.result] = past.as_strided([count], [1]).view(
                torch_type(growth.source.dtype)
            )
        symbols = self._symbols(given) | {IN_PLACE: 1, ROOM: room}
        graph, sizes = self._step_by_graph(given, symbols, state) or (None, self._measure(symbols))
        if not graph:
            self._faults.clear()
            self._walked(given, sizes, self._prepare, state)
        grown, results = {x.result: past for x, past in pasts.items()}, {}
        for name, buffer in zip(self.outputs, schedule.outputs, strict=True):
            shape = [*map(sizes, buffer.shape)]
            if buffer in grown:
                results[name] = grown[buffer].as_strided(shape, grown[buffer].stride())
            else:
                elements = graph.ports[buffer] if graph else self._memory.elements(buffer)
                results[name] = _cloned(shaped(elements, shape), buffer.dtype)
        self._faults.raise_first()
        if self._is_straight:
            known = symbols | {symbol: sizes(symbol) for symbol in self._read}
            if not graph:
                self._prepare_graph(known, sizes, state)
            self._previous = known
        return results

    def _step_by_graph(
        self, given: Sequence[Any], symbols: Symbols, state: State
    ) -> tuple[SteppingGraph, Sizes] | None:
        for graph in self._graphs:
            if sizes := graph.sizes_for(state, symbols):
                copied = self._copied(given, state)
                _fill(
                    [shaped(graph.ports[x], value.shape) for x, value in copied.items()], [*copied.values()]
                )
                self._faults.clear()
                if graph.run(sizes):
                    return graph, sizes
                self._graphs.remove(graph)
                break
        return None

    def _prepare_graph(self, known: Symbols, sizes: Sizes, state: State) -> None:
        """For the steps to come, if this one added a row and shows which sizes follow the cache's length."""
        varying = advancing({**(self._previous or known), ROOM: known[ROOM]}, known)
        rows = [(x.source.shape[x.axis], x.result.shape[x.axis]) for x in self._schedule.growths]
        if all(before in varying and sizes(after) == sizes(before) + 1 for before, after in rows):
            spare = known[ROOM] - max(sizes(after) for _, after in rows)
            last = {symbol: size + spare * (symbol in varying) for symbol, size in known.items()}
            self._graphs.append(
                SteppingGraph(self._schedule, self._launches, self._binder, state, last, varying)
            )

    def profile(self, inputs: Tensors, runs: int) -> Profile:
        profiler = Profiler(self._device, self._memory, runs)

        def prepare(step: Step, sizes: Measure) -> list[Action]:
            actions = self._prepare(step, sizes)
            profiler.time(self._launches[step], actions, sizes)
            return actions

        given = [inputs[name] for name in self.inputs]
        with torch.inference_mode(False), self._device.turn(self._turns):
            self._faults.clear()
            self._walk(self._key_of(given), given, prepare)
            self._faults.raise_first()
            return profiler.finish()

    def _prepare(self, step: Step, sizes: Measure) -> list[Action]:
        launch = self._launches[step]
        for buffer in launch.writes:
            self._memory.reserve(buffer, sizes)
        return self._binder.actions(launch, self._binder.tiling(launch, sizes), sizes)

    def _key_of(self, given: Sequence[Any]) -> Hashable:
        """All that decides which kernels a run launches, and with which arguments."""
        pairs = zip(self._schedule.inputs, given, strict=True)
        values = (to_numpy(x).tobytes() for buffer, x in pairs if buffer in self._keyed)
        return *(tuple(x.shape) for x in given), *values

    def _replay(self, key: Hashable, given: Sequence[Any]) -> list[Any]:
        self._recordings.move_to_end(key)
        recording = self._recordings[key]
        if recording.launches and recording.replay is None:
            recording.replay = self._device.captured(recording.launches)
        _fill(recording.inputs, given)
        if recording.replay:
            recording.replay()
        return recording.outputs

    def _walk(self, key: Hashable, given: Sequence[Any], prepare: Prepare) -> list[Any]:
        sizes = self._measure(self._symbols(given) | {IN_PLACE: 0, ROOM: 0})
        inputs, launches = self._walked(given, sizes, prepare, {})
        outputs = [self._memory.tensor(buffer, sizes) for buffer in self._schedule.outputs]
        if launches is not None:
            self._recordings[key] = _Recording(inputs, launches, outputs)
            if len(self._recordings) > MAX_RECORDINGS:
                self._recordings.popitem(last=False)
        return outputs

    def _walked(
        self, given: Sequence[Any], sizes: Sizes, prepare: Prepare, state: State
    ) -> tuple[list[Any], list[Action] | None]:
        """Gives the places that inputs were copied to, and the launches if they can be repeated."""
        schedule, memory = self._schedule, self._memory
        # A stretch of a split graph reads the symbols in its inputs' shapes only once it runs.
        pairs = (zip(x.shape, y.shape, strict=True) for x, y in zip(schedule.inputs, given, strict=True))
        shown = {dim: size for pair in pairs for dim, size in pair}
        memory.lay_out(lambda dim: shown[dim] if dim in shown else sizes(dim), state)
        version, copied = memory.version, self._copied(given, state)
        inputs = [memory.tensor(buffer, shown.__getitem__) for buffer in copied]
        _fill(inputs, [*copied.values()])
        walker = Walker(memory, prepare, self._faults, sizes, self._keyed)
        walker.walk(schedule.steps)
        return inputs, walker.recorded if memory.version == version else None

    def _copied(self, given: Sequence[Any], state: State) -> dict[Buffer, Any]:
        return {x: value for x, value in zip(self._schedule.inputs, given, strict=True) if x not in state}

    def _symbols(self, given: Sequence[Any]) -> dict[Symbol, int]:
        symbols: dict[Symbol, int] = {}
        bind_sizes(*self._bound, given, symbols)
        for symbol, size in symbols.items():
            if not symbol.low <= size <= symbol.high:
                raise GuardFailed(f"{symbol} is {size}, and not from {symbol.low} to {symbol.high}")
        return symbols

    def _measure(self, symbols: Symbols) -> Sizes:
        """What follows from the inputs' shapes alone is checked before anything is allocated."""
        sizes = Sizes(symbols)
        for step in self._schedule.steps:
            if isinstance(step, Check) and not any(symbol.late for symbol in step.condition.uses):
                sizes.check(step)
            elif any(isinstance(inner, Check) and inner.condition.guard for inner in flattened([step])):
                break  # the later checks may hold only if this guard does, so they wait for their turn
        return sizes


class PartlyOnHost(Interpreted):
    """Values pass through the host between the stretches that run on the device."""

    def __init__(self, module: Module, fallbacks: Iterable[str], device: Device) -> None:
        super().__init__(module, fallbacks)
        self._device = device

    def run(self, inputs: Tensors) -> Tensors:
        results = super().run({name: to_numpy(value) for name, value in inputs.items()})
        if not any(map(self._device.holds, inputs.values())):
            return results
        return {name: self._device.sent(value) for name, value in results.items()}


def _clear(*collections: Any) -> None:
    for collection in collections:
        collection.clear()


def _fill(tensors: Sequence[Any], given: Sequence[Any]) -> None:
    for tensor, value in zip(tensors, given, strict=True):
        tensor.copy_(value.view(tensor.dtype) if is_foreign(value) else as_torch(value, tensor.dtype))


def _cloned(tensor: Any, dtype: DType) -> Any:
    shared = shared_type(dtype)
    return fetched(tensor, dtype) if shared is None else tensor.view(shared).clone()
