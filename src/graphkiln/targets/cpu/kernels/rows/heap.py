"""A binary heap of (key, index) pairs with the largest on top, for taking the best few in turn."""

from __future__ import annotations

from graphkiln.ir import DType
from graphkiln.targets.cpu.emit import Function, Int, Pointer, Val


def sort_key(x: Val) -> Val:
    """An int64 that orders as `x` does. NaN is the largest, and the two zeros are equal."""
    return narrow_sort_key(x).to(DType.INT64)


def narrow_sort_key(x: Val) -> Val:
    """The same, as an int32 if that can hold it."""
    whole = DType.INT32 if x.dtype.bits <= 32 else DType.INT64
    lowest, highest = whole.extremes
    if not x.dtype.is_float:
        return x.to(whole) ^ lowest if x.dtype.kind == "unsigned" else x.to(whole)
    bits = (x + 0.0).bits_as(whole)
    return x.is_nan().select(highest, (bits < 0).select(-(bits & highest), bits))


class Heap:
    def __init__(self, f: Function, pairs: Pointer) -> None:
        self._f, self._pairs = f, pairs

    def __getitem__(self, place: Int) -> tuple[Val, Val]:
        return self._pairs[2 * place], self._pairs[2 * place + 1]

    def __setitem__(self, place: Int, pair: tuple[Int, Int]) -> None:
        self._pairs[2 * place], self._pairs[2 * place + 1] = pair

    def arrange(self, size: Int) -> None:
        """Make a heap of pairs that were put in any order."""
        for done in self._f.range(size // 2):
            place = size // 2 - 1 - done
            self._sink(size, place, *self[place])

    def pop(self, size: Int) -> Val:
        """The top pair's index. The heap is then one smaller."""
        _, index = self[0]
        self._sink(size - 1, 0, *self[size - 1])
        return index

    def _sink(self, size: Int, place: Int, key: Int, index: Int) -> None:
        self._f.call(self._f.unit.shared(_sink), self._pairs, size, place, key, index)


def _is_above(a: tuple[Val, Val], b: tuple[Val, Val]) -> Val:
    return (a[0] > b[0]) | (a[0].eq(b[0]) & (a[1] > b[1]))


def _sink(f: Function) -> None:
    """Put a pair in a vacant place, or below it if its children are larger."""
    heap = Heap(f, f.pointer_parameter())
    size = f.integer_parameter()
    place = f.variable(f.integer_parameter())
    pair = f.integer_parameter(), f.integer_parameter()
    with f.while_(lambda: 2 * place.value + 1 < size):
        left = 2 * place.value + 1
        right = (left + 1).at_most(size - 1)
        child = _is_above(heap[right], heap[left]).select(right, left)
        with f.if_(~_is_above(heap[child], pair)):
            heap[place.value] = pair
            f.return_()
        heap[place.value], place.value = heap[child], child
    heap[place.value] = pair
