"""The text of each elementwise function, in `a` and `b`.

Every operator is bracketed, as Vespa's two parsers disagree about precedence. `abs`, `round`, `sign` and
`square` do not appear, as its C++ evaluator lacks them.
"""

from __future__ import annotations

import math

from graphkiln.errors import ModelError
from graphkiln.ir import DType

TRUNCATE = "if(a < 0, ceil(a), floor(a))"
IS_TRUE = "(a != 0)"

_SAME_NAME = "acos asin atan ceil cos cosh erf exp floor log sigmoid sin sinh sqrt tan tanh"
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "eq": "==", "lt": "<", "le": "<="}
_FLOORED_REMAINDER = "if((fmod(a, b) * b) < 0, fmod(a, b) + b, fmod(a, b))"

_FOR_FLOATS = {
    **{name: f"{name}(a)" for name in _SAME_NAME.split()},
    **{name: f"{name}(a, b)" for name in ("atan2", "fmod", "pow")},
    **{name: f"(a {operator} b)" for name, operator in _INFIX.items()},
    "abs": "fabs(a)",
    "acosh": "log(a + sqrt((a * a) - 1))",
    "asinh": "(if(a < 0, -1, 1) * log(fabs(a) + sqrt((a * a) + 1)))",
    "atanh": "(log((1 + a) / (1 - a)) / 2)",
    "expm1": "(exp(a) - 1)",
    "gelu": "((a / 2) * (1 + erf(a * 0.7071067811865476)))",
    "gelu_tanh": "((a / 2) * (1 + tanh(0.7978845608028654 * (a + (0.044715 * pow(a, 3))))))",
    "isnan": "isNan(a)",
    "log1p": "log(1 + a)",
    "max": "if((a < b) || isNan(b), b, a)",  # the evaluators' own differ where b is NaN
    "min": "if((b < a) || isNan(b), b, a)",
    "mod": _FLOORED_REMAINDER,
    "neg": "(-a)",
    "round": "if((a - floor(a)) == 0.5, 2 * floor((a + 0.5) / 2), floor(a + 0.5))",
    "sign": "if(a > 0, 1, if(a < 0, -1, a))",
    "trunc": TRUNCATE,
}
_WITHOUT_NAN = {"max": "max(a, b)", "min": "min(a, b)"}
_FOR_BOOLS = {**_WITHOUT_NAN, "and": "(a && b)", "or": "(a || b)", "xor": "(a != b)", "not": "(a == 0)"}
_FOR_INTEGERS = {
    **_WITHOUT_NAN,
    "div": "if(b == 0, 0, (a - fmod(a, b)) / b)",
    "fmod": "if(b == 0, 0, fmod(a, b))",
    "mod": f"if(b == 0, 0, {_FLOORED_REMAINDER})",
    "not": "((-1) - a)",
    "pow": "if((b < 0) && (fabs(a) != 1), 0, pow(a, b))",
    "shl": "if((b < 0) || (b > 63), 0, a * pow(2, b))",
    "shr": "floor(a / pow(2, if(b < 0, 64, min(b, 64))))",
}

MAY_OVERFLOW = frozenset({"abs", "add", "div", "mul", "neg", "not", "pow", "shl", "sub"})


def formula(function: str, dtype: DType, b: float | None = None) -> str:
    """`b` is the second operand, if that is a number."""
    if function == "max" and b == 0:
        return "relu(a)"
    if function in _WITHOUT_NAN and b is not None and not math.isnan(b):
        return _WITHOUT_NAN[function]
    special = _FOR_BOOLS if dtype is DType.BOOL else _FOR_INTEGERS if dtype.is_integer else {}
    if text := special.get(function) or _FOR_FLOATS.get(function):
        return text
    raise ModelError(f"Vespa has no {function!r} for {dtype}")


def wrapping(dtype: DType) -> str | None:
    """Brings a whole number into an integer type's range, for the types that a float cell holds all of."""
    if not dtype.is_integer or dtype.bits > 16:
        return None
    period = 2**dtype.bits
    return f"(a - ({period} * floor((a + {-dtype.extremes[0]}) / {period})))"
