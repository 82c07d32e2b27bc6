"""Scatter, with the same result for repeated indices as if the updates were made in order."""

from __future__ import annotations

from dataclasses import dataclass

from graphkiln.ir import DType, Node, dims
from graphkiln.ops import Scatter
from graphkiln.ops.shape_rules import common_shape
from graphkiln.schedule.expressions import Load, Result
from graphkiln.schedule.formulas import Formula, apply
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Kernel
from graphkiln.targets.gpu.kernels.elementwise import elements
from graphkiln.targets.gpu.policy import GpuRoutine, Tiling, lowers
from graphkiln.targets.gpu.tile import Tile
from graphkiln.targets.gpu.writer import Writer


class Locate(GpuRoutine):
    """Turns each update's indices into one place, and notes at each place the last update that goes there.

    An update with an index out of range gets the place -1.
    """

    def write(self, k: Writer, kernel: Kernel, tiling: Tiling) -> None:
        (numbers, *indices), (places, latest) = kernel.operands, kernel.results
        with elements(k, numbers.shape) as side:
            tile, place = Tile(k, side), "0"
            for index, size in zip(indices, latest.shape, strict=True):
                position = tile.position(index, size, kernel.origin)
                place = k.let("place", f"{place} * {k.size(size, 'limit')} + {position}")
            address = f"{k.pointer(latest.buffer)} + {place}"
            k.line(f"tl.atomic_max({address}, {tile.value(numbers)}, mask={tile.mask})")
            Tile(k, side).put(places, k.let("place", f"tl.where({tile.mask}, {place}, -1).to(tl.int64)"))


class Overwrite(GpuRoutine):
    """Updates `[updates, outer, inner]` go into `[places, outer, inner]`, if no later one replaces them."""

    def write(self, k: Writer, kernel: Kernel, tiling: Tiling) -> None:
        (updates, places, latest), (result,) = kernel.operands, kernel.results
        with elements(k, updates.shape) as side:
            place = Tile(k, side).value(places)
            there = Tile(k, side.at(0, place)).restrict(f"({place} >= 0)")
            is_last = k.let("is_last", f"{there.value(latest)} == {side.coordinates[0]}")
            there.restrict(is_last).put(result, Tile(k, side).value(updates))


@dataclass
class Accumulate(GpuRoutine):
    """As `Overwrite`, but each program goes through all the updates of its elements in turn."""

    combine: str

    def write(self, k: Writer, kernel: Kernel, tiling: Tiling) -> None:
        (updates, places), (result,) = kernel.operands, kernel.results
        with elements(k, updates.shape[1:]) as side, k.loop("update", k.size(updates.shape[0])) as update:
            here = Tile(k, side.along(1), leading=[update])
            place = here.value(places)
            there = Tile(k, side._replace(coordinates=(place, *side.coordinates))).restrict(f"({place} >= 0)")
            terms = Formula(result.shape, Result(result.dtype))
            there.store(result, apply(self.combine, result, terms), here.value(updates))
            k.line("tl.debug_barrier()")


@lowers(Scatter)
def _lower_scatter(s: Scheduler, node: Node) -> Formula:
    x, updates, *indices = node.inputs
    start, end = node.op.axis, node.op.axis + len(indices)
    outer, inner = dims.product(x.shape[:start]), dims.product(x.shape[end:])
    middle = common_shape(*(index.shape for index in indices))
    count, room = dims.product(middle), dims.product(x.shape[start:end])
    result = s.allocate(x.dtype, x.shape)
    s.write(s[x], result)
    if count == 0:
        return result

    places, latest = s.allocate(DType.INT64, middle), s.allocate(DType.INT64, x.shape[start:end])
    s.write(Formula.filled(latest.shape, -1, DType.INT64), latest)
    numbers = Formula(middle, Load(None, 0, places.strides))
    s.launch(Locate(), [numbers, *(s[index].broadcast(middle) for index in indices)], places, latest)

    def by_update(formula: Formula) -> Formula:
        return formula.transposed((1, 0, 2))

    operands = [by_update(s.reshape(s[updates], (outer, count, inner))), places.viewed((count, 1, 1))]
    destination = by_update(result.viewed((outer, room, inner)))
    if node.op.combine is None:
        s.launch(Overwrite(), [*operands, latest.viewed((room, 1, 1))], destination)
    else:
        s.launch(Accumulate(node.op.combine), operands, destination)
    return result
