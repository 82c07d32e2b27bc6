"""Floats of 8 bits or fewer, which memory holds as bytes and registers as float32.

Few GPUs convert them, and no two alike, so this moves the bits: the exponent and the mantissa of a code,
put in the same places of a float32, are the right number but for a power of two.
"""

from __future__ import annotations

from graphkiln.ir import DType
from graphkiln.ir.float_formats import FLOAT_FORMATS
from graphkiln.targets.gpu.writer import Writer

SMALL_FLOATS = frozenset(dtype for dtype in FLOAT_FORMATS if dtype.bits <= 8)

# Triton's names for those that some matrix instruction takes.
TRITON_NAMES = {
    DType.FLOAT8_E4M3FN: "tl.float8e4nv",
    DType.FLOAT8_E5M2: "tl.float8e5",
    DType.FLOAT8_E4M3FNUZ: "tl.float8e4b8",
    DType.FLOAT8_E5M2FNUZ: "tl.float8e5b16",
}

_E4M3FN_LIMIT = 464.0  # halfway from its largest value to the code after it, which is NaN


def decode_small(k: Writer, raw: str, dtype: DType) -> str:
    form, sign_bit = FLOAT_FORMATS[dtype], 1 << (dtype.bits - 1)
    code = k.let("code", f"{raw}.to(tl.uint32)")
    magnitude = k.let("magnitude", f"{code} & {sign_bit - 1}")
    bits = f"({magnitude} << {23 - form.mantissa_bits}) | (({code} & {sign_bit}) << {32 - dtype.bits})"
    value = k.let("value", f"({bits}).to(tl.float32, bitcast=True) * {2.0 ** (127 - form.bias)}")
    if form.infinity:
        value = k.let("value", f'tl.where({magnitude} == {form.infinity}, {value} * float("inf"), {value})')
    if form.nan is None:
        return value
    is_nan = (
        f"{code} == {sign_bit}" if form.nan == sign_bit else f"{magnitude} > {form.infinity or form.largest}"
    )
    return k.let("value", f'tl.where({is_nan}, float("nan"), {value})')


def encode_small(k: Writer, value: str, source: DType, dtype: DType) -> str:
    """Rounds a float32 or a float64 once, to the nearest even. One that is too large does not saturate."""
    if k.machine.rounds_to_float8 and (source, dtype) == (DType.FLOAT32, DType.FLOAT8_E4M3FN):
        bounded = (
            f'tl.where(tl.abs({value}) > {_E4M3FN_LIMIT}, float("nan"), {value})'  # or it would saturate
        )
        return k.let("raw", f"{bounded}.to({TRITON_NAMES[dtype]}).to(tl.uint8, bitcast=True)")
    form, sign_bit = FLOAT_FORMATS[dtype], 1 << (dtype.bits - 1)
    mantissa_bits, bias = (23, 127) if source is DType.FLOAT32 else (52, 1023)
    dropped = mantissa_bits - form.mantissa_bits

    def bits_of(x: str) -> str:
        return k.let("bits", f"({x}).to(tl.uint{source.bits}, bitcast=True)")

    magnitude = k.let("magnitude", f"tl.abs({value})")
    bits = bits_of(magnitude)
    rounded = f"({bits} + {(1 << (dropped - 1)) - 1} + (({bits} >> {dropped}) & 1)) >> {dropped}"
    normal = k.let("code", f"({rounded}) - {(bias - form.bias) << form.mantissa_bits}")
    # Adding this makes the hardware round to the spacing of the format's subnormals.
    rounder = 2.0 ** (1 - form.bias + dropped)
    subnormal = f"{bits_of(f'{magnitude} + {rounder}')} & {sign_bit - 1}"
    code = k.let("code", f"tl.where({magnitude} < {2.0 ** (1 - form.bias)}, {subnormal}, {normal})")
    code = k.let(
        "code", f"tl.where({code} > {form.largest}, {form.infinity or form.nan or form.largest}, {code})"
    )
    code = k.let("code", f"tl.where({value} != {value}, {form.nan or sign_bit}, {code})")
    signed = f"{code} | (({bits_of(value)} >> {source.bits - dtype.bits}) & {sign_bit})"
    if form.nan == sign_bit:
        signed = f"tl.where({code} == 0, 0, {signed})"
    return k.let("raw", f"({signed}).to(tl.uint8)")
