"""Small graphs that between them reach every kernel. They are both run, and compiled for real GPUs."""

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e4m3fnuz, float8_e5m2, int4, uint4

from graphkiln.ir import DType, Symbol
from graphkiln.ops import (
    FUNCTIONS,
    Conv,
    Cumulative,
    NonZero,
    Normalize,
    Pool,
    RoiAlign,
    Scatter,
    Softmax,
    Sort,
    Window,
    attend,
    recur,
)
from graphkiln.ops.cache import AppendRows
from graphkiln.ops.detection import NonMaxSuppression
from graphkiln.ops.quantisation import Dequantize, IntegerConv
from tests.graphs import module_of, normal
from tests.targets.gpu.harness import Case

ROUNDING = {np.float16: 2e-3, bfloat16: 2e-2, np.float32: 2e-5, np.float64: 1e-12}
WRAPPING = np.arange(240, dtype=np.int32) * 999
AWKWARD = [0, 1, -1, 0.5, -2.5, 3, 7, np.inf, -np.inf, np.nan]


def every_function(dtype):
    """The arctangent of a float result keeps a huge one from hiding another's error."""
    element = DType.of(dtype)
    names = [name for name, f in FUNCTIONS.items() if element.kind in f.kinds and name != "select"]
    values = np.array(AWKWARD if element.is_float else [*element.extremes, 0, 1, -1, 2, -7, 9, 70], object)
    x = (
        values.astype(dtype)
        if element.is_float
        else np.array([n % 2**64 for n in values], np.uint64).astype(dtype)
    )

    def build(g, a, b):
        """Picks one function for each layer, so that they all make a few kernels."""
        layer, result = g.iota(len(names))[:, None, None], a
        for number, name in enumerate(names):
            y = g.cast(g.apply(name, *(a, b)[: FUNCTIONS[name].arity]), element)
            result = g.where(g.apply("eq", layer, number), y, result)
        return g.apply("atan", result) if element.is_float else result

    pairs = [np.tile(side, (len(names), 1, 1)) for side in np.meshgrid(x, x)]
    return Case(build, pairs, tolerance=ROUNDING.get(dtype))


def casts(g, x):
    types = DType.BOOL, DType.INT4, DType.UINT8, DType.INT64, DType.UINT64, DType.FLOAT16, DType.BFLOAT16
    return [g.cast(x, dtype) for dtype in types]


def layer(dtype, rows):
    def build(g, x):
        return g.apply(
            "max", x @ g.constant(normal(70, 130, dtype=dtype)) + g.constant(normal(130, dtype=dtype)), 0
        )

    return Case(build, [("n", 70)], [{"n": n} for n in rows], dtype, ROUNDING[dtype])


