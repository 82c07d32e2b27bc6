"""The kernel that evaluates a formula into memory.

    for each row, and each vector along it:  result[row, vector] = formula(row, vector)

Where rows are very short, vectors run across them instead. Where an operand lies crosswise, square blocks of
it are first turned in registers. A block that only repeats is copied.
"""

from __future__ import annotations

from collections.abc import Mapping

from graphkiln.ir import Dim, dims
from graphkiln.schedule.expressions import CHEAP_FUNCTIONS, Apply, Expression, Load, loads
from graphkiln.schedule.formulas import Formula, coalesced
from graphkiln.schedule.steps import Kernel
from graphkiln.schedule.strides import dense_strides, nominal, order_of
from graphkiln.targets.cpu.emit import Lanes, Val
from graphkiln.targets.cpu.emit.conversions import decode, memory_type
from graphkiln.targets.cpu.emit.values import interleaved, transposed
from graphkiln.targets.cpu.kernels.formula_vectors import Output
from graphkiln.targets.cpu.kernels.strided import MAX_SHUFFLED_STRIDE
from graphkiln.targets.cpu.kernels.writer import Work, Writer, is_multiple

_CHUNK = 1024  # elements of a long row that make one unit: whole cache lines, and worth a thread's claim
_MAX_INTERLEAVED = 4  # the longest row that a few shuffles put together from its columns
_MOST_STRIDED_COLUMNS = 3  # with more, a masked vector for each row is quicker than gathers and scatters
_PIECE_BYTES = 64 << 10  # of a repeated block: long enough for `memcpy`'s best method, and it stays in cache
_COPIES = 32  # of a piece in one unit, so that computing it is a small part of the work
_BYTES_PER_CYCLE = 8  # that a core copies, roughly


def cycles_per_vector(formula: Formula) -> int:
    """A rough guess, which only decides how many threads to wake."""
    return 3 + sum(3 if isinstance(x, Load) else 12 if is_costly(x) else 1 for x in formula.parts)


def is_costly(part: Expression) -> bool:
    return isinstance(part, Apply) and part.function not in CHEAP_FUNCTIONS


def interleaved_width(k: Writer, formula: Formula, width: int) -> int:
    """Several vectors as one, where a long chain of dependent instructions would leave the core waiting."""
    if width > 1 and any(map(is_costly, formula.parts)):
        for count in range(k.machine.tile_vectors, 1, -1):
            if is_multiple(formula.shape[-1], count * width) and _CHUNK % count == 0:
                return count * width
    return width


def write_map(k: Writer, kernel: Kernel) -> Work:
    (result,), (formula,) = kernel.results, kernel.operands
    (result, formula), _ = coalesced([result, formula], [order_of(result.strides)])
    length = result.shape[-1]
    if result.rank > 1 and isinstance(length, int) and length <= _MAX_INTERLEAVED < nominal(result.shape[-2]):
        return _short_rows(k, result, formula)
    if _is_repetition(result, formula):
        return _repeating(k, result, formula)
    if result.rank == 1 or isinstance(length, int):
        return _long_rows(k, result, formula)
    # Rows of an open length may turn out very short. Each column is then taken as a row.
    are_short = dims.less(length, dims.minimum(result.shape[-2], _MOST_STRIDED_COLUMNS + 1))
    turned = [x.transposed([*range(x.rank - 2), x.rank - 1, x.rank - 2]) for x in (result, formula)]
    works = {
        short: _rows(k, *turned) if short else _long_rows(k, result, formula)
        for short in k.either(k.holds(are_short))
    }
    return either_work(are_short, works)


def _long_rows(k: Writer, result: Formula, formula: Formula) -> Work:
    """A few crosswise rows would fill little of a square block, so they are read in strides."""
    if (across := _transposed_axis(formula)) is None:
        return _rows(k, result, formula)
    order = [*(axis for axis in range(result.rank - 1) if axis != across), across, result.rank - 1]
    result, formula = result.transposed(order), formula.transposed(order)
    are_few = dims.less(result.shape[-2], MAX_SHUFFLED_STRIDE + 1)
    works = {few: (_rows if few else _transposing)(k, result, formula) for few in k.either(k.holds(are_few))}
    return either_work(are_few, works)


def either_work(condition: Dim, works: Mapping[bool, Work]) -> Work:
    """That of a kernel with a branch on sizes. `works` has an entry for each way that was written."""
    if isinstance(condition, int):
        return works[bool(condition)]
    return Work(*(dims.select(condition, a, b) for a, b in zip(works[True], works[False], strict=True)))


def _rows(k: Writer, result: Formula, formula: Formula) -> Work:
    *outer, length = result.shape
    width = 1 if length == 1 else k.machine.lanes(result.dtype)
    chunks, step = dims.ceil_div(length, _CHUNK), interleaved_width(k, formula, width)
    for *position, chunk in k.units([*outer, chunks]):
        output, start = Output(k, result, formula, [*position, 0], len(outer)), chunk * _CHUNK
        stop = k.minimum(start + _CHUNK, k.size(length))
        for index, lanes in k.sweep(start, stop, step, whole=is_multiple(length, step)):
            output.write(index, lanes, output.compute(index, lanes))
    return Work(dims.product(outer) * chunks, _cycles(formula, dims.minimum(length, _CHUNK), width))


