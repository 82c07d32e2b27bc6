"""Attention with an online softmax, so that the scores never reach memory.

each program takes one head and a block of queries; for each block of keys:
    scores = adjust(queries @ keys.T);  raise the peak to their largest
    weights = exp(scores - peak);  shrink the total and the sums to match the new peak
    sums += weights @ values;  total += sum(weights)
result = sums / total
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from graphkiln.ir import DType, Node, dims
from graphkiln.ops import Attention
from graphkiln.schedule.expressions import Result
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.scheduler import Scheduler, is_trivial
from graphkiln.schedule.steps import Kernel, with_epilogue
from graphkiln.schedule.strides import nominal
from graphkiln.targets.gpu.conversions import literal
from graphkiln.targets.gpu.kernels.product import dot
from graphkiln.targets.gpu.machine import Machine
from graphkiln.targets.gpu.policy import GpuRoutine, Measure, Tiling, lowers, power_of_two
from graphkiln.targets.gpu.tile import Side, Tile
from graphkiln.targets.gpu.writer import Writer

_MAX_FEATURES = 256
_LEAST_SIDE = 16  # of a tile that `tl.dot` takes
_KEY_TILE_BYTES = 8 << 10
_SCORE_ROW_BYTES = 128


@dataclass
class FlashAttention(GpuRoutine):
    """Operands: queries, keys, values, and the adjusted scores as a formula of `Result`."""

    zero_nan: bool
    fuses_along = -1

    def tilings(self, kernel: Kernel, machine: Machine) -> Sequence[Tiling]:
        q, _, values, _ = kernel.operands
        itemsize = 2 if q.dtype in machine.half_types else 4
        key_bytes = itemsize * max(_width(q), _width(values))
        keys = min(max(_KEY_TILE_BYTES // key_bytes, _LEAST_SIDE), _SCORE_ROW_BYTES // itemsize)
        return Tiling(keys, keys), Tiling(_LEAST_SIDE, keys)

    def choose(self, kernel: Kernel, machine: Machine, measure: Measure) -> Tiling:
        many, few = self.tilings(kernel, machine)
        *heads, queries, _ = map(measure, kernel.results[0].shape)
        is_busy = math.prod(heads) * -(-queries // many.rows) >= machine.processors
        return many if is_busy and queries > few.rows else few

    def write(self, k: Writer, kernel: Kernel, tiling: Tiling) -> None:
        q, keys, values, scores = kernel.operands
        *heads, query_count, key_count = scores.shape
        outer, inner, wide = len(heads), len(heads) + 1, DType.FLOAT32
        is_half = q.dtype in k.machine.half_types
        k.contracts = True

        with k.programs(*heads, dims.ceil_div(query_count, tiling.rows)) as (*head, block):

            def read(x: Formula, *sides: Side) -> str:
                tile = Tile(k, *sides, leading=head)
                return tile.filled_as_stored(x) if is_half else tile.filled(x, 0)

            rows = Side.block(k, "query", outer, [query_count], block, tiling.rows)
            depth = Side.of(k, "depth", inner, q.shape[-1:], "0", _width(q))
            features = Side.of(k, "feature", inner, values.shape[-1:], "0", _width(values))
            queries = read(q, rows, depth)
            peak = k.variable("peak", literal(-math.inf, wide, (rows.length,)))
            total = k.variable("total", literal(0, wide, (rows.length,)))
            mixed = k.variable("mixed", literal(0, wide, (rows.length, features.length)))
            with k.loop("start", k.size(key_count, "key_count"), tiling.columns) as start:
                some = Side.of(k, "key", outer, [key_count], start, tiling.columns)
                products = k.let("products", dot(k, queries, read(keys, depth, some)))
                adjusted = Tile(k, rows, some.along(inner), leading=head).filled(scores, -math.inf, products)
                highest = k.let("highest", f"tl.maximum({peak}, tl.max({adjusted}, 1))")
                # While every key so far is masked, there is nothing to subtract.
                shift = k.let("shift", f'tl.where({highest} == float("-inf"), 0.0, {highest})')
                weights = k.let("weights", f"tl.exp({adjusted} - {shift}[:, None])")
                fading = k.let("fading", f"tl.exp({peak} - {shift})")
                k.line(f"{total} = {total} * {fading} + tl.sum({weights}, 1)")
                narrowed = f"{weights}.to(tl.{q.dtype})" if is_half else weights
                faded = f"{mixed} * {fading}[:, None]"
                k.line(f"{mixed} = {dot(k, narrowed, read(values, some, features), faded)}")
                k.line(f"{peak} = {highest}")
            has_keys = f"{k.size(key_count, 'key_count')} > 0"
            is_weighed = f"({total} > 0)[:, None]" if self.zero_nan else has_keys
            result = k.let("result", f"tl.where({is_weighed}, {mixed} / {total}[:, None], 0.0)")
            destination, epilogue = with_epilogue(kernel)
            Tile(k, rows, features, leading=head).store(destination, epilogue, result)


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
    masks = [s[x] if is_trivial(s[x]) else s.store(x) for x in node.inputs[3:]]
    (adjusted,) = s.add_graph(
        node.op.adjust, [Formula(scores.shape, Result(scores.dtype)), *masks], lazy=True
    )
    last = q.rank - 1
    result = s.allocate(output.dtype, output.shape, [*(axis for axis in q.order() if axis != last), last])
    s.launch(FlashAttention(node.op.zero_nan), [q, keys, values, adjusted], result)
    return result
