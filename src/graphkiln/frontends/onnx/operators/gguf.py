"""DequantizePacked: the block formats of GGUF files.

A decoder gives a row of numbers for each block of bytes. The formats that index large codebooks are left out.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from graphkiln.errors import ModelError
from graphkiln.frontends.onnx.registry import importer
from graphkiln.frontends.onnx.tensors import element_type
from graphkiln.ir import DType, Value
from graphkiln.ops import Bitcast, Builder

_NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@dataclass(frozen=True)
class Blocks:
    """Reads fields, given by their range of bytes, from every block at once."""

    g: Builder
    data: Value  # uint8 [blocks, bytes]

    def flat(self, x: Value) -> Value:
        return self.g.reshape(x, (x.shape[0], math.prod(map(self.g.assume, x.shape[1:]))))

    def grouped(self, x: Value, groups: int) -> Value:
        return self.g.reshape(x, (x.shape[0], groups, x.shape[1] // groups))

    def unsigned(self, start: int, stop: int) -> Value:
        return self.g.cast(self.data[:, start:stop], DType.INT32)

    def signed(self, start: int, stop: int) -> Value:
        return (self.unsigned(start, stop) ^ 128) - 128

    def real(self, start: int, dtype: DType = DType.FLOAT16) -> Value:
        g, whole = self.g, DType[f"UINT{dtype.bits}"]
        parts = (
            g.apply("shl", self.unsigned(start + at, start + at + 1), 8 * at) for at in range(dtype.itemsize)
        )
        return g.widen(g.emit(Bitcast(dtype), g.cast(reduce(Value.__add__, parts), whole)))

    def codes(self, start: int, stop: int, bits: int, run: int) -> Value:
        """Each `run` bytes give their lowest `bits` bits in turn, then their next, and so on."""
        runs = self.grouped(self.unsigned(start, stop), (stop - start) // run)[:, :, None]
        shifts = self.g.constant(range(0, 8, bits), DType.INT32)[:, None]
        return self.flat(self.g.apply("shr", runs, shifts) & (2**bits - 1))

    def levels(self, table: Sequence[float], codes: Value) -> Value:
        return self.g.gather(self.g.constant(table, DType.FLOAT32), 0, codes)

    def times(self, scales: Value, codes: Value, offsets: Value | None = None) -> Value:
        """Each scale, and each offset, serves an equal share of the codes."""
        shares = self.grouped(self.g.cast(codes, DType.FLOAT32), self.g.assume(scales.shape[1]))
        y = scales[..., None] * shares
        return self.flat(y if offsets is None else y + offsets[..., None])


def _five_bits(b: Blocks, start: int) -> Value:
    return b.codes(start + 4, start + 20, 4, 16) + b.codes(start, start + 4, 1, 1) * 16


def _q2_k(b: Blocks) -> Value:
    nibbles = b.codes(0, 16, 4, 16)
    scales, offsets = b.times(b.real(80), nibbles[:, :16]), b.times(-b.real(82), nibbles[:, 16:])
    return b.times(scales, b.codes(16, 80, 2, 32), offsets)


def _q3_k(b: Blocks) -> Value:
    scales = b.times(b.real(108), b.codes(96, 104, 4, 8) + b.codes(104, 108, 2, 4) * 16 - 32)
    return b.times(scales, b.codes(32, 96, 2, 32) + b.codes(0, 32, 1, 32) * 4 - 4)


def _with_six_bit_scales(b: Blocks, codes: Value) -> Value:
    """Of eight scales and eight offsets, the last four take their top bits from the bytes of the first."""

    def eight(start: int, low: Value) -> Value:
        first = b.unsigned(start, start + 4)
        return b.g.concat([first & 63, low + first / 64 * 16], 1)

    lows = b.codes(12, 16, 4, 4)
    return b.times(
        b.times(b.real(0), eight(4, lows[:, :4])), codes, b.times(-b.real(2), eight(8, lows[:, 4:]))
    )


def _q6_k(b: Blocks) -> Value:
    codes = b.codes(0, 128, 4, 64) + b.codes(128, 192, 2, 32) * 16 - 32
    return b.times(b.times(b.real(208), b.signed(192, 208)), codes)


def _iq4_xs(b: Blocks) -> Value:
    scales = b.times(b.real(0), b.codes(4, 8, 4, 1) + b.codes(2, 4, 2, 1) * 16 - 32)
    return b.times(scales, b.levels(_NONLINEAR_LEVELS, b.codes(8, 136, 4, 16)))


def _tq1_0(b: Blocks) -> Value:
    """A byte is a fraction of 256, whose digits in base 3 are the codes."""
    runs = (0, 32, 5), (32, 48, 5), (48, 52, 4)
    shifted = [b.unsigned(start, stop) * 3**digit for start, stop, digits in runs for digit in range(digits)]
    return b.times(b.real(52), (b.g.concat(shifted, 1) & 255) * 3 / 256 - 1)


def _mxfp4(b: Blocks) -> Value:
    halved = b.levels([2.0 ** (exponent - 128) for exponent in range(256)], b.unsigned(0, 1))
    return b.times(halved, b.levels(_DOUBLED_FLOAT4, b.codes(1, 17, 4, 16)))


def _nvfp4(b: Blocks) -> Value:
    """The scales are float8e4m3 without a sign, and its NaN counts as 0."""
    magnitudes = [(code % 8 + 8 * (code > 7)) * 2.0 ** (max(code // 8, 1) - 11) for code in range(128)]
    halved = b.levels([*magnitudes[:-1], 0, *magnitudes], b.unsigned(0, 4))
    return b.times(halved, b.levels(_DOUBLED_FLOAT4, b.codes(4, 36, 4, 8)))


# For each format, the numbers in a block, its bytes, and its decoder.
FORMATS: dict[str, tuple[int, int, Callable[[Blocks], Value]]] = {
    "gguf:q1_0": (128, 18, lambda b: b.times(b.real(0), b.codes(2, 18, 1, 1) * 2 - 1)),
    "gguf:q2_0": (64, 18, lambda b: b.times(b.real(0), b.codes(2, 18, 2, 1) - 1)),
    "gguf:q4_0": (32, 18, lambda b: b.times(b.real(0), b.codes(2, 18, 4, 16) - 8)),
    "gguf:q4_1": (32, 20, lambda b: b.times(b.real(0), b.codes(4, 20, 4, 16), b.real(2))),
    "gguf:q5_0": (32, 22, lambda b: b.times(b.real(0), _five_bits(b, 2) - 16)),
    "gguf:q5_1": (32, 24, lambda b: b.times(b.real(0), _five_bits(b, 4), b.real(2))),
    "gguf:q8_0": (32, 34, lambda b: b.times(b.real(0), b.signed(2, 34))),
    "gguf:q8_1": (32, 36, lambda b: b.times(b.real(0), b.signed(4, 36))),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, lambda b: _with_six_bit_scales(b, b.codes(16, 144, 4, 32))),
    "gguf:q5_k": (
        256,
        176,
        lambda b: _with_six_bit_scales(b, b.codes(48, 176, 4, 32) + b.codes(16, 48, 1, 32) * 16),
    ),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:q8_k": (256, 292, lambda b: b.times(b.real(0, DType.FLOAT32), b.signed(4, 260))),
    "gguf:iq4_nl": (32, 18, lambda b: b.times(b.real(0), b.levels(_NONLINEAR_LEVELS, b.codes(2, 18, 4, 16)))),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:tq1_0": (256, 54, _tq1_0),
    "gguf:tq2_0": (256, 66, lambda b: b.times(b.real(64), b.codes(0, 64, 2, 32) - 1)),
    "gguf:mxfp4": (32, 17, _mxfp4),
    "gguf:nvfp4": (64, 36, _nvfp4),
}


@importer("DequantizePacked")
def dequantize_packed(
    g: Builder, x: Value, *, format: str, shape: Sequence[int], output_dtype: int = 1
) -> Value:
    if format not in FORMATS:
        raise ModelError(f"format {format!r} is not supported; these are: {', '.join(FORMATS)}")
    numbers, size, decode = FORMATS[format]
    if x.dtype is not DType.UINT8 or not shape or min(shape) < 0 or shape[-1] % numbers:
        raise ModelError(f"cannot decode {x.type} to a shape of {shape}, in blocks of {numbers}")
    blocks = math.prod(shape) // numbers
    x = g.with_shape(x, [blocks * size], "the bytes given and those that the shape needs")
    return g.cast(
        g.reshape(decode(Blocks(g, g.reshape(x, (blocks, size)))), shape), element_type(output_dtype)
    )
