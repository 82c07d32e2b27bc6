"""Element types in memory and in registers.

Narrow floats are float32 in registers, and integers below a byte are bytes. In memory they are raw bits.
"""

from __future__ import annotations

from graphkiln.ir import DType
from graphkiln.ir.float_formats import FLOAT_FORMATS
from graphkiln.targets.cpu.emit.values import Val

_UNSIGNED = {1: DType.UINT8, 2: DType.UINT16, 4: DType.UINT32, 8: DType.UINT64}

NATIVE_TYPES = frozenset(
    [
        DType.BOOL,
        DType.FLOAT32,
        DType.FLOAT64,
        *FLOAT_FORMATS,
        *(dtype for dtype in DType if dtype.is_integer),
    ]
)


def register_type(dtype: DType) -> DType:
    if dtype.is_integer and dtype.bits < 8:
        return DType.INT8 if dtype.kind == "signed" else DType.UINT8
    return dtype.wide


def memory_type(dtype: DType) -> DType:
    return _UNSIGNED[dtype.itemsize] if dtype is DType.BOOL or register_type(dtype) is not dtype else dtype


def decode(raw: Val, dtype: DType) -> Val:
    """From what memory holds to a register."""
    if dtype.is_integer and dtype.bits < 8:
        return raw.to(register_type(dtype)) << (8 - dtype.bits) >> (8 - dtype.bits)
    if dtype not in FLOAT_FORMATS:
        return raw.to(dtype)
    if dtype is DType.FLOAT16 and raw.f.machine.converts_float16:
        return raw.bits_as(dtype).to(DType.FLOAT32)
    code, form, sign_bit = raw.to(DType.UINT32), FLOAT_FORMATS[dtype], 1 << (dtype.bits - 1)
    if dtype is DType.BFLOAT16:
        return (code << 16).bits_as(DType.FLOAT32)
    magnitude = code & (sign_bit - 1)
    x = (magnitude << (23 - form.mantissa_bits)).bits_as(DType.FLOAT32) * 2.0 ** (127 - form.bias)
    if form.nan is not None:
        x = (code.eq(sign_bit) if form.nan == sign_bit else magnitude > form.largest).select(float("nan"), x)
    if form.infinity is not None:
        x = magnitude.eq(form.infinity).select(float("inf"), x)
    return (code & sign_bit).ne(0).select(-x, x)


def encode(x: Val, dtype: DType) -> Val:
    """From a register to what memory holds. A float64 is rounded only once."""
    if dtype.is_integer and dtype.bits < 8:
        return x.to(DType.UINT8) & (2**dtype.bits - 1)
    if dtype not in FLOAT_FORMATS:
        return x.to(memory_type(dtype))
    if dtype is DType.FLOAT16 and x.dtype is DType.FLOAT32 and x.f.machine.converts_float16:
        return x.to(dtype).bits_as(DType.UINT16)
    form, sign_bit, word = FLOAT_FORMATS[dtype], 1 << (dtype.bits - 1), _UNSIGNED[x.dtype.itemsize]
    mantissa_bits, bias = (23, 127) if x.dtype is DType.FLOAT32 else (52, 1023)
    dropped, magnitude = mantissa_bits - form.mantissa_bits, abs(x)
    bits = magnitude.bits_as(word)
    rounded = (bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped
    # Adding this makes the hardware round to the spacing of the format's subnormals.
    rounder = x.f.number(2.0 ** (1 - form.bias + dropped), x.dtype)
    subnormal = (magnitude + rounder).bits_as(word) - rounder.bits_as(word)
    normal = rounded - ((bias - form.bias) << form.mantissa_bits)
    code = (magnitude < 2.0 ** (1 - form.bias)).select(subnormal, normal)
    code = (code > form.largest).select(form.infinity or form.nan or form.largest, code)
    code = x.is_nan().select(form.nan or sign_bit, code)
    signed = code | ((x.bits_as(word) >> (x.dtype.bits - dtype.bits)) & sign_bit)
    return (code.eq(0).select(0, signed) if form.nan == sign_bit else signed).to(memory_type(dtype))


def cast(x: Val, dtype: DType) -> Val:
    """The IR's `Cast`."""
    if x.dtype.is_float and dtype.is_integer:
        x = _truncated(x, dtype)
    elif dtype in FLOAT_FORMATS and not x.dtype.is_float:
        x = x.to(DType.FLOAT64 if x.dtype.bits > 16 else DType.FLOAT32)
    return x.to(dtype) if register_type(dtype) is dtype else decode(encode(x, dtype), dtype)


def _truncated(x: Val, dtype: DType) -> Val:
    """To a 64-bit integer, saturating."""
    whole = DType.UINT64 if dtype is DType.UINT64 else DType.INT64
    lowest, highest = whole.extremes
    # Only AVX-512 and Arm convert a vector to 64 bits. Elsewhere, ordinary numbers go through 32.
    has_shortcut = x.lanes > 1 and x.f.machine.architecture == "x86_64" and x.f.machine.vector_bytes < 64
    result = x.f.variable(0, whole, x.lanes)
    for is_ordinary in x.f.either(has_shortcut and ~(~((x > max(lowest, -(2.0**31))) & (x < 2.0**31))).any()):
        if is_ordinary:
            result.value = x.to(DType.INT32).to(whole)
        else:
            too_large = x >= float(highest)
            bounded = (too_large | x.is_nan()).select(0, x.at_least(lowest))
            result.value = too_large.select(highest, bounded.to(whole))
    return result.value


def nearest_int32(x: Val) -> Val:
    """A float that is too negative gives the lowest int32. The caller keeps it from being too large."""
    is_x86 = x.f.machine.architecture == "x86_64"
    name, x = ("lrint", x) if is_x86 else ("fptosi.sat", x.intrinsic("roundeven"))
    types = f"{x.suffix.replace('f', 'i')}.{x.suffix}"
    return x.f.call(f"llvm.{name}.{types}", x, returns=DType.INT32, lanes=x.lanes)


def saturated(x: Val, dtype: DType) -> Val:
    """From int32 to a byte."""
    f = x.f
    if f.machine.vector_bytes != 64 or x.lanes != 64:
        lowest, highest = dtype.extremes
        return x.at_least(lowest).at_most(highest).to(dtype)
    # LLVM would narrow each of the four vectors alone, at three times the cost.
    a, b, c, d = (x.shuffle(range(first, first + 16)) for first in range(0, 64, 16))
    pack = "llvm.x86.avx512.pack{}.512".format
    words = [f.call(pack("ssdw"), *pair, returns=DType.INT16, lanes=32) for pair in ((a, b), (c, d))]
    mixed = f.call(pack("sswb" if dtype is DType.INT8 else "uswb"), *words, returns=dtype, lanes=64)
    return mixed.bits_as(DType.INT32).shuffle(4 * (n % 4) + n // 4 for n in range(16)).bits_as(dtype)
