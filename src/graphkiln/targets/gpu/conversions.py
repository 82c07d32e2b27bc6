"""How each element type is held in memory and in registers, and how one becomes another."""

from __future__ import annotations

import math
from typing import Any

from graphkiln.ir import DType
from graphkiln.targets.gpu.small_floats import SMALL_FLOATS, decode_small, encode_small
from graphkiln.targets.gpu.writer import Writer

_FLOATS = (DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32, DType.FLOAT64, *SMALL_FLOATS)

NATIVE_TYPES = frozenset([DType.BOOL, *_FLOATS, *(dtype for dtype in DType if dtype.is_integer)])


def memory_type(dtype: DType) -> DType:
    if dtype.bits <= 8:
        return DType.INT8 if dtype.kind == "signed" else DType.UINT8
    return dtype


def register(dtype: DType) -> str:
    """The Triton type that arithmetic is carried out in."""
    return "tl.int1" if dtype is DType.BOOL else f"tl.{dtype.wide if dtype.is_float else memory_type(dtype)}"


def literal(value: Any, dtype: DType, shape: tuple[int, ...] = ()) -> str:
    number = float(value) if dtype.is_float else int(value)
    if number == 0 and math.copysign(1, number) < 0:  # Triton makes every zero constant positive
        return f"({literal(0, dtype, shape)} * -1.0)"
    text = repr(number) if math.isfinite(number) else f'float("{number}")'
    return f"tl.full({shape}, {text}, {register(dtype)})"


def decode(k: Writer, raw: str, dtype: DType) -> str:
    if dtype is DType.BOOL:
        return k.let("value", f"{raw} != 0")
    if dtype is DType.BFLOAT16:
        bits = f"{raw}.to(tl.uint16, bitcast=True).to(tl.uint32) << 16"
        return k.let("value", f"({bits}).to(tl.float32, bitcast=True)")
    if dtype in SMALL_FLOATS:
        return decode_small(k, raw, dtype)
    if dtype.bits < 8:
        return k.let("value", f"({raw} << {8 - dtype.bits}) >> {8 - dtype.bits}")
    return raw if dtype is dtype.wide else k.let("value", f"{raw}.to(tl.float32)")


def encode(k: Writer, value: str, dtype: DType, source: DType = DType.FLOAT32) -> str:
    """A narrow float may come from the register of a wider `source`."""
    if dtype in SMALL_FLOATS:
        return encode_small(k, value, source.wide, dtype)
    if dtype is DType.BFLOAT16:  # by hand, since the interpreter's conversion does not round
        bits = k.let("bits", f"{value}.to(tl.float32).to(tl.uint32, bitcast=True)")
        rounded = f"tl.where({value} != {value}, 0x7FC0, ({bits} + 0x7FFF + (({bits} >> 16) & 1)) >> 16)"
        return k.let("raw", f"{rounded}.to(tl.uint16).to(tl.bfloat16, bitcast=True)")
    if dtype.bits < 8:
        return k.let("raw", f"{value} & {2**dtype.bits - 1}")
    is_same = register(dtype) == f"tl.{memory_type(dtype)}"
    return value if is_same else k.let("raw", f"{value}.to(tl.{memory_type(dtype)})")


def cast(k: Writer, value: str, source: DType, dtype: DType) -> str:
    """The IR's `Cast`."""
    if dtype is DType.BOOL:
        return value if source is dtype else k.let("value", f"{value} != 0")
    if source.is_float and dtype.is_integer:
        value = _truncated(k, value, source, DType.UINT64 if dtype is DType.UINT64 else DType.INT64)
    is_rounded = dtype is not dtype.wide or dtype.bits < 8
    if register(source) != register(dtype) and not (is_rounded and source.is_float and dtype.is_float):
        value, source = k.let("value", f"{value}.to({register(dtype)})"), dtype
    return decode(k, encode(k, value, dtype, source), dtype) if is_rounded else value


def _truncated(k: Writer, x: str, source: DType, whole: DType) -> str:
    """Saturates, and gives 0 for NaN."""
    lowest, highest = whole.extremes
    low, high = (k.let("limit", literal(limit, source)) for limit in whole.extremes)
    inside = k.let("value", f"tl.where(({x} > {low}) & ({x} < {high}), {x}, 0.0).to(tl.{whole})")
    floored = f"tl.where({x} <= {low}, {literal(lowest, whole)}, {inside})"
    return k.let("value", f"tl.where({x} >= {high}, {literal(highest, whole)}, {floored})")
