"""Computes dimensions in native code, watching for overflow."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from graphkiln.ir import Dim, DType, Symbol, dims
from graphkiln.runtime.abi import Status
from graphkiln.targets.cpu.emit import Function, Pointer, Val
from graphkiln.targets.cpu.native.memory import fail


class SizeEvaluator:
    """Remembers what it has computed, so use one only while its symbols keep their values."""

    def __init__(self, f: Function, context: Pointer, read_symbol: Callable[[Symbol], Val]) -> None:
        self._f, self._context, self._read_symbol = f, context, read_symbol
        self._known: dict[Dim, Val] = {}
        self._invalid: Val | None = None

    def __call__(self, dim: Dim) -> Val:
        if isinstance(dim, int):
            return self._f.number(dim)
        if dim not in self._known:
            self._known[dim] = self._compute(dim)
        return self._known[dim]

    def byte_count(self, shape: Iterable[Dim], itemsize: int) -> Val:
        total = self._f.number(itemsize)
        for size in shape:
            if not dims.known_le(0, size):
                self._note(self(size) < 0)
            total = self.checked("mul", total, self(size))
        return total

    def checked(self, operation: str, a: Val, b: Val) -> Val:
        f = self._f
        pair = f.assign(f.call_text("{i64, i1}", f"llvm.s{operation}.with.overflow.i64", (a, b)))
        self._note(f.value(f"extractvalue {{i64, i1}} {pair}, 1", DType.BOOL))
        return f.value(f"extractvalue {{i64, i1}} {pair}, 0", DType.INT64)

    def stop_if_invalid(self) -> None:
        """Call this before anything relies on the sizes computed so far."""
        if self._invalid is not None:
            with self._f.if_(self._invalid, rare=True):
                fail(self._f, self._context, Status.OUT_OF_MEMORY, 0)
            self._invalid = None

    def _note(self, invalid: Val) -> None:
        self._invalid = invalid if self._invalid is None else self._invalid | invalid

    def _compute(self, dim: dims.Expr) -> Val:
        if isinstance(dim, Symbol):
            return self._read_symbol(dim)
        if isinstance(dim, dims.Call):
            a, b = self(dim.a), self(dim.b)
            if dim.function is not dims.floor_div:
                return a.at_most(b) if dim.function is dims.minimum else a.at_least(b)
            traps = b.eq(0) | b.eq(-1)
            quotient = a / traps.select(1, b)
            rounded_up = (quotient * b).ne(a) & ((a ^ b) < 0)
            return traps.select(a * b, quotient - rounded_up.to(DType.INT64))
        total = self._f.number(0)
        for monomial, coefficient in dim.terms.items():
            term = self._f.number(coefficient)
            for atom in monomial:
                term = self.checked("mul", term, self(atom))
            total = self.checked("add", total, term)
        return total
