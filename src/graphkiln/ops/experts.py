"""The layers of a mixture of experts: each group of rows meets its own matrix."""

from __future__ import annotations

from dataclasses import dataclass

from graphkiln.errors import ModelError
from graphkiln.ir import Symbol, TensorType, Value
from graphkiln.ops.builder import Builder
from graphkiln.ops.composite import Composite
from graphkiln.ops.control import counted_loop
from graphkiln.ops.lowerings.codes import unpacked
from graphkiln.ops.lowerings.operands import transposed
from graphkiln.ops.quantisation import DequantizingMatMul
from graphkiln.ops.selection import NonZero


@dataclass(frozen=True)
class GroupedMatMul(Composite):
    """`GroupedMatMul(a, edges, *stacks)` multiplies rows `edges[e]` up to `edges[e + 1]` by matrix `e`.

    `edges` rises from 0 to the number of rows. The first stack is the matrices, `[groups, columns, depth]`.
    With `bits`, they are codes packed into bytes, and two more stacks give a scale and a zero point for each
    `block` of depth. The matrix of an empty group is never read.
    """

    bits: int = 0
    block: int = 0
    operand_bits: int = 32  # as for `DequantizingMatMul`

    def infer(self, a: TensorType, edges: TensorType, weights: TensorType, *_: TensorType) -> TensorType:
        if a.rank != 2 or weights.rank != 3 or edges.shape != (weights.shape[0] + 1,):
            raise ModelError(f"cannot multiply {a} by {weights} in the groups of {edges}")
        return TensorType(a.dtype.wide, (a.shape[0], weights.shape[1]))

    def product(self, g: Builder, rows: Value, weights: Value, *parameters: Value) -> Value:
        """For one group, from its part of each stack."""
        if not self.bits:
            return g.matmul(rows, transposed(g, weights), rows.dtype.wide)
        codes = unpacked(g, weights, self.bits, rows.shape[1])
        operands = [transposed(g, x) for x in (codes, *parameters)]
        op = DequantizingMatMul(self.block, self.operand_bits)
        is_constant = all(x.data is not None for x in operands)  # the only form that targets keep whole
        return g.emit(op, rows, *operands) if is_constant else op.decompose(g, rows, *operands)

    def decompose(self, g: Builder, a: Value, edges: Value, *stacks: Value) -> Value:
        used = g.emit(NonZero(Symbol("groups", late=True)), edges[:-1] < edges[1:])
        blank = g.full((a.shape[0], stacks[0].shape[1]), 0, a.dtype.wide)

        def fill_group(trip: Value, result: Value) -> list[Value]:
            group = g.gather(used, 0, trip)
            first = g.gather(edges, 0, group)
            (count,) = g.sizes_in(g.gather(edges, 0, group + 1) - first)
            rows = g.iota(g.as_size(count)) + first
            product = self.product(g, g.gather(a, 0, rows), *(g.gather(x, 0, group) for x in stacks))
            return [g.scatter(result, 0, [rows], product)]

        return counted_loop(g, used.shape[0], fill_group, blank)[0]
