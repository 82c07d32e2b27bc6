"""Tree ensembles. A group of trees stays in the first cache while a block of rows passes through it.

    for each block of rows:
        turn the features that the trees read into integers that compare the same way
        for each group of trees, and each row:
            for each level: every tree of the group takes one step down, with no branch
            scores[row] += the leaves' votes

The trees of a group are independent, so their loads overlap.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from graphkiln.ir import DType, Node, dims
from graphkiln.ops import TreeEnsemble
from graphkiln.ops.reductions import identity_of
from graphkiln.schedule.formulas import Formula
from graphkiln.schedule.scheduler import Scheduler
from graphkiln.schedule.steps import Kernel
from graphkiln.targets.cpu.emit import Int, Lanes, Pointer, Val
from graphkiln.targets.cpu.emit.elementwise import ELEMENTWISE
from graphkiln.targets.cpu.kernels.lowerings import lowers
from graphkiln.targets.cpu.kernels.trees.tables import FIRST_TARGET, GROUP, Field, TreeTables, pack_trees
from graphkiln.targets.cpu.kernels.writer import CpuRoutine, Work, Writer

_BLOCK_ROWS = 16  # enough to repay fetching a group of trees, and few enough to share among threads
_BLOCK_BYTES = 16 * 1024  # of columns
_UNCHECKED_STEPS = 16  # deeper trees stop early once a whole group has reached its leaves


@dataclass
class TreeWalk(CpuRoutine):
    op: TreeEnsemble
    tables: TreeTables

    def write(self, k: Writer, kernel: Kernel) -> Work:
        (x, nodes, groups, numeric, categorical), (result,) = kernel.operands, kernel.results
        width = max(len(self.tables.numeric) + len(self.tables.categorical), 1)
        rows = min(max(_BLOCK_BYTES // (width * x.dtype.itemsize), 1), _BLOCK_ROWS)
        block, blocks = k.scratch(rows * width, nodes.dtype), dims.ceil_div(x.shape[0], rows)
        for (index,) in k.units([blocks]):
            first = index * rows
            count = k.minimum(k.size(x.shape[0]) - first, rows)
            for row in k.range(count):
                _fill_columns(k, x, first + row, numeric, categorical, block + row * width)
                for target in k.range(self.op.forest.targets):
                    k.address(result, [first + row])[target] = identity_of(self.op.combine, x.dtype)
            for group in k.range(len(self.tables.groups)):
                for row in k.range(count):
                    leaves = self._descend(
                        k, k.start_of(nodes), k.address(groups, [group]), block + row * width
                    )
                    self._vote(k, leaves, k.address(result, [first + row]))
        steps = GROUP * int(self.tables.groups[:, GROUP].sum())
        return Work(blocks, rows * (2 * steps + 4 * width), x.shape[0] * steps)

    def _descend(self, k: Writer, nodes: Pointer, group: Pointer, columns: Pointer) -> list[Pointer]:
        positions = [k.variable(group[tree].to(DType.INT64)) for tree in range(GROUP)]
        left = k.variable(group[GROUP].to(DType.INT64))
        with k.while_(lambda: left.value > 0):
            for _ in k.range(left.value.at_most(_UNCHECKED_STEPS)):
                for position in positions:
                    at = position.value
                    word = columns[nodes[at + Field.COLUMN].to(DType.INT64)]
                    if self.op.forest.sets:
                        word &= nodes[at + Field.MASK]
                    is_above = (nodes[at + Field.LIMIT] < word).to(DType.INT64)
                    position.value = (nodes + Field.AT_MOST)[at + is_above].to(DType.INT64)
            left.value -= _UNCHECKED_STEPS
            with k.if_(left.value > 0):
                lowest = reduce(Val.at_most, (position.value for position in positions))
                left.value = (lowest < self.tables.first_leaf).select(left.value, 0)
        return [nodes + position.value for position in positions]

    def _vote(self, k: Writer, leaves: Sequence[Pointer], scores: Pointer) -> None:
        """Leaves that all vote for the same targets are combined in registers."""
        width, combine = self.op.forest.weights.shape[1], ELEMENTWISE[self.op.combine]
        is_dense = width == self.op.forest.targets
        for voters in [leaves] if is_dense else [[leaf] for leaf in leaves]:
            voted = scores if is_dense else scores + voters[0][FIRST_TARGET].to(DType.INT64)
            for target, lanes in k.sweep(0, width, k.machine.lanes(scores.dtype) if width > 1 else 1):
                votes = ((leaf.of(scores.dtype) + Field.WEIGHTS + target).load(lanes) for leaf in voters)
                (voted + target).store(combine((voted + target).load(lanes), reduce(combine, votes)), lanes)


def _fill_columns(
    k: Writer, x: Formula, row: Int, numeric: Formula, categorical: Formula, columns: Pointer
) -> None:
    word = columns.dtype

    def key(entry: Pointer, for_nan: Int) -> Val:
        """As `sort_keys` computes it."""
        feature = k.address(x, [row, entry[0].to(DType.INT64)])[0]
        bits = (feature + 0.0).bits_as(word)
        flips = -(bits >> (word.bits - 1)) | 1 << (word.bits - 1)
        return feature.is_nan().select(for_nan, bits ^ flips)

    for index in k.range(k.size(numeric.shape[0])):
        entry = k.address(numeric, [index])
        columns[index] = key(entry, entry[1])
    for index in k.range(k.size(categorical.shape[0])):
        entry = k.address(categorical, [index])
        matches = (entry + 1).load(Lanes(word.bits)).eq(key(entry, word.extremes[1]))
        columns[k.size(numeric.shape[0]) + index] = k.value(f"bitcast {matches.typed} to i{word.bits}", word)


@lowers(TreeEnsemble)
def _lower_trees(s: Scheduler, node: Node) -> Formula:
    x = s.store(node.inputs[0])
    tables = pack_trees(node.op, x.dtype)
    constants = map(Formula.constant, (tables.nodes, tables.groups, tables.numeric, tables.categorical))
    result = s.allocate(x.dtype, node.output.shape)
    s.launch(TreeWalk(node.op, tables), [x, *constants], result)
    return result
