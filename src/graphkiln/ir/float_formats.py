"""The bits of each float that is narrower than float32, for targets that convert them by hand."""

from __future__ import annotations

from typing import NamedTuple

from graphkiln.ir.dtypes import DType


class FloatFormat(NamedTuple):
    mantissa_bits: int
    bias: int
    largest: int  # the code of the largest finite magnitude
    infinity: int | None
    nan: int | None  # a format whose NaN is the sign bit alone has no negative zero


FLOAT_FORMATS = {
    DType.FLOAT16: FloatFormat(10, 15, 0x7BFF, 0x7C00, 0x7E00),
    DType.BFLOAT16: FloatFormat(7, 127, 0x7F7F, 0x7F80, 0x7FC0),
    DType.FLOAT8_E5M2: FloatFormat(2, 15, 0x7B, 0x7C, 0x7E),
    DType.FLOAT8_E4M3FN: FloatFormat(3, 7, 0x7E, None, 0x7F),
    DType.FLOAT8_E5M2FNUZ: FloatFormat(2, 16, 0x7F, None, 0x80),
    DType.FLOAT8_E4M3FNUZ: FloatFormat(3, 8, 0x7F, None, 0x80),
    DType.FLOAT6_E3M2: FloatFormat(2, 3, 0x1F, None, None),
    DType.FLOAT6_E2M3: FloatFormat(3, 1, 0x1F, None, None),
    DType.FLOAT4_E2M1: FloatFormat(1, 1, 0x7, None, None),
}

FLOAT8S = tuple(dtype for dtype in FLOAT_FORMATS if dtype.bits == 8)
