"""Adds a step's rows to a decoder's cache, where data says how many rows each sequence has.

each program takes some elements of one sequence, and reads its `held` and `added`:
    a row below `held` comes from the past, each of the next `added` is new, and the rest are 0

In place, only the rows after the whole past are written, and the host never learns the counts.
"""

from __future__ import annotations

from dataclasses import dataclass

from graphkiln.ir import Dim, Node, Symbol, dims
from graphkiln.ops.cache import AppendRows
from graphkiln.ops.shape_rules import with_item
from graphkiln.schedule.appending import claim
from graphkiln.schedule.expressions import Load
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.growth import IN_PLACE
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Kernel
from graphkiln.targets.gpu.kernels.elementwise import ELEMENTS
from graphkiln.targets.gpu.policy import GpuRoutine, Tiling, lowers
from graphkiln.targets.gpu.tile import Side, Tile, report
from graphkiln.targets.gpu.writer import Writer

_ROWS = AppendRows.axis
_HELD, _ADDED = Symbol("held"), Symbol("added")


@dataclass
class Append(GpuRoutine):
    """Its operands are those of `AppendRows`. The first `kept` rows of the result are already the past's."""

    kept: Dim
    keeps_rest: bool

    def write(self, k: Writer, kernel: Kernel, tiling: Tiling) -> None:
        (past, new, held, added), (result,) = kernel.operands, kernel.results
        shape = with_item(result.shape, _ROWS, result.shape[_ROWS] - self.kept)
        rows = Formula(shape, Load(None, 0, with_item((0,) * len(shape), _ROWS, 1)))
        # There is always one block, which checks the count even if there is nothing to write.
        blocks = dims.maximum(dims.ceil_div(dims.product(shape[1:]), ELEMENTS), 1)

        def starting_at(first: Dim, x: Formula) -> Formula:
            return x.restrided(shape, lambda offset, strides: (offset + first * strides[_ROWS], strides))

        with k.programs(shape[0], blocks) as (sequence, block):
            for symbol, counts, source in ((_HELD, held, past), (_ADDED, added, new)):
                count, most = Tile(k, leading=[sequence]).value(counts), k.size(source.shape[_ROWS], "rows")
                k.counters[symbol] = k.let(
                    symbol.name, k.index(f"tl.minimum(tl.maximum({count}, 0), {most})")
                )
            if self.kept != 0:
                is_short = f"{k.size(_HELD)} < {k.size(self.kept, 'kept')}"
                report(k, kernel.origin, "the state must be copied", is_short, k.size(_HELD))
            side = Side.of(k, "element", 1, shape[1:], f"{block} * {ELEMENTS}", ELEMENTS)

            def part(x: Formula, first: Dim, count: Dim) -> tuple[str, str]:
                tile = Tile(k, side, leading=[sequence]).within([starting_at(first, rows)], [count])
                return tile.mask, tile.filled(starting_at(first, x), 0)

            _, old = part(past, self.kept, past.shape[_ROWS] if self.keeps_rest else _HELD)
            is_new, fresh = part(new, self.kept - _HELD, _ADDED)
            value = k.let("value", f"tl.where({is_new}, {fresh}, {old})")
            Tile(k, side, leading=[sequence]).put(starting_at(self.kept, result), value)


@lowers(AppendRows)
def _lower_append_rows(s: Scheduler, node: Node) -> Formula:
    past, growth = node.inputs[0], s.growths.get(node.output)
    operands = [s.store(x) for x in node.inputs]
    result = claim(s, growth, node.output.shape, past.shape) if growth else s.home(node.output)
    s.launch(Append(past.shape[_ROWS] * IN_PLACE if growth else 0, node.op.keeps_rest), operands, result)
    return result
