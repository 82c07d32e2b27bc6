"""The Triton expression for each of the IR's elementwise functions, and for reductions by them."""

from __future__ import annotations

import math
from collections.abc import Callable

from graphkiln.ir import DType
from graphkiln.targets.gpu.conversions import literal, register
from graphkiln.targets.gpu.writer import Writer

_IN_TRITON = ("floor", "ceil", "exp", "log", "sin", "cos", "erf")
_IN_LIBRARY = "trunc expm1 log1p tan sinh cosh tanh asin acos atan asinh acosh atanh".split()  # noqa: SIM905
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"eq": "==", "lt": "<", "le": "<="}

_GELU_SLOPE = -math.sqrt(8 / math.pi)

_COMMON = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in (_OPERATORS | _COMPARISONS).items()},
    "abs": "tl.abs({0})",
    "select": "tl.where({0}, {1}, {2})",
}
_FLOAT64 = _COMMON | {
    **{name: f"tl.{name}({{0}})" for name in _IN_TRITON},
    **{name: f"libdevice.{name}({{0}})" for name in _IN_LIBRARY},
    **{name: f"libdevice.{name}({{0}}, {{1}})" for name in ("atan2", "fmod", "pow")},
    "round": "libdevice.rint({0})",
    "sqrt": "tl.sqrt({0})",
    "div": "{0} / {1}",
    "neg": "{0} * -1.0",
    "sign": "tl.where({0} > 0, 1.0, tl.where({0} < 0, -1.0, {0}))",
    "isnan": "{0} != {0}",
    "max": "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "min": "tl.where(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "sigmoid": "1.0 / (1.0 + tl.exp(-{0}))",
    "gelu": f"0.5 * {{0}} * (1.0 + tl.erf({{0}} * {math.sqrt(0.5)}))",
    "gelu_tanh": f"{{0}} / (1.0 + tl.exp({{0}} * {_GELU_SLOPE} * (1.0 + 0.044715 * {{0}} * {{0}})))",
}
# The plain forms are approximate on a GPU, which would make floor(6 / 3) unreliable.
_FLOAT32 = _FLOAT64 | {"sqrt": "tl.sqrt_rn({0})", "div": "tl.div_rn({0}, {1})"}
_INTEGER = _COMMON | {
    "neg": "~{0} + 1",
    "not": "~{0}",
    "sign": "({0} > 0).to({0}.dtype) - ({0} < 0).to({0}.dtype)",
    "max": "tl.maximum({0}, {1})",
    "min": "tl.minimum({0}, {1})",
}
_UNSIGNED = _INTEGER | {"not": "{0} ^ {ones}", "neg": "({0} ^ {ones}) + 1"}
_BOOL = _COMMON | {
    "not": "{0} == 0",
    "add": "{0} | {1}",
    "max": "{0} | {1}",
    "min": "{0} & {1}",
    "lt": "({0} == 0) & {1}",
    "le": "({0} == 0) | {1}",
}


def apply(k: Writer, function: str, dtype: DType, *operands: str) -> str:
    """`dtype` is that of the last operand."""
    if function in _table(dtype):
        return k.let(function, _expression(function, dtype, *operands))
    return k.let(function, _COMPOSED[function](k, dtype, *operands))


def fold(k: Writer, combine: str, dtype: DType, tile: str) -> str:
    """Reduce each row of a tile to one value."""
    if combine == "mul":
        return k.let("total", f"tl.reduce({tile}, 1, {combiner(k, combine, dtype)})")
    if not dtype.is_float:  # Triton widens small integers, and has no order for bools
        widened = f"{tile}.to(tl.int32)" if dtype.bits < 32 else tile
        total = f"tl.{'sum' if combine == 'add' else combine}({widened}, 1)"
        return k.let("total", f"{total} != 0" if dtype is DType.BOOL else f"{total}.to({register(dtype)})")
    if combine == "add":
        return k.let("total", f"tl.sum({tile}, 1)")
    nan = k.let("nan", f"tl.sum(tl.where({tile} != {tile}, {tile}, 0.0), 1)")  # `tl.max` passes over NaN
    return k.let("total", f"tl.where({nan} != {nan}, {nan}, tl.{combine}({tile}, 1))")


def combiner(k: Writer, combine: str, dtype: DType) -> str:
    return k.function("combine", _expression(combine, dtype, "a", "b"))


def _table(dtype: DType) -> dict[str, str]:
    if dtype.is_float:
        return _FLOAT64 if dtype is DType.FLOAT64 else _FLOAT32
    return {"bool": _BOOL, "signed": _INTEGER, "unsigned": _UNSIGNED}[dtype.kind]


def _expression(function: str, dtype: DType, *operands: str) -> str:
    return _table(dtype)[function].format(*operands, ones=literal(dtype.extremes[1], dtype))


def _quotient(k: Writer, dtype: DType, a: str, b: str) -> str:
    """Steps around the two divisions that are undefined: by 0, and of the lowest value by -1."""
    special = k.let("special", f"({b} == 0) | ({b} == -1)" if dtype.kind == "signed" else f"{b} == 0")
    return f"tl.where({special}, {a} * {b}, {a} // tl.where({special}, {literal(1, dtype)}, {b}))"


def _remainder(k: Writer, dtype: DType, a: str, b: str) -> str:
    return f"tl.where({b} == 0, {b}, {a} - {apply(k, 'div', dtype, a, b)} * {b})"


def _modulo(k: Writer, dtype: DType, a: str, b: str) -> str:
    rest = apply(k, "fmod", dtype, a, b)
    result = f"tl.where(({rest} != 0) & (({rest} < 0) != ({b} < 0)), {rest} + {b}, {rest})"
    return f"libdevice.copysign({result}, {b})" if dtype.is_float else result


def _power(k: Writer, dtype: DType, a: str, b: str) -> str:
    zero = k.let("zero", f"({a} ^ {a}) | ({b} ^ {b})")  # of the shape that they broadcast to
    result, square = k.variable("power", f"{zero} + 1"), k.variable("square", f"{zero} + {a}")
    left = k.variable("exponent", f"{zero} + tl.where({b} < 0, {b} & 1, {b})")
    with k.loop("bit", str(dtype.bits)):
        k.line(f"{result} = tl.where(({left} & 1) != 0, {result} * {square}, {result})")
        k.line(f"{square} *= {square}")
        k.line(f"{left} >>= 1")
    return f"tl.where(({b} < 0) & (tl.abs({a}) != 1), {zero}, {result})"


def _shifted_left(k: Writer, dtype: DType, a: str, count: str) -> str:
    return _shifted(dtype, f"{a} <<", count, literal(0, dtype))


def _shifted_right(k: Writer, dtype: DType, a: str, count: str) -> str:
    return _shifted(dtype, f"{a} >>", count, f"{a} >> {dtype.bits - 1} >> 1")


def _shifted(dtype: DType, shift: str, count: str, beyond: str) -> str:
    mask = dtype.bits - 1
    return f"tl.where(({count} & {mask}) == {count}, {shift} ({count} & {mask}), {beyond})"


_COMPOSED: dict[str, Callable[..., str]] = {
    "div": _quotient,
    "fmod": _remainder,
    "mod": _modulo,
    "pow": _power,
    "shl": _shifted_left,
    "shr": _shifted_right,
}
