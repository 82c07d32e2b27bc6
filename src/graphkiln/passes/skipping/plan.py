"""Works back from the outputs to find the nodes of which only some rows are ever read."""

from __future__ import annotations

from collections.abc import Sequence

from graphkiln.ir import Graph, Node, Value, dims
from graphkiln.ops import Attention, Gather, MatMul, Slice
from graphkiln.ops.attention import fits_kernel
from graphkiln.ops.quantisation import DequantizingMatMul
from graphkiln.passes.skipping.biases import Corner, Want, corner_of, operand_corners
from graphkiln.passes.skipping.bounds import RowNorms
from graphkiln.passes.skipping.masks import Dependence, safe_gap
from graphkiln.passes.skipping.readers import Need, Reader, as_reader, bad_indices, rows_between
from graphkiln.passes.skipping.rows import Grid, Layout, Layouts, operand_layouts


class Plan:
    """One set of rows serves every packed node: all that any reader or attention needs."""

    def __init__(self, graph: Graph, grid: Grid, dependence: Dependence) -> None:
        self.grid, self._dependence, self._norms = grid, dependence, RowNorms()
        self.packed: dict[Node, tuple[Layout, Layouts]] = {}  # the layouts of its result and its operands
        self.gaps: dict[Node, float] = {}  # of the attentions whose keys are packed
        self.biased: set[Node] = set()  # those of them that read only a corner of a bias
        self._readers: list[Reader] = []
        self._checks: list[Need] = []
        self._wanted: dict[Value, Want] = dict.fromkeys(graph.outputs)
        for node in reversed(graph.nodes):
            for x, want in zip(node.inputs, self._visit(node) or [None] * len(node.inputs), strict=True):
                fits = not isinstance(want, Layout) or grid.fits(x, want)
                self._wanted[x] = want if fits and self._wanted.get(x, want) == want else None
        self.gaps = {
            node: gap
            for node, gap in self.gaps.items()
            if node in self.packed
            or node in self.biased
            or any(x.producer in self.packed for x in node.inputs[1:3])
        }

    @property
    def needs(self) -> list[Need]:
        """The rows that are read, other than as keys."""
        return [*(x.need for x in self._readers if x.source.producer in self.packed), *self._checks]

    @property
    def gains(self) -> bool:
        """Whether a whole layer is packed. Less than that would not repay finding the rows."""
        kinds = {type(node.op) for node in self.packed}
        return Attention in kinds and not kinds.isdisjoint([MatMul, DequantizingMatMul])

    def _visit(self, node: Node) -> Sequence[Want] | None:
        """What a node wants of its operands."""
        layout = self._wanted.get(node.output) if len(node.outputs) == 1 else None
        if isinstance(layout, Corner):
            if corners := operand_corners(node, layout, self.grid):
                self._checks += [rows_between(0, 1, self.grid)] * isinstance(node.op, Slice)
                return corners
            layout = None
        layouts = operand_layouts(node, layout, self.grid) if layout else None
        if isinstance(node.op, Attention):
            if not (keys := self._masked_keys(node)):
                return None
            if layout and layouts:
                self.packed[node] = layout, layouts
            return [*(layouts or keys)[:3], *(self._of_bias(node, x) for x in node.inputs[3:])]
        if layout and layouts:
            self.packed[node] = layout, layouts
            return self._indices_first(node, layouts) if isinstance(node.op, Gather) else layouts
        if not layouts and (reader := as_reader(node, self.grid, self._dependence)):
            self._readers.append(reader)
            return [reader.layout if x is reader.source else None for x in node.inputs]
        return layouts

    def _masked_keys(self, node: Node) -> Layouts | None:
        layout = self.grid.in_attention(node.output.rank - 2)
        if Grid.of(node) != self.grid or node.output.rank < 3 or not fits_kernel(*node.inputs[:3]):
            return None
        if not all(self.grid.fits(x, layout) for x in node.inputs[1:3]):
            return None
        if (gap := safe_gap(node, self._dependence, self._norms)) is None:
            return None
        self.gaps[node] = gap
        return [None, layout, layout, *[None] * (len(node.inputs) - 3)]

    def _of_bias(self, attention: Node, x: Value) -> Want:
        if x not in self._dependence.on_attention or x.shape[0] != self.grid.batch:
            return None
        self.biased.add(attention)
        return corner_of(x, {x.rank - 1, x.rank - 2} if attention in self.packed else {x.rank - 1}, self.grid)

    def _indices_first(self, gather: Node, layouts: Layouts) -> Layouts:
        """Indices that come from the inputs are checked in every row, and so are needed whole."""
        table, *indices = gather.inputs
        wanted: Layouts = [None]
        for index, size, layout in zip(indices, table.shape[gather.op.axis :], layouts[1:], strict=False):
            is_checked = self._dependence.is_early(index) and not dims.is_late(size)
            if layout and is_checked:
                self._checks.append(bad_indices(index, size, layout, self.grid))
            wanted.append(None if is_checked else layout)
        return wanted
