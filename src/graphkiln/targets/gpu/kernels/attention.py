"""Attention with an online softmax, so that the scores never reach memory.

each program takes one head and a block of queries; for each block of keys:
    scores = adjust(queries @ keys.T);  raise the peak to their largest
    weights = exp(scores - peak);  shrink the total and the sums to match the new peak
    sums += weights @ values;  total += sum(weights)
result = sums / total

Where queries are too few for the GPU, several programs share the blocks of keys, and are then joined.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from graphkiln.ir import Dim, DType, Node, dims
from graphkiln.ops import Attention
from graphkiln.schedule.expressions import Buffer, Result
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.masks import hidden_scores, mask_formula
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Kernel, with_epilogue
from graphkiln.schedule.strides import nominal
from graphkiln.targets.gpu.conversions import literal
from graphkiln.targets.gpu.kernels.key_ranges import visible_blocks
from graphkiln.targets.gpu.kernels.product import dot
from graphkiln.targets.gpu.machine import Machine
from graphkiln.targets.gpu.policy import GpuRoutine, Measure, Tiling, lowers, power_of_two, shared_out
from graphkiln.targets.gpu.tile import Side, Tile
from graphkiln.targets.gpu.writer import PART, PARTS, Writer

_MAX_FEATURES = 256
_LEAST_SIDE = 16  # of a tile that `tl.dot` takes
_FEWEST_SPLIT_KEYS = 256  # fewer are done before a second kernel could start
_LEAST_SHARE = 64  # of keys, for each part
_SUMS = DType.FLOAT32

# Queries by keys, largest first, by the most features that each list serves. Queries that are no deeper than
# the tile stay in registers. Deeper ones are read again, a piece at a time, for each block of keys.
_HALF_TILINGS = {
    128: (Tiling(128, 64, 128, 8), Tiling(64, 64, 128), Tiling(16, 64, 128)),
    256: (Tiling(64, 32, 256), Tiling(16, 32, 256)),
}
_FLOAT32_TILINGS = {
    64: (Tiling(64, 32, 16), Tiling(16, 32, 32)),
    256: (Tiling(32, 16, 32, 8), Tiling(16, 16, 32)),
}
_RDNA_HALF_TILINGS = {
    64: (Tiling(128, 32, 64, 8), Tiling(16, 32, 64)),
    256: (Tiling(128, 16, 32, 8, features=128), Tiling(16, 32, 32, features=128)),
}
_RDNA_FLOAT32_TILINGS = {
    64: (Tiling(64, 16, 16, 8), Tiling(16, 16, 16)),
    256: (Tiling(32, 16, 16, 8), Tiling(16, 16, 16, 8)),
}


@dataclass
class FlashAttention(GpuRoutine):
    """Operands: queries, keys, values, the adjusted scores as a formula of `Result`, and which are hidden.

    The results of a part are its sums, its peak and its total.
    """

    zero_nan: bool
    fuses_along = -1

    def tilings(self, kernel: Kernel, machine: Machine) -> Sequence[Tiling]:
        q, _, values = kernel.operands[:3]
        if q.dtype in machine.half_types:
            table = _RDNA_HALF_TILINGS if machine.is_rdna else _HALF_TILINGS
        else:
            table = _RDNA_FLOAT32_TILINGS if machine.is_rdna else _FLOAT32_TILINGS
        return next(tilings for most, tilings in table.items() if max(_width(q), _width(values)) <= most)

    def choose(self, kernel: Kernel, machine: Machine, measure: Measure) -> Tiling:
        """The largest tile that is more than half full and leaves no processor idle."""
        *larger, smallest = self.tilings(kernel, machine)
        heads, rows = _extent(kernel, measure)
        for tiling in larger:
            if 2 * rows > tiling.rows and heads * -(-rows // tiling.rows) >= machine.processors:
                return tiling
        return self.filling(kernel, machine, measure, smallest)

    def filling(self, kernel: Kernel, machine: Machine, measure: Measure, tiling: Tiling) -> Tiling:
        (heads, rows), keys = _extent(kernel, measure), measure(kernel.operands[1].shape[-2])
        most = keys // _LEAST_SHARE if keys >= _FEWEST_SPLIT_KEYS else 1
        return shared_out(tiling, machine, heads * -(-rows // tiling.rows), most)

    def worth_timing(self, kernel: Kernel, machine: Machine, measure: Measure) -> Sequence[Tiling]:
        rows = max(2 * _extent(kernel, measure)[1] - 1, _LEAST_SIDE)
        tiles = [tiling for tiling in self.tilings(kernel, machine) if tiling.rows <= rows]
        return [*tiles, *(tiling._replace(columns=2 * tiling.columns) for tiling in tiles)]

    def operations(self, kernel: Kernel) -> Dim:
        q, _, values, scores = kernel.operands[:4]
        return 2 * dims.product(scores.shape) * (q.shape[-1] + values.shape[-1])

    def lighter(self, tiling: Tiling) -> Iterator[Tiling]:
        yield (tiling := tiling._replace(columns=max(tiling.columns // 2, _LEAST_SIDE)))
        yield (tiling := tiling._replace(depth=min(tiling.depth, 2 * _LEAST_SIDE)))
        yield from (tiling._replace(features=min(tiling.features, most)) for most in (128, 64))
        yield from super().lighter(tiling)

    def split(self, kernel: Kernel) -> tuple[Kernel, Kernel]:
        *rows, features = kernel.results[0].shape
        stacks = [Formula.of(Buffer(_SUMS, (PARTS, *rows, width))) for width in (features, 1, 1)]
        share = replace(kernel, results=tuple(x.item(PART) for x in stacks), epilogue=None)
        by_row = tuple(x.transposed((*range(1, len(rows) + 1), 0, len(rows) + 1)) for x in stacks)
        join = JoinAttention(self.zero_nan, kernel.operands[1].shape[-2])
        return share, replace(kernel, routine=join, operands=by_row)

    def write(self, k: Writer, kernel: Kernel, tiling: Tiling) -> None:
        q, keys, values, scores, hidden = kernel.operands
        first_row_axis, outer, inner = _first_row_axis(kernel), q.rank - 2, q.rank - 1
        heads, heights, key_count = q.shape[:first_row_axis], q.shape[first_row_axis:-1], keys.shape[-2]
        is_half = q.dtype in k.machine.half_types
        width = min(_width(values), tiling.features)
        blocks = dims.ceil_div(dims.product(heights), tiling.rows), dims.ceil_div(values.shape[-1], width)
        k.contracts = True

        with k.programs(*heads, *blocks) as (*head, row_block, feature_block):

            def read(x: Formula, *sides: Side) -> str:
                tile = Tile(k, *sides, leading=head)
                return tile.filled_as_stored(x) if is_half else tile.filled(x, 0)

            def multiply(some: Side) -> str:
                if held:
                    return k.let("products", dot(k, held, read(keys, depth, some)))
                products = k.variable("products", literal(0, _SUMS, (rows.length, some.length)))
                # With a constant count, the loop would be unrolled and all the queries held after all.
                with k.loop(
                    "piece", k.argument(dims.ceil_div(q.shape[-1], tiling.depth), "pieces")
                ) as number:
                    piece = Side.block(k, "depth", inner, q.shape[-1:], number, tiling.depth)
                    k.line(f"{products} = {dot(k, read(q, rows, piece), read(keys, piece, some), products)}")
                return products

            rows = Side.block(k, "query", first_row_axis, heights, row_block, tiling.rows)
            depth = Side.block(k, "depth", inner, q.shape[-1:], "0", _width(q))
            features = Side.block(k, "feature", inner, values.shape[-1:], feature_block, width)
            held = read(q, rows, depth) if depth.length <= tiling.depth else None
            peak = k.variable("peak", literal(-math.inf, _SUMS, (rows.length,)))
            total = k.variable("total", literal(0, _SUMS, (rows.length,)))
            mixed = k.variable("mixed", literal(0, _SUMS, (rows.length, features.length)))
            # A part could not tell whether a query sees some key of another part.
            bounds = [] if k.is_split else visible_blocks(k, hidden, head, rows, tiling.columns)
            with k.loop("round", *bounds) if bounds else k.sweep(key_count, tiling.columns) as block:
                some = Side.block(k, "key", outer, [key_count], block, tiling.columns)
                pairs = Tile(k, rows, some.along(inner), leading=head)
                adjusted = pairs.filled(scores, -math.inf, multiply(some))
                highest = k.let("highest", f"tl.maximum({peak}, tl.max({adjusted}, 1))")
                shift = _shift(k, highest)
                weights = k.let("weights", f"tl.exp({adjusted} - {shift}[:, None])")
                fading = k.let("fading", f"tl.exp({peak} - {shift})")
                k.line(f"{total} = {total} * {fading} + tl.sum({weights}, 1)")
                narrowed = f"{weights}.to(tl.{q.dtype})" if is_half else weights
                faded = f"{mixed} * {fading}[:, None]"
                k.line(f"{mixed} = {dot(k, narrowed, read(values, some, features), faded)}")
                k.line(f"{peak} = {highest}")
            result = mixed
            if k.is_split:
                for destination, vector in zip(kernel.results[1:], (peak, total), strict=True):
                    Tile(k, rows, leading=head).put(destination, vector)
            else:
                result = _normalised(k, mixed, f"{total}[:, None]", key_count, self.zero_nan)
            destination, epilogue = with_epilogue(kernel)
            Tile(k, rows, features, leading=head).store(destination, epilogue, result)


@dataclass
class JoinAttention(GpuRoutine):
    """Operands: sums, peaks and totals, as `[..., queries, parts, features]`. A program takes one query."""

    zero_nan: bool
    key_count: Dim

    def write(self, k: Writer, kernel: Kernel, tiling: Tiling) -> None:
        sums, peaks, totals = kernel.operands
        axis, width = sums.rank - 2, _width(sums)
        with k.programs(*sums.shape[:axis]) as position:
            highest = k.variable("highest", literal(-math.inf, _SUMS, (_LEAST_SIDE,)))
            with k.sweep(PARTS, _LEAST_SIDE) as block:
                parts = Side.block(k, "part", axis, [PARTS], block, _LEAST_SIDE)
                peak = Tile(k, parts, leading=position).filled(peaks, -math.inf)
                k.line(f"{highest} = tl.maximum({highest}, {peak})")
            shift = _shift(k, k.let("highest", f"tl.max({highest}[None, :], 1)"))
            features = Side.block(k, "feature", axis + 1, sums.shape[-1:], "0", width)
            total = k.variable("total", literal(0, _SUMS, (_LEAST_SIDE,)))
            mixed = k.variable("mixed", literal(0, _SUMS, (_LEAST_SIDE, width)))
            with k.sweep(PARTS, _LEAST_SIDE) as block:
                parts = Side.block(k, "part", axis, [PARTS], block, _LEAST_SIDE)
                each = Tile(k, parts, leading=position)
                fading = k.let("fading", f"tl.exp({each.filled(peaks, -math.inf)} - {shift})")
                k.line(f"{total} += {each.filled(totals, 0)} * {fading}")
                terms = Tile(k, parts, features, leading=position).filled(sums, 0)
                k.line(f"{mixed} += {terms} * {fading}[:, None]")
            joined = k.let("mixed", f"tl.sum({mixed}, 0)"), k.let("total", f"tl.sum({total}[None, :], 1)")
            result = _normalised(k, *joined, self.key_count, self.zero_nan)
            destination, epilogue = with_epilogue(kernel)
            Tile(k, features.along(axis), leading=position).store(destination, epilogue, result)


def _shift(k: Writer, peak: str) -> str:
    """While every key so far is masked, there is nothing to subtract."""
    return k.let("shift", f'tl.where({peak} == float("-inf"), 0.0, {peak})')


def _normalised(k: Writer, sums: str, total: str, key_count: Dim, zero_nan: bool) -> str:
    is_weighed = f"{total} > 0" if zero_nan else f"{k.size(key_count, 'key_count')} > 0"
    return k.let("result", f"tl.where({is_weighed}, {sums} / {total}, 0.0)")


def _first_row_axis(kernel: Kernel) -> int:
    """Heads that share their keys and values count as further rows, so that a tile reads those only once."""
    keys, values = kernel.operands[1:3]
    axis = keys.rank - 2
    while axis and keys.strides[axis - 1] == values.strides[axis - 1] == 0:
        axis -= 1
    return axis


def _extent(kernel: Kernel, measure: Measure) -> tuple[int, int]:
    """The number of heads that have keys of their own, and the rows of each."""
    sizes, axis = [*map(measure, kernel.operands[0].shape[:-1])], _first_row_axis(kernel)
    return math.prod(sizes[:axis]), math.prod(sizes[axis:])


def _width(x: Formula) -> int:
    return max(power_of_two(nominal(x.shape[-1])), _LEAST_SIDE)


@lowers(Attention)
def _lower_attention(s: Scheduler, node: Node) -> Formula | list[Formula]:
    tensors, output, scores = node.inputs[:3], node.output, node.op.adjust.inputs[0]
    widths = (x.shape[-1] for x in tensors)
    fits_a_tile = all(isinstance(width, int) and 0 < width <= _MAX_FEATURES for width in widths)
    if scores.dtype is not DType.FLOAT32 or not fits_a_tile:
        return s.expand(node)
    q, keys, values = (s.store(x).broadcast((*output.shape[:-2], *x.shape[-2:])) for x in tensors)
    masks = [mask_formula(s, x, -1) for x in node.inputs[3:]]
    (adjusted,) = s.add_graph(
        node.op.adjust, [Formula(scores.shape, Result(scores.dtype)), *masks], lazy=True
    )
    last = q.rank - 1
    result = s.allocate(output.dtype, output.shape, [*(axis for axis in q.order() if axis != last), last])
    s.launch(FlashAttention(node.op.zero_nan), [q, keys, values, adjusted, hidden_scores(adjusted)], result)
    return result
