"""Rebuilds a graph so that the planned nodes compute only the rows that a run needs.

Each run finds its own rows, from its own mask. So there is no guard to fail: a sequence with nothing live,
or a masked position that is read all the same, only makes for more rows.
"""

from __future__ import annotations

import operator
from functools import reduce

from graphkiln.ir import Graph, Node, ReadSizes, Symbol, Value, dims
from graphkiln.ops import Attention, Builder, Slice
from graphkiln.ops.packing import NumberRows, PackedAttention
from graphkiln.ops.shape_rules import with_item
from graphkiln.passes.engine import RewriteLog
from graphkiln.passes.skipping.masks import Dependence, Offsets
from graphkiln.passes.skipping.plan import Plan
from graphkiln.passes.skipping.rows import Grid, Layout, from_front, packed_op

_FEWEST_ROWS = 17  # in a batch of a fixed size: with fewer, reading the weights takes the time


def skip_unread_rows(graph: Graph, log: RewriteLog) -> Graph:
    """A model with several towers has a grid for each."""
    for grid in dict.fromkeys(Grid.of(node) for node in graph.nodes if isinstance(node.op, Attention)):
        if log.is_full or any(map(dims.is_late, grid)) or dims.known_le(dims.product(grid), _FEWEST_ROWS - 1):
            continue
        dependence = Dependence(graph)
        if (plan := Plan(graph, grid, dependence)).gains:
            graph = _Packer(graph, plan, dependence).rebuilt()
            log.fired.append((skip_unread_rows.__name__, next(iter(plan.gaps)).origin))
    return graph


