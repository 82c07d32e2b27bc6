"""The register tile that matmul, convolution, Winograd, attention and recurrence all multiply with.

It holds a few rows of the result in registers. The left operand is read in place, through a table with a
pointer for each row and tap. The right one is a panel: `[taps * depth, vectors * lanes]`, contiguous.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from graphkiln.ir import DType
from graphkiln.targets.cpu.code import Function, Int, Lanes, Pointer
from graphkiln.targets.cpu.code.conversions import decode, memory_type

TILE_ROWS = 6
TABLE_WIDTH = 8  # words for each tap, so that a vector can fill them
MIN_ACCUMULATORS = 4  # fewer would wait on each other


class Tile(NamedTuple):
    rows: int
    vectors: int
    dtype: DType
    panel_dtype: DType
    splits_sums: bool = False  # into more accumulators, which changes how they round


class Left(NamedTuple):
    """Element `i` of a row's tap is at `pointer + skip + i * step`."""

    table: Pointer
    taps: Int
    depth: Int
    skip: Int = 0
    step: Int = 1


class Prefetch(NamedTuple):
    """Memory to fetch on the side, advancing this many bytes for each row of the panel."""

    start: Pointer
    step: Int


def multiply(
    f: Function,
    tile: Tile,
    left: Left,
    panel: Pointer,
    sums: Pointer,
    accumulates: Int = 0,
    prefetch: Prefetch | None = None,
) -> None:
    """`sums[rows, vectors * lanes]` becomes the product, or has it added if `accumulates` is not 0."""
    f.call(
        f.unit.shared(_tile, tile, prefetch is not None), *left, panel, sums, accumulates, *(prefetch or ())
    )


def point_at_rows(
    f: Function, table: Pointer, first: Pointer, stride: Int, last_row: Int | None = None
) -> None:
    """Fill one tap of a table with evenly spaced rows. Those past `last_row` repeat it."""
    for row in range(TILE_ROWS):
        table[row] = (first + (row if last_row is None else f.minimum(row, last_row)) * stride).address


def heights(rows: object) -> Sequence[int]:
    """The heights of the tiles that cover this many rows, commonest first."""
    if not isinstance(rows, int):
        return [TILE_ROWS, *range(1, TILE_ROWS)]
    return [height for height in dict.fromkeys([min(rows, TILE_ROWS), rows % TILE_ROWS]) if height] or [1]


def _tile(f: Function, tile: Tile, prefetches: bool) -> None:
    table = f.pointer_parameter()
    taps, depth, skip, step = (f.integer_parameter() for _ in range(4))
    panel, sums = f.pointer_parameter(memory_type(tile.panel_dtype)), f.pointer_parameter(tile.dtype)
    accumulates = f.integer_parameter()
    if prefetches:
        ahead, pace = f.variable(f.pointer_parameter().address), f.integer_parameter()
    lanes = Lanes(f.machine.lanes(tile.dtype))
    width = tile.vectors * lanes.width
    cells = [(row, vector) for row in range(tile.rows) for vector in range(tile.vectors)]
    chains = -(-MIN_ACCUMULATORS // len(cells)) if tile.splits_sums else 1
    totals = [{cell: f.variable(0, tile.dtype, lanes.width) for cell in cells} for _ in range(chains)]
    with f.if_(accumulates.ne(0)):
        for (row, vector), total in totals[0].items():
            total.value = (sums + (row * width + vector * lanes.width)).load(lanes)

    def advance(rows: list[Pointer], weights: Pointer, index: Int, chain: int) -> None:
        raw = ((weights + index * width + vector * lanes.width).load(lanes) for vector in range(tile.vectors))
        right = [decode(vector, tile.panel_dtype).to(tile.dtype) for vector in raw]
        if prefetches:
            f.pointer(ahead.value).prefetch()
            if width * tile.dtype.itemsize > 64:
                f.pointer(ahead.value + (pace >> 1)).prefetch()
            ahead.value += pace
        for row, pointer in enumerate(rows):
            element = pointer[index * step].spread(lanes.width)
            for vector in range(tile.vectors):
                total = totals[chain][row, vector]
                total.value = element.fma(right[vector], total.value)

    # With narrow vectors, the loop's own instructions would crowd out the arithmetic.
    unrolled = chains if chains > 1 else 2 if f.machine.registers < 32 and tile.rows == TILE_ROWS else 1
    for tap in f.range(taps):
        rows = [table.pointer(tap * TABLE_WIDTH + row, tile.dtype) + skip for row in range(tile.rows)]
        weights, bulk = panel + tap * depth * width, depth - depth % unrolled
        for index in f.range(0, bulk, unrolled):
            for part in range(unrolled):
                advance(rows, weights, index + part, part % chains)
        for index in f.range(bulk, depth) if unrolled > 1 else ():
            advance(rows, weights, index, 0)
    for (row, vector), total in totals[0].items():
        for chain in totals[1:]:
            total.value += chain[row, vector].value
        (sums + (row * width + vector * lanes.width)).store(total.value)


def multiply_at_peak(f: Function) -> None:
    """Multiply-adds that touch no memory, to measure the core by. It returns the operations done."""
    trips, lanes = f.integer_parameter(), f.machine.lanes()
    factor = (1 / trips.to(DType.FLOAT32)).spread(lanes)
    totals = [f.variable(chain, DType.FLOAT32, lanes) for chain in range(12)]
    for _ in f.range(trips):
        for total in totals:
            total.value = factor.fma(factor, total.value)
    for total in totals:
        f.emit(f"store volatile {total.value.typed}, {f.stack(lanes, DType.FLOAT32).typed}")
    f.return_(trips * (2 * lanes * len(totals)))
