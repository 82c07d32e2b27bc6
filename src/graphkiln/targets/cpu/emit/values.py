"""Scalars and vectors in registers. A scalar that meets a vector is spread across its lanes."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from graphkiln.ir import DType

if TYPE_CHECKING:
    from graphkiln.targets.cpu.emit.function import Function

Int: TypeAlias = "Val | int"
Number: TypeAlias = "Val | float"

_ELEMENTS = {DType.BOOL: "i1", DType.FLOAT16: "half", DType.FLOAT32: "float", DType.FLOAT64: "double"}


def type_text(dtype: DType, lanes: int = 1) -> str:
    element = _ELEMENTS.get(dtype) or f"i{dtype.bits}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def literal_text(number: Any, dtype: DType) -> str:
    if dtype is DType.BOOL:
        return "true" if number else "false"
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return "0x" + struct.pack(">d", float(dtype.numpy.type(number))).hex()
    half = 1 << (dtype.bits - 1)
    return str((int(number) + half) % (2 * half) - half)


def _operator(
    floating: str, signed: str, unsigned: str = "", *, swapped: bool = False, neutral: int | None = None
) -> Callable[[Val, Number], Val]:
    def method(self: Val, other: Number) -> Val:
        is_integer = not self.dtype.is_float
        if is_integer and isinstance(other, int) and other == neutral:
            return self
        a, b = self.f.unified(*((other, self) if swapped else (self, other)))
        opcode = (signed if a.dtype.kind == "signed" else unsigned or signed) if is_integer else floating
        return self.f.value(
            f"{opcode} {a.typed}, {b.text}", DType.BOOL if "cmp" in opcode else a.dtype, a.lanes
        )

    return method


class Val:
    """`//` and `%` are for operands that are not negative. `/` rounds integers toward zero."""

    __slots__ = ("dtype", "f", "lanes", "text")
    __array_ufunc__ = None

    def __init__(self, f: Function, text: str, dtype: DType, lanes: int = 1) -> None:
        self.f, self.text, self.dtype, self.lanes = f, text, dtype, lanes

    @property
    def type(self) -> str:
        return type_text(self.dtype, self.lanes)

    @property
    def typed(self) -> str:
        return f"{self.type} {self.text}"

    @property
    def suffix(self) -> str:
        """How an overloaded intrinsic's name spells this type."""
        element = f"f{self.dtype.bits}" if self.dtype.is_float else type_text(self.dtype)
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def __bool__(self) -> bool:
        raise TypeError("a run-time value cannot steer code generation")

    __add__ = __radd__ = _operator("fadd", "add", neutral=0)
    __mul__ = __rmul__ = _operator("fmul", "mul", neutral=1)
    __sub__, __rsub__ = _operator("fsub", "sub", neutral=0), _operator("fsub", "sub", swapped=True)
    __truediv__ = _operator("fdiv", "sdiv", "udiv")
    __rtruediv__ = _operator("fdiv", "sdiv", "udiv", swapped=True)
    __floordiv__, __rfloordiv__ = _operator("", "udiv", neutral=1), _operator("", "udiv", swapped=True)
    __mod__, __rmod__ = _operator("", "urem"), _operator("", "urem", swapped=True)
    __and__ = __rand__ = _operator("", "and")
    __or__ = __ror__ = _operator("", "or")
    __xor__ = _operator("", "xor")
    __lshift__, __rshift__ = _operator("", "shl", neutral=0), _operator("", "ashr", "lshr", neutral=0)
    __lt__ = _operator("fcmp olt", "icmp slt", "icmp ult")
    __le__ = _operator("fcmp ole", "icmp sle", "icmp ule")
    __gt__ = _operator("fcmp ogt", "icmp sgt", "icmp ugt")
    __ge__ = _operator("fcmp oge", "icmp sge", "icmp uge")
    eq, ne = _operator("fcmp oeq", "icmp eq"), _operator("fcmp une", "icmp ne")
    is_index_below = _operator("", "icmp ult")  # 0 <= self < other, in one comparison

    def __neg__(self) -> Val:
        return self.f.value(f"fneg {self.typed}", self.dtype, self.lanes) if self.dtype.is_float else 0 - self

    def __invert__(self) -> Val:
        return self ^ -1

    def __abs__(self) -> Val:
        return self.intrinsic("fabs") if self.dtype.is_float else (self < 0).select(-self, self)

    def is_nan(self) -> Val:
        return self.ne(self)

    def select(self, a: Number, b: Number) -> Val:
        x, y = self.f.unified(a, b, lanes=self.lanes)
        return self.f.value(f"select {self.typed}, {x.typed}, {y.typed}", x.dtype, x.lanes)

    def at_least(self, bound: Number) -> Val:
        """One instruction. It keeps a NaN in `self`, and ignores one in `bound`."""
        return (self < bound).select(bound, self)

    def at_most(self, bound: Number) -> Val:
        return (self > bound).select(bound, self)

    def fma(self, factor: Number, addend: Number) -> Val:
        if not self.dtype.is_float:
            return self * factor + addend
        return self.intrinsic("fmuladd", factor, addend)

    def intrinsic(self, name: str, *others: Number) -> Val:
        """An LLVM intrinsic whose operands and result all have one type."""
        operands = self.f.unified(self, *others)
        first = operands[0]
        return self.f.call(f"llvm.{name}.{first.suffix}", *operands, returns=first.dtype, lanes=first.lanes)

    def to(self, dtype: DType) -> Val:
        """A plain conversion. A float that becomes an integer must fit."""
        source = self.dtype
        if dtype is source:
            return self
        if dtype is DType.BOOL:
            return self.ne(0)
        if source.is_float and dtype.is_float:
            opcode = "fpext" if dtype.bits > source.bits else "fptrunc"
        elif source.is_float:
            opcode = "fptosi" if dtype.kind == "signed" else "fptoui"
        elif dtype.is_float:
            opcode = "sitofp" if source.kind == "signed" else "uitofp"
        elif source is DType.BOOL or dtype.bits > source.bits:
            opcode = "sext" if source.kind == "signed" else "zext"
        else:
            opcode = "trunc" if dtype.bits < source.bits else "bitcast"
        return self.f.value(f"{opcode} {self.typed} to {type_text(dtype, self.lanes)}", dtype, self.lanes)

    def bits_as(self, dtype: DType) -> Val:
        lanes = self.lanes * self.dtype.bits // dtype.bits
        return self.f.value(f"bitcast {self.typed} to {type_text(dtype, lanes)}", dtype, lanes)

    def spread(self, lanes: int) -> Val:
        if self.lanes == lanes:
            return self
        assert self.lanes == 1
        if not self.text.startswith("%"):
            return Val(self.f, f"splat ({self.typed})", self.dtype, lanes)
        return Val(self.f, "poison", self.dtype, lanes).with_lane(0, self).shuffle([0] * lanes)

    def lane(self, index: Int) -> Val:
        if self.lanes == 1:
            return self
        return self.f.value(f"extractelement {self.typed}, {self.f.number(index).typed}", self.dtype)

    def with_lane(self, index: Int, element: Val) -> Val:
        text = f"insertelement {self.typed}, {element.typed}, {self.f.number(index).typed}"
        return self.f.value(text, self.dtype, self.lanes)

    def shuffle(self, picks: Iterable[int], second: Val | None = None) -> Val:
        """Lanes past this vector's end are those of `second`."""
        mask = self.f.vector(list(picks), DType.INT32)
        other = second.typed if second is not None else f"{self.type} poison"
        return self.f.value(f"shufflevector {self.typed}, {other}, {mask.typed}", self.dtype, mask.lanes)

    def fold(self, combine: Callable[[Val, Val], Val]) -> Val:
        """Combine all lanes, always in the same order."""
        x = self
        while (half := x.lanes // 2) > 1:
            x = combine(x.shuffle(range(half)), x.shuffle(range(half, 2 * half)))
        return x if x.lanes == 1 else combine(x.lane(0), x.lane(1))

    def any(self) -> Val:
        if self.lanes == 1:
            return self
        return self.f.call(f"llvm.vector.reduce.or.{self.suffix}", self, returns=DType.BOOL)


def transposed(rows: Sequence[Val]) -> list[Val]:
    """A square block of vectors, by swapping ever larger sub-blocks across the diagonal."""
    rows, size, step = list(rows), len(rows), 1
    while step < size:
        low = [lane + (size - step if lane & step else 0) for lane in range(size)]
        for row in (row for row in range(size) if not row & step):
            a, b = rows[row], rows[row + step]
            rows[row], rows[row + step] = a.shuffle(low, b), a.shuffle([lane + step for lane in low], b)
        step *= 2
    return rows


def sum_of_each(vectors: Sequence[Val]) -> Val:
    """A lane for each vector, with the sum of its lanes. Their number is a power of two."""
    parts, count = list(vectors), len(vectors)
    while len(parts) > 1 or parts[0].lanes > count:
        # Each vector's partial sums are a run of lanes. Add the halves of every run, two vectors at a time.
        lanes, run = parts[0].lanes, parts[0].lanes * len(parts) // count
        seconds: Sequence[Val | None] = parts[1::2] or [None]
        low = [n for n in range(lanes * min(len(parts), 2)) if n % run < run // 2]
        high = [n + run // 2 for n in low]
        parts = [a.shuffle(low, b) + a.shuffle(high, b) for a, b in zip(parts[::2], seconds, strict=True)]
    return parts[0]


def interleaved(vectors: Sequence[Val]) -> Val:
    """Lane 0 of each vector, then lane 1 of each, and so on."""
    lanes = vectors[0].lanes
    return joined(vectors).shuffle(part * lanes + n for n in range(lanes) for part in range(len(vectors)))


def joined(vectors: Sequence[Val]) -> Val:
    """One after another, as one wide vector."""
    parts = list(vectors)
    while len(parts) > 1:
        pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
        parts = [a.shuffle(range(2 * a.lanes), b) for a, b in pairs]
    return parts[0].shuffle(range(len(vectors) * vectors[0].lanes))
