"""Runs a graph on a device. The launches for a shape that comes again are replayed as one graph."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from graphkiln.errors import GraphkilnError
from graphkiln.ir import Module
from graphkiln.runtime.artifact import Growing
from graphkiln.runtime.device_tensors import to_numpy
from graphkiln.runtime.inputs import conflict, conform
from graphkiln.runtime.profile import Profile
from graphkiln.runtime.program import Executable, Tensors
from graphkiln.schedule.interpreted import Interpreted
from graphkiln.schedule.steps import Schedule, Step
from graphkiln.targets.gpu.device import Action, Device, Turns
from graphkiln.targets.gpu.memory import cloned, fetched, fill
from graphkiln.targets.gpu.policy import Measure
from graphkiln.targets.gpu.profiling import Profiler
from graphkiln.targets.gpu.runner import Given, Runner
from graphkiln.targets.gpu.stepping import Stepper
from graphkiln.targets.gpu.walker import NeedsRoom, Prepare

MAX_RECORDINGS = 32


@dataclass
class _Recording:
    inputs: Sequence[Any]
    launches: list[Action]
    outputs: list[Any]
    replay: Action | None = None  # made when the shapes come a second time, as many never do


class GpuExecutable(Executable):
    def __init__(self, module: Module, schedule: Schedule, device: Device, *, tune: bool) -> None:
        self.inputs, self.outputs = module.inputs, module.outputs
        self._schedule, self._device = schedule, device
        names = dict(zip(schedule.inputs + schedule.outputs, [*self.inputs, *self.outputs], strict=True))
        self.growths = [Growing(names[x.source], names[x.result], x.axis) for x in schedule.growths]
        self._runner = runner = Runner(module.graph, schedule, device, tune=tune)
        self._stepper = stepper = Stepper(runner)
        self._recordings: OrderedDict[Hashable, _Recording] = OrderedDict()
        runner.memory.on_moving.append(self._recordings.clear)
        self._turns = Turns(
            lambda: [*runner.memory.allocations(), runner.faults.words, *stepper.allocations()]
        )

    def run(self, inputs: Tensors) -> Tensors:
        given, runner = self._given(inputs), self._runner
        deliver = cloned if any(map(self._device.holds, given.values())) else fetched
        with self._device.turn(self._turns):
            key = self._key_of(given)
            outputs = (
                self._replay(key, given)
                if key in self._recordings
                else self._walk(key, given, runner.prepare)
            )
            pairs = zip(outputs, self._schedule.outputs, strict=True)
            results = [deliver(tensor, buffer.dtype) for tensor, buffer in pairs]
            runner.faults.raise_first()
        return dict(zip(self.outputs, results, strict=True))

    def run_in_place(self, inputs: Tensors, room: int, out: Tensors | None = None) -> Tensors | int | None:
        """Only state that is on the device grows in place, since a caller who gives arrays expects arrays."""
        if not (room and all(self._device.can_address(inputs.get(x.input)) for x in self.growths)):
            return None
        try:
            inputs = conform(self.inputs, inputs, on_device=True)
            if conflict(self.inputs, inputs):
                return None
            with self._device.turn(self._turns):
                return dict(zip(self.outputs, self._stepper.step(self._given(inputs), room), strict=True))
        except NeedsRoom as error:
            return error.args[0]
        except GraphkilnError:
            return None

    def profile(self, inputs: Tensors, runs: int) -> Profile:
        given, runner = self._given(inputs), self._runner
        profiler = Profiler(self._device, runner.memory, runs)

        def prepare(step: Step, sizes: Measure) -> list[Action]:
            actions = runner.prepare(step, sizes)
            profiler.time(runner.launches[step], actions, sizes)
            return actions

        with self._device.turn(self._turns):
            self._walk(self._key_of(given), given, prepare)
            runner.faults.raise_first()
            return profiler.finish()

    def release_memory(self) -> None:
        with self._device.turn(self._turns):
            self._runner.memory.release()

    def _given(self, inputs: Tensors) -> Given:
        return {buffer: inputs[name] for buffer, name in zip(self._schedule.inputs, self.inputs, strict=True)}

    def _key_of(self, given: Given) -> Hashable:
        """All that decides which kernels a run launches, and with which arguments."""
        values = (to_numpy(given[buffer]).tobytes() for buffer in self._runner.keyed)
        return *(tuple(x.shape) for x in given.values()), *values

    def _replay(self, key: Hashable, given: Given) -> list[Any]:
        self._recordings.move_to_end(key)
        recording = self._recordings[key]
        if recording.launches and recording.replay is None:
            recording.replay = self._device.captured(recording.launches)
        for tensor, value in zip(recording.inputs, given.values(), strict=True):
            fill(tensor, value)
        self._runner.faults.clear()
        if recording.replay:
            recording.replay()
        return recording.outputs

    def _walk(self, key: Hashable, given: Given, prepare: Prepare) -> list[Any]:
        runner = self._runner
        sizes = runner.measure(runner.symbols(given))
        inputs, launches = runner.walk(given, sizes, prepare, {})
        outputs = [runner.memory.tensor(buffer, sizes) for buffer in self._schedule.outputs]
        if launches is not None:
            self._recordings[key] = _Recording(inputs, launches, outputs)
            if len(self._recordings) > MAX_RECORDINGS:
                self._recordings.popitem(last=False)
        return outputs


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
