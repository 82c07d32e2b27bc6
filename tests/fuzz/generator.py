"""Random ONNX models, with awkward sizes, views of views, and near misses of what gets fused."""

import random
from contextlib import suppress

import numpy as np
from onnx import helper

from tests.fuzz.cases import Case, Rejected
from tests.onnx_models import graph, node

_STATIC_SIZES = [1, 2, 3, 4, 5, 8, 16, 17, 24, 33]
_DYNAMIC_SIZES = [(3, 7, 1), (9, 1, 2), (18, 4, 35), (40, 11, 23), (2, 0, 5), (6, 13, 0)]
_TYPES = ["float32", "float64", "float16", "int8", "uint8", "int16", "int32", "int64", "uint32", "bool"]
_STEPS = []


def random_case(seed, steps=None):
    g = _Generator(seed)
    steps = steps or g.choice([2, 2, 3, 3, 3, 4, 4, 5, 6, 8, 10, 20])
    pool = [g.input()]
    for _ in range(steps * 4):
        x = g.input() if g.chance(0.06) else g.choice(pool[-3:] if g.chance(0.8) else pool)
        with suppress(Rejected):
            pool.append(g.choice(_STEPS)(g, x))
        if len(pool) > steps:
            break
    read = {name for n in g.case.nodes for name in n.input}
    made = [x.name for x in pool[1:] if x.name not in read or g.chance(0.08)]
    return g.case.pruned(list(dict.fromkeys(made)))


class _Generator(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.case, self.numbers = Case(runs=3), np.random.default_rng(seed)
        self.add, self.open_sizes = self.case.add, self.sample(_DYNAMIC_SIZES, 2)

    def chance(self, probability):
        return self.random() < probability

    def data(self, shape, dtype="float32"):
        whole = self.numbers.integers(-6 if np.dtype(dtype).kind in "if" else 0, 7, shape)
        return np.asarray(whole / 4 if np.dtype(dtype).kind == "f" else whole).astype(dtype)

    def input(self):
        rank = self.choice([1, 2, 2, 3, 3, 4, 4])
        sizes = _STATIC_SIZES[: 7 if rank == 4 else None]
        axes = [
            self.choice(self.open_sizes) if self.chance(0.35) else [self.choice(sizes)] * 3
            for _ in range(rank)
        ]
        dtype = "float32" if self.chance(0.8) else self.choice(_TYPES)
        return self.case.value([self.data(shape, dtype) for shape in zip(*axes, strict=True)])

    def axis(self, x):
        need(x.rank)
        return self.randrange(x.rank)

    def axes(self, x):
        return self.sample(range(x.rank), self.axis(x) + 1)

    def partner(self, x):
        """An earlier value, an input or a constant that broadcasts against `x`."""
        alike = [y for y in self.case.values.values() if (y.dtype, y.shape) == (x.dtype, x.shape)]
        if self.chance(0.4):
            return self.choice(alike)
        kept, start = [self.chance(0.6) for _ in x.shape], self.choice([0, self.randint(0, x.rank)])
        if self.chance(0.5):
            shape = [n if keep and isinstance(n, int) else 1 for n, keep in zip(x.shape, kept, strict=True)]
            return self.case.constant(self.data(shape[start:], x.dtype))
        shapes = [np.where(kept, y.shape, 1).astype(int)[start:] for y in x.arrays]
        return self.case.value([self.data(shape, x.dtype) for shape in shapes])

    def indices(self, x, axis, shapes):
        sizes = [y.shape[axis] for y in x.arrays]
        need(all(sizes))
        if len(set(map(tuple, shapes))) == 1 and self.chance(0.5):
            return self.case.constant(self.numbers.integers(-min(sizes), min(sizes), shapes[0]))
        pairs = zip(sizes, shapes, strict=True)
        return self.case.value([np.asarray(self.numbers.integers(-n, n, shape)) for n, shape in pairs])

    def weights(self, x, *shape):
        need(all(isinstance(size, int) for size in shape))
        return self.data(shape, x.dtype)


def need(condition):
    if not condition:
        raise Rejected


def is_real(x):
    """Half precision only moves about, since implementations round it at different points."""
    return x.dtype in (np.float32, np.float64)


def step(weight=1):
    def register(function):
        _STEPS.extend([function] * weight)
        return function

    return register


@step(3)
def unary(g, x):
    if g.chance(0.5):
        return g.add(g.choice(["Neg", "Abs", "Relu", "Identity", "Not"]), x)
    if x.is_exact and g.chance(0.3):
        return g.add(g.choice(["Floor", "Ceil", "Round", "Sign"]), x)
    need(is_real(x))
    smooth = [
        "Tanh",
        "Sigmoid",
        "Erf",
        "Gelu",
        "Softplus",
        "HardSwish",
        "LeakyRelu",
        "Elu",
        "Sin",
        "Softsign",
    ]
    return g.add(g.choice(smooth), x, rounds=True)


@step(5)
def binary(g, x):
    exact = ["Max", "Min", "And", "Xor", "BitwiseAnd", "BitwiseOr"]
    operator = g.choice(exact if x.dtype == np.float16 or g.chance(0.25) else ["Add", "Sub", "Mul"])
    return g.add(operator, *g.sample([x, g.partner(x)], 2))


@step()
def divide(g, x):
    need(x.dtype.kind in "iu" or is_real(x))
    divisor = g.add("Add", g.add("Abs", g.partner(x)), np.array(1, x.dtype))
    return g.add(g.choice(["Div", "Mod"]), x, divisor, rounds=is_real(x))


@step(2)
def select(g, x):
    other = g.partner(x)
    need(x.is_exact and other.is_exact)
    condition = g.add(g.choice(["Less", "Equal", "GreaterOrEqual"]), x, other)
    return condition if g.chance(0.2) else g.add("Where", condition, g.partner(x), x)


@step(2)
def cast(g, x):
    dtype = np.dtype(g.choice(_TYPES) if x.dtype == np.float32 else "float32")
    need(x.is_exact)
    if dtype.kind in "iu":
        need(all(np.iinfo(dtype).min <= n <= np.iinfo(dtype).max for y in x.arrays for n in y.flat))
    return g.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype), rounds=dtype == np.float16)


