"""Picks each kernel's tiling by timing the candidates on the device, with the data of a real run."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import triton

from graphkiln.errors import GraphkilnError
from graphkiln.ir import Array
from graphkiln.ir.float_formats import FLOAT_FORMATS
from graphkiln.runtime.cache import cache_folder
from graphkiln.runtime.digests import digest_of
from graphkiln.runtime.saved import replacing
from graphkiln.schedule.steps import Kernel
from graphkiln.targets.gpu.binding import Binder
from graphkiln.targets.gpu.device import Action, Device
from graphkiln.targets.gpu.faults import Faults
from graphkiln.targets.gpu.launches import Launch
from graphkiln.targets.gpu.machine import Machine
from graphkiln.targets.gpu.memory import Memory, fetched
from graphkiln.targets.gpu.policy import Measure, Tiling
from graphkiln.targets.gpu.small_floats import SMALL_FLOATS

_REPEATS = 16
_NOISE = 0.03  # a candidate must gain more than this on the default
_MAX_PARTS = 1 << 12
# The order of a sum may move a result by this share of the largest, or by the second if operands are rounded.
_TOLERANCE, _ROUNDED_TOLERANCE = 1e-4, 1e-2


class Tuner(Binder):
    """Sizes that round up to the same powers of two share a choice, so a growing one is seldom timed."""

    def __init__(self, device: Device, memory: Memory, faults: Faults) -> None:
        super().__init__(device, memory, faults)
        self._choices = _Choices(device)

    def tiling(self, launch: Launch, sizes: Measure, *, has_data: bool = True) -> Tiling:
        candidates, kernel = launch.candidates(sizes), launch.step
        if len(candidates) < 2 or not isinstance(kernel, Kernel) or 0 in map(sizes, kernel.results[0].shape):
            return super().tiling(launch, sizes)
        tiles = sorted({x._replace(parts=1) for x in candidates})
        magnitudes = [max(sizes(dim) - 1, 0).bit_length() for x in kernel.operands for dim in x.shape]
        key = digest_of(repr((launch.code(launch.tilings[0]).kernels[0].source, tiles, magnitudes)).encode())
        chosen = self._choices.get(key)
        if chosen and _is_usable(chosen, launch, tiles):
            return chosen
        if not has_data:  # agreeing on whatever the memory holds would prove nothing
            return super().tiling(launch, sizes)
        self._choices.put(key, chosen := self._quickest(launch, kernel, sizes, candidates))
        return chosen

    def _quickest(
        self, launch: Launch, kernel: Kernel, sizes: Measure, candidates: Sequence[Tiling]
    ) -> Tiling:
        destination = kernel.results[0]
        result = self.memory.view(destination, sizes)
        bits = result.view(getattr(torch, f"int{8 * result.element_size()}"))

        def outcome(actions: Sequence[Action]) -> Array:
            bits.fill_(-1)  # or a candidate that wrote nothing would seem right
            for action in actions:
                action()
            return fetched(result, destination.dtype)

        default = super().tiling(launch, sizes)
        expected = outcome(actions := self.actions(launch, default, sizes))
        times = {default: self.device.seconds(actions, _REPEATS) * (1 - _NOISE)}
        for tiling in (x for x in candidates if x != default):
            try:
                actions = self.actions(launch, tiling, sizes)
            except GraphkilnError:  # it does not fit this GPU
                continue
            if _agree(outcome(actions), expected, _tolerance(kernel, self.device.machine)):
                times[tiling] = self.device.seconds(actions, _REPEATS)
        return min(times, key=times.__getitem__)


def _is_usable(tiling: Tiling, launch: Launch, tiles: Sequence[Tiling]) -> bool:
    """The cache's file may have been damaged."""
    known = {*tiles, *(lighter for tile in tiles for lighter in launch.lighter(tile))}
    return tiling._replace(parts=1) in known and 1 <= tiling.parts <= (_MAX_PARTS if launch.can_split else 1)


def _tolerance(kernel: Kernel, machine: Machine) -> float | None:
    """As a share of the largest result. None if results must be equal."""
    dtype = kernel.results[0].dtype
    if not dtype.is_float:
        return None
    if dtype in SMALL_FLOATS:  # a sum near a tie may round to either neighbour
        return 2.0 ** -FLOAT_FORMATS[dtype].mantissa_bits
    is_rounded = machine.tf32 or dtype.bits <= 16 or any(x.dtype.bits <= 16 for x in kernel.operands)
    return _ROUNDED_TOLERANCE if is_rounded else _TOLERANCE


def _agree(actual: Array, expected: Array, tolerance: float | None) -> bool:
    if tolerance is None:
        return np.array_equal(actual, expected)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True)


class _Choices:
    """One file in the cache for each kind of GPU. Nothing that goes wrong with it is an error."""

    def __init__(self, device: Device) -> None:
        name = digest_of(repr((device.name, device.machine, triton.__version__)).encode())
        self._path = os.path.join(cache_folder(), f"{name}.tilings")
        self._known = self._read()

    def get(self, key: str) -> Tiling | None:
        numbers = self._known.get(key)
        is_whole = isinstance(numbers, list) and [*map(type, numbers)] == [int] * len(Tiling._fields)
        return Tiling(*self._known[key]) if is_whole else None

    def put(self, key: str, tiling: Tiling) -> None:
        self._known = self._read() | self._known | {key: list(tiling)}  # other programs add to it too
        with suppress(OSError, GraphkilnError):
            os.makedirs(os.path.dirname(self._path), mode=0o700, exist_ok=True)
            with replacing(self._path) as file:
                file.write(json.dumps(self._known).encode())

    def _read(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, RecursionError), open(self._path) as file:
            if isinstance(known := json.load(file), dict):
                return known
        return {}
