"""Typed addresses, and loads and stores through them."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from graphkiln.ir import DType
from graphkiln.targets.cpu.emit.values import Int, Number, Val, type_text

if TYPE_CHECKING:
    from graphkiln.targets.cpu.emit.function import Function


class Lanes(NamedTuple):
    """How wide an access is. Lanes that the mask turns off touch no memory, and load as 0."""

    width: int
    mask: Val | None = None
    used: Int | None = None  # how many are on, where the mask is known to be the first few


SCALAR = Lanes(1)


class Pointer:
    __slots__ = ("dtype", "f", "text")

    def __init__(self, f: Function, text: str, dtype: DType) -> None:
        self.f, self.text, self.dtype = f, text, dtype

    @property
    def typed(self) -> str:
        return f"ptr {self.text}"

    @property
    def address(self) -> Val:
        return self.f.value(f"ptrtoint {self.typed} to i64", DType.INT64)

    def of(self, dtype: DType) -> Pointer:
        return Pointer(self.f, self.text, dtype)

    def __add__(self, elements: Int) -> Pointer:
        if isinstance(elements, int) and not elements:
            return self
        return Pointer(self.f, self._offset(self.f.number(elements)), self.dtype)

    def __getitem__(self, index: Int) -> Val:
        return (self + index).load()

    def __setitem__(self, index: Int, value: Number) -> None:
        (self + index).store(self.f.number(value, self.dtype))

    def pointer(self, index: Int, dtype: DType = DType.INT64) -> Pointer:
        """The address that is kept in word `index`."""
        return Pointer(self.f, self.f.assign(f"load ptr, {(self + index).typed}"), dtype)

    def load(self, lanes: Lanes = SCALAR) -> Val:
        if lanes.mask is not None:
            return self._masked_load("load", "p0", self.typed, lanes)
        text = f"load {type_text(self.dtype, lanes.width)}, {self.typed}, align {self.dtype.itemsize}"
        return self.f.value(text, self.dtype, lanes.width)

    def store(self, value: Val, lanes: Lanes | None = None) -> None:
        value = value if lanes is None else value.spread(lanes.width)
        assert value.dtype is self.dtype
        if lanes is None or lanes.mask is None:
            self.f.emit(f"store {value.typed}, {self.typed}, align {self.dtype.itemsize}")
        elif lanes.used is not None and self.f.machine.has_slow_masked_stores:
            self._store_first(value, lanes.used)
        else:
            self.f.run(f"llvm.masked.store.{value.suffix}.p0", value, self, self._store_mask(lanes.mask))

    def _store_first(self, value: Val, count: Int) -> None:
        """In pieces of half the vector, a quarter and so on, one for each bit of `count`."""
        f, width = self.f, value.lanes
        for is_whole in f.either(isinstance(count, Val) and count.eq(width)):
            if is_whole:
                self.store(value)
                continue
            rest = f.variable(value)
            for piece in (1 << bit for bit in reversed(range((width - 1).bit_length()))):
                is_taken = (count & piece).ne(0) if isinstance(count, Val) else bool(count & piece)
                for _ in filter(None, f.either(is_taken)):
                    first = rest.value.shuffle(range(piece)) if piece > 1 else rest.value.lane(0)
                    (self + (count & -2 * piece)).store(first)
                    rest.value = rest.value.shuffle((n + piece) % width for n in range(width))

    def gather(self, offsets: Val, lanes: Lanes) -> Val:
        if lanes.width == 1:
            return self[offsets]
        addresses = f"<{lanes.width} x ptr> {self._offset(offsets)}"
        return self._masked_load("gather", f"v{lanes.width}p0", addresses, lanes)

    def scatter(self, offsets: Val, value: Val, lanes: Lanes) -> None:
        if lanes.width == 1:
            self[offsets] = value
            return
        value, addresses = value.spread(lanes.width), f"<{lanes.width} x ptr> {self._offset(offsets)}"
        self.f.run(
            f"llvm.masked.scatter.{value.suffix}.v{lanes.width}p0", value, addresses, self._mask(lanes)
        )

    def prefetch(self) -> None:
        """Into the second cache. Any address is safe."""
        self.f.run("llvm.prefetch.p0", self, "i32 0", "i32 2", "i32 1")

    def load_atomic(self) -> Val:
        return self.f.value(f"load atomic i64, {self.typed} seq_cst, align 8", DType.INT64)

    def update_atomic(self, operation: str, operand: Int) -> Val:
        """Applies "add", "xchg" or the like to a word, and gives its old value."""
        text = f"atomicrmw {operation} {self.typed}, {self.f.number(operand).typed} seq_cst"
        return self.f.value(text, DType.INT64)

    def claim(self, owner: Val) -> Val:
        """Atomically puts `owner` in a word that is 0, and gives whether it did."""
        swap = self.f.assign(f"cmpxchg {self.typed}, i64 0, {owner.typed} seq_cst seq_cst")
        return self.f.value(f"extractvalue {{i64, i1}} {swap}, 1", DType.BOOL)

    def release(self) -> None:
        """Makes a word 0 again, after all earlier stores."""
        self.f.emit(f"store atomic i64 0, {self.typed} release, align 8")

    def _offset(self, elements: Val) -> str:
        return self.f.assign(f"getelementptr {type_text(self.dtype)}, {self.typed}, {elements.typed}")

    def _mask(self, lanes: Lanes) -> Val:
        return self.f.number(True, DType.BOOL).spread(lanes.width) if lanes.mask is None else lanes.mask

    def _store_mask(self, mask: Val) -> Val:
        """On AVX-512, LLVM stores a narrowed integer at its old width if it can tell that one lane is on."""
        if self.f.machine.vector_bytes < 64 or self.dtype.is_float:
            return mask
        opaque_truth = self.f.assign('call i1 asm "", "=r,0"(i1 true)', at_entry=True)
        return mask & Val(self.f, opaque_truth, DType.BOOL)

    def _masked_load(self, kind: str, address_suffix: str, address: str, lanes: Lanes) -> Val:
        zero = self.f.number(0, self.dtype).spread(lanes.width)
        name = f"llvm.masked.{kind}.{zero.suffix}.{address_suffix}"
        return self.f.call(name, address, self._mask(lanes), zero, returns=self.dtype, lanes=lanes.width)