@step(4)
def transpose(g, x):
    need(x.rank > 1)
    return g.add("Transpose", x, perm=g.sample(range(x.rank), x.rank))


@step(4)
def reshape(g, x):
    axis = g.axis(x)
    match g.randrange(5):
        case 0:
            return g.add("Flatten", x, axis=axis)
        case 1:
            return g.add("Unsqueeze", x, [axis])
        case 2:
            return g.add("Squeeze", x, [axis])
    before, after = (g.add("Shape", x, **bounds) for bounds in ({"end": axis}, {"start": axis + 1}))
    need(isinstance(x.shape[axis], int))
    factor = g.choice([n for n in (1, 2, 3, 4) if x.shape[axis] % n == 0][-2:])
    middle = g.sample([factor, x.shape[axis] // factor], 2)
    return g.add("Reshape", x, g.add("Concat", before, middle, after, axis=0), allowzero=1)


@step(4)
def cut(g, x):
    axes = g.axes(x)[:2]
    if g.chance(0.2):
        return g.choice(g.add("Split", x, axis=axes[0], num_outputs=2, outputs=2))
    ranges = [
        (0, 99, 1),
        (1, 99, 1),
        (0, -1, 1),
        (-3, 99, 1),
        (0, 1, 1),
        (1, 99, 2),
        (-1, -99, -1),
        (5, 0, -2),
    ]
    starts, ends, strides = map(list, zip(*g.choices(ranges, k=len(axes)), strict=True))
    return g.add(
        "Slice", x, g.case.value([np.array(starts)] * 3, is_constant=g.chance(0.9)), ends, axes, strides
    )


@step(3)
def concat(g, x):
    axis = g.axis(x)

    def rest(y):
        return y.dtype, y.rank, y.shape[:axis], y.shape[axis + 1 :]

    parts = [x, *g.choices([y for y in g.case.values.values() if rest(y) == rest(x)], k=g.randint(1, 3))]
    return g.add("Concat", *g.sample(parts, len(parts)), axis=axis)


@step(2)
def pad(g, x):
    mode = g.choice(["constant", "constant", "edge", "reflect", "wrap"])
    need(x.rank and (mode == "constant" or all(n > 2 for y in x.arrays for n in y.shape)))
    pads = g.choices([0, 0, 0, 1, 2], k=2 * x.rank)
    return g.add("Pad", x, pads, g.data((), x.dtype) if g.chance(0.5) else None, mode=mode)


@step()
def repeat(g, x):
    need(x.rank)
    if g.chance(0.5):
        return g.add("Tile", x, g.choices([1, 1, 2, 3], k=x.rank))
    return g.add("Expand", g.partner(x), g.add("Shape", x))


@step(3)
def reduce(g, x):
    need(x.dtype != np.float16)
    operator = g.choice(["Sum", "Sum", "Max", "Min", "Mean", "L1", "L2", "LogSumExp"])
    need(operator in ("Sum", "L1") or all(y.size for y in x.arrays))
    need(is_real(x) or operator in ("Sum", "Max", "Min"))
    rounds, keep = operator in ("Mean", "L2", "LogSumExp"), g.chance(0.7)
    result = g.add("Reduce" + operator, x, g.axes(x)[:2], keepdims=int(keep), rounds=rounds)
    return g.add("Sub", x, result) if keep and g.chance(0.5) else result


@step(2)
def order(g, x):
    axis = g.axis(x)
    if x.dtype != np.float16 and g.chance(0.4):
        return g.add("CumSum", x, axis, exclusive=g.randrange(2), reverse=g.randrange(2))
    need(x.is_exact and all(y.shape[axis] for y in x.arrays))
    if g.chance(0.5):
        return g.choice(g.add("TopK", x, [g.randint(1, 3)], axis=axis, largest=g.randrange(2), outputs=2))
    return g.add(g.choice(["ArgMax", "ArgMin"]), x, axis=axis, select_last_index=g.randrange(2))


@step(3)
def look_up(g, x):
    axis, shapes = g.axis(x), [y.shape for y in x.arrays]
    match g.randrange(5):
        case 0:
            return g.add("GatherElements", x, g.indices(x, axis, shapes), axis=axis)
        case 1:
            need(is_real(x))
            where = g.indices(x, axis, shapes)
            return g.add("ScatterElements", x, where, x, axis=axis, reduction=g.choice(["add", "max"]))
    shapes = list(zip(*g.choices([*g.open_sizes, (1, 1, 1), (4, 4, 4)], k=g.randrange(3)), strict=True))
    return g.add("Gather", x, g.indices(x, axis, shapes or [()] * 3), axis=axis)


@step()
def filter_by_data(g, x):
    axis = g.axis(x)
    if x.is_exact and x.rank < 3 and g.chance(0.3):
        return g.add("NonZero", x)
    flags = g.case.value([g.numbers.random(y.shape[axis]) < 0.7 for y in x.arrays])
    return g.add("Compress", x, flags, axis=axis)


@step()
def triangle(g, x):
    return g.add("Trilu", x, g.randint(-2, 2), upper=g.randrange(2))


@step(5)
def multiply(g, x):
    need(x.rank and (is_real(x) or x.dtype.kind in "iu"))
    if x.rank > 1 and g.chance(0.35):
        other = g.add("Transpose", g.partner(x), perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
        return g.add("MatMul", *g.sample([x, other], 2))
    weights = g.weights(x, x.shape[-1], g.choice([*_STATIC_SIZES, 48, 70]))
    if x.dtype.itemsize == 1:
        return g.add("MatMulInteger", x, weights, g.data((), x.dtype))
    if x.rank == 2 and g.chance(0.5):
        return g.add("Gemm", x, weights.T, g.data(weights.shape[1:], x.dtype), transB=1, alpha=0.5)
    return g.add("MatMul", x, weights)


def _window(g, x):
    need(x.rank > 2 and x.dtype == np.float32)
    count = x.rank - 2
    kernel = [3] * count if g.chance(0.5) else g.choices([1, 1, 2, 3, 5], k=count)
    pads = [g.randint(0, size // 2) for size in kernel * 2]
    strides = [1] * count if g.chance(0.5) else g.choices([1, 2, 3], k=count)
    need(all(size >= k for y in x.arrays for size, k in zip(y.shape[2:], kernel, strict=True)))
    return {"kernel_shape": kernel, "pads": pads, "strides": strides}


@step(8)
def convolve(g, x):
    window, channels = _window(g, x), x.shape[1]
    need(isinstance(channels, int) and channels)
    groups = g.choice([n for n in (1, 1, 2, channels) if channels % n == 0])
    each = g.choice([1, 1, 2] if groups > 2 else [1, 3, 16, 20, 32])
    if g.chance(0.2):
        weights = g.weights(x, channels, each, *window["kernel_shape"])
        return g.add("ConvTranspose", x, weights, group=groups, rounds=True, **window)
    weights = g.weights(x, groups * each, channels // groups, *window["kernel_shape"]) / 4
    bias = g.data([groups * each]) if g.chance(0.5) else None
    return g.add("Conv", x, weights, bias, group=groups, rounds=True, **window)


@step(2)
def stack_layers(g, x):
    """Layers that can run a band of rows at a time, with something else among them now and then."""
    need(x.rank > 1 and x.dtype == np.float32)
    if x.rank == 4 and g.chance(0.7):
        wide = g.add("Conv", x, g.weights(x, 32, x.shape[1], 1, 1) / 4, rounds=True)
        window = _window(g, wide)
        depthwise = g.add("Conv", wide, g.data([32, 1, *window["kernel_shape"]]) / 4, group=32, **window)
        return g.add("Conv", g.choice([unary, binary])(g, depthwise), g.data([8, 32, 1, 1]) / 4)
    for _ in range(3):
        x = g.add("MatMul", x, g.weights(x, x.shape[-1], g.choice([5, 16, 24])) / 4)
        with suppress(Rejected):
            x = g.choice([unary, binary, normalise, reduce, concat, cut, pad])(g, x)
        need(x.rank)
    return x


@step(3)
def pool(g, x):
    window = _window(g, x)
    if g.chance(0.5):
        return g.add("MaxPool", x, **window)
    return g.add("AveragePool", x, count_include_pad=g.randrange(2), rounds=True, **window)


@step()
def resize(g, x):
    need(x.rank == 4 and x.dtype == np.float32)
    scales = [1.0, 1.0, *g.choices([1.0, 2.0, 3.0], k=2)]
    return g.add("Resize", x, None, scales, mode=g.choice(["nearest", "linear"]), rounds=True)


@step(4)
def normalise(g, x):
    need(is_real(x))
    axis = g.choice([g.axis(x), x.rank - 1])
    match g.randrange(5):
        case 0:
            scale = g.weights(x, *x.shape[axis:])
            return g.add("LayerNormalization", x, scale, scale, axis=axis, epsilon=0.5, rounds=True)
        case 1 if x.rank > 1:
            scale = g.weights(x, x.shape[1])
            return g.add("BatchNormalization", x, scale, scale, -scale, abs(scale) + 1, rounds=True)
        case 2:
            need(all(y.size for y in x.arrays))
            centred = g.add("Sub", x, g.add("ReduceMean", x, [axis], rounds=True))
            squares = g.add("Mul", centred, g.choice([centred, centred, x]))
            variance = g.add("ReduceMean", squares, [g.choice([axis, axis, 0])])
            return g.add("Div", centred, g.add("Sqrt", g.add("Add", variance, np.array(0.5, x.dtype))))
    return g.add(g.choice(["Softmax", "LogSoftmax"]), x, axis=axis, rounds=True)


@step(2)
def attend(g, x):
    need(x.rank > 2 and x.dtype == np.float32)
    keys = g.add(
        "Transpose",
        g.add("Tanh", g.partner(x), rounds=True),
        perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2],
    )
    scores = g.add("Mul", g.add("MatMul", x, keys), 0.125)
    scores = g.add("Add", scores, g.partner(scores)) if g.chance(0.6) else scores
    return g.add("MatMul", g.add("Softmax", scores, axis=g.choice([-1, -1, -1, -2])), x)


@step(2)
def recur(g, x):
    need(x.rank == 3 and x.dtype == np.float32 and all(y.size for y in x.arrays))
    (operator, gates), hidden = g.choice([("RNN", 1), ("GRU", 3), ("LSTM", 4)]), g.choice([1, 5, 16])
    direction, count = g.choice([("forward", 1), ("reverse", 1), ("bidirectional", 2)])
    w, r = (g.weights(x, count, gates * hidden, size) / 8 for size in (x.shape[2], hidden))
    lengths = g.case.value([g.numbers.integers(1, len(y) + 1, y.shape[1], np.int32) for y in x.arrays])
    operands = x, w, r, None, lengths if g.chance(0.4) else None
    return g.choice(
        g.add(operator, *operands, hidden_size=hidden, direction=direction, outputs=2, rounds=True)
    )


def _inner_node(g, x, source, result):
    """A node for a subgraph. It keeps the rank, and may change the shape or capture `x`."""
    # ONNX Runtime does not check the shape of an empty part of a Concat, so such parts must agree.
    parts = [source, x.name if all(y.size for y in x.arrays) else source]
    return g.choice(
        [
            node("Neg", [source], [result]),
            node("Identity", [source], [result]),
            node("Max", [source, g.partner(x).name], [result]),
            node("Concat", parts, [result], axis=g.axis(x)),
            node("Transpose", [source], [result], perm=g.sample(range(x.rank), x.rank)),
            node("Slice", [source, *(g.case.constant([n]).name for n in (-2, 99, g.axis(x)))], [result]),
        ]
    )


def _branches(g, x, source, name):
    return {
        side: graph([_inner_node(g, x, source, name + side)], {}, [name + side])
        for side in ("then_branch", "else_branch")
    }


@step()
def branch(g, x):
    condition = g.case.value([np.array(flag) for flag in g.sample([True, False, g.chance(0.5)], 3)])
    return g.add("If", condition, **_branches(g, x, x.name, f"if{len(g.case.values)}"))


@step(2)
def loop(g, x):
    name = f"loop{len(g.case.values)}"
    i, go, on, old, new, early, part = (
        name + role for role in ("i", "go", "on", "old", "new", "early", "part")
    )
    nodes = [
        node("Less", [i, g.case.constant(g.choice([1, 9])).name], [on]),
        node("Less", [i, g.case.constant(1).name], [early]),
        node("If", [early], [new], **_branches(g, x, old, name))
        if g.chance(0.4)
        else _inner_node(g, x, old, new),
        # ONNX Runtime stacks parts of different shapes if their sizes agree, which ONNX does not allow.
        node("Flatten", [g.choice([old, new])], [part], axis=0)
        if g.chance(0.5)
        else _inner_node(g, x, x.name, part),
    ]
    open_shape = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.rank)
    body = graph(nodes, {i: np.array(0), go: np.array(True), old: open_shape}, [on, new, part])
    trips = g.case.value([np.array(n) for n in g.sample([1, 2, 3], 3)])
    return g.choice(g.add("Loop", trips, True, x, body=body, outputs=2))
