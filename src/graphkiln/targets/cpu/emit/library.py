"""The C library, for the rare operands that a vector method cannot take."""

from __future__ import annotations

from graphkiln.ir import DType
from graphkiln.targets.cpu.emit.pointers import Lanes
from graphkiln.targets.cpu.emit.values import Val


def or_library(usual: Val, is_rare: Val, name: str, *operands: Val) -> Val:
    """`usual`, but in rare lanes the result of a double-precision function."""
    f = usual.f
    result = f.variable(usual)
    with f.if_(is_rare.any(), rare=True):
        # Lanes go through memory, or every call would save and restore whole vectors.
        slots = [f.stack(usual.lanes, DType.FLOAT64) for _ in operands]
        for slot, operand in zip(slots, operands, strict=True):
            slot.store(operand.to(DType.FLOAT64))
        for lane in f.range(usual.lanes):
            slots[0][lane] = f.call(name, *(slot[lane] for slot in slots), returns=DType.FLOAT64)
        result.value = is_rare.select(slots[0].load(Lanes(usual.lanes)).to(usual.dtype), usual)
    return result.value
