"""Integer operators, and the quantised patterns that `quantisation.py` looks for.

Scales are powers of two, so that every implementation must round alike.
"""

import numpy as np

from graphkiln.ir import DType
from tests.fuzz.choices import WIDTHS, step
from tests.fuzz.peer import need
from tests.fuzz.steps.indexing import look_up
from tests.fuzz.steps.movement import cut, pad, reshape, transpose
from tests.fuzz.steps.products import scale_and_shift
from tests.fuzz.steps.windows import filters, image, window

_BYTES = ["uint8", "int8"]
_SOURCES = ["float32"]


def _codes(g, shape, dtype, *, reduced=False):
    """On some CPUs, ONNX Runtime's products saturate unless signed weights are `reduced` to 7 bits."""
    need(all(isinstance(size, int) for size in shape))
    low, high = (-64, 63) if reduced and dtype == "int8" else DType.of(dtype).extremes
    return np.asarray(g.numbers.integers(low, high + 1, shape)).astype(dtype)


def _scale(g, shape=(), smallest=-7):
    return np.asarray(2.0 ** g.numbers.integers(smallest, smallest + 3, shape), np.float32)


def _zero(g, shape, dtype):
    return np.zeros(shape, dtype) if g.chance(0.4) else _codes(g, shape, dtype, reduced=True)


def _parameters(g):
    return _scale(g), _zero(g, (), g.choice(_BYTES))


def _round_trip(g, x, parameters):
    return g.add("DequantizeLinear", g.add("QuantizeLinear", x, *parameters), *parameters)


