"""The table of elementwise functions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkiln.ir import Array, Dim, dims

FLOATS = frozenset({"float"})
INTEGERS = frozenset({"signed", "unsigned"})
NUMBERS = FLOATS | INTEGERS
BITS = INTEGERS | {"bool"}
ORDERED = NUMBERS | {"bool"}
ANYTHING = ORDERED | {"complex", "string"}


@dataclass(frozen=True)
class Function:
    arity: int
    kinds: frozenset[str]  # of the element types that it takes
    compute: Callable[..., Any]
    symbolic: Callable[..., Dim | None] | None = None
    gives_bool: bool = False


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)


def _sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, small) / (1 + small)


def _gelu_tanh(x: Array) -> Array:
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def _divide(a: Array, b: Array) -> Array:
    """Integers round toward zero, and give 0 for a divisor of 0."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _power(a: Array, b: Array) -> Array:
    """A negative power of an integer rounds toward zero."""
    if a.dtype.kind == "f":
        # For one exponent of 0.5, NumPy takes a square root, which differs from a power at -0 and -inf.
        return np.power(np.where((b == 0.5) & ((a == 0) | np.isinf(a)), np.abs(a), a), b)
    if a.dtype.kind == "u":
        return np.power(a, b)
    return np.where(b < 0, np.where(np.abs(a) == 1, np.power(a, b & 1), 0), np.power(a, np.maximum(b, 0)))


def _magnitude(a: Dim) -> Dim:
    return dims.maximum(a, -a)


def _divide_dims(a: Dim, b: Dim) -> Dim:
    if (exact := dims.exact_quotient(a, b)) is not None:
        return exact
    signs = (1 - 2 * dims.less(a, 0)) * (1 - 2 * dims.less(b, 0))
    return signs * dims.floor_div(_magnitude(a), _magnitude(b))


def _remainder_of_dims(a: Dim, b: Dim) -> Dim:
    """0 for a divisor of 0, as for tensors."""
    return 0 if b == 0 else a % b * (1 - dims.equal(b, 0))


def _on_truths(function: Callable[..., Dim]) -> Callable[..., Dim | None]:
    def guarded(*truths: Dim) -> Dim | None:
        return function(*truths) if all(dims.known_le(0, x) and dims.known_le(x, 1) for x in truths) else None

    return guarded


_PLAIN = "floor ceil trunc sqrt exp expm1 log log1p sin cos tan sinh cosh tanh".split()  # noqa: SIM905
_INVERSES = "sin cos tan sinh cosh tanh".split()  # noqa: SIM905

FUNCTIONS: dict[str, Function] = {
    **{name: Function(1, FLOATS, getattr(np, name)) for name in _PLAIN},
    **{f"a{name}": Function(1, FLOATS, getattr(np, f"arc{name}")) for name in _INVERSES},
    "round": Function(1, FLOATS, np.rint),  # halves go to the even neighbour
    "erf": Function(1, FLOATS, _erf),
    "sigmoid": Function(1, FLOATS, _sigmoid),
    "gelu": Function(1, FLOATS, lambda x: 0.5 * x * (1 + _erf(x * math.sqrt(0.5)))),
    "gelu_tanh": Function(1, FLOATS, _gelu_tanh),
    "isnan": Function(1, FLOATS, np.isnan, gives_bool=True),
    "atan2": Function(2, FLOATS, np.arctan2),
    "neg": Function(1, NUMBERS, np.negative, operator.neg),
    "abs": Function(1, NUMBERS, np.abs, _magnitude),
    "sign": Function(1, NUMBERS, np.sign, lambda a: dims.clamp(a, -1, 1)),
    "add": Function(2, NUMBERS, np.add, operator.add),
    "sub": Function(2, NUMBERS, np.subtract, operator.sub),
    "mul": Function(2, NUMBERS, np.multiply, operator.mul),
    "div": Function(2, NUMBERS, _divide, _divide_dims),
    "mod": Function(2, NUMBERS, np.mod, _remainder_of_dims),  # the divisor's sign
    "fmod": Function(2, NUMBERS, np.fmod),  # the dividend's sign
    "pow": Function(2, NUMBERS, _power),
    "max": Function(2, ORDERED, np.maximum, dims.maximum),  # NaN wins
    "min": Function(2, ORDERED, np.minimum, dims.minimum),
    "not": Function(1, BITS, np.invert),
    "and": Function(2, BITS, np.bitwise_and, _on_truths(dims.minimum)),
    "or": Function(2, BITS, np.bitwise_or, _on_truths(dims.maximum)),
    "xor": Function(2, BITS, np.bitwise_xor, _on_truths(lambda a, b: 1 - dims.equal(a, b))),
    "shl": Function(2, INTEGERS, np.left_shift),  # a count past the width shifts every bit out
    "shr": Function(2, INTEGERS, np.right_shift),
    "eq": Function(2, ANYTHING, np.equal, dims.equal, gives_bool=True),
    "lt": Function(2, ORDERED, np.less, dims.less, gives_bool=True),
    "le": Function(2, ORDERED, np.less_equal, lambda a, b: 1 - dims.less(b, a), gives_bool=True),
    "select": Function(3, ANYTHING, np.where, dims.select),  # its first operand is a bool
}
