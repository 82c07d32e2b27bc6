"""Looks up bytes in a table of 256, which no index can leave."""

from __future__ import annotations

from graphkiln.ir import DType
from graphkiln.targets.cpu.emit.pointers import Lanes, Pointer
from graphkiln.targets.cpu.emit.values import Val, joined


def look_up_bytes(table: Pointer, index: Val) -> Val:
    if table.f.machine.vector_bytes == 64 and index.lanes % 16 == 0:
        parts = (index.shuffle(range(first, first + 16)) for first in range(0, index.lanes, 16))
        return joined([_permuted(table, part) for part in parts]).to(table.dtype)
    if index.lanes == 1:
        return table[index.to(DType.INT64)]
    result = table.f.number(0, table.dtype).spread(index.lanes)
    for lane in range(index.lanes):
        result = result.with_lane(lane, table[index.lane(lane).to(DType.INT64)])
    return result


def _permuted(table: Pointer, index: Val) -> Val:
    """The table fits four AVX-512 registers. This picks each byte's word, and shifts the byte to its end."""
    f, index = table.f, index.to(DType.INT32)
    quarters = [(table.of(DType.INT32) + first).load(Lanes(16)) for first in range(0, 64, 16)]
    low, high = (
        f.call("llvm.x86.avx512.vpermi2var.d.512", a, index >> 2, b, returns=DType.INT32, lanes=16)
        for a, b in (quarters[:2], quarters[2:])
    )
    return (index < 128).select(low, high) >> ((index & 3) << 3)
