"""Finds keys in a table by hashing. Each segment has slots of its own, so that they stay in cache.

for each row of a segment, in order:
    go from slot hash(row) to the first that is vacant or holds an equal row, and take it if it is vacant
for each key:
    go the same way from slot hash(key), and give what that slot holds
"""

from __future__ import annotations

from collections.abc import Sequence

from graphkiln.ir import DType, Node
from graphkiln.ops.segments import Find
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Kernel
from graphkiln.targets.cpu.emit import Int, Pointer, Val
from graphkiln.targets.cpu.kernels.lowerings import lowers
from graphkiln.targets.cpu.kernels.segments.bounds import mean_length, segment_bounds
from graphkiln.targets.cpu.kernels.writer import CpuRoutine, Work, Writer

_VACANT = -1
_SLOTS_FOR_A_ROW = 3  # most absent keys then meet a vacant slot at once; a segment has one more, so all do
_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # as a fraction of 2^64; multiplying by it spreads out consecutive keys
_CYCLES_FOR_A_KEY = 20


class _Slots:
    """Those of one segment."""

    def __init__(self, k: Writer, slots: Formula, offsets: Formula, segment: Int) -> None:
        self.k, (self.begin, self.end) = k, segment_bounds(k, offsets, segment)
        self.start = k.start_of(slots) + (_SLOTS_FOR_A_ROW * self.begin + segment)
        self.count = _SLOTS_FOR_A_ROW * (self.end - self.begin) + 1

    def place_of(self, key: Sequence[Val], table: Sequence[Formula]) -> Pointer:
        k, hashed = self.k, self.k.number(0, DType.UINT64)
        for part in key:
            hashed = ((hashed + part.to(DType.UINT64)) * _GOLDEN_RATIO) ^ (hashed >> 32)
        slot = k.variable(((hashed >> 32) * self.count.to(DType.UINT64) >> 32).to(DType.INT64))

        def holds_another() -> Val:
            row, differs = self.start[slot.value], k.variable(False, DType.BOOL)
            with k.if_(row.ne(_VACANT)):
                for stored, part in zip(_row(k, table, row), key, strict=True):
                    differs.value |= stored.ne(part)
            return differs.value

        with k.while_(holds_another):
            slot.value = (slot.value + 1).eq(self.count).select(0, slot.value + 1)
        return self.start + slot.value


def _row(k: Writer, columns: Sequence[Formula], index: Int) -> list[Val]:
    return [k.address(column, [index])[0] for column in columns]


class SlotFilling(CpuRoutine):
    def write(self, k: Writer, kernel: Kernel) -> Work:
        (offsets, *table), (all_slots,) = kernel.operands, kernel.results
        segments = offsets.shape[0] - 1
        for (segment,) in k.units([segments]):
            slots = _Slots(k, all_slots, offsets, segment)
            for index in k.range(slots.count):
                slots.start[index] = _VACANT
            for row in k.range(slots.begin, slots.end):
                place = slots.place_of(_row(k, table, row), table)
                place[0] = place[0].eq(_VACANT).select(row, place[0])
        return Work(segments, _CYCLES_FOR_A_KEY * mean_length(table[0].shape[0], segments))


class KeyLookup(CpuRoutine):
    def write(self, k: Writer, kernel: Kernel) -> Work:
        (all_slots, offsets, segments, *columns), (result,) = kernel.operands, kernel.results
        table, keys = columns[: len(columns) // 2], columns[len(columns) // 2 :]
        for (index,) in k.units(result.shape):
            slots = _Slots(k, all_slots, offsets, k.address(segments, [index])[0])
            k.address(result, [index])[0] = slots.place_of(_row(k, keys, index), table)[0]
        return Work(result.shape[0], _CYCLES_FOR_A_KEY)


@lowers(Find)
def _lower_find(s: Scheduler, node: Node) -> Formula:
    offsets, segments, *columns = map(s.store, node.inputs)
    table = columns[: len(columns) // 2]
    slots = s.allocate(DType.INT64, (_SLOTS_FOR_A_ROW * table[0].shape[0] + offsets.shape[0] - 1,))
    result = s.allocate(DType.INT64, node.output.shape)
    s.launch(SlotFilling(), [offsets, *table], slots)
    s.launch(KeyLookup(), [slots, offsets, segments, *columns], result)
    return result