def _short_rows(k: Writer, result: Formula, formula: Formula) -> Work:
    """Rows of a few elements, such as colours or coordinates: vectors run across the rows instead."""
    *outer, rows, length = result.shape
    assert isinstance(length, int)
    width, chunks = k.machine.lanes(result.dtype), dims.ceil_div(rows, _CHUNK)
    for *position, chunk in k.units([*outer, chunks]):
        outputs = [Output(k, result, formula, [*position, 0, column], len(outer)) for column in range(length)]
        start = chunk * _CHUNK
        stop = k.minimum(start + _CHUNK, k.size(rows))
        for index, lanes in k.sweep(start, stop, width, whole=is_multiple(rows, width)):
            columns = [output.compute(index, lanes) for output in outputs]
            if result.strides[-2:] == (length, 1):
                owners = [n // length for n in range(width * length)]
                mask = None if lanes.mask is None else lanes.mask.shuffle(owners)
                used = None if lanes.used is None else lanes.used * length
                k.address(result, [*position, index]).store(
                    interleaved(columns), Lanes(width * length, mask, used)
                )
            else:
                for output, column in zip(outputs, columns, strict=True):
                    output.write(index, lanes, column)
    return Work(dims.product(outer) * chunks, _cycles(formula, dims.minimum(rows, _CHUNK) * length, width))


def _is_repetition(result: Formula, formula: Formula) -> bool:
    """Whether it lays one dense block after another, all alike, as a Tile does."""
    is_dense = result.rank > 2 and result.strides == dense_strides(result.shape)
    is_repeated = all(load.strides[0] == 0 for load in loads(formula.expression))
    return is_dense and is_repeated and _transposed_axis(formula) is None


def _repeating(k: Writer, result: Formula, formula: Formula) -> Work:
    """A piece of the block is computed once, then copied: `memcpy` need not read what it overwrites."""
    repeats, items, *middle, length = result.shape
    item_bytes = result.strides[1] * result.dtype.itemsize
    piece = dims.maximum(_PIECE_BYTES // dims.maximum(item_bytes, 1), 1)
    grid = [dims.ceil_div(repeats, _COPIES), dims.ceil_div(items, piece)]
    width = k.machine.lanes(result.dtype)
    for group, part in k.units(grid):
        first, top = group * _COPIES, part * k.size(piece)
        count = k.minimum(k.size(items) - top, k.size(piece))
        for item in k.range(top, top + count):
            for position in k.positions(middle):
                output = Output(k, result, formula, [first, item, *position, 0], result.rank - 1)
                for index, lanes in k.sweep(0, k.size(length), width, whole=is_multiple(length, width)):
                    output.write(index, lanes, output.compute(index, lanes))
        for copy in k.range(first + 1, k.minimum(first + _COPIES, k.size(repeats))):
            source, destination = (k.address(result, [at, top]).address for at in (first, copy))
            k.call("memcpy", destination, source, count * k.size(item_bytes))
    cycles = dims.minimum(repeats, _COPIES) * dims.minimum(items, piece) * item_bytes // _BYTES_PER_CYCLE
    return Work(dims.product(grid), cycles).unless_empty(item_bytes)


def _crosswise_loads(formula: Formula, axis: int) -> list[Load]:
    """Those that are contiguous along `axis`, and so not along the last."""
    plain = (load for load in loads(formula.expression) if load.buffer and not load.lookups)
    return [load for load in plain if load.strides[axis] == 1 and load.strides[-1] not in (0, 1)]


def _transposed_axis(formula: Formula) -> int | None:
    return next((axis for axis in range(formula.rank - 1) if _crosswise_loads(formula, axis)), None)


def _transposing(k: Writer, result: Formula, formula: Formula) -> Work:
    """Square blocks of the crosswise loads are turned in registers."""
    *outer, rows, length = result.shape
    crosswise = _crosswise_loads(formula, len(outer))
    side = min(k.machine.lanes(load.dtype) for load in crosswise)
    blocks = {load: k.scratch(side * side, memory_type(load.dtype)) for load in crosswise}
    grid = [*outer, dims.ceil_div(rows, side), dims.ceil_div(length, side)]
    for *position, row_block, column_block in k.units(grid):
        top, left = row_block * side, column_block * side
        height = side if is_multiple(rows, side) else k.minimum(k.size(rows) - top, side)
        width = side if is_multiple(length, side) else k.minimum(k.size(length) - left, side)
        down, along = k.first_lanes(height, side), k.first_lanes(width, side)
        for load, block in blocks.items():
            corner = k.start_of(load) + k.offset(load.strides, [*position, top, left])
            step = k.size(load.strides[-1])
            columns = [(corner + k.minimum(n, width - 1) * step).load(down) for n in range(side)]
            for row, vector in enumerate(transposed(columns)):
                (block + row * side).store(vector)
        for line in k.range(height):
            output = Output(k, result, formula, [*position, top + line, 0], result.rank - 1)
            given: dict[Expression, Val] = {
                load: decode((block + line * side).load(Lanes(side)), load.dtype)
                for load, block in blocks.items()
            }
            output.write(left, along, output.compute(left, along, given))
    return Work(dims.product(grid), _cycles(formula, 2 * side * side, side))


def _cycles(formula: Formula, elements: Dim, width: int) -> Dim:
    return 10 + dims.ceil_div(elements, width) * cycles_per_vector(formula)