def _dequantised_weights(g, shape, channel):
    """With one scale, one for each channel, or one for each block. Now and then along another axis."""
    dtype, axis = g.choice([*_BYTES * 2, "int4", "uint4"]), g.usually(channel, 1 - channel)
    codes, fields = _codes(g, shape, dtype), {"axis": axis}
    match g.randrange(4):
        case 0:
            sizes = []
        case 1:
            sizes, fields = list(shape), {"axis": 1 - axis, "block_size": g.choice([2, 3, 16, 32])}
            sizes[1 - axis] = -(-shape[1 - axis] // fields["block_size"])
        case _:
            sizes = [shape[axis]]
    return g.add("DequantizeLinear", codes, _scale(g, sizes), _zero(g, sizes, dtype), **fields)


def _maybe_requantised(g, x, channel):
    """Now and then with a bias, a clipping activation, or a quantised sum after it."""

    def rounded(y):
        if g.chance(0.4):
            y = g.add("Relu", y) if g.flag() else g.add("Clip", y, g.choice([0.0, -1.25]), 6.0)
        return _round_trip(g, y, (_scale(g, smallest=-3), _parameters(g)[1]))

    x = scale_and_shift(g, x, channel) if g.chance(0.4) else x
    if not x.is_exact or g.chance(0.3):
        return x
    x = rounded(x)
    if g.chance(0.4):
        return rounded(g.either_order(g.choice(["Add", "Sub"]), x, rounded(g.twin(x))))
    return x


def _layer(g, x):
    """A layer's input and width. Now and then it is a decoder's: a few long rows, with all their digits."""
    if not (g.is_young and g.chance(0.4)):
        return g.suited(x, types=_SOURCES), g.choice(WIDTHS)
    depth = g.choice([96, 128, 200, 256, 520])
    x = g.fed([(rows, depth) for rows in g.size([1, 1, 1, 3, 7])], "float32")
    return g.add("Sin", x) if g.flag() else x, g.choice([64, 100, 129])


@step(4)
def multiply_dequantised(g, x):
    x, width = _layer(g, x)
    x = _round_trip(g, x, _parameters(g)) if x.is_exact and g.chance(0.6) else x
    shape = x.shape[-1], width
    if x.rank > 1 and g.chance(0.2):
        other = g.swap_last_axes(_round_trip(g, g.twin(x), _parameters(g)))
    elif g.chance(0.25):
        other = g.swap_last_axes(_dequantised_weights(g, shape[::-1], channel=0))
    else:
        other = _dequantised_weights(g, shape, channel=1)
    return _maybe_requantised(g, g.add("MatMul", x, other), channel=-1)


@step(4)
def convolve_dequantised(g, x):
    x = image(g, x, _SOURCES)
    x = _round_trip(g, x, _parameters(g)) if g.chance(0.8) else x
    geometry = window(g, x)
    shape, groups = filters(g, x, geometry)
    result = g.add("Conv", x, _dequantised_weights(g, shape, channel=0), group=groups, **geometry)
    return _maybe_requantised(g, result, channel=1)


@step()
def pool_dequantised(g, x):
    x = _round_trip(g, image(g, x, _SOURCES), _parameters(g))
    return g.add("MaxPool", x, **window(g, x))


def _activate(g, x):
    """A function of each byte alone, which can become a table."""
    return g.add("Mul", x, g.add(g.choice(["Abs", "Floor", "Sign"]), x))


@step(2)
def requantise(g, x):
    x, parameters = g.suited(x, types=_SOURCES), _parameters(g)
    x = _round_trip(g, x, parameters)
    for _ in range(g.choice([1, 1, 2])):
        between = g.choice([transpose, reshape, cut, pad, look_up, _activate, _activate, _activate])(g, x)
        x = _round_trip(g, between, g.usually(parameters, _parameters(g), (_scale(g), parameters[1])))
    return x


@step()
def look_up_dequantised(g, _):
    return look_up(g, _dequantised_weights(g, (g.choice(WIDTHS), g.choice(WIDTHS)), channel=g.flag()))


def _as_bytes(g, x):
    if x.dtype.name in _BYTES:
        return x
    return g.add("QuantizeLinear", x, *_parameters(g))


@step(3)
def multiply_integers(g, x):
    x = _as_bytes(g, g.suited(x, types=[*_SOURCES, "uint8"]))
    dtype, width = g.choice(_BYTES), g.choice(WIDTHS)
    weights, sizes = _codes(g, (x.shape[-1], width), dtype, reduced=True), g.choice([[], [width]])
    weights = g.usually(weights, g.case.value([weights] * len(x.arrays)))
    x_zero = g.case.value([_zero(g, (), x.dtype)] * len(x.arrays), is_constant=g.chance(0.6))
    if g.chance(0.6):
        return g.add("MatMulInteger", x, weights, x_zero, _zero(g, sizes, dtype))
    need(x.shape[-1])  # ONNX Runtime leaves an empty sum unwritten, where it is the zero point
    right, result = (_scale(g, sizes), _zero(g, sizes, dtype)), (_scale(g, smallest=-5), x_zero)
    return g.add("QLinearMatMul", x, _scale(g), x_zero, weights, *right, *result)


@step(5)
def convolve_integers(g, x):
    x = _as_bytes(g, image(g, x, [*_SOURCES, "uint8"]))
    geometry, dtype = window(g, x), g.choice(_BYTES)
    shape, geometry["group"] = filters(g, x, geometry)
    weights, weights_zero = _codes(g, shape, dtype, reduced=True), _zero(g, (), dtype)
    if g.chance(0.4):
        # With signed inputs it is the unsigned weights that make ONNX Runtime saturate.
        weights = weights // 2 if (x.dtype, dtype) == ("int8", "uint8") else weights
        return g.add("ConvInteger", x, weights, _zero(g, (), x.dtype), weights_zero, **geometry)
    left, right = (_scale(g), _zero(g, (), x.dtype)), (_scale(g, g.choice([(), shape[:1]])), weights_zero)
    result = _scale(g, smallest=-4), _zero(g, (), x.dtype)
    bias = _codes(g, shape[:1], "int8").astype(np.int32) * 9 if g.flag() else None
    return g.add("QLinearConv", x, *left, weights, *right, *result, bias, **geometry)


@step(2)
def multiply_by_packed_weights(g, x):
    x, width = _layer(g, x)
    depth, block, bits = x.shape[-1], g.choice([16, 32, 128]), g.usually(4, 8)
    need(isinstance(depth, int) and depth)
    blocks = -(-depth // block)
    codes = _codes(g, (width, blocks, block * bits // 8), "uint8")
    zeros = _codes(g, (width, -(-blocks * bits // 8)), "uint8") if g.flag() else None
    fields = {"K": depth, "N": width, "bits": bits, "block_size": block, "domain": "com.microsoft"}
    return g.add("MatMulNBits", x, codes, _scale(g, (width, blocks)), zeros, **fields)