def convolution(channels, outputs, groups, dtype=np.float32):
    def build(g, x):
        window = Window((3, 2), (2, 1), (1, 2), (1, 0), ((x.shape[2] + 1) // 2, 5))
        weights = g.constant(normal(outputs, channels // groups, 3, 2, dtype=dtype))
        return g.apply("tanh", g.emit(Conv(window, groups, x.dtype), x, weights))

    return Case(build, [(2, channels, "h", 6)], [{"h": 7}, {"h": 1}], dtype, 10 * ROUNDING[dtype])


def codes(dtype, *shape):
    low, high = DType.of(dtype).extremes
    return np.random.default_rng(shape).integers(low, high + 1, shape).astype(dtype)


def byte_product(left, right, *, is_weight):
    a, b = codes(left, 70, 40), codes(right, 40, 70)
    if is_weight:
        return Case(lambda g, x: g.matmul(x, g.constant(b), DType.INT32), [a])
    return Case(lambda g, x, y: g.matmul(x, y, DType.INT32), [a, b])


def byte_convolution(dtype, zero, groups=2, weights_zero=0, channels=64):
    """A zero point that is an array is an input."""

    def build(g, x, *given):
        window = Window((3, 2), (2, 1), (1, 2), (1, 0), (4, 5))
        zero_point = given[0] if given else g.constant(np.array(zero, dtype))
        weights = codes(np.int8, 6, channels // groups, 3, 2)
        steps = weights.astype(np.int16) - weights_zero if weights_zero else weights
        return g.emit(IntegerConv(window, groups), x, g.constant(steps), zero_point)

    return Case(build, [codes(dtype, 2, channels, 7, 6), *([zero] if isinstance(zero, np.ndarray) else [])])


def float8_layer(dtype, *, convolves=False):
    """Its operands are rounded on the way in. sm_90 adds their products in about 14 bits."""

    def build(g, x):
        def scaled(codes, scale):
            scale = scale.reshape(*scale.shape, *[1] * (codes.rank - scale.ndim))
            return g.emit(
                Dequantize(x.dtype), codes, g.constant(scale), g.constant(np.zeros_like(scale, dtype))
            )

        a = scaled(g.cast(x, DType.of(dtype)), np.array(0.5, np.float32))
        if not convolves:
            return a @ scaled(g.constant(normal(128, 80, dtype=dtype)), normal(1, 80))
        weights = scaled(g.constant(normal(6, 64, 3, 2, dtype=dtype)), normal(6))
        return g.emit(Conv(Window((3, 2), (2, 1), (1, 2), (1, 0), (4, 5)), 1, x.dtype), a, weights)

    shape, sizes = ((2, 64, 7, 6), [{}]) if convolves else (("n", 128), [{"n": 1}, {"n": 70}])
    return Case(build, [shape], sizes, tolerance=1e-3)


def appended(held, added):
    inputs = [(2, 3, 5, 70), (2, 3, "n", 70), np.array(held), np.array(added)]
    return Case(lambda g, *x: g.emit(AppendRows(5 + x[1].shape[2]), *x), inputs, [{"n": 2}], tolerance=0)


def narrow_weights(dtype, code_type, blocks):
    def build(g, x):
        parts = (
            codes(code_type, 32 * blocks, 40),
            normal(blocks, 40, dtype=dtype),
            codes(code_type, blocks, 40),
        )
        return x @ g.emit(Dequantize(x.dtype, 0, 32), *map(g.constant, parts))

    return Case(build, [("n", 32 * blocks)], [{"n": 1}, {"n": 70}], dtype, ROUNDING[dtype])


def attention(dtype, features, *, zero_nan=False):
    """The first query sees no key, and the others see none in the first tile of keys."""

    def build(g, q, k, v):
        def adjust(scores):
            keys, queries = g.iota(k.shape[-2]), g.iota(q.shape[-2])[:, None]
            return g.where((keys >= k.shape[-2] - 3 * queries), scores * 0.1, -np.inf)

        return attend(g, q, k, v, adjust, zero_nan=zero_nan)

    shapes = [(2, "q", features), (1, "k", features), (1, "k", features - 4)]
    return Case(
        build, shapes, [{"q": 2, "k": 70}, {"q": 35, "k": 5}, {"q": 1, "k": 0}], dtype, 2 * ROUNDING[dtype]
    )


def banded_attention(fill):
    """Query `i` sees 70 keys from `first + i` on."""

    def build(g, q, k, v, first):
        def adjust(scores):
            ahead = g.iota(k.shape[-2]) - g.iota(q.shape[-2])[:, None] - first
            return g.where((ahead >= 0) & (ahead < 70), scores, fill)

        return attend(g, q, k, v, adjust)

    return Case(build, [(1, 20, 16), (1, "k", 16), (1, "k", 16), np.array(130)], [{"k": 300}])


def recurrence(width, rows):
    def build(g, h, x):
        weights = g.constant(normal(width, width) / width)

        def cell(state, given):
            return [g.apply("tanh", state @ weights + given)] * 2

        return [*recur(g, cell, [h], [x]), *recur(g, cell, [h], [x], reverse=True)]

    return Case(build, [("n", width), ("t", "n", width)], [{"n": rows, "t": 3}, {"n": 1, "t": 0}])


def regions(mode, samples, dtype=np.float32):
    boxes = np.array(
        [[1, 2, 4, 3.5], [-3, -2, 12, 7], [2, 2, 0, 0], [-60, 3, 130, 2]], DType.of(dtype).wide.numpy
    )
    inputs = [(2, 3, 6, 7), boxes, np.array([0, 1, 1, 0])]
    return Case(
        lambda g, *x: g.emit(RoiAlign(mode, (2, 3), samples), *x), inputs, [{}], dtype, ROUNDING[dtype]
    )


def suppression(shape, limit, floor):
    """Scores tie, and some scores and corners are not finite. The last class of all keeps no box."""
    batch, _, count = shape
    low = np.round(normal(batch, count, 2) * 2)
    boxes = np.concatenate([low, low + np.abs(np.round(normal(batch, count, 2, seed=1) * 4))], 2)
    scores = np.round(normal(*shape) * 4) / 4
    scores.flat[1:4], boxes.flat[9:10] = (np.nan, -np.inf, np.inf)[: scores.size], np.nan
    if shape[1] > 1:
        scores[-1, -1] = np.nan
    inputs = [boxes, scores, np.array(limit), np.array(0.2, np.float32), np.array(floor, np.float32)]
    return Case(lambda g, *x: g.emit(NonMaxSuppression(Symbol("count", late=True)), *x), inputs)


def scatter(combine):
    indices = np.array([3, 0, -1, 3, 1, 3])
    return Case(lambda g, *x: g.emit(Scatter(1, combine), *x), [(2, 4, 3), (2, 6, 3), indices])


def sort(descending):
    x = np.round(normal(37, 2) * 2)
    x[[3, 20]] = np.nan
    return Case(lambda g, x: g.emit(Sort(0, 30, descending), x), [x])


def rows(build, dtype=np.float32):
    return Case(build, [(3, "n")], [{"n": n} for n in (1, 300, 0)], dtype, ROUNDING[dtype])


def open_layer(depth, columns, dtype=np.float32):
    return module_of(
        lambda g, x: x @ g.constant(np.eye(depth, columns, dtype=dtype)), ("n", depth), dtype=dtype
    )


def with_nan(*shape):
    x = normal(*shape)
    x.flat[5] = np.nan
    return x


CASES = {
    **{
        f"functions of {np.dtype(t)}": every_function(t) for t in (np.float32, np.float64, np.int8, np.uint64)
    },
    "functions of bool": every_function(np.bool_),
    "casts": Case(
        casts, [np.array([*AWKWARD, 1e30, -1e30, 300.7, 1.00390625, 1.01171875], np.float32)], tolerance=0
    ),
    "gather": Case(lambda g, x, i: g.gather(x, 1, i) * 2, [("n", 5, 3), np.array([[-5, 4]])], [{"n": 2}]),
    "float32 layer": layer(np.float32, [1, 3, 9, 40, 130, 0]),
    "float16 layer": layer(np.float16, [1, 9, 40, 130]),
    "bfloat16 layer": layer(bfloat16, [40]),
    "float64 layer": layer(np.float64, [9]),
    "int8 layer": byte_product(np.uint8, np.int8, is_weight=True),
    "product of unsigned bytes": byte_product(np.uint8, np.uint8, is_weight=False),
    "int8 convolution": byte_convolution(np.uint8, np.array(9, np.uint8)),
    "convolution by uneven bytes": byte_convolution(np.int8, -3, groups=1, weights_zero=40),
    "one channel of bytes": byte_convolution(np.uint8, 7, groups=1, weights_zero=-40, channels=1),
    "symmetric int8 convolution": byte_convolution(np.uint8, 128),
    "float8 layer": float8_layer(float8_e4m3fn),
    "float8 convolution": float8_layer(float8_e4m3fn, convolves=True),
    "layer of float8 with no negative zero": float8_layer(float8_e4m3fnuz),
    "layer of float8 with infinity": float8_layer(float8_e5m2),
    "float16 layer of int4 weights": narrow_weights(np.float16, int4, 4),
    "uint4 weights": narrow_weights(np.float32, uint4, 2),
    "odd blocks of weights": narrow_weights(np.float32, int4, 3),
    "one result of a product": Case(lambda g, a, b: a @ b, [(1, 5), (5, 1)]),
    "integer product": Case(lambda g, a, b: a @ b, [WRAPPING.reshape(2, 6, 20), WRAPPING.reshape(1, 20, 12)]),
    "float64 sum that is then narrowed": Case(
        lambda g, a, b: g.cast(a @ b - 2e8, DType.FLOAT32), [np.full(x, 1e4 + 1e-3) for x in ((9, 2), (2, 9))]
    ),
    "convolution": convolution(16, 20, 1),
    "float16 grouped convolution": convolution(6, 4, 2, np.float16),
    "convolution by whole taps": convolution(32, 20, 1),
    "depthwise convolution": convolution(8, 8, 8),
    "pooling": Case(
        lambda g, x: g.emit(Pool("max", Window((3,), (2,), (1,), (1,), (5,))), x), [with_nan(2, 3, 9)]
    ),
    "sum": rows(lambda g, x: g.reduce("add", x * x, [1]), np.float16),
    "least of columns": Case(lambda g, x: g.reduce("min", x, [0, 1]), [with_nan(5, 9, 40)]),
    "product of rows": Case(lambda g, x: g.reduce("mul", x, [1]), [(3, 6)]),
    "running sum": rows(lambda g, x: g.emit(Cumulative("add", 1), x)),
    "running maximum": Case(lambda g, x: g.emit(Cumulative("max", 0), x), [with_nan(4, 3)]),
    "softmax": rows(lambda g, x: g.emit(Softmax(1), x * 30)),
    "normalisation": Case(lambda g, x: g.emit(Normalize((1, 2), 1e-5), x + 9) * 2, [(3, 5, 7)]),
    "float32 attention": attention(np.float32, 24),
    "banded attention": banded_attention(-np.inf),
    "widest attention": attention(np.float32, 256, zero_nan=True),
    "float16 attention": attention(np.float16, 64, zero_nan=True),
    "widest float16 attention": attention(np.float16, 256),
    "bfloat16 attention": attention(bfloat16, 128),
    "rows added to a cache": appended([5, 1], [2, 1]),
    "recurrence in one kernel": recurrence(20, 5),
    "recurrence with large weights": recurrence(520, 1),
    "mean of regions": regions("avg", 0),
    "float16 maximum of regions": regions("max", 2, np.float16),
    "suppression": suppression((2, 3, 12), 1 << 40, np.nan),
    "suppression among many boxes": suppression((1, 1, 1100), 6, 0.5),
    "scatter": scatter(None),
    "scatter and add": scatter("add"),
    "scatter into a vector": Case(
        lambda g, *x: g.emit(Scatter(0, "max"), *x), [(3,), (2,), np.array([1, 1])]
    ),
    "ascending sort": sort(descending=False),
    "descending sort": sort(descending=True),
    "non-zero": Case(
        lambda g, x: g.emit(NonZero(Symbol("count", late=True)), x > 0), [("n",)], [{"n": 1100}, {"n": 0}]
    ),
}


def deep_layer(dtype, rows):
    def build(g, x):
        return g.apply("tanh", x @ g.constant(normal(1100, 20, dtype=dtype)) * 0.03)

    return Case(build, [("n", 1100)], [{"n": n} for n in rows], dtype, ROUNDING[dtype])


def long_attention(dtype, *, zero_nan):
    """Heads share their keys. The first query sees no key, and the second only the first parts' keys."""

    def build(g, q, k, v):
        def adjust(scores):
            return g.where(g.iota(k.shape[-2]) < 40 * g.iota(q.shape[-2])[:, None], scores * 0.1, -np.inf)

        return attend(g, q, k, v, adjust, zero_nan=zero_nan) * 2

    shapes = [(1, 2, "q", 24), (1, 1, "k", 24), (1, 1, "k", 20)]
    return Case(build, shapes, [{"q": 2, "k": 300}, {"q": 8, "k": 1200}], dtype, 2 * ROUNDING[dtype])


# These have a long sum and few results.
SPLIT_CASES = {
    "deep float32 layer": deep_layer(np.float32, [1, 9]),
    "deep float16 layer": deep_layer(np.float16, [20]),
    "deep integer product": Case(
        lambda g, a, b: a @ b, [np.resize(WRAPPING, x) for x in ((2, 1030), (1030, 3))]
    ),
    "long sum": Case(
        lambda g, x: g.reduce("add", x, [0]) + 1, [("n",)], [{"n": 20_000}], np.float16, ROUNDING[np.float16]
    ),
    "least of long columns": Case(lambda g, x: g.reduce("min", x, [0]), [with_nan(600, 9)]),
    "any of a long row": Case(lambda g, x: g.reduce("max", x > 3.9, [1]), [(2, 70_000)]),
    "long float32 attention": long_attention(np.float32, zero_nan=False),
    "long float16 attention": long_attention(np.float16, zero_nan=True),
}
