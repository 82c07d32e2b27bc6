"""Matrix products, with what `weights.py`, `siblings.py`, `regrouping.py` and `narrowing.py` look for."""

from contextlib import suppress

import numpy as np

from tests.fuzz.choices import FLOATS, WIDTHS, step
from tests.fuzz.peer import Rejected, need
from tests.fuzz.steps.arithmetic import binary, convert, unary
from tests.fuzz.steps.movement import concat, cut, pad, transpose
from tests.fuzz.steps.reductions import normalise, reduce

_MULTIPLIED = [*FLOATS, "int32", "int64", "uint32"]
_TOO_LARGE_TO_FOLD = 17_000  # elements


def linear(g, x):
    need(x.rank)
    return g.add("MatMul", x, g.weights(x, x.shape[-1], g.choice(WIDTHS)))


def scale_and_shift(g, x, channel=-1):
    """Constants that vary with the channel, or with another axis."""
    need(x.rank)
    for _ in range(g.randrange(4)):
        axis = g.usually(channel % x.rank, g.axis(x))
        constant = g.weights(x, g.usually(x.shape[axis], 1), *[1] * (x.rank - axis - 1))
        operator = g.choice(["Add", "Sub", "Mul", "Div"])
        if operator == "Div":
            x = g.add("Div", x, np.where(constant == 0, g.number(x, 3), constant))
        else:
            x = g.either_order(operator, x, constant)
    return x


@step(5)
def multiply_by_weights(g, x):
    x = g.suited(x, types=_MULTIPLIED)
    match g.randrange(8):
        case 0 if x.rank > 1:
            return g.add("MatMul", g.weights(x, g.choice(WIDTHS), x.shape[-2]), x)
        case 1:
            batch = g.choice([(), (1,), (2, 1)])
            return g.add("MatMul", x, g.weights(x, *batch, x.shape[-1], *([7] if batch else [])))
        case 2 if x.dtype == np.float32:
            need(isinstance(x.shape[-1], int) and x.shape[-1])
            width = g.choice([g.choice(WIDTHS), _TOO_LARGE_TO_FOLD // x.shape[-1]])
            narrow = g.weights(x, x.shape[-1], width).astype(g.choice(["float16", "bfloat16"]))
            return g.add("MatMul", x, convert(g, g.case.constant(narrow), x.dtype))
    return scale_and_shift(g, linear(g, x))


@step(3)
def multiply_two_values(g, x):
    x = g.suited(x, types=_MULTIPLIED)
    if x.rank > 1 and g.chance(0.5):
        return g.either_order("MatMul", x, g.swap_last_axes(g.partner(x)))
    kept, sizes = g.flag(), zip(x.arrays, g.size(WIDTHS), strict=True)
    return g.add("MatMul", x, g.fed([(*y.shape[:-2] * kept, y.shape[-1], n) for y, n in sizes], x.dtype))


@step(2)
def multiply_as_matrix(g, x):
    """Between reshapes, as exporters write a linear layer or an old softmax."""
    x = g.suited(x, [2, 3, 4])
    need(x.is_filled)
    axis = g.usually(x.rank - 1, g.axis(x))
    matrix = g.add("Flatten", x, axis=axis)
    if g.chance(0.3):
        result = g.add("Softmax", matrix, axis=g.usually(1, 0))
    else:
        weights, turned = g.weights(x, matrix.shape[1], g.choice(WIDTHS)), g.flag()
        bias, alpha = g.weights(x, weights.shape[1]), g.choice([1.0, 0.5])
        result = g.add("Gemm", matrix, weights.T if turned else weights, bias, transB=turned, alpha=alpha)
    return g.add("Reshape", scale_and_shift(g, result), g.shape_with(x, axis, [-1], replaced=x.rank))


@step()
def einsum(g, x):
    x = g.suited(x, [2, 3, 4])
    need(x.is_filled)
    left = "abcd"[: x.rank]
    order = g.sample(range(x.rank), x.rank)
    right, kept = ("".join(left[axis] for axis in axes) for axes in (order, g.axes(x)))
    return g.add("Einsum", x, g.add("Transpose", g.twin(x), perm=order), equation=f"{left},{right}->{kept}")


@step(2)
def sibling_layers(g, x):
    x = g.suited(x, types=_MULTIPLIED)
    layers = [linear(g, x) for _ in range(g.randint(2, 3))]
    layers = [scale_and_shift(g, y) if g.chance(0.6) else y for y in layers]
    return g.add("Concat", *layers, axis=-1)


@step(2)
def stack_layers(g, x):
    """Layers that can run a band of rows at a time, or on the rows that a slice keeps."""
    x = g.suited(x, [2, 3])
    for _ in range(2):
        x = g.add("MatMul", x, g.weights(x, x.shape[-1], g.choice([5, 16, 24]), scale=0.25))
        with suppress(Rejected):
            x = g.choice([unary, binary, normalise, reduce, concat, cut, pad, transpose])(g, x)
        need(x.rank)
    return cut(g, x) if g.chance(0.4) else x
