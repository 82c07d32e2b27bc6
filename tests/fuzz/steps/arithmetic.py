"""Elementwise functions and casts, and what `algebra.py`, `casts.py` and `activations.py` look for."""

import math

import numpy as np
from onnx import helper

from tests.fuzz.choices import INTEGERS, TYPES, step
from tests.fuzz.peer import is_float, need

_PLAIN = ["Neg", "Abs", "Relu", "Identity", "Not", "BitwiseNot", "IsNaN", "IsInf"]
_STEPPED = ["Floor", "Ceil", "Round", "Sign", "Shrink", "ThresholdedRelu"]
_SMOOTH = """Asinh Atan Celu Cos Cosh Elu Erf Exp Gelu HardSigmoid HardSwish LeakyRelu Log Mish Selu Sigmoid
    Sin Sinh Softplus Softsign Sqrt Tanh""".split()  # noqa: SIM905
_LOGIC = ["And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor"]
_COMPARISONS = ["Less", "LessOrEqual", "Equal", "Greater", "GreaterOrEqual"]
_SHORT_INTEGERS = ["int8", "uint8", "int16", "uint16"]
_TINY_TYPES = ["float8_e4m3fn", "float8_e5m2", "int4", "uint4"]


@step(8)
def unary(g, x):
    if not is_float(x.dtype) or g.chance(0.4):
        return g.add(g.choice(_PLAIN), x)
    return g.add(g.choice(_STEPPED if x.is_exact and g.chance(0.25) else _SMOOTH), x)


@step()
def inverse_function(g, x):
    operator = g.choice(["Asin", "Acos", "Atanh", "Tan"])
    return g.add(operator, g.add("Clip", g.suited(x), g.number(x, -0.75), g.number(x, 0.75)))


@step(10)
def binary(g, x):
    rare = ["Max", "Min", "Sum", "Mean"] if is_float(x.dtype) else ["Max", "Min", *_LOGIC]
    operator = g.choice(rare if x.dtype == bool or g.chance(0.3) else ["Add", "Sub", "Mul"])
    return g.either_order(operator, x, g.partner(x))


@step()
def leak(g, x):
    return g.add("PRelu", x, g.partner(x))


@step()
def clip(g, x):
    return g.add("Clip", x, *(g.choice([None, g.data((), x.dtype)]) for _ in range(2)))


@step()
def shift_bits(g, x):
    x = g.suited(x, types=["uint8", "uint16", "uint32", "uint64"])
    return g.add("BitShift", x, g.twin(x), direction=g.choice(["LEFT", "RIGHT"]))


@step(3)
def divide(g, x):
    need(x.dtype != bool)
    if is_float(x.dtype) and g.chance(0.5):  # no computed 0 is a divisor, since rewrites may change its sign
        return g.add("Div", x, g.choice([g.twin(x), *(g.number(x, n) for n in (2, -0.25, 3, 0))]))
    divisor = g.add("Add", g.add("Abs", g.partner(x)), g.number(x, 1))
    divisor = g.add("Neg", divisor) if g.chance(0.3) else divisor
    if x.is_exact and divisor.is_exact and g.chance(0.5):
        return g.add("Mod", x, divisor, fmod=int(is_float(x.dtype) or g.flag()))
    return g.add("Div", x, divisor)


@step(2)
def power(g, x):
    if not is_float(x.dtype):
        return g.add("Pow", x, g.number(x, g.randrange(5)))
    exponent = g.choice([0, 1, 2, 3, 4, 5, 0.5, 1.5, -1, -0.5, -2])
    if exponent < 0 or g.chance(0.3):
        x = g.add("Add", g.add("Abs", x), g.number(x, 0.5)) if g.chance(0.5) else g.twin(x)
    return g.add("Pow", x, g.number(x, exponent))


@step(3)
def neutral_operand(g, x):
    """Constants that hold one number, but perhaps for one element, and may enlarge `x`."""
    x = g.add("Less", x, g.twin(x)) if g.chance(0.15) else x
    numbers = [0, 1, -1, np.inf, -np.inf] if is_float(x.dtype) else [0, 1, -1]
    constant = np.full(g.choice([(), (1,), (2, *[1] * x.rank)]), g.number(x, g.choice(numbers)))
    constant.flat[-1] = g.usually(constant.flat[0], 1)
    operators = ["Add", "Sub", "Mul", "Max", "Min", *([] if is_float(x.dtype) else _LOGIC)]
    return g.either_order(g.choice(operators), x, constant)


@step()
def cancel(g, x):
    operator = g.choice(["Neg", "Not", "BitwiseNot", "Sub"])
    return g.add("Sub", x, x) if operator == "Sub" else g.add(operator, g.add(operator, x))


@step(4)
def select(g, x):
    condition = g.add(g.choice(_COMPARISONS), x, g.partner(x))
    if g.chance(0.3):
        return condition
    condition = g.choice([condition, condition, g.add("Not", condition), np.array(g.chance(0.5))])
    return g.add("Where", condition, *g.sample([g.partner(x), x], 2))


def convert(g, x, dtype):
    return g.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


@step(5)
def cast(g, x):
    for _ in range(g.choice([1, 1, 2, 3])):
        x = convert(g, x, g.usually(g.choice(TYPES), *_TINY_TYPES))
    return x


@step(2)
def cast_between_integers(g, x):
    """Whether the first of two casts can be skipped depends on all three types."""
    source, between = g.sample(_SHORT_INTEGERS, 2)
    codes = convert(g, x, source) if x.dtype.name in INTEGERS else g.fed([y.shape for y in x.arrays], source)
    if g.chance(0.5):  # text is interpreted, and splits the native code in two
        codes = convert(g, convert(g, codes, object), source)
    return g.add("Add", x, convert(g, convert(g, codes, between), x.dtype))


@step()
def cast_long_numbers(g, x):
    """With more digits than the type between can hold."""
    x = g.suited(x, types=["float32", "float64", "int32", "int64"])
    long = g.add("Add", g.add("Mul", x, g.number(x, 1027)), g.number(x, 2))
    between = g.choice(["float16", "bfloat16", "float32", *INTEGERS])
    return convert(g, convert(g, long, between), g.choice([x.dtype, "float32", "int32"]))


@step(2)
def gelu_in_pieces(g, x):
    x = g.suited(x)

    def times(y, number):
        return g.either_order("Mul", y, g.number(x, g.usually(number, number, number * 1.01, -number)))

    if g.chance(0.5):
        curve = g.add("Erf", times(x, math.sqrt(0.5)) if g.flag() else g.add("Div", x, g.number(x, 2**0.5)))
    else:
        cube = g.add("Pow", x, g.number(x, g.usually(3, 2)))
        inner = g.either_order("Add", x, times(cube, 0.044715))
        if g.chance(0.3):
            return g.either_order("Mul", x, g.add("Sigmoid", times(inner, math.sqrt(8 / math.pi))))
        curve = g.add("Tanh", times(inner, math.sqrt(2 / math.pi)))
    gate, outer = g.either_order("Add", curve, g.number(x, g.usually(1, 2))), g.usually(x, g.twin(x))
    return g.add("Mul", times(outer, 0.5), gate) if g.flag() else times(g.add("Mul", gate, outer), 0.5)
