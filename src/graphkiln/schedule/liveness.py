"""Decides which temporary buffers may share memory."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from graphkiln.ir import dims
from graphkiln.schedule.expressions import Buffer
from graphkiln.schedule.steps import Branch, Repeat, Schedule, Spread, Step, Swap
from graphkiln.schedule.storage import MAX_PRIVATE_BYTES, Storage
from graphkiln.schedule.storage_checker import check_storage
from graphkiln.schedule.strides import nominal

_MAX_SLOTS_COMPARED = 32  # keeps planning linear in the number of buffers


class _Region(NamedTuple):
    """A step whose blocks run many times, so that what comes in from outside must last through all of it."""

    step: Step
    first: int
    last: int
    buffers: set[Buffer]


@dataclass
class _Lifetimes:
    spans: dict[Buffer, list[int]] = field(default_factory=dict)  # the first and the last time of use
    conditional: set[Buffer] = field(default_factory=set)  # first used in a block that may not run
    swapped: set[Buffer] = field(default_factory=set)
    regions: list[_Region] = field(default_factory=list)
    time: int = 0

    def trace(self, steps: list[Step], *, conditional: bool = False) -> set[Buffer]:
        """Gives the buffers that the steps use."""
        touched: set[Buffer] = set()
        for step in steps:
            self.time += 1
            start = self.time
            for buffer in (*step.reads, *step.writes):
                if buffer not in self.spans and conditional:
                    self.conditional.add(buffer)
                self.spans.setdefault(buffer, [start, start])[1] = start
                touched.add(buffer)
            if isinstance(step, Swap):
                self.swapped.update(step.reads)
            may_not_run = conditional or isinstance(step, Branch | Repeat)
            inside = set().union(*(self.trace(block, conditional=may_not_run) for block in step.blocks))
            if isinstance(step, Repeat | Spread):
                self.regions.append(_Region(step, start, self.time, inside))
            touched |= inside
        return touched


def plan_storage(schedule: Schedule) -> Storage:
    """Inputs and constants get no slot, and nor do outputs whose shapes the caller can know beforehand."""
    lifetimes = _Lifetimes()
    lifetimes.trace(schedule.steps)
    spans, end = lifetimes.spans, lifetimes.time + 1
    for buffer in schedule.outputs:
        spans.setdefault(buffer, [end, end])[1] = end
    given = {*schedule.inputs, *(buffer for buffer in schedule.outputs if not _is_late(buffer))}
    given.update(buffer for buffer in spans if buffer.contents is not None)

    private: dict[Spread, list[Buffer]] = {}
    for step, first, last, inside in lifetimes.regions:
        local = {
            buffer for buffer in inside - given if first <= spans[buffer][0] and spans[buffer][1] <= last
        }
        if isinstance(step, Spread):
            local = set(filter(_is_bounded, local))  # the tasks fill a larger one together, read or not
        for buffer in inside - local:
            spans[buffer] = [min(spans[buffer][0], first), max(spans[buffer][1], last)]
        if isinstance(step, Spread):
            private[step] = [buffer for buffer in spans if buffer in local]
            given |= local

    planned: dict[Buffer, list[int]] = {}
    growing: dict[Buffer, list[int]] = {}
    for buffer, span in spans.items():
        if buffer in lifetimes.swapped:
            growing[buffer] = [0, end]
        elif buffer not in given:
            kind = growing if buffer in lifetimes.conditional or _is_late(buffer) else planned
            kind[buffer] = span
    storage = Storage(_share(planned), _share(growing), private)
    check_storage(schedule, storage)
    return storage


def _is_bounded(buffer: Buffer) -> bool:
    return buffer.most_bytes <= MAX_PRIVATE_BYTES


def _is_late(buffer: Buffer) -> bool:
    return any(map(dims.is_late, buffer.shape))


def _share(spans: dict[Buffer, list[int]]) -> list[list[Buffer]]:
    """Each buffer takes the free slot nearest in size; among equals the last freed, which is in cache."""
    slots: list[list[Buffer]] = []
    sizes: list[int] = []
    free: list[int] = []
    releases: defaultdict[int, list[int]] = defaultdict(list)
    now = 0
    for buffer, (first, last) in sorted(spans.items(), key=lambda item: item[1][0]):
        for time in range(now, first):
            free += releases.pop(time, ())
        now = first
        size = nominal(dims.product(buffer.shape)) * buffer.dtype.itemsize
        if free:
            recent = reversed(free[-_MAX_SLOTS_COMPARED:])
            slot = min(recent, key=lambda slot: (sizes[slot] < size, abs(sizes[slot] - size)))
            free.remove(slot)
        else:
            slot = len(slots)
            slots.append([])
            sizes.append(0)
        slots[slot].append(buffer)
        sizes[slot] = max(sizes[slot], size)
        releases[last].append(slot)
    return slots
