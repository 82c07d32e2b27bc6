"""Dimensions: integer polynomials over symbols, floor divisions, minima and maxima.

Expressions are kept in a normal form, so `==` means "provably equal". A constant is always a plain `int`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

from graphkiln.errors import ModelError

MAX_SIZE = 2**48
MAX_TERMS = 1024  # of one size; each axis that is a sum at least doubles them
MAX_FORMULA_LENGTH = 48  # a longer expression is worked out at run time, since proofs on it would be slow

Dim: TypeAlias = "int | Expr"
Shape: TypeAlias = "tuple[Dim, ...]"
Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "dict[Monomial, int]"

_serials = itertools.count()
_PROOF_DEPTH = 4
_MAX_PROOF_TERMS = 16  # each case of a proof rebuilds them all, and a product of sums has very many
_CONSTANT, _SYMBOL, _CALL, _POLYNOMIAL = range(4)  # the order that the kinds sort in


class Expr:
    """A dimension that is not a constant."""

    key: tuple[Any, ...]  # identifies and orders expressions
    terms: Terms
    low: int
    high: int
    symbols: frozenset[Symbol]
    length = 1  # the number of symbols, constants and calls when it is written out

    @cached_property
    def _hash(self) -> int:
        return hash(self.key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Expr) and self.key == other.key)

    def __bool__(self) -> bool:
        raise TypeError(f"{self} is only known at run time")

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Expr):
            return NotImplemented
        terms = dict(self.terms)
        for monomial, coefficient in terms_of(other).items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
        return _polynomial(terms)

    def __mul__(self, other: Dim) -> Dim:
        return _multiply(self, other) if isinstance(other, int | Expr) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other if isinstance(other, int | Expr) else NotImplemented

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floor_div(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floor_div(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self


class Atom(Expr):
    """A factor of a monomial."""

    def __init__(self, key: tuple[Any, ...], low: int, high: int) -> None:
        self.key, self.low, self.high = key, low, high
        self.terms = {(self,): 1}


class Symbol(Atom):
    """A size, or an integer that sets one. Two symbols are different even if their names agree.

    A `late` symbol gets its value while the graph runs, and not from the shapes of its inputs. It is
    `steady` if those shapes decide it all the same, by arithmetic that a dimension cannot express.
    """

    def __init__(
        self, name: str, low: int = 0, high: int = MAX_SIZE, *, late: bool = False, steady: bool = False
    ) -> None:
        super().__init__((_SYMBOL, next(_serials)), low, high)
        self.name, self.late, self.steady = name, late, steady or not late
        self.symbols = frozenset([self])

    def __repr__(self) -> str:
        return self.name


class Call(Atom):
    """`floor_div`, `minimum` or `maximum` of two dimensions, where it does not simplify."""

    def __init__(self, function: Callable[[Dim, Dim], Dim], a: Dim, b: Dim, low: int, high: int) -> None:
        super().__init__((_CALL, function.__name__, sort_key(a), sort_key(b)), low, high)
        self.function, self.a, self.b = function, a, b
        self.symbols = symbols_of(a) | symbols_of(b)
        self.length = 1 + length_of(a) + length_of(b)

    def __repr__(self) -> str:
        if self.function is floor_div:
            a, b = (f"({dim})" if isinstance(dim, Polynomial) else dim for dim in (self.a, self.b))
            return f"({a} // {b})"
        return f"{self.function.__name__[:3]}({self.a}, {self.b})"


class Polynomial(Expr):
    def __init__(self, terms: Terms) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: _monomial_key(term[0]), reverse=True))
        self.key = _POLYNOMIAL, tuple((_monomial_key(term), factor) for term, factor in self.terms.items())
        self.symbols = frozenset().union(*(atom.symbols for monomial in terms for atom in monomial))
        self.length = sum(sum(atom.length for atom in monomial) or 1 for monomial in terms)
        self.low = self.high = 0
        for monomial, coefficient in terms.items():
            low = high = coefficient
            for atom in monomial:
                corners = low * atom.low, low * atom.high, high * atom.low, high * atom.high
                low, high = min(corners), max(corners)
            self.low += low
            self.high += high

    def __repr__(self) -> str:
        def term(monomial: Monomial, coefficient: int) -> str:
            shown = [] if abs(coefficient) == 1 and monomial else [abs(coefficient)]
            return ("- " if coefficient < 0 else "+ ") + "*".join(map(str, [*shown, *monomial]))

        return " ".join(itertools.starmap(term, self.terms.items())).removeprefix("+ ")


def terms_of(dim: Dim) -> Terms:
    return dim.terms if isinstance(dim, Expr) else {(): dim}


def symbols_of(dim: Dim) -> frozenset[Symbol]:
    return dim.symbols if isinstance(dim, Expr) else frozenset()


def length_of(dim: Dim) -> int:
    return dim.length if isinstance(dim, Expr) else 1


def is_late(dim: Dim) -> bool:
    return any(symbol.late for symbol in symbols_of(dim))


def depends_on_data(dim: Dim) -> bool:
    return not all(symbol.steady for symbol in symbols_of(dim))


def bounds(dim: Dim) -> tuple[int, int]:
    return (dim.low, dim.high) if isinstance(dim, Expr) else (dim, dim)


def sort_key(dim: Dim) -> tuple[Any, ...]:
    """Orders constants first, then symbols by age, then compound expressions."""
    return dim.key if isinstance(dim, Expr) else (_CONSTANT, dim)


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def substitute(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    if not isinstance(dim, Expr):
        return dim
    if isinstance(dim, Symbol):
        return values.get(dim, dim)
    if isinstance(dim, Call):
        return dim.function(substitute(dim.a, values), substitute(dim.b, values))
    return sum(
        coefficient * product(substitute(atom, values) for atom in monomial)
        for monomial, coefficient in dim.terms.items()
    )


def match(symbols: Collection[Symbol], named: Shape, actual: Shape) -> dict[Symbol, Dim]:
    """The sizes in `actual` that `symbols` stand for in `named`."""
    pairs = zip(named, actual, strict=True)
    return {dim: size for dim, size in pairs if isinstance(dim, Symbol) and dim in symbols}


def known_le(a: Dim, b: Dim) -> bool:
    """Whether `a <= b` for every value of the symbols. False means "not proved"."""
    return _nonnegative(b - a, _PROOF_DEPTH)


def minimum(a: Dim, b: Dim) -> Dim:
    if known_le(a, b):
        return a
    if known_le(b, a):
        return b
    a, b = sorted((a, b), key=sort_key)
    return Call(minimum, a, b, *map(min, bounds(a), bounds(b)))


def maximum(a: Dim, b: Dim) -> Dim:
    if known_le(b, a):
        return a
    if known_le(a, b):
        return b
    a, b = sorted((a, b), key=sort_key)
    return Call(maximum, a, b, *map(max, bounds(a), bounds(b)))


def clamp(dim: Dim, low: Dim, high: Dim) -> Dim:
    return minimum(maximum(dim, low), high)


def less(a: Dim, b: Dim) -> Dim:
    """1 where `a < b`, else 0. Conditions are dimensions too: `*` is "and", and `1 -` is "not"."""
    return clamp(b - a, 0, 1)


def equal(a: Dim, b: Dim) -> Dim:
    return 1 - less(a, b) - less(b, a)


def select(condition: Dim, a: Dim, b: Dim) -> Dim:
    return b + condition * (a - b)


def ceil_div(a: Dim, b: Dim) -> Dim:
    """For a positive `b`."""
    return floor_div(a + b - 1, b)


def floor_div(a: Dim, b: Dim) -> Dim:
    """Rounds down. Division by zero gives 0, except where the divisor cancels: `n * m // n` is `m`."""
    if isinstance(b, Expr):
        quotient = exact_quotient(a, b)
        if quotient is not None:
            return quotient
        low, high = bounds(a)
        largest = max(abs(low), abs(high))
        return Call(floor_div, a, b, 0 if low >= 0 and b.low >= 0 else -largest, largest)
    if b <= 0:
        return floor_div(-a, -b) if b else 0
    if not isinstance(a, Expr):
        return a // b
    divisible = {m: c // b for m, c in a.terms.items() if c % b == 0 or not m}
    whole = _polynomial(divisible)
    return whole + _divide_remainder(a - whole * b, b)


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """`a / b` by long division of polynomials, or None if that leaves a remainder."""
    if b == 0:
        return None
    divisor, divisor_coefficient = next(iter(terms_of(b).items()))
    quotient: Dim = 0
    while a != 0:
        leading, coefficient = next(iter(terms_of(a).items()))
        if coefficient % divisor_coefficient or any(leading.count(x) < divisor.count(x) for x in divisor):
            return None
        atoms = list(leading)
        for atom in divisor:
            atoms.remove(atom)
        step = _polynomial({tuple(atoms): coefficient // divisor_coefficient})
        quotient, a = quotient + step, a - step * b
    return quotient


def _divide_remainder(a: Dim, b: int) -> Dim:
    """`a // b`, where `b` divides no term of `a`."""
    low, high = bounds(a)
    if low // b == high // b:
        return low // b
    terms = terms_of(a)
    common = math.gcd(b, *(coefficient for monomial, coefficient in terms.items() if monomial))
    if common > 1:
        return floor_div(_polynomial({m: c // common for m, c in terms.items()}), b // common)
    offset = terms.get((), 0)
    inner = a - offset
    if isinstance(inner, Call) and inner.function is floor_div and isinstance(inner.b, int):
        return floor_div(inner.a + offset * inner.b, inner.b * b)
    return Call(floor_div, a, b, low // b, high // b)


def _nonnegative(dim: Dim, depth: int) -> bool:
    low, high = bounds(dim)
    if low >= 0 or high < 0:
        return low >= 0
    return depth > 0 and len(terms_of(dim)) <= _MAX_PROOF_TERMS and _nonnegative_by_cases(dim, depth)


@lru_cache(maxsize=512)
def _nonnegative_by_cases(dim: Dim, depth: int) -> bool:
    """Replace one `Call` by what bounds it, which sees relations that intervals lose."""
    for monomial, coefficient in terms_of(dim).items():
        if len(monomial) != 1 or not isinstance(call := monomial[0], Call):
            continue
        rest = dim - coefficient * call
        if call.function is not floor_div:
            # `min(a, b) >= 0` needs both cases, and `max(a, b) >= 0` either.
            needed = all if (call.function is minimum) == (coefficient > 0) else any
            if needed(_nonnegative(rest + coefficient * case, depth - 1) for case in (call.a, call.b)):
                return True
        elif isinstance(call.b, int):
            # `b * (a // b)` lies between `a - (b - 1)` and `a`.
            scaled = call.a - (call.b - 1 if coefficient > 0 else 0)
            if _nonnegative(rest * call.b + coefficient * scaled + call.b - 1, depth - 1):
                return True
    return False


def _monomial_key(monomial: Monomial) -> tuple[Any, ...]:
    return len(monomial), tuple(atom.key for atom in monomial)


@lru_cache(maxsize=512)
def _multiply(a: Expr, b: Dim) -> Dim:
    terms: Terms = {}
    for (left, x), (right, y) in itertools.product(a.terms.items(), terms_of(b).items()):
        monomial = tuple(sorted(left + right, key=sort_key))
        terms[monomial] = terms.get(monomial, 0) + x * y
    if len(terms) > MAX_TERMS:
        raise ModelError(f"a size that is a product of sums has more than {MAX_TERMS} terms: pin some axes")
    return _polynomial(terms)


def _polynomial(terms: Terms) -> Dim:
    terms = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    if len(terms) > 1:
        return Polynomial(terms)
    monomial, coefficient = next(iter(terms.items()), ((), 0))
    if not monomial:
        return coefficient
    return monomial[0] if len(monomial) == 1 and coefficient == 1 else Polynomial(terms)
