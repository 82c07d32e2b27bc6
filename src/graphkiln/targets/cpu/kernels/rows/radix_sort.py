"""A stable sort of (key, index) pairs, in time that grows only with their number.

    for each byte in which the keys differ, from the lowest:
        count the pairs with each value of that byte, which tells where each value's pairs start
        move every pair to the next place for its value

A few pairs are sorted by insertion instead.
"""

from __future__ import annotations

from graphkiln.ir import DType
from graphkiln.targets.cpu.emit import Function, Int, Lanes, Pointer, Val

_PAIR = Lanes(2)
_DIGIT_BITS = 8  # more would write to more places at once than the first cache has lines
_DIGITS = 1 << _DIGIT_BITS
_MAX_INSERTED = 64  # about here, insertion takes as long as going through the counts of every digit


def sort_pairs(f: Function, pairs: Pointer, spare: Pointer, count: Int) -> None:
    """In place. `spare` has room for as many."""
    f.call(f.unit.shared(_sort), pairs, spare, count)


def _sort(f: Function) -> None:
    pairs, spare, count = f.pointer_parameter(), f.pointer_parameter(), f.integer_parameter()
    with f.if_(count <= _MAX_INSERTED):
        for at in f.range(1, count):
            _insert(f, pairs, at)
        f.return_()
    lowest, differing = f.variable(pairs[0]), f.variable(0)
    for at in f.range(count):
        lowest.value = lowest.value.at_most(pairs[2 * at])
    for at in f.range(count):
        differing.value |= pairs[2 * at] - lowest.value
    source, destination = f.variable(pairs.address), f.variable(spare.address)
    for shift in f.range(0, 64, _DIGIT_BITS):
        with f.if_((differing.value >> shift & (_DIGITS - 1)).ne(0)):
            _distribute(f, f.pointer(source.value), f.pointer(destination.value), count, lowest.value, shift)
            source.value, destination.value = destination.value, source.value
    with f.if_(source.value.ne(pairs.address)):
        f.call("memcpy", pairs.address, source.value, count * 2 * DType.INT64.itemsize)


def _distribute(
    f: Function, source: Pointer, destination: Pointer, count: Val, lowest: Val, shift: Int
) -> None:
    places = f.stack(_DIGITS)

    def digit(at: Int) -> Val:
        return (source[2 * at] - lowest) >> shift & (_DIGITS - 1)

    for value, lanes in f.sweep(0, _DIGITS, f.machine.lanes(DType.INT64)):
        (places + value).store(f.number(0), lanes)
    for at in f.range(count):
        places[digit(at)] += 1
    total = f.variable(0)
    for value in f.range(_DIGITS):
        places[value], total.value = total.value, total.value + places[value]
    for at in f.range(count):
        counter, pair = places + digit(at), (source + 2 * at).load(_PAIR)
        place = counter[0]
        counter[0] = place + 1
        (destination + 2 * place).store(pair)


def _insert(f: Function, pairs: Pointer, at: Int) -> None:
    """Moves one pair down among the sorted ones before it."""
    key, index, place = pairs[2 * at], pairs[2 * at + 1], f.variable(at)
    with f.while_(lambda: (place.value > 0) & (pairs[2 * (place.value - 1).at_least(0)] > key)):
        here = pairs + 2 * place.value
        here[0], here[1] = here[-2], here[-1]
        place.value -= 1
    pairs[2 * place.value], pairs[2 * place.value + 1] = key, index
