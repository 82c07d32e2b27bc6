"""A program's device memory: its weights, one arena, and blocks for sizes that only running can tell."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from graphkiln.errors import InputError
from graphkiln.ir import Array, DType, dims
from graphkiln.runtime.device_tensors import as_torch, is_foreign
from graphkiln.schedule.expressions import Buffer
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.liveness import plan_storage
from graphkiln.schedule.steps import Schedule, flattened
from graphkiln.targets.gpu.conversions import memory_type
from graphkiln.targets.gpu.device import Action, Device, shared_type
from graphkiln.targets.gpu.policy import Measure

_ALIGNMENT = 256


def torch_type(dtype: DType) -> Any:
    return getattr(torch, memory_type(dtype).numpy_name)


class Memory:
    """Inputs and outputs are in the arena too, since a captured graph holds their addresses.

    Before the arena or a block moves, `version` changes and each of `on_moving` is called.
    """

    def __init__(self, device: Device, schedule: Schedule) -> None:
        self._device, self.version = device, 0
        self.on_moving: list[Action] = []
        storage = plan_storage(schedule)
        slots = storage.growing
        self._slot_of = {buffer: number for number, slot in enumerate(slots) for buffer in slot}
        self._slot_count = len(slots)
        ports = (buffer for buffer in schedule.inputs + schedule.outputs if buffer not in self._slot_of)
        self._planned = [*storage.planned, *([buffer] for buffer in ports)]
        read = dict.fromkeys(buffer for step in flattened(schedule.steps) for buffer in step.reads)
        self._upload([buffer for buffer in read if buffer.contents is not None])
        self.release()

    def release(self) -> None:
        """Gives up all but the weights."""
        self._announce_move()
        allocate = self._device.allocate
        self._arena, self._places = allocate(0), self._constants
        self._blocks = [allocate(_ALIGNMENT) for _ in range(self._slot_count)]
        self._lent: Mapping[Buffer, Any] = {}
        self._scratch = [allocate(0)]  # those that were outgrown stay, for the graphs that use them

    def allocations(self) -> list[Any]:
        return [self._weights, self._arena, *self._blocks, *self._scratch]

    def lay_out(self, measure: Measure, lent: Mapping[Buffer, Any]) -> None:
        """Place the arena's slots for one run's sizes. `lent` has the elements of a stream's own buffers."""
        self._lent = lent
        sizes = [max(0 if x in lent else _byte_count(x, measure) for x in slot) for slot in self._planned]
        if sum(sizes) > len(self._arena):
            first = not len(self._arena)
            self._announce_move()
            self._arena, self._places = self._device.allocate(0), self._constants  # the old one goes first
            self._arena = self._device.allocate(sum(sizes) if first else _with_headroom(sum(sizes)))
        parts = self._arena[: sum(sizes)].split(sizes)
        self._places = self._constants | {
            x: part for slot, part in zip(self._planned, parts, strict=False) for x in slot
        }

    def reserve(self, buffer: Buffer, measure: Measure) -> None:
        """Make room for a buffer that is about to be written, keeping what it holds."""
        if (slot := self._slot_of.get(buffer)) is not None and buffer not in self._lent:
            old, needed = self._blocks[slot], _byte_count(buffer, measure)
            if needed > len(old):
                self._announce_move()
                self._blocks[slot] = self._device.allocate(_with_headroom(needed))
                self._blocks[slot][: len(old)].copy_(old)

    def scratch(self, buffers: Sequence[Buffer], measure: Measure) -> dict[Buffer, Any]:
        """A vector for each. Every launch is given the same memory."""
        if not buffers:
            return {}
        sizes = [_byte_count(buffer, measure) for buffer in buffers]
        if sum(sizes) > len(self._scratch[-1]):
            self._scratch.append(self._device.allocate(max(sum(sizes), 2 * len(self._scratch[-1]))))
        parts = self._scratch[-1][: sum(sizes)].split(sizes)
        return {x: part.view(torch_type(x.dtype)) for x, part in zip(buffers, parts, strict=True)}

    def swap(self, a: Buffer, b: Buffer) -> None:
        i, j = self._slot_of[a], self._slot_of[b]
        self._blocks[i], self._blocks[j] = self._blocks[j], self._blocks[i]

    def elements(self, buffer: Buffer) -> Any:
        """A vector with at least the buffer's elements."""
        if buffer in self._lent:
            return self._lent[buffer]
        block = self._blocks[self._slot_of[buffer]] if buffer in self._slot_of else self._places[buffer]
        return block.view(torch_type(buffer.dtype))

    def tensor(self, buffer: Buffer, measure: Measure) -> Any:
        return shaped(self.elements(buffer), [measure(dim) for dim in buffer.shape])

    def view(self, stored: Formula, measure: Measure) -> Any:
        """For a formula whose strides are not negative."""
        elements = self.elements(stored.buffer)[measure(stored.load.offset) :]
        return elements.as_strided([*map(measure, stored.shape)], [*map(measure, stored.strides)])

    @contextmanager
    def restoring(self, buffers: Sequence[Buffer]) -> Iterator[None]:
        saved = [(block, block.clone()) for block in map(self.elements, dict.fromkeys(buffers))]
        yield
        for block, contents in saved:
            block.copy_(contents)

    def _announce_move(self) -> None:
        self.version += 1
        for action in self.on_moving:
            action()

    def _upload(self, constants: Sequence[Buffer]) -> None:
        arrays = [np.ascontiguousarray(buffer.contents) for buffer in constants]
        sizes = [_aligned(array.nbytes) for array in arrays]
        self._weights = self._device.allocate(sum(sizes))
        self._constants = dict(zip(constants, self._weights.split(sizes) if sizes else (), strict=True))
        for place, array in zip(self._constants.values(), arrays, strict=True):
            fill(place[: array.nbytes], array.reshape(-1).view(np.uint8))


def shaped(elements: Any, shape: Sequence[int]) -> Any:
    return elements[: math.prod(shape)].view(shape)


def fill(tensor: Any, value: Any) -> None:
    """With the bits of an array or a tensor."""
    tensor.copy_(value.view(tensor.dtype) if is_foreign(value) else as_torch(value, tensor.dtype))


def cloned(tensor: Any, dtype: DType) -> Any:
    """On the device, if torch has the type."""
    shared = shared_type(dtype)
    return fetched(tensor, dtype) if shared is None else tensor.view(shared).clone()


def fetched(tensor: Any, dtype: DType) -> Array:
    array = np.empty(tensor.shape, dtype.numpy)
    as_torch(array, torch_type(dtype)).copy_(tensor)
    return array


def _byte_count(buffer: Buffer, measure: Measure) -> int:
    shape = [max(measure(dim), 0) for dim in buffer.shape]
    if math.prod(filter(None, shape)) > dims.MAX_SIZE:
        raise InputError(f"a tensor of shape {shape} would have more than {dims.MAX_SIZE} elements")
    return _aligned(math.prod(shape) * buffer.dtype.itemsize)


def _aligned(size: int) -> int:
    """Never 0, since an empty tensor has no address."""
    return max(-(-size // _ALIGNMENT), 1) * _ALIGNMENT


def _with_headroom(size: int) -> int:
    """What has grown once, such as a decoder's cache, tends to grow again."""
    return _aligned(size + size // 4)
