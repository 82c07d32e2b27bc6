"""Runs a graph on a device. The launches for a shape that comes again are replayed as one graph."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from graphkiln.errors import GuardFailed
from graphkiln.ir import DType, Module, Symbol, dims
from graphkiln.ir.interpreter import bind_sizes
from graphkiln.runtime.device_tensors import as_torch, is_foreign, to_numpy
from graphkiln.runtime.profile import Profile
from graphkiln.runtime.program import Executable, Tensors
from graphkiln.schedule.interpreted import Interpreted
from graphkiln.schedule.steps import Check, Read, Schedule, Step, flattened
from graphkiln.targets.gpu.binding import Binder
from graphkiln.targets.gpu.device import Action, Device, Turns
from graphkiln.targets.gpu.faults import Faults
from graphkiln.targets.gpu.launches import plan_launches
from graphkiln.targets.gpu.memory import Memory, fetched
from graphkiln.targets.gpu.policy import Measure
from graphkiln.targets.gpu.profiling import Profiler
from graphkiln.targets.gpu.tuning import Tuner
from graphkiln.targets.gpu.walker import Prepare, Sizes, Walker

MAX_RECORDINGS = 32
_MAX_KEYED_ELEMENTS = 64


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
        self._bound = module.graph.binds, module.graph.inputs
        self._launches = plan_launches(schedule, device.machine)
        launches = self._launches.values()
        self._faults = faults = Faults(device, (fault for launch in launches for fault in launch.faults))
        self._recordings: OrderedDict[Hashable, _Recording] = OrderedDict()
        self._memory = memory = Memory(device, schedule, on_moving=self._recordings.clear)
        self._binder = (Tuner if tune else Binder)(device, memory, faults)
        self._turns = Turns(lambda: [*memory.allocations(), faults.words])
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
        schedule, memory, sizes = self._schedule, self._memory, self._measure(given)
        # A stretch of a split graph reads the symbols in its inputs' shapes only once it runs.
        pairs = (zip(x.shape, y.shape, strict=True) for x, y in zip(schedule.inputs, given, strict=True))
        shown = {dim: size for pair in pairs for dim, size in pair}
        memory.lay_out(lambda dim: shown[dim] if dim in shown else sizes(dim))
        version = memory.version
        inputs = [memory.tensor(buffer, shown.__getitem__) for buffer in schedule.inputs]
        _fill(inputs, given)
        walker = Walker(memory, prepare, self._faults, sizes, self._keyed)
        walker.walk(schedule.steps)
        outputs = [memory.tensor(buffer, sizes) for buffer in schedule.outputs]
        if walker.recorded is not None and memory.version == version:
            self._recordings[key] = _Recording(inputs, walker.recorded, outputs)
            if len(self._recordings) > MAX_RECORDINGS:
                self._recordings.popitem(last=False)
        return outputs

    def _measure(self, given: Sequence[Any]) -> Sizes:
        """What follows from the inputs' shapes alone is checked before anything is allocated."""
        symbols: dict[Symbol, int] = {}
        bind_sizes(*self._bound, given, symbols)
        for symbol, size in symbols.items():
            if not symbol.low <= size <= symbol.high:
                raise GuardFailed(f"{symbol} is {size}, and not from {symbol.low} to {symbol.high}")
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
        return {name: self._sent(value) for name, value in results.items()}

    def _sent(self, value: Any) -> Any:
        dtype = _shared_type(DType.of(value.dtype)) if isinstance(value, np.ndarray) else None
        return value if dtype is None else as_torch(value, dtype).to(self._device.place)


def _fill(tensors: Sequence[Any], given: Sequence[Any]) -> None:
    for tensor, value in zip(tensors, given, strict=True):
        tensor.copy_(value if is_foreign(value) else as_torch(value, tensor.dtype))


def _shared_type(dtype: DType) -> Any:
    """torch's type of the same name, if it has one that it can hold a tensor of."""
    return getattr(torch, dtype.numpy_name, None) if dtype.bits >= 8 else None


def _cloned(tensor: Any, dtype: DType) -> Any:
    shared = _shared_type(dtype)
    return fetched(tensor, dtype) if shared is None else tensor.view(shared).clone()