class _Packer:
    def __init__(self, graph: Graph, plan: Plan, dependence: Dependence) -> None:
        self.graph, self.plan, self.grid, self.g = graph, plan, plan.grid, Builder()
        self.copies, self.dependence = self.g.inputs_like(graph), dependence

        # First comes all that the choice of rows depends on, with the checks that protect it.
        needs = plan.needs
        asked = [*(x for need in needs for x in need.operands), *(x for n in plan.gaps for x in n.inputs[3:])]
        asked = [x for x in asked if x not in dependence.on_attention]
        early = [node for node in graph.nodes if node not in dependence.after_attention]
        self.first = dict.fromkeys(Graph(graph.inputs, early, tuple(asked)).pruned().nodes)
        for node in self.first:
            self._copy(node)

        self.g.origin = next(reversed(plan.gaps)).origin
        read = [need.rows(self.g, *map(self._whole, need.operands)) for need in needs]
        self.as_prefix = bool(plan.biased) or any(map(_depends_on_place, plan.gaps))
        numbering = self.g.emit_all(NumberRows(self.as_prefix), self._with_keys(read))
        total, self.spans, sources, self.numbers, self.order = numbering
        self.rows = Symbol("rows", late=True)
        self.g.emit_all(ReadSizes((self.rows,)), total)
        self.sequences, self.positions = (
            self.g.strided(sources, (n, 0), (1, 1), (1, self.rows)) for n in (0, 1)
        )

    def rebuilt(self) -> Graph:
        for node in self.graph.nodes:
            if node not in self.first:
                self._copy(node)
        return self.g.finish([self._whole(x) for x in self.graph.outputs])

    def _with_keys(self, read: list[Value]) -> Value:
        """The rows that are read and the keys that have weight; for a blind query, its whole sequence."""
        g, gaps = self.g, dict[tuple[Offsets, bool], float]()
        for node, gap in self.plan.gaps.items():  # layers mostly share their mask
            operands = self.dependence.mask_operands(g, node, self._whole)
            mask = Offsets.of(g, node.op, operands), node in self.plan.packed
            gaps[mask] = max(gap, gaps.get(mask, 0))
        masks = [offsets.seen_keys(g, gap, packs_queries) for (offsets, packs_queries), gap in gaps.items()]
        needed = g.broadcast(reduce(operator.or_, dict.fromkeys([*read, *(x for x, _ in masks)])), self.grid)
        if blind := [x for _, x in masks if x]:
            is_empty = ~g.reduce("max", needed, [1])
            needed |= is_empty | g.reduce("max", needed & reduce(operator.or_, blind), [1])
        return needed

    def _copy(self, node: Node) -> None:
        self.g.origin = node.origin
        if node in self.plan.gaps:
            self.copies[node.output] = self._attention(node)
        elif node in self.plan.packed:
            layout, layouts = self.plan.packed[node]
            operands = map(self._packed, node.inputs, layouts)
            self.copies[node.output] = self.g.emit(packed_op(node.op, layout, self.rows), *operands)
        elif isinstance(node.op, Slice) and node.inputs[0].producer in self.plan.packed:
            self.copies[node.output] = self._slice(node.op, node.inputs[0])
        else:
            results = self.g.copy(node, [self._whole(x) for x in node.inputs])
            self.copies.update(zip(node.outputs, results, strict=True))

    def _attention(self, node: Node) -> Value:
        (q, k, v, *operands), packs_queries = node.inputs, node in self.plan.packed
        layout = self.grid.in_attention(q.rank - 2)
        tensors = map(self._packed, (q, k, v), (layout if packs_queries else None, layout, layout))
        op = PackedAttention(node.op.adjust, node.op.zero_nan, packs_queries)
        return self.g.emit(op, self.spans, *tensors, *(self._closed_up(self._whole(x)) for x in operands))

    def _slice(self, op: Slice, x: Value) -> Value:
        """Unpacks only the positions that it takes."""
        axis = self.plan.packed[x.producer][0].position
        taken = self._unpacked(x, self.g.narrow(self.numbers, 1, op.starts[axis], op.shape[axis]))
        return self.g.strided(taken, with_item(op.starts, axis, 0), op.steps, op.shape)

    def _closed_up(self, operand: Value) -> Value:
        """An operand of the scores, with the keys that each sequence keeps at its front."""
        if self.as_prefix or operand.shape[-1] == 1:
            return operand
        g, layout = self.g, Layout(operand.rank - 1, 0)
        front = self.grid.to_front(g, operand, layout)
        return from_front(g, self._pick(front, g.positions(self.grid, 0), self.order), layout)

    def _packed(self, x: Value, layout: Layout | None) -> Value:
        if layout is None:
            return self._whole(x)
        if x.producer in self.plan.packed:
            return self.copies[x]
        front = self.grid.to_front(self.g, self.copies[x], layout)
        return from_front(self.g, self._pick(front, self.sequences, self.positions), layout)

    def _pick(self, front: Value, sequences: Value, positions: Value) -> Value:
        if front.shape[0] == 1:
            return self.g.gather(self.g.squeeze(front, [0]), 0, positions)
        if front.shape[1] == 1:
            return self.g.gather(self.g.squeeze(front, [1]), 0, sequences)
        return self.g.gather(front, 0, sequences, positions)

    def _whole(self, x: Value) -> Value:
        return self._unpacked(x, self.numbers) if x.producer in self.plan.packed else self.copies[x]

    def _unpacked(self, x: Value, numbers: Value) -> Value:
        """A row that was skipped repeats another of its sequence. Its reader takes no notice of it."""
        layout, _ = self.plan.packed[x.producer]
        front = Grid(1, self.rows).to_front(self.g, self.copies[x], layout)
        return from_front(self.g, self.g.gather(self.g.squeeze(front, [0]), 0, numbers), layout)


def _depends_on_place(attention: Node) -> bool:
    """Whether scores are adjusted by query, or by a table. Closing up rows would need a copy per sequence."""
    tables = [step.output for step in attention.op.adjust.nodes if not step.inputs]
    is_by_query = any(x.shape[-2] != 1 for x in (*attention.inputs[3:], *tables))
    return is_by_query or any(x.shape[-1] != 1 for x in tables)
